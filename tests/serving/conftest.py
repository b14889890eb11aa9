import os
from functools import cache

import keras
import numpy as np
import pytest
from PIL import Image
from skimage import data

import keras_condnets as kc

RNG = np.random.default_rng(0)


def fine_tuned(model, targets, loss="sparse_categorical_crossentropy", **adaptation):
    model = kc.models.adapt(model, **adaptation)
    model.compile("sgd", loss, run_eagerly=True)
    model.train_on_batch(RNG.integers(0, 256, (*targets.shape[:1], 16, 16, model.inputs[0].shape[-1])), targets)
    return model


def summarized(model):
    return kc.fit_novelty(model, data.astronaut()[::4, ::4].reshape(4, 32, 128, 3))


def at_median_threshold(model):
    """An untrained model says much the same everywhere. At its median, a wrong threshold changes the prediction."""
    image = kc.data.as_pixels(data.astronaut()[::8, ::8], channels=model.inputs[0].shape[-1])
    kc.models.redescribe(model, threshold=float(np.median(model(image[None])[..., -1])))
    return model


def classifier():
    model = kc.models.cifar_net(widths=(4,), input_size=12, neighborhood=3)
    model = fine_tuned(model, np.array([0, 1]), class_names=["sain", "lésion"], threshold=0.01)
    model.get_layer("head").bias.assign([2, 0])  # The second class is the less likely, yet past its threshold.
    return summarized(model)


def cropping():
    model = kc.models.cifar_net(widths=(4,), input_size=12)
    model.get_layer("head").kernel.assign(RNG.normal(0, 3, model.get_layer("head").kernel.shape))
    kc.models.redescribe(model, crop=16)
    return model


def segmenter():
    model = kc.models.unet(widths=(4, 4))
    return at_median_threshold(fine_tuned(model, RNG.integers(0, 2, (2, 16, 16)), num_classes=2, image_size=48))


def detector():
    model, heat = kc.models.unet(1, widths=(4, 4)), RNG.random((2, 16, 16, 1))
    return summarized(at_median_threshold(fine_tuned(model, heat, "binary_crossentropy", channels=1, image_size=100)))


def conditionalized():
    """Someone else's dense model, with three classes and no working scale."""
    layers = [keras.layers.Conv2D(4, 3, padding="same"), keras.layers.BatchNormalization()]
    head = keras.layers.Conv2D(3, 1, activation="softmax")
    plain = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Rescaling(1 / 64, -2), *layers, head])
    model = kc.models.conditionalize(plain, {"site": ["a", "b"]}, hidden=4, widths=(4,))
    for variable in model.weights:  # The modulation starts at zero, where a broken one would not show.
        variable.assign_add(RNG.normal(0, 0.05, variable.shape))
    return model


def image_wide():
    """Its statistics span its input, which has a fixed size, so larger images are cut up and blended."""
    layers = [keras.layers.Conv2D(4, 3, padding="same"), keras.layers.GroupNormalization(2)]
    head = keras.layers.Conv2D(2, 1, activation="softmax")
    return summarized(keras.Sequential([keras.Input((40, 40, 3)), *layers, head]))


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """By the name of a function above or of a zoo entry: the model, and its exported version."""

    @cache
    def export(name):
        keras.utils.set_random_seed(0)
        makers = {f.__name__: f for f in (classifier, cropping, segmenter, detector, conditionalized, image_wide)}
        source = makers[name]() if name in makers else name
        return kc.zoo.as_model(source), kc.serving.export(source, tmp_path_factory.mktemp("models") / name)

    return export


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Files of different sizes and formats."""
    folder, photo = tmp_path_factory.mktemp("pictures"), Image.fromarray(data.astronaut())
    sizes = {"a.png": (70, 45), "b.jpg": (39, 64), "c.bmp": (33, 33)}
    for name, size in sizes.items():
        photo.resize(size).save(folder / name)
    return [folder / name for name in sizes]


@pytest.fixture(scope="session")
def old_python():
    if not os.environ.get("KERAS_CONDNETS_TF215_PYTHON"):
        pytest.skip("needs TensorFlow 2.15 and tensorflow-serving-api: set KERAS_CONDNETS_TF215_PYTHON")
    return os.environ["KERAS_CONDNETS_TF215_PYTHON"]


@pytest.fixture
def tiny():
    """A classifier with these layers in it. It has four channels, so its export has no decoder and is quick."""

    def build(*layers):
        head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2, activation="softmax")]
        return keras.Sequential([keras.Input((8, 8, 4)), keras.layers.Rescaling(1 / 255), *layers, *head])

    return build
