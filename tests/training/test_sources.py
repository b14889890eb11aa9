import tempfile

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import keras_condnets as kc
from tests.tuning.conftest import tiny  # noqa: F401

BRIEF = {"training.epochs": 1, "training.steps_per_epoch": 3, "data.hold_out": "d"}


@pytest.fixture
def arrays(tiny):  # noqa: F811
    return dict(np.load(tiny["data"]["source"]))


def stock(seed=0):
    keras.utils.set_random_seed(seed)
    body = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(4, 3, activation="relu"), keras.layers.Flatten()]
    return keras.Sequential([keras.Input((12, 12, 3)), *body, keras.layers.Dense(2, activation="softmax")])


def test_a_run_from_memory_is_known_by_content_and_leaves_the_model_alone(arrays, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    model, out, changes = stock(), tmp_path / "run", BRIEF | {"data.positive": "0"}
    run = kc.train(arrays, out, changes=changes | {"model.from": model}, verbose=False)
    assert all(map(np.array_equal, model.get_weights(), stock().get_weights(), strict=True))
    assert (list(run.card["scores"]), list(run.card["description"]["class_names"])) == (["d"], ["1", "0"])
    assert [path for path in scratch.iterdir() if not path.name.startswith("__autograph")] == []

    frame, written = pd.DataFrame(arrays | {"image": list(arrays["image"])}), (out / "model.keras").stat().st_mtime_ns
    kc.train(out / "recipe.toml", out, changes={"data.source": frame, "model.from": stock()})
    assert (out / "model.keras").stat().st_mtime_ns == written
    for data, start in ((frame.assign(label=1 - frame.label), stock()), (frame, stock(1))):
        with pytest.raises(kc.InputError, match="differs from this one"):
            kc.train(data, out, changes=changes | {"model.from": start})
    with pytest.raises(kc.InputError, match=r'passed from memory.*changes=\{"data.source": data\}'):
        kc.train(out / "recipe.toml", out)

    unseen = arrays["site"] == "d"
    expected = roc_auc_score(1 - arrays["label"][unseen], np.asarray(run.model(arrays["image"][unseen]))[:, 1])
    for data in (frame, kc.data.as_dataset(arrays), (arrays["image"], arrays["label"])):
        assert kc.evaluate(run, data, resamples=0, examples=0)["pooled"]["scores"]["auc"] == pytest.approx(expected)


def test_a_dataset_tells_the_model_how_it_was_read(arrays, tmp_path):
    dataset, changes = kc.data.as_dataset(arrays, kc.data.DataOptions(bands=[3, 2, 1])), BRIEF | {"model.from": stock()}
    assert kc.models.describe(kc.train(dataset, tmp_path / "a", changes=changes).model).bands == (3, 2, 1)
    with pytest.raises(kc.InputError, match=r"data\.where says how to read files"):
        kc.train(dataset, tmp_path / "b", changes=changes | {"data.where.site": "a"})


def test_a_model_that_could_not_be_loaded_again_is_refused_before_training(arrays, tmp_path):
    model = keras.Sequential([keras.Input((12, 12, 3)), keras.layers.Lambda(lambda x: x / 2), stock()])
    with pytest.raises(kc.InputError, match="can be saved and loaded"):
        kc.train(arrays, tmp_path / "run", changes={"model.from": model})


@pytest.mark.slow
def test_a_study_from_memory_ends_with_the_call_that_trains_its_choice(arrays, tmp_path):
    result = kc.tuning.compare(arrays, tmp_path / "study", seeds=1, changes=BRIEF | {"model.from": stock()})
    assert result.arms == ["plain", "nsl"]
    assert result.recommendation.endswith('changes={"data.source": data, "model.from": model})')
    board = kc.tuning.tune(arrays, tmp_path / "search", trials=1, changes=BRIEF | {"model.from": stock()})
    assert board.best.score == pytest.approx(result.runs[0].validation)
