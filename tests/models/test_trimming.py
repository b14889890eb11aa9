import keras
import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.models.trimming import trimmed

MODELS = {
    "plain": {"widths": (4, 4, 4, 4)},
    "detector": {"num_classes": 1, "widths": (4, 4, 4), "neighborhood": 3},
    "conditional": {"widths": (4, 4, 4), "encoder": "resnet18", "metadata": {"site": ["a", "b"]}},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_trimmed_model_is_right_inside_the_margins_and_spares_the_rest(name):
    model, random = kc.models.unet(**MODELS[name]), np.random.default_rng(0)
    for weight in model.weights:
        if weight.name == "scale_kernel":
            weight.assign(random.normal(0, 0.3, weight.shape))
    images = random.uniform(0, 255, (2, 16 * 7 - 5, 16 * 6, 3)).astype("float32")
    expected, sparing = np.asarray(model(images)), trimmed(model)
    for margins in ([[0, 0], [0, 0]], [[4, 1], [0, 4]], [[1, 4], [4, 0]]):
        found, ((top, bottom), (left, right)) = np.asarray(sparing([images, np.int32(margins)])[0]), margins
        kept = np.s_[:, 16 * top : 16 * (7 - bottom), 16 * left : 16 * (6 - right)]
        assert found.shape == expected.shape
        np.testing.assert_allclose(found[kept], expected[kept], atol=1e-5)
    np.testing.assert_allclose(found[:, :, :16], 0.5, atol=1e-6)  # Of logits that were not computed.


def test_a_model_whose_maps_cannot_be_followed_is_left_whole():
    inner = kc.models.unet(widths=(4, 4))
    pad, image = inner.get_layer("pad").output, inner.input
    beside = keras.layers.Add()([pad, keras.layers.Rescaling(2)(image)])
    assert trimmed(keras.Model(image, kc.layers.CropLike()([beside, image]))) is None
    assert trimmed(keras.Sequential([keras.Input((None, None, 3)), inner])) is None
    assert trimmed(kc.models.unet(widths=(4, 4), normalization="group", windowed=False)) is None
