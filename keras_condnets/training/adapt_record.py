"""The files of an adapted run. Its labelled data is its parent's, so that is what its recipe and card describe."""

from dataclasses import asdict, dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Self

import keras
import tomli_w

from keras_condnets import zoo
from keras_condnets.data.memory import SCHEME
from keras_condnets.layers.described import SEEN
from keras_condnets.models.description import seen_images
from keras_condnets.runtime import hardware_name
from keras_condnets.storage import sha256, write_array, write_json, write_text
from keras_condnets.tasks import task_of
from keras_condnets.training.loop import Epoch
from keras_condnets.training.record import versions
from keras_condnets.zoo.cards import CARD, FORMAT, MODEL, RECIPE, AdaptationRecord, Card, DataRecord

_RECIPE_HEADING = (
    "# The recipe of the labelled training. Its model was then given to `keras-condnets adapt`: see card.json.\n\n"
)


@dataclass(frozen=True)
class Parent:
    """The model to adapt. Only a run or a zoo entry has a `folder`."""

    name: str
    sha256: str | None = None
    folder: Path | None = None

    @classmethod
    def of(cls, model: zoo.ModelLike) -> Self:
        if isinstance(model, keras.Model):
            return cls(zoo.as_model(model).name)
        if not (path := zoo.locate(model)).is_dir():
            return cls(path.name, sha256(path))
        card = zoo.card(path)
        return cls(card["name"], card["sha256"].get(MODEL), path)


def write_adapted(
    folder: Path,
    name: str,
    model: keras.Model,
    parent: Parent,
    adaptation: AdaptationRecord,
    *,
    seed: int,
    seconds: float,
    history: list[Epoch],
) -> Card:
    """The card has no scores: there were no labels, and the parent's are not this model's."""
    task, before = task_of(model), zoo.card(parent.folder) if parent.folder else None
    model.save(folder / MODEL)
    write_array(folder / SEEN, seen_images(model))
    write_text(folder / RECIPE, _RECIPE_HEADING + _recipe(model, parent))
    unknown: DataRecord = {"name": "unknown", "fingerprint": "", "examples": {}, "split_rule": "", "seen_domains": []}
    data = before["data"] if before else unknown
    about = before["about"] if before else {}
    about.pop("notes", None)  # They are about the parent's scores.
    card: Card = {
        "format": FORMAT,
        "name": name,
        "about": about,
        "task": task.name,
        "channels": model.inputs[0].shape[-1],
        "parameters": model.count_params(),
        "description": asdict(task.description),
        "metric": before["metric"] if before else task.metric,
        "validation": {},
        "validation_by_domain": {},
        "scores": {},
        "pooled_test": {},
        "adaptation": adaptation,
        "data": {**data, "digests_sha256": sha256(folder / SEEN)},
        "run": {
            "seed": seed,
            "started_from": parent.name,
            "selection_rule": adaptation["verdict"],
            "seconds": round(seconds, 1),
            "hardware": hardware_name(),
            "versions": versions(),
            "history": history,
        },
        "sha256": {file: sha256(folder / file) for file in (MODEL, RECIPE)},
    }
    write_json(folder / CARD, card)
    return card


def _recipe(model: keras.Model, parent: Parent) -> str:
    """The parent's, from which `evaluate` takes how labels are read. Without one, what the model itself says."""
    if parent.folder:
        lines = (parent.folder / RECIPE).read_text(encoding="utf-8").splitlines(keepends=True)
        return "".join(dropwhile(lambda line: line.startswith(("#", "\n")), lines))
    known = task_of(model).description
    reading = {key: list(value) for key in ("bands", "value_range") if (value := getattr(known, key))}
    return tomli_w.dumps({"data": {"source": f"{SCHEME}unknown", **reading}})
