import copy
import gc
import weakref

import keras
import numpy as np
import pytest

import keras_condnets as kc

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), dtype=np.uint8)


class Counted(keras.layers.Identity):
    calls = 0

    def call(self, inputs):
        Counted.calls += 1
        return inputs


def classifier(*first):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    scale = layers.Normalization(name="scale")
    body = keras.Sequential([layers.Conv2D(4, 3, activation="relu", name="features"), layers.Flatten()], name="body")
    model = keras.Sequential([keras.Input((8, 8, 3)), *first, scale, body, layers.Dense(3, "softmax")])
    scale.adapt(IMAGES)
    return model


def probabilities(model):
    return np.stack([result.probabilities for result in kc.predict(model, IMAGES)])


def test_an_unchanged_model_is_traced_once():
    model = classifier(Counted())
    probabilities(model)
    calls = Counted.calls
    probabilities(model)
    assert Counted.calls == calls


def fit(model):
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    model.fit(IMAGES, np.array([0, 1, 2, 0]), verbose=0)


CHANGES = {
    "weights": lambda model: model.set_weights([2 * weight for weight in model.get_weights()]),
    "fit": fit,
    "adapt": lambda model: model.get_layer("scale").adapt(IMAGES // 2),
    "activation": lambda model: setattr(model.get_layer("body").layers[0], "activation", keras.activations.tanh),
    "layer": lambda model: model.add(keras.layers.Dense(2, "softmax")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_followed(change):
    model = classifier()
    before = probabilities(model)
    CHANGES[change](model)
    expected = model(IMAGES.astype(np.float32))
    assert np.abs(expected - before[:, : expected.shape[1]]).max() > 1e-2
    np.testing.assert_allclose(probabilities(model), expected, atol=1e-5)


def test_a_new_description_is_followed():
    model = kc.models.adapt(classifier())
    kc.predict(model, IMAGES[0])
    kc.models.redescribe(model, class_names=["a", "b", "c"])
    assert kc.predict(model, IMAGES[0]).class_names == ("a", "b", "c")


def test_a_model_that_has_predicted_is_still_saved_copied_and_freed(tmp_path):
    model = classifier()
    expected = probabilities(model)
    model.save(tmp_path / "model.keras")
    for twin in (keras.models.load_model(tmp_path / "model.keras"), copy.deepcopy(model)):
        np.testing.assert_allclose(probabilities(twin), expected, atol=1e-6)
    model.export(tmp_path / "saved", verbose=False)

    unsaved = classifier()
    probabilities(unsaved)
    alive = weakref.ref(unsaved)
    del unsaved
    gc.collect()
    assert alive() is None
