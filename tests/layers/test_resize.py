import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from keras_condnets.layers import Resize
from keras_condnets.tasks.task import resample

sides = st.integers(1, 60)


@given(sides, sides, sides)
def test_gives_the_pixels_of_pillow_and_of_the_readers(height, width, size):
    image = np.random.default_rng(height).uniform(0, 255, (height, width)).astype("float32")
    expected = np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(Resize(size)(image[None, ..., None])[0, ..., 0], expected, atol=5e-3)
    np.testing.assert_allclose(resample(image[..., None], (size, size))[..., 0], expected, atol=5e-3)


@pytest.mark.parametrize("xla", [False, True])
def test_takes_sizes_known_only_at_run_time(xla):
    images, layer = np.random.default_rng(0).random((2, 31, 9, 3), "float32"), Resize(12)
    traced = tf.function(layer, input_signature=[tf.TensorSpec((None, None, None, 3))], jit_compile=xla)
    np.testing.assert_allclose(traced(images), layer(images), atol=1e-6)
