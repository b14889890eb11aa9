"""Run by `make test-jax`."""

import keras
import numpy as np
import pytest

from keras_condnets import models
from keras_condnets.layers import NeighborhoodSimilarity
from tests.ops.similarity_oracle import similarity

pytestmark = pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs KERAS_BACKEND=jax")


@pytest.mark.parametrize(
    ("shape", "size", "window"), [((2, 6, 7, 8), 5, None), ((2, 13, 11, 4), 3, 5), ((2, 13, 11, 9), 5, None)]
)
def test_similarity_and_its_gradient_follow_the_definition(shape, size, window):
    import jax

    x, step = np.random.default_rng(0).normal(size=(2, *shape)).astype("float32").astype("float64")
    layer = NeighborhoodSimilarity(size, centering_window=window)
    y, gradient = jax.jit(lambda x: (layer(x), jax.grad(lambda x: (layer(x) ** 3).sum())(x)))(x)
    behind, here, ahead = (similarity(x + t * step, size, centering_window=window) for t in (-1e-6, 0, 1e-6))
    np.testing.assert_allclose(y, here, atol=1e-5)
    np.testing.assert_allclose(np.vdot(gradient, step), (ahead**3 - behind**3).sum() / 2e-6, rtol=1e-3)


def test_a_model_notes_the_range_that_it_is_fitted_on(tmp_path):
    model = models.digit_net(2, channels=1)
    models.freeze(model)
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(np.random.default_rng(0).random((4, 28, 28, 1)), np.arange(4) % 2, batch_size=2, verbose=0)
    model.save(tmp_path / "model.keras")
    assert models.describe(keras.saving.load_model(tmp_path / "model.keras")).input_range == (0, 1)
