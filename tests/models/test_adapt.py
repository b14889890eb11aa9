import keras
import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.layers.described import OUTPUT_RANKS
from keras_condnets.layers.sensor import Sensor
from keras_condnets.models import adapt, describe, redescribe
from keras_condnets.models.adapt import HEADS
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
    [
        {"num_classes": 3, "class_names": ["a", "b"]},
        *({"num_classes": value} for value in (1, "3", 2.5, True, 10**9)),
        *({"class_names": value} for value in (["a", "a"], "ab", 3, range(10**12))),
        *({"channels": value} for value in (0, "1", 10**9)),
        *({"threshold": value} for value in ("x", None, float("nan"))),
        *({"image_size": value} for value in (10**9, "big", (64, 64), 0.5)),
        *({"value_range": value} for value in (5, (9, 1), (0, "1"), (0, 1, 2))),
        *({key: "x"} for key in ("pixel_size", "bands", "sensors", "crop", "task", "frozen_statistics")),
    ],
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


def test_a_head_that_is_kept_keeps_what_belongs_to_it(model):
    assert describe(adapt(model, num_classes=10)) == describe(model)
    renamed = describe(adapt(model, class_names=list("ABCDEFGHIJ")))
    assert (renamed.class_names[0], renamed.threshold, renamed.pixel_size) == ("A", 0.3, 0.5)
    pair = adapt(model, class_names=["a", "b"], threshold=0.25, crop=20)
    swapped = describe(adapt(pair, class_names=["b", "a"]))
    assert (swapped.threshold, swapped.pixel_size, swapped.crop) == (0.75, 0.5, 20)
    assert describe(adapt(pair, num_classes=3)).crop is None


def test_other_bands_come_from_another_sensor(model):
    sensors = (Sensor(0, 4095, False, 1023),)
    model = adapt(model, bands=[4, 3, 2], sensors=sensors)
    found = [describe(adapt(model, channels=channels)) for channels in (3, 1, 5)]
    assert [(x.bands, x.sensors) for x in found] == [((4, 3, 2), sensors), (None, sensors), (None, ())]


def test_a_carried_task_is_trusted_while_the_output_fits_it(model, monkeypatch):
    monkeypatch.setitem(OUTPUT_RANKS, "tagging", 2)
    monkeypatch.setitem(HEADS, "tagging", HEADS["classification"])
    assert describe(adapt(model, task="tagging")).task == "tagging"
    dense = kc.models.unet(widths=(2, 2))
    assert describe(keras.Model(dense.input, keras.layers.GlobalMaxPooling2D()(dense.output))).task == "classification"
    with pytest.raises(kc.InputError, match="does not fit the task"):
        redescribe(dense, task="classification")


def test_numpy_values_can_be_saved(model, tmp_path):
    given = {"image_size": np.int64(40), "threshold": np.float32(0.25), "bands": np.arange(1, 4)}
    adapt(model, num_classes=np.int64(3), channels=np.int8(3), **given).save(tmp_path / "model.keras")
    assert describe(kc.zoo.load(tmp_path / "model.keras")).bands == (1, 2, 3)
