"""After stock `fit`, whatever else runs a model must give it what `model.predict` is given."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_condnets as kc
from keras_condnets.inference.network import KerasNetwork
from keras_condnets.models import adapt, describe, redescribe
from keras_condnets.models.adapt import taking_pixels
from keras_condnets.models.blocks import classifier_head, classifier_input, standardize
from keras_condnets.models.description import carry

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 12, 1)).astype("float32")
LABELS = np.arange(8) % 2
SCALINGS = {
    "0..255": lambda x: x,
    "0..1": lambda x: x / 255,
    "-1..1": lambda x: x / 127.5 - 1,
    "standardised": lambda x: (x - 33) / 78,
    "centred": lambda x: x - 110,
    "12 bits": lambda x: np.rint(x * 4095 / 255),
    "16 bits": lambda x: x * 257,
}


def classifier():
    image, x = classifier_input(2, 1, 12)
    x = keras.layers.BatchNormalization(momentum=0)(standardize(x))
    return keras.Model(image, classifier_head(keras.layers.Flatten()(x), 2))


def fitted(model, images, **options):
    model.compile("sgd", "sparse_categorical_crossentropy", **options)
    model.fit(images, np.resize(LABELS, len(images)), batch_size=4, shuffle=False, verbose=0)
    return model


def shown(model, *batches):
    """A training pass on each batch, which is all that the note needs of `fit`."""
    for batch in batches:
        model(np.float32(batch), training=True)
    return describe(model)


@pytest.mark.parametrize("name", SCALINGS)
def test_8_bit_pixels_reach_the_model_as_the_fitted_ones_did(name, tmp_path):
    images = SCALINGS[name](PIXELS)
    model = fitted(classifier(), images)
    model.save(tmp_path / "model.keras")
    loaded = kc.zoo.load(tmp_path / "model.keras")
    assert describe(loaded) == describe(model)
    found = [result.probabilities for result in kc.predict(loaded, np.uint8(PIXELS))]
    np.testing.assert_allclose(found, model(images), atol=1e-3)
    np.testing.assert_allclose(taking_pixels(loaded)(PIXELS), model(images), atol=1e-3)


@pytest.mark.parametrize("name", SCALINGS)
def test_arrays_like_the_fitted_ones_reach_the_model_unchanged(name):
    images = SCALINGS[name](PIXELS)
    model = fitted(classifier(), images)
    dimmer = SCALINGS[name](100 + PIXELS // 4)
    found = [result.probabilities for result in kc.predict(model, np.float32([*images, *dimmer]))]
    np.testing.assert_allclose(found, model(np.concatenate([images, dimmer])), atol=1e-3)


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([PIXELS, PIXELS // 200], None),
        ([PIXELS // 200, PIXELS], None),
        ([PIXELS, PIXELS / 300], None),
        ([0 * PIXELS], None),
        ([1.1 * PIXELS - 10], None),
        ([PIXELS / 230 - 0.05], (0, 1)),
        ([PIXELS / 255, *20 * [0 * PIXELS]], (0, 1)),
        ([PIXELS / 255, np.nan * PIXELS], (0, 1)),
        ([PIXELS / 200 - 0.9], (-1, 1)),
        ([15 * PIXELS, PIXELS // 2], (0, 4095)),
        ([np.where(np.arange(144).reshape(12, 12, 1) == 30, 65535, 15 * PIXELS)], (0, 4095)),
        ([*3 * [PIXELS], *6 * [PIXELS / 255]], (0, 1)),
    ],
)
def test_dark_batches_noise_and_hot_pixels_do_not_mislead_the_note(batches, expected):
    assert shown(classifier(), *batches).input_range == expected


def test_only_training_is_noted_and_the_note_is_no_weight():
    model = classifier()
    before, count = describe(model), len(model.variables)
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.evaluate(PIXELS / 255, LABELS, verbose=0)
    assert describe(model) == before
    model.train_on_batch(PIXELS / 255, LABELS)
    assert describe(model).input_range == (0, 1)
    assert len(model.variables) == len(model.weights) == count == 6
    assert not [op for op in KerasNetwork(model).forward.graph.get_operations() if "Assign" in op.type]


def test_the_note_is_taken_frozen_under_xla_and_in_half_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = classifier()
    kc.models.freeze(model)
    assert describe(fitted(model, PIXELS - 1000, jit_compile=True)).input_range == (-1000, -745)


def test_the_note_is_taken_from_a_pipeline_through_with_metadata():
    model = kc.models.conditionalize(classifier(), {"site": ["a", "b"]})
    trainer = kc.training.with_metadata(model)
    trainer.compile("sgd", "sparse_categorical_crossentropy")
    rows = tf.data.Dataset.from_tensor_slices((PIXELS / 255, (LABELS, {"site": 4 * ["a", "b"]})))
    trainer.fit(rows.batch(3), verbose=0, shuffle=False)
    assert describe(model).input_range == (0, 1)


def test_every_replica_counts():
    program = """
