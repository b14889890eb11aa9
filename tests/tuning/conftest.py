import numpy as np
import pytest

from tests.files import noise, publish, save, save_raster  # noqa: F401


def _patches(path, **replaced):
    """Upright and lying stripes in noise, from four sites that each have their own tint."""
    random, rows = np.random.default_rng(0), np.arange(128)
    label, site = rows % 2, rows // 2 % 4
    waves = np.sin(np.arange(12) * 1.5 + random.uniform(0, 6, (128, 1)))
    pattern = np.where(label[:, None, None], waves[:, None, :], waves[:, :, None])
    image = random.normal(100 + 20 * pattern[..., None] + 40 * np.eye(4, 3)[site][:, None, None], 20)
    arrays = {"image": image.clip(0, 255).astype("uint8"), "label": label, "site": np.array(list("abcd"))[site]}
    np.savez(path, **arrays | {name: change(arrays) for name, change in replaced.items()})
    return str(path)


@pytest.fixture
def patches():
    return _patches


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A recipe that trains in a moment. Site d is its test data."""
    source = _patches(tmp_path_factory.mktemp("patches") / "patches.npz")
    return {
        "data": {"source": source, "metadata": "site", "hold_out": "d", "validation": 0.4},
        "model": {"from": "cifar_net", "input_size": 12, "normalization": "batch", "options": {"widths": [4]}},
        "training": {"epochs": 1, "steps_per_epoch": 15, "batch_size": 8},
        "augment": {},
    }


@pytest.fixture
def scripted(monkeypatch):
    """Replaces training by a score that peaks at neighborhood 5 and alpha 0.3, and lists what would be trained."""
    from keras_condnets.tuning.hypermodel import HyperModel, Outcome

    calls = []

    def run(self, values, epochs=None, **_):
        calls.append((values, epochs))
        if values.get("neighborhood") == 13:
            raise MemoryError("=too large")
        score = 0.9 - abs(values.get("neighborhood", 0) - 5) / 50 - abs(values.get("alpha", 0.5) - 0.3) / 20
        score += 0.05 * bool(epochs)  # So that a short trial would win if it could.
        return Outcome(score, [score], {}, [])

    monkeypatch.setattr(HyperModel, "run", run)
    return calls
