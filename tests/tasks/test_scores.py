import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn import metrics

from keras_condnets.layers.described import Description, numbered
from keras_condnets.tasks import IGNORE, TASKS
from keras_condnets.tasks.detection import count_matches
from keras_condnets.tasks.task import stack

seeds, class_counts = st.integers(0, 999), st.integers(2, 5)


def make(name, classes, **fields):
    return TASKS[name](Description(name, numbered(classes), **fields))


def noisy_answers(seed, shape, classes):
    random = np.random.default_rng(seed)
    truth = random.permutation(np.arange(np.prod(shape)) % classes).reshape(shape)
    logits = np.round(1.5 * np.eye(classes)[truth] + random.normal(size=(*shape, classes)), 1) + np.arange(classes) / 99
    return truth, softmax(logits, axis=-1).astype("float32")


@given(seeds, class_counts)
def test_classification_agrees_with_scikit_learn(seed, classes):
    truth, probabilities = noisy_answers(seed, (60,), classes)
    task, answers = make("classification", classes), probabilities.argmax(-1)
    scores = task.scores(stack([task.example_stats(p, t, (1, 1)) for p, t in zip(probabilities, truth, strict=True)]))
    ranked = probabilities[:, 1] if classes == 2 else probabilities
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, answers))
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, answers))
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(truth, ranked, multi_class="ovr"))


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    stats = {"truth": np.array([1, 1, 1, 0, 0, 0]), "probabilities": np.array([[0.1, 0.9]] * 4 + [[0.7, 0.3]] * 2)}
    expected = 4 / 6 * abs(0.9 - 0.75) + 2 / 6 * abs(0.7 - 1)
    assert make("classification", 2).scores(stats)["calibration_error"] == pytest.approx(expected)


def test_auc_of_one_class_is_undefined():
    stats = {"truth": np.array([0, 0]), "probabilities": np.array([[0.8, 0.2], [0.4, 0.6]])}
    assert make("classification", 2).scores(stats)["auc"] is None


@given(seeds, class_counts)
def test_segmentation_agrees_with_scikit_learn_on_the_pixels_that_count(seed, classes):
    truth, probabilities = noisy_answers(seed, (3, 20, 17), classes)
    masks = np.where(np.random.default_rng(seed).random(truth.shape) < 0.2, IGNORE, truth).astype("uint8")
    task = make("segmentation", classes)
    scores = task.scores(stack([task.example_stats(p, m, m.shape) for p, m in zip(probabilities, masks, strict=True)]))
    truth, probabilities = truth[masks != IGNORE], probabilities[masks != IGNORE]
    oracles = {"dice": metrics.f1_score, "iou": metrics.jaccard_score, "recall": metrics.recall_score}
    for name, oracle in (oracles | {"precision": metrics.precision_score}).items():
        expected = oracle(truth, probabilities.argmax(-1), average="binary" if classes == 2 else "macro")
        assert scores[name] == pytest.approx(expected), name
    if classes == 2:
        assert scores["auc"] == pytest.approx(metrics.roc_auc_score(truth, probabilities[:, 1]), abs=1e-3)


def test_the_chosen_threshold_gives_the_best_dice():
    truth, probabilities = noisy_answers(0, (60, 60), 2)
    timid = probabilities[..., 1:] ** 3
    task = make("segmentation", 2)
    chosen = task.best_threshold(stack([task.example_stats(np.dstack([1 - timid, timid]), truth, truth.shape)]))
    dice = [metrics.f1_score(truth.ravel(), timid.ravel() >= t) for t in (chosen, *np.arange(0.05, 0.96, 0.05))]
    assert dice[0] >= max(dice) - 1e-9
    assert chosen < 0.3


@given(seeds, st.integers(0, 25), st.integers(0, 25))
def test_matches_are_as_many_as_the_hungarian_method_finds(seed, found, true):
    points = np.random.default_rng(seed).integers(0, 25, (found + true, 2))
    too_far = cdist(points[:found], points[found:]) > 4
    assert count_matches(points[:found], points[found:], 4) == (~too_far[linear_sum_assignment(too_far)]).sum()


@pytest.mark.parametrize("zoom", [1, 2])
def test_points_survive_encoding_and_decoding(zoom):
    points, size = np.array([[0, 0], [40, 7], [12, 30], [59, 39]]) * zoom, (40 * zoom, 60 * zoom)
    task = make("detection", 1, point_radius=3)
    heat = task.encode(points, size, (40, 60))
    np.testing.assert_allclose(task.decode(heat, size)[:, :2], points, atol=zoom - 1 + 1e-6)
    assert task.scores(stack([task.example_stats(heat, points[:3], size)])) == {
        "f_score": 6 / 7,
        "precision": 0.75,
        "recall": 1,
    }


def test_a_saturated_blob_is_one_point():
    heat = np.zeros((30, 30, 1), "float32")
    heat[5:20, 8:22] = 1
    assert len(make("detection", 1, point_radius=2).decode(heat, (30, 30))) == 1


@pytest.mark.parametrize(
    ("fields", "pixel_size", "expected"),
    [
        ({"image_size": 100}, None, (50, 100)),
        ({"pixel_size": 0.3}, 0.1, (100, 200)),
        ({"pixel_size": 0.3}, 0.299, (300, 600)),
        ({"pixel_size": 0.3}, float("nan"), (300, 600)),
        ({}, 0.1, (300, 600)),
    ],
)
def test_working_size(fields, pixel_size, expected):
    assert make("segmentation", 2, **fields).working_size((300, 600), pixel_size) == expected
