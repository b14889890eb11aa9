import keras
import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.layers import ConditionalNormalization, NeighborhoodSimilarity
from keras_condnets.models import conditionalize, resize_similarity
from keras_condnets.models.graph import all_layers

IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("float32")


@pytest.mark.parametrize(
    "make",
    [
        lambda: kc.models.digit_net(neighborhood=3),
        lambda: kc.models.unet(2, widths=[4, 4], neighborhood=3, parallel=True),
        lambda: kc.models.cifar_net(2, widths=[4], neighborhood=3),
    ],
    ids=["with the centre", "beside a parallel stream", "flattened"],
)
def test_a_larger_neighborhood_computes_the_same_and_shrinks_back(make):
    model = make()
    larger = resize_similarity(model, 7)
    assert larger.get_layer("similarity").size == 7
    np.testing.assert_allclose(larger(IMAGES), model(IMAGES), atol=1e-5)
    assert all(map(np.array_equal, resize_similarity(larger, 3).get_weights(), model.get_weights(), strict=True))


def test_a_smaller_neighborhood_is_the_model_with_its_outer_offsets_at_zero():
    model = kc.models.digit_net(neighborhood=5)
    smaller, (kernel, bias) = resize_similarity(model, 3), model.get_layer("conv2").get_weights()
    model.get_layer("conv2").set_weights([kernel * np.pad(np.ones((3, 3)), 1).reshape(25, 1), bias])
    np.testing.assert_allclose(smaller(IMAGES), model(IMAGES), atol=1e-5)


def test_maps_that_cannot_be_followed_are_refused():
    layers = [NeighborhoodSimilarity(3), keras.layers.Permute((3, 1, 2)), keras.layers.Dense(2)]
    with pytest.raises(kc.InputError, match=r"go through .*Permute"):
        resize_similarity(keras.Sequential([keras.Input((8, 8, 3)), *layers]), 5)


def test_cbn_becomes_the_cgn_that_has_its_modulation():
    plain, sites = kc.models.unet(2, widths=[4, 4]), {"site": ["a", "b"]}
    cbn, expected = conditionalize(plain, sites), conditionalize(plain, sites, kind="group")
    random = np.random.default_rng(0)
    for layer in cbn.layers:
        layer.set_weights([random.uniform(0.1, 0.5, x.shape) * random.choice([-1, 1], x.shape) for x in layer.weights])
        if layer.weights:
            kept = [x.numpy() for x in layer.weights if not x.name.startswith("moving")]
            expected.get_layer(layer.name).set_weights(kept)
    cgn = conditionalize(cbn, sites, kind="group")
    assert {layer.kind for layer in all_layers(cgn) if isinstance(layer, ConditionalNormalization)} == {"group"}
    np.testing.assert_allclose(cgn(IMAGES), expected(IMAGES), atol=1e-5)
    assert kc.models.describe(cgn).halo == kc.models.describe(expected).halo
