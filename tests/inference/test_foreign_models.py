"""A stock Keras model gets its right answer, or a message."""

from unittest.mock import Mock

import keras
import numpy as np
import pytest
from keras import layers

import keras_condnets as kc
from keras_condnets import runtime
from keras_condnets.inference.network import KerasNetwork
from tests.inference.stand_ins import blobs, visible


def stock(*body):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((None, None, 3)), layers.Rescaling(1 / 255), *body])


@pytest.mark.parametrize("activation", [None, "sigmoid"])
@pytest.mark.parametrize("dense", [False, True])
def test_scores_that_are_not_probabilities_are_refused(dense, activation, tmp_path):
    pooling = [] if dense else [layers.GlobalAveragePooling2D()]
    with pytest.raises(kc.InputError, match=r"^The model does not give probabilities"):
        kc.predict(stock(*pooling, layers.Dense(4, activation)), [blobs(20, 20)] * 2, tmp_path)
    assert visible(tmp_path) == []


def test_an_answer_larger_than_the_image_is_not_cropped_to_fit():
    with pytest.raises(kc.InputError, match="output has its input's size"):
        kc.predict(stock(layers.UpSampling2D(), layers.Softmax()), blobs(20, 20))


def test_an_image_too_small_for_the_model_is_an_input_error():
    model = stock(layers.Conv2D(2, 25), layers.GlobalAveragePooling2D(), layers.Softmax())
    with pytest.raises(kc.InputError, match="cannot take an image of 20 x 10"):
        kc.predict(model, blobs(10, 20))


def test_what_is_guessed_about_a_model_is_said(recwarn):
    kc.predict(stock(layers.Softmax()), blobs(9, 9))
    assert not [warning for warning in recwarn if "The model" in str(warning.message)]
    with pytest.warns(UserWarning, match="pixels in 0..255"):
        kc.predict(keras.Sequential([keras.Input((9, 9, 3)), layers.Softmax()]), blobs(9, 9))
    with pytest.warns(UserWarning, match="heat map of points"):
        kc.predict(stock(layers.Dense(1, "sigmoid")), blobs(9, 9))


def test_an_infinite_white_is_refused():
    with pytest.raises(kc.InputError, match="value_range"):
        kc.predict(stock(layers.Softmax()), blobs(9, 9), value_range=(0, np.inf))


def test_one_sigmoid_gives_a_mask_once_it_has_two_classes(tmp_path):
    model, image = stock(layers.Rescaling(2, -1), layers.Dense(1, "sigmoid")), blobs(20, 20)
    both = keras.ops.concatenate([1 - model.outputs[0], model.outputs[0]], axis=-1)
    keras.Model(model.inputs[0], both).save(tmp_path / "two.keras")
    expected = np.asarray(model(image[None]))[0, ..., 0] >= 0.5
    np.testing.assert_array_equal(kc.predict(tmp_path / "two.keras", image).mask, expected)


@pytest.mark.parametrize(("avx512", "onednn", "sent"), [(False, True, 2), (True, True, 1), (False, False, 1)])
def test_a_lone_image_is_doubled_only_where_that_is_faster_and_keeps_its_answer(monkeypatch, avx512, onednn, sent):
    monkeypatch.setattr(runtime, "_cpu_has", {"SSE2": True, "AVX512F": avx512}.get)
    monkeypatch.setattr(runtime, "_private", lambda *_: lambda: onednn)
    model, image = stock(layers.Conv2D(2, 3, padding="same"), layers.Softmax()), blobs(9, 9)[None].astype("float32")
    network = KerasNetwork(model)
    network.forward = Mock(wraps=network.forward)
    np.testing.assert_allclose(network(image), model(image).numpy(), atol=1e-6, strict=True)
    assert len(network.forward.call_args.args[0]) == sent
