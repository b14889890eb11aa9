import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import keras_condnets as kc
from keras_condnets.evaluation.scoring import intervals, resampling_units
from keras_condnets.evaluation.views import view_of
from keras_condnets.tasks.task import rows_of, stack


def view(task, classes):
    return view_of(kc.tasks.TASKS[task](kc.layers.Description(task, tuple(map(str, range(classes))), threshold=0.4)))


def accuracy_interval(correct, units, seed=0):
    stats = {"truth": correct.astype(int), "probabilities": np.tile([0.1, 0.9], (len(correct), 1))}
    return intervals(view("classification", 2).scorer(stats), units, 1000, seed).get("accuracy")


@given(st.sampled_from(["classification", "segmentation"]), st.integers(2, 5), st.integers(0, 999))
def test_a_weighted_score_equals_the_score_of_the_repeated_rows(task, classes, seed):
    random, seen = np.random.default_rng(seed), view(task, classes)
    shape = (3, 4) if seen.task.dense else ()
    votes = random.integers(1, 5, (12, *shape, classes))  # Few distinct scores, so that there are ties.
    outputs, targets = votes / votes.sum(-1, keepdims=True), random.integers(classes, size=(12, *shape))
    stats = stack(
        [seen.task.example_stats(x.astype("float32"), y, (3, 4)) for x, y in zip(outputs, targets, strict=True)]
    )
    rows = random.integers(12, size=12)
    (found,) = seen.scorer(stats)(np.bincount(rows, minlength=12)[None].astype(float))
    assert found == pytest.approx(seen.task.scores(rows_of(stats, rows)))


def test_the_interval_of_independent_images_is_the_binomial_one():
    expected = np.array(stats.binom.interval(0.95, 400, 0.7)) / 400
    assert accuracy_interval(np.arange(400) < 280, np.arange(400)) == pytest.approx(expected, abs=0.008)


def test_repeating_each_patients_image_does_not_narrow_the_interval():
    correct, patients = np.arange(30) < 20, np.arange(30)
    assert accuracy_interval(correct.repeat(20), patients.repeat(20)) == accuracy_interval(correct, patients)


def test_a_handful_of_groups_gives_no_interval():
    assert accuracy_interval(np.arange(400) < 280, np.arange(400) % 4) is None


def test_groups_and_copies_are_drawn_together_and_other_images_alone():
    images = np.random.default_rng(0).integers(255, size=(5, 4, 4), dtype="uint8")[[0, 1, 2, 2, 3, 4]]
    arrays = {"image": images, "label": [0, 1] * 3, "group": ["p", "p", "", "", "", ""]}
    units, _ = resampling_units(kc.data.from_arrays("made", arrays))
    assert units.tolist() == [0, 0, 1, 1, 2, 3]