import numpy as np, tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], 2 * [tf.config.LogicalDeviceConfiguration()])
from tests.models.test_fine_tuning import PIXELS, classifier, describe, fitted
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = fitted(classifier(), np.concatenate([PIXELS[:2], 15 * PIXELS[:2], PIXELS[:1]]))
print(describe(model).input_range)
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "(0.0, 4095.0)", done.stderr[-2000:]


def test_the_note_travels_with_copies_and_with_a_weights_file(tmp_path):
    model, fresh = classifier(), classifier()
    shown(model, PIXELS / 255)
    model.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    copy = adapt(fresh, num_classes=3)
    assert describe(copy).input_range == (0, 1)
    assert shown(copy, PIXELS).input_range is None


@pytest.mark.parametrize(
    ("first", "images", "expected"),
    [
        (lambda x: keras.layers.Rescaling(1 / 64)(x), PIXELS, None),
        (lambda x: x * 255, PIXELS / 255, (0, 1)),
        (lambda x: keras.layers.RandomFlip()(x), PIXELS / 255, (0, 1)),
    ],
)
def test_the_range_is_that_of_the_outermost_input(first, images, expected):
    image = keras.Input((12, 12, 1))
    model = keras.Model(image, classifier()(first(image)))
    assert shown(model, images).input_range == expected
    np.testing.assert_allclose(taking_pixels(model).predict_on_batch(PIXELS), model.predict_on_batch(images), atol=1e-4)


def test_an_export_takes_pixels_whatever_the_model_was_fitted_on(tmp_path):
    model = fitted(classifier(), PIXELS / 255)
    served = tf.saved_model.load(str(kc.serving.export(model, tmp_path))).signatures["serving_default"]
    np.testing.assert_allclose(served(tf.constant(PIXELS))["probabilities"], model(PIXELS / 255), atol=1e-4)


def test_a_run_starts_from_the_fitted_range_and_takes_pixels(tmp_path):
    model = fitted(classifier(), PIXELS / 255)
    model.save(tmp_path / "start.keras")
    images = np.random.default_rng(1).integers(0, 256, (40, 12, 12, 1), "uint8")
    np.savez(tmp_path / "data.npz", images=images, labels=np.arange(40) % 2)
    brief = {"training.epochs": 1, "training.steps_per_epoch": 1, "training.learning_rate": 1e-9, "model.freeze": True}
    changes = brief | {"model.from": str(tmp_path / "start.keras")}
    run = kc.train(tmp_path / "data.npz", tmp_path / "run", changes=changes, verbose=False)
    assert describe(run.model).input_range is None
    np.testing.assert_allclose(run.model(PIXELS), model(PIXELS / 255), atol=1e-4)
    assert shown(run.model, PIXELS / 255).input_range == (0, 1)


@pytest.mark.parametrize(
    ("sides", "expected"), [([32], None), ([100], 100), ([90], 90), ([90, 110], 100), ([100, 32], None), ([200], None)]
)
def test_the_working_scale_stays_only_for_images_near_it(sides, expected):
    model = kc.models.unet(widths=(2, 2), channels=1)
    carry(model, image_size=100, pixel_size=0.5)
    found = shown(model, *(np.ones((1, side, side - 5, 1)) for side in sides))
    assert (found.image_size, found.pixel_size) == (expected, 0.5)


def test_fitted_patches_are_not_enlarged_unless_the_user_set_the_scale(tmp_path):
    patches = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), "uint8")
    model = kc.zoo.load("vessels_nsl", num_classes=2)
    assert describe(model) == describe(kc.zoo.load("vessels_nsl"))
    shown(model, patches)
    found = kc.predict(model, patches[0], probabilities=True).probabilities
    np.testing.assert_allclose(found, model(patches)[0], atol=1e-4)

    kc.zoo.load("vessels_nsl", image_size=584).save(tmp_path / "model.keras")
    assert shown(kc.zoo.load(tmp_path / "model.keras"), patches).image_size == 584
    redescribe(model, image_size=300)
    assert shown(model, patches).image_size == 300


@pytest.mark.parametrize(("side", "expected"), [(8, 8), (12, None)])
def test_a_crop_stays_only_if_the_fitted_images_were_cut_to_it(side, expected):
    model = classifier()
    carry(model, crop=8)
    assert shown(model, PIXELS[:, :side, :side]).crop == expected
