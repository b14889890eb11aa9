import numpy as np
import pytest

import keras_condnets as kc


@pytest.mark.parametrize("size", [(32, 48), (5, 37)])
def test_a_detector_sees_a_black_frame_except_in_training(size):
    model = kc.models.unet(1, widths=(4, 4), normalization=None, neighborhood=3)
    images = np.random.default_rng(0).uniform(0, 255, (2, *size, 3)).astype("float32")
    framed = np.pad(images, [(0, 0), (16, 16), (16, 16), (0, 0)])
    np.testing.assert_allclose(model(images), model(framed, training=True)[:, 16:-16, 16:-16], atol=1e-5)
    assert model(images, training=True).shape == (2, *size, 1)
    assert np.abs(model(images, training=True) - model(images)).max() > 1e-3
