import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from scipy.special import softmax
from sklearn import metrics

import keras_condnets as kc
from keras_condnets.training import with_metadata

random = np.random.default_rng(0)
SITES, LABELS = np.array(["a", "b"] * 16), np.arange(32) // 2 % 2
LATITUDES = np.where(SITES == "a", 10.0, 50.0)
IMAGES = random.normal(np.where(SITES == "a", 80, 170)[:, None, None, None], 20, (32, 12, 12, 3)).astype("float32")
METADATA = {"site": SITES, "latitude": LATITUDES}


def make_trainer(alpha=0.8):
    metadata = {"site": ["a", "b"], "latitude": (0, 60)}
    model = kc.models.cifar_net(2, input_size=12, widths=(4,), normalization="group", metadata=metadata)
    trainer = with_metadata(model, alpha)
    trainer.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return trainer


@pytest.fixture(scope="module")
def trainer():
    return make_trainer()


def test_the_loss_is_the_papers_and_missing_rows_do_not_dilute_it(trainer):
    known = np.arange(32) < 8
    outputs = trainer.predict(IMAGES, verbose=0)
    predicted = outputs["metadata"][known]
    site = metrics.log_loss(SITES[known], softmax(predicted[:, :2], axis=1))
    latitude = metrics.mean_squared_error(LATITUDES[known] / 30 - 1, predicted[:, 2])
    partly = {"site": np.where(known, SITES, None), "latitude": np.where(known, LATITUDES, np.nan)}
    found = trainer.evaluate(IMAGES, (LABELS, partly), verbose=0, return_dict=True)
    assert found["loss"] == pytest.approx(metrics.log_loss(LABELS, outputs["task"]) + 0.8 * (site + latitude) / 2, 1e-4)
    assert found["accuracy"] == metrics.accuracy_score(LABELS, outputs["task"].argmax(1))


@pytest.mark.parametrize(
    "data",
    [
        lambda _: (IMAGES, (LABELS, pd.DataFrame(METADATA))),
        lambda _: (IMAGES, {"label": LABELS, **METADATA}),
        lambda _: (tf.data.Dataset.from_tensor_slices((IMAGES, (LABELS, METADATA))).batch(32),),
        lambda trainer: (((IMAGES, trainer.targets((LABELS, METADATA))) for _ in range(1)),),
    ],
)
def test_every_way_of_giving_targets_means_the_same(trainer, data):
    expected = trainer.evaluate(IMAGES, (LABELS, METADATA), verbose=0)
    assert trainer.evaluate(*data(trainer), verbose=0) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("targets", "message"), [(LABELS, "labels, metadata"), ((LABELS, {"site": SITES}), "needs.*latitude")]
)
def test_targets_without_metadata_are_refused(trainer, targets, message):
    with pytest.raises(kc.InputError, match=message):
        trainer.fit(IMAGES, targets)


def test_rows_with_no_metadata_train_the_task(tmp_path):
    trainer, nothing = make_trainer(), {"site": [None] * 32, "latitude": [np.nan] * 32}
    elsewhere = METADATA | {"site": ["unseen"] * 32}
    arguments = {"class_weight": {0: 1, 1: 2}, "validation_data": (IMAGES, (LABELS, elsewhere)), "verbose": 0}
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "view.keras")
    history = trainer.fit(IMAGES, (LABELS, nothing), epochs=4, callbacks=[checkpoint], **arguments).history
    assert history["metadata_loss"] == [0] * 4
    assert history["task_loss"][-1] < history["task_loss"][0]
    assert history["val_metadata_loss"][-1] > 0
    np.testing.assert_array_equal(kc.zoo.load(tmp_path / "view.keras")(IMAGES), trainer.model(IMAGES))


AFTER_LOADING = """
import keras, keras_condnets as kc, numpy as np
data = np.load("data.npz")
model = keras.saving.load_model("model.keras")
predicted = kc.models.predict_metadata(model, data["images"])
assert (predicted["site"] == data["site"]).all() and np.abs(predicted["latitude"] - data["latitude"]).max() < 8

def changed(trainer, targets):
    before = [weight.numpy() for weight in model.weights]
    trainer.compile("adam", "sparse_categorical_crossentropy")
    trainer.fit(data["images"], targets, verbose=0)
    return {w.path.split("/")[0] for w, value in zip(model.weights, before) if (w.numpy() != value).any()}

without = changed(model, data["labels"])
assert {"head", "block1_norm", "modulation_hidden"} <= without and "auxiliary" not in without, without
assert "auxiliary" in changed(kc.training.with_metadata(model), (data["labels"], dict(data)))
"""


def test_a_saved_model_keeps_its_metadata_and_fine_tunes_with_or_without_it(tmp_path):
    trainer = make_trainer()
    trainer.fit(IMAGES, (LABELS, METADATA), batch_size=8, epochs=15, verbose=0)
    trainer.model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", images=IMAGES, labels=LABELS, **METADATA)
    result = subprocess.run([sys.executable, "-c", AFTER_LOADING], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


def test_conditioning_supplies_context_that_a_small_receptive_field_lacks():
    """Bright pixels are the foreground at one site and dark pixels at the other. Only a corner tells the site."""
    sites, bright = random.integers(2, size=320), random.integers(2, size=(320, 16, 16))
    images = np.stack([bright, np.zeros_like(bright)], -1).astype("float32")
    images[:, :4, :4, 1] = (2 * sites - 1)[:, None, None]
    masks = bright ^ sites[:, None, None]

    accuracies = []
    for conditional in (False, True):
        keras.utils.set_random_seed(0)
        pointwise = [layers.Conv2D(16, 1), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
        model = trainer = keras.Sequential(
            [keras.Input((16, 16, 2)), *pointwise, layers.Conv2D(2, 1, activation="softmax")]
        )
        if conditional:
            model = kc.models.conditionalize(model, {"site": [0, 1]})
            trainer = with_metadata(model)
        trainer.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
        trainer.fit(images[:256], (masks[:256], sites[:256]) if conditional else masks[:256], epochs=12, verbose=0)
        accuracies.append((model.predict(images[256:], verbose=0).argmax(-1) == masks[256:]).mean())
    assert accuracies[0] < 0.65
    assert accuracies[1] > 0.98
