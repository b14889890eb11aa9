import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The suite runs a process on each core, and its models are too small to gain from more threads.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.update(NO_GCE_CHECK="true", ORT_DISABLE_TELEMETRY="1", MPLBACKEND="agg")

import keras
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_float32():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(scope="session")
def data_root():
    """The folder of real datasets that docs/development.md describes."""
    if not os.environ.get("KERAS_CONDNETS_DATA"):
        pytest.skip("needs real data: set KERAS_CONDNETS_DATA")
    return Path(os.environ["KERAS_CONDNETS_DATA"])
