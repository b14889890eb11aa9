import numpy as np
import pytest
import tensorflow as tf

from keras_condnets.layers import GradientReversal


@pytest.mark.parametrize(("arguments", "factor"), [({}, -0.5), ({"strength": 2.0}, -2)])
def test_values_pass_and_gradients_turn_round(arguments, factor):
    x = tf.Variable([0.1, -3e7, 7.0])
    with tf.GradientTape() as tape:
        y = GradientReversal(0.5)(tf.identity(x), **arguments)
        loss = y * [1, 2, 3]
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(tape.gradient(loss, x), np.multiply([1, 2, 3], factor))
