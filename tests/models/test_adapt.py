import keras
import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.models import adapt, describe, redescribe
from keras_condnets.models.description import add_seen_images, seen_images
from keras_condnets.models.graph import with_policy

IMAGES = np.random.default_rng(0).uniform(0, 255, (4, 28, 28, 3)).astype("float32")


@pytest.fixture(scope="module")
def model():
    model = kc.models.digit_net(neighborhood=3, parallel=True)
    redescribe(model, class_names=list("abcdefghij"), threshold=0.3, pixel_size=0.5)
    return model


def test_the_digit_network_has_the_weights_of_its_twin():
    shapes = [[w.shape for w in kc.models.digit_net(neighborhood=size).weights] for size in (11, None)]
    assert shapes[0] == shapes[1]


def test_grey_input_gives_what_three_equal_channels_gave(model):
    grey = IMAGES[..., :1]
    np.testing.assert_allclose(adapt(model, channels=1)(grey), model(grey.repeat(3, -1)), atol=1e-5)


def test_new_bands_start_with_no_effect(model):
    five_bands = np.concatenate([IMAGES, 255 - IMAGES[..., :2]], -1)
    np.testing.assert_allclose(adapt(model, channels=5)(five_bands), model(IMAGES), atol=1e-5)
    assert describe(adapt(model, channels=5)) == describe(model)


def test_a_new_head_keeps_the_body_and_resets_what_belonged_to_the_old_one(model):
    adapted = adapt(model, num_classes=3)
    assert adapted(IMAGES).shape == (4, 3)
    assert describe(adapted) == kc.layers.Description("classification", ("0", "1", "2"), input_size=28)
    for kept, original in zip(adapted.get_weights()[:-2], model.get_weights()[:-2], strict=True):
        np.testing.assert_array_equal(kept, original)
    assert describe(adapt(model, class_names=["no", "yes"], threshold=0.8)).threshold == 0.8
    assert describe(model).class_names[0] == "a"


def test_the_description_survives_saving(model, tmp_path):
    model.save(tmp_path / "model.keras")
    assert describe(keras.saving.load_model(tmp_path / "model.keras")) == describe(model)


def test_a_head_added_by_hand_does_not_inherit_class_names(model):
    other = keras.Model(model.input, keras.layers.Dense(2, activation="softmax")(model.get_layer("dense2").output))
    assert describe(other).class_names == ("0", "1")


def test_any_keras_model_can_be_given_names():
    layers = [keras.layers.Conv2D(4, 3), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2, "softmax")]
    foreign = keras.Sequential([keras.Input((28, 28, 3)), *layers])
    named = adapt(foreign, class_names=["no", "yes"])
    assert describe(named).class_names == ("no", "yes")
    np.testing.assert_allclose(named(IMAGES), foreign(IMAGES), atol=1e-6)


@pytest.mark.parametrize(
    "arguments",
    [{"num_classes": 1}, {"num_classes": 3, "class_names": ["a", "b"]}, {"class_names": ["a", "a"]}, {"channels": 0}],
)
def test_impossible_requests_name_the_argument(model, arguments):
    with pytest.raises(kc.InputError, match=next(iter(arguments))):
        adapt(model, **arguments)


def test_known_names_keep_their_part_of_the_head(model):
    kept = np.asarray(model(IMAGES))[:, [7, 2]]
    np.testing.assert_allclose(
        adapt(model, class_names=["h", "c"])(IMAGES), kept / kept.sum(1, keepdims=True), atol=1e-5
    )


def test_the_digests_of_the_training_images_survive_every_copy(tmp_path):
    model, digests = kc.models.unet(widths=(4, 4)), [3, 2**64 - 1]
    add_seen_images(model, digests)
    image = keras.Input((None, None, 3))
    model = adapt(keras.Model(image, model(image)), num_classes=3, channels=1)
    model = kc.models.conditionalize(kc.models.insert_similarity(model, size=3), {"site": ["a", "b"]})
    kc.training.with_metadata(with_policy(model, "mixed_bfloat16")).save(tmp_path / "model.keras")
    assert seen_images(kc.zoo.load(tmp_path / "model.keras")).tolist() == digests
