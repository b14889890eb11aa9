import gc
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The suite runs a process on each core, and its models are too small to gain from more threads.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.update(NO_GCE_CHECK="true", ORT_DISABLE_TELEMETRY="1", MPLBACKEND="agg")

import keras
import pytest
from huggingface_hub import constants as hub
from hypothesis import HealthCheck, settings

from keras_condnets.models.backbones import backbone
from tests.tiny_transformer import register

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Only marked tests reach Hugging Face or its cache. In all others, the default run starts from scratch.
ONLINE = {"HF_HUB_CACHE": hub.HF_HUB_CACHE, "HF_HUB_OFFLINE": hub.HF_HUB_OFFLINE}
hub.HF_HUB_CACHE, hub.HF_HUB_OFFLINE = os.devnull, True


def pytest_collection_finish():
    """Tracing makes millions of objects, which the collector would otherwise go through again and again."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _seeded_float32():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(scope="session", autouse=True)
def _offline_subprocesses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", os.devnull)
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(autouse=True)
def _online_if_marked(request, monkeypatch):
    for name, value in ONLINE.items() if request.node.get_closest_marker("huggingface") else ():
        monkeypatch.setattr(hub, name, value)


@pytest.fixture
def online(tmp_path, monkeypatch):
    """A tiny transformer is downloaded as the default start. Returns a function that takes the network away again."""
    path, download = register("dinov2_small", tmp_path, monkeypatch), backbone.download
    monkeypatch.setattr(backbone, "download", lambda *_: path)
    return lambda: monkeypatch.setattr(backbone, "download", download)


@pytest.fixture(scope="session")
def data_root():
    """The folder of real datasets that docs/development.md describes."""
    if not os.environ.get("KERAS_CONDNETS_DATA"):
        pytest.skip("needs real data: set KERAS_CONDNETS_DATA")
    return Path(os.environ["KERAS_CONDNETS_DATA"])
