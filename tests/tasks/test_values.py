"""Regression, multi-label classification, and a classifier that ends in one sigmoid."""

import csv

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image
from sklearn import metrics

import keras_condnets as kc
from keras_condnets.data import DataOptions
from keras_condnets.layers import Description

RANDOM = np.random.default_rng(0)
LEVELS = RANDOM.uniform(20, 235, (80, 3))
IMAGES = RANDOM.normal(LEVELS[:, None, None], 5, (80, 8, 8, 3)).clip(0, 255).astype("uint8")
STEPS = {"training.epochs": 1, "training.steps_per_epoch": 100, "training.learning_rate": 0.1}


def stock(units=2, activation="softmax"):
    keras.utils.set_random_seed(0)
    body = [layers.Rescaling(1 / 64, -2), layers.GlobalAveragePooling2D(), layers.Dense(units, activation)]
    return keras.Sequential([keras.Input((8, 8, 3)), *body])


def table_in(folder):
    return list(csv.DictReader((folder / "predictions.csv").read_text().splitlines()))


def test_regression_scores_are_scikit_learns():
    truth, output = LEVELS[:, :2], RANDOM.normal(LEVELS[:, :2], 30)
    task = kc.tasks.Regression(Description("regression", ("a", "b")))
    assert task.scores({"truth": truth, "output": output}) == pytest.approx(
        {
            "r2": metrics.r2_score(truth, output),
            "correlation": np.mean([np.corrcoef(truth[:, i], output[:, i])[0, 1] for i in range(2)]),
            "mae": metrics.mean_absolute_error(truth, output),
            "rmse": metrics.root_mean_squared_error(truth, output),
        }
    )
    assert task.scores({"truth": truth * 0 + 0.1, "output": output})["r2"] is None


def test_multilabel_scores_are_scikit_learns():
    truth = LEVELS > 170
    output = RANDOM.normal(LEVELS / 300, 0.2).clip(0, 1).round(1)
    task = kc.tasks.MultiLabel(Description("multilabel", ("a", "b", "c")))
    assert task.scores({"truth": truth * 1.0, "output": output}) == pytest.approx(
        {
            "auc": metrics.roc_auc_score(truth, output),
            "average_precision": metrics.average_precision_score(truth, output),
            "f_score": metrics.f1_score(truth, output >= 0.5, average="macro"),
            "accuracy": metrics.accuracy_score(truth, output >= 0.5),
        }
    )


def test_a_regression_learns_in_the_unit_of_its_labels(tmp_path):
    data = IMAGES, 5e4 + 30 * LEVELS[:, 0]
    changes = {"data.task": "regression", "model.from": stock()} | STEPS
    run = kc.train(data, tmp_path / "run", changes=changes, verbose=False)
    assert run.card["validation"]["r2"] > 0.99
    results = kc.predict(run, IMAGES, tmp_path / "out")
    found = [float(row["value"]) for row in table_in(tmp_path / "out")]
    assert found == pytest.approx([result.values[0] for result in results])
    error = kc.evaluate(run, data, tmp_path / "report", split="all", resamples=10)["pooled"]["scores"]["mae"]
    assert error == pytest.approx(np.abs(found - data[1]).mean(), rel=1e-3)
    assert f">{error:.4g}<" in (tmp_path / "report/report.html").read_text(encoding="utf-8")
    task, again = kc.tasks.task_of(run.model), kc.models.adapt(run.model)
    assert task.prepared(again, [([value], (8, 8)) for value in data[1]]) is again
    other = task.prepared(again, [([value], (8, 8)) for value in (0.1, 0.3)])
    assert np.asarray(other(IMAGES[:2])) == pytest.approx(0.2)


def test_a_multilabel_model_names_every_class_that_it_sees(tmp_path):
    names, truth = np.array(["red", "green", "blue"]), LEVELS > 128
    changes = {"data.task": "multilabel", "data.classes": names.tolist(), "model.from": stock()} | STEPS
    run = kc.train((IMAGES, truth), tmp_path / "run", changes=changes | {"training.consistency": 0.1}, verbose=False)
    kc.predict(run, IMAGES, tmp_path / "out")
    rows = table_in(tmp_path / "out")
    assert list(rows[0]) == ["path", "label", *names]
    right = np.mean([row["label"] == ";".join(names[wanted]) for row, wanted in zip(rows, truth, strict=True)])
    assert kc.evaluate(run, (IMAGES, truth), split="all", resamples=5)["pooled"]["scores"]["accuracy"] == right > 0.8


