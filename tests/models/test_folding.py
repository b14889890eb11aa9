import keras
import numpy as np
import pytest
from keras import layers

from keras_condnets.inference.network import KerasNetwork


def randomize(model, seed):
    random = np.random.default_rng(seed)
    for weight in model.weights:
        weight.assign(
            random.uniform(0.1, 0.5, weight.shape) if weight.ndim == 1 else random.normal(0, 0.3, weight.shape)
        )


@pytest.mark.parametrize("affine", [True, False])
def test_prediction_folds_what_it_can_and_follows_the_weights(affine):
    def norm():
        return layers.BatchNormalization(center=affine, scale=affine)

    image = keras.Input((12, 12, 3))
    shared = layers.Conv2D(4, 3, dilation_rate=2, padding="same", use_bias=affine)(layers.Rescaling(1 / 64)(image))
    nested = keras.Sequential([keras.Input((12, 12, 4)), layers.Conv2D(4, 3, 2), norm(), layers.ReLU()])
    x = norm()(layers.Conv2D(4, 1, activation="tanh")(nested(norm()(shared) + shared)))
    model = keras.Model(image, layers.Dense(3, "softmax")(layers.GlobalMaxPooling2D()(x)))
    network, images = KerasNetwork(model), np.random.default_rng(0).uniform(0, 255, (4, 12, 12, 3)).astype("float32")
    for seed in (0, 1):
        randomize(model, seed)
        np.testing.assert_allclose(network(images), model(images), atol=1e-5)
    products = [op.outputs[0].shape for op in network.forward.graph.get_operations() if op.type == "Mul"]
    assert [shape[1:] for shape in products if shape.rank == 4 and shape[0] is None and shape[3] == 4] == [(5, 5, 4)]
