import re
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_condnets as kc

EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/*.py"))
DIGITS = load_digits()
IMAGES, LABELS = DIGITS.images[..., None].astype("float32") * (255 / 16), DIGITS.target


def convert(names, printed):
    assert float(re.search(r"converting: (\S+)", printed)[1]) < 1e-4
    model, unseen = kc.zoo.load("converted.keras"), slice(-300, None)
    assert (model.predict(names["images"][unseen], verbose=0).argmax(-1) == LABELS[unseen]).mean() > 0.6
    scanners = kc.models.predict_metadata(model, names["images"][unseen])["scanner"]
    assert (np.asarray(scanners) == names["scanners"][unseen]).mean() > 0.9


def fine_tune(names, printed):
    found = [result.label for result in kc.predict("parity.keras", IMAGES[1500:])]
    assert (found == np.take(["even", "odd"], LABELS[1500:] % 2)).mean() > 0.8


def notebook(names, printed):
    found = names["run"].model.predict(IMAGES[1500:], verbose=0).argmax(-1)
    assert (found == LABELS[1500:]).mean() > 0.7
    assert names["report"]["pooled"]["scores"]["accuracy"] == pytest.approx((found == LABELS[1500:]).mean())


def serve(names, printed):
    served = tf.saved_model.load("models/odd_or_even/1")
    found = served.signatures["serving_default"](tf.constant(IMAGES[:300]))
    np.testing.assert_allclose(found["probabilities"], names["model"](IMAGES[:300]), atol=1e-3)
    assert (found["label"].numpy() == np.take([b"even", b"odd"], LABELS[:300] % 2)).mean() > 0.7
    assert re.findall(r"(?m)^\d: (\w+) ", printed) == [label.decode() for label in found["label"].numpy()[:5]]
    assert "docker run" in printed


def tune(names, printed):
    trials = [trial for trial in names["tuner"].oracle.trials.values() if trial.status == "COMPLETED"]
    best = max(trials, key=lambda trial: trial.score)
    assert len({trial.hyperparameters["neighborhood"] for trial in trials}) >= 2
    assert best.score > 0.15  # Chance is 0.1.
    recipe = tomllib.loads(Path("best.toml").read_text(encoding="utf-8"))
    assert (recipe["model"].get("neighborhood") or 0) == best.hyperparameters["neighborhood"]


@pytest.mark.parametrize(
    "example", [pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem == "tune")) for path in EXAMPLES]
)
def test_the_example_gives_a_model_that_works(example, tmp_path, monkeypatch, capsys):
    """Each example is checked by the function above that has its name."""
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(example), run_name="__main__")
    globals()[example.stem](names, capsys.readouterr().out)
