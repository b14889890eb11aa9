"""The processes of a job on several machines, as `TF_CONFIG` names them."""

import json
import os
from typing import NamedTuple

from keras_condnets.errors import InputError


class Workers(NamedTuple):
    addresses: tuple[str, ...]
    """As `host:port`, the chief's first."""
    own: int
    """Which of them this process is."""


def configured_workers() -> Workers | None:
    """The processes that `TF_CONFIG` names, if it is set."""
    if not os.environ.get("TF_CONFIG"):
        return None
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        jobs, task = config["cluster"], config["task"]
        addresses = {(job, i): str(at) for job in ("chief", "worker") for i, at in enumerate(jobs.get(job, ()))}
        return Workers(tuple(addresses.values()), list(addresses).index((task["type"], task["index"])))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"TF_CONFIG must be JSON with a cluster, and a task that is its chief or one of its workers: {error!r}"
        ) from error
