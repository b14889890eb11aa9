import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from sklearn import metrics

from keras_condnets.layers.described import Description, numbered
from keras_condnets.tasks import IGNORE, Classification, Detection, Segmentation

random = np.random.default_rng(0)
SEGMENTATION = Segmentation(Description("segmentation", numbered(3)))
EQUAL = np.ones(3, "float32")


def test_cross_entropy_weighs_classes_as_scikit_learn_does():
    truth, probabilities = random.integers(3, size=20), softmax(random.normal(size=(20, 3)), -1).astype("float32")
    weights = np.array([1, 2, 5], "float32")
    loss = Classification(Description("classification", numbered(3))).loss("", truth, probabilities, weights)
    assert float(loss) == pytest.approx(metrics.log_loss(truth, probabilities, sample_weight=weights[truth]), 1e-5)


@pytest.mark.parametrize(("name", "oracle"), [("dice", metrics.f1_score), ("jaccard", metrics.jaccard_score)])
def test_overlap_losses_are_one_minus_the_score_for_hard_answers(name, oracle):
    truth, answers = random.integers(3, size=(2, 2, 100, 100))
    loss = SEGMENTATION.loss(name, tf.constant(truth[..., None], "float32"), np.eye(3, dtype="float32")[answers], EQUAL)
    assert float(loss) == pytest.approx(1 - oracle(truth.ravel(), answers.ravel(), average="macro"), abs=1e-3)


@pytest.mark.parametrize(
    ("task", "name", "activation"),
    [
        *((SEGMENTATION, name, keras.ops.softmax) for name in Segmentation.losses),
        (Detection(Description("detection", numbered(1))), "cross_entropy", keras.ops.sigmoid),
    ],
)
def test_ignored_pixels_get_no_gradient_and_all_others_do(task, name, activation):
    targets = random.choice([0, 1, IGNORE], (2, 6, 6, 1)).astype("float32")
    logits = tf.Variable(random.normal(size=(2, 6, 6, task.classes)), dtype="float32")
    with tf.GradientTape() as tape:
        loss = task.loss(name, tf.constant(targets), activation(logits), EQUAL)
    np.testing.assert_array_equal(tape.gradient(loss, logits).numpy().any(-1), targets[..., 0] != IGNORE)
    assert float(task.loss(name, tf.fill(targets.shape, float(IGNORE)), activation(logits), EQUAL)) == 0
