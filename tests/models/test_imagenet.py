import numpy as np
import pytest
import skimage.data

import keras_condnets as kc

pytestmark = pytest.mark.huggingface
TIMM = "timm/resnet18.a1_in1k"


@pytest.mark.parametrize(("depth", "weights"), [(18, "imagenet"), (18, TIMM), (50, "imagenet")])
def test_the_resnets_name_real_photographs(depth, weights):
    model = kc.models.resnet(depth=depth, weights=weights)
    names = kc.models.describe(model).class_names
    assert "cat" in names[np.argmax(model(skimage.data.chelsea()[None]))]
    assert names[np.argmax(model(skimage.data.coffee()[None]))] == "espresso"


def test_methods_and_new_bands_leave_the_pretrained_prediction_as_it_was():
    photo = skimage.data.coffee()[None]
    plain = kc.models.resnet(weights=TIMM)
    both = kc.models.resnet(weights=TIMM, channels=4, neighborhood=5, metadata={"site": [1, 2]})
    np.testing.assert_allclose(both(np.concatenate([photo, photo[..., :1]], -1)), plain(photo), atol=1e-5)


def test_a_unet_starts_from_the_same_encoder():
    unet = kc.models.unet(widths=(4, 4, 4), encoder="resnet18", weights=TIMM)
    resnet = kc.models.resnet(2, weights=TIMM, stages=2)
    for name in ("conv1", "layer2_0_downsample_1", "layer2_1_conv2"):
        np.testing.assert_array_equal(unet.get_layer(name).weights[-1], resnet.get_layer(name).weights[-1])