@pytest.mark.parametrize(
    ("task", "classes", "lines", "expected"),
    [
        ("multilabel", None, ["label", "road; water", "", "Water|road", "water"], [[1, 1], [0, 0], [1, 1], [0, 1]]),
        ("multilabel", ["Road", "Open water"], ["Road,Open water", "1,1", "0,0.0", "0,1"], [[1, 1], [0, 0], [0, 1]]),
        ("regression", None, ["label", "1.5", "\N{MINUS SIGN}2", "3e2"], [[1.5], [-2], [300]]),
        ("regression", ["age", "mass"], ["mass,age", "1.5,3", "2,4"], [[3, 1.5], [4, 2]]),
        ("regression", None, ["label", '"1,5"', '"0,125"'], [[1.5], [0.125]]),
        ("regression", None, ["label", "1.5", '"1,250"'], "comma is unclear"),
        ("regression", None, ["label", "1.5", "", "2"], "row 3"),
        ("regression", None, ["label", "1.5", "tall", "nan"], "2 problems"),
        ("multilabel", None, ["label", '"a, b"', "['b']", "[]"], [[1, 1], [0, 1], [0, 0]]),
        ("multilabel", None, ["label", "haze road", "haze"], "between them"),
        ("multilabel", ["a", "b"], ["label", "a", "a;c"], "'c' is none of the classes"),
        ("multilabel", ["a", "b"], ["a,b", "1,-1"], "a 0 or a 1"),
    ],
)
def test_labels_are_read_from_one_column_or_from_one_for_each(tmp_path, task, classes, lines, expected):
    for i in range(len(lines)):
        Image.fromarray(IMAGES[i]).save(tmp_path / f"{i}.png")
    rows = [f"{f'{i}.png' if i else 'image'},{line}" for i, line in enumerate(lines)]
    (tmp_path / "m.csv").write_text("\n".join(rows), encoding="utf-8")
    if isinstance(expected, str):
        with pytest.raises(kc.InputError, match=expected):
            kc.data.load(tmp_path / "m.csv", DataOptions(task=task, classes=classes))
    else:
        dataset = kc.data.load(tmp_path / "m.csv", DataOptions(task=task, classes=classes))
        assert [dataset.target(i).tolist() for i in range(len(dataset))] == expected


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_the_columns_of_an_array_keep_their_names_in_a_models_order(task):
    rows, options = np.array([[1, 0, 0], [1, 1, 0]]), DataOptions(task=task, classes=["2", "0", "1"])
    dataset = kc.data.as_dataset((IMAGES[:2], rows), options, class_names=["0", "1", "2"])
    assert [dataset.target(i).tolist() for i in range(2)] == [[0, 0, 1], [1, 0, 1]]
    assert len(kc.data.as_dataset((IMAGES[:2], rows), DataOptions(task=task)).class_names) == 3


def test_one_sigmoid_is_the_second_of_two_classes(tmp_path):
    model = stock(1, "sigmoid")
    expected = np.asarray(model(IMAGES))[:, 0]
    assert [result.probabilities[1] for result in kc.predict(model, IMAGES)] == pytest.approx(expected, abs=1e-6)
    report = kc.evaluate(model, (IMAGES, (LEVELS[:, 0] > 128) * 1), resamples=0)
    assert report["pooled"]["scores"]["auc"] == pytest.approx(metrics.roc_auc_score(LEVELS[:, 0] > 128, expected))
    named = kc.models.adapt(model, class_names=["no", "yes"])
    np.testing.assert_allclose(named(IMAGES), np.column_stack([1 - expected, expected]), atol=1e-6)
    np.testing.assert_allclose(np.sum(kc.models.adapt(model, num_classes=3)(IMAGES), axis=1), 1, atol=1e-6)
    with pytest.raises(kc.InputError, match='task="regression"'):
        kc.predict(stock(1, None), IMAGES)


@pytest.mark.parametrize(("task", "units", "activation"), [("regression", 1, None), ("multilabel", 3, "sigmoid")])
def test_a_users_model_keeps_its_head_when_it_is_told_its_task(task, units, activation):
    model = stock(units, activation)
    results = kc.predict(kc.models.adapt(model, task=task), IMAGES[:4])
    np.testing.assert_allclose([result.values for result in results], model(IMAGES[:4]), atol=1e-6)
