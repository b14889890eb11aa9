import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.models.description import seen_images

IMAGES = np.random.default_rng(0).integers(0, 256, (8, 30, 30, 1), "uint8")
LABELS = np.arange(8) % 3


@pytest.fixture
def entry(tmp_path):
    return shutil.copytree(kc.zoo.locate("digits_nsl"), tmp_path / "entry")


def changed_layers(model):
    before = {layer.name: layer.get_weights() for layer in model.layers}
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(IMAGES, LABELS, verbose=0)
    return {
        name
        for name, weights in before.items()
        if weights and (weights[0] != model.get_layer(name).weights[0].numpy()).any()
    }


def test_freezing_trains_the_head_alone_until_it_is_undone():
    model = kc.zoo.load("digits_nsl", num_classes=3, channels=1, freeze=True)
    assert changed_layers(model) == {"head"}
    kc.models.unfreeze(model)
    assert changed_layers(model) == {"conv1", "conv2", "dense1", "dense2", "head"}


def test_a_fine_tuned_model_trains_on_in_a_new_process(tmp_path):
    model = kc.zoo.load("digits_nsl", num_classes=3, channels=1)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(IMAGES, LABELS, verbose=0)
    model.save(tmp_path / "mine.keras")
    np.savez(tmp_path / "data.npz", x=IMAGES, y=LABELS)
    program = (
        "import keras, keras_condnets, numpy as np; data = np.load('data.npz');"
        "model = keras.saving.load_model('mine.keras');"
        "print(model.fit(data['x'], data['y'], epochs=3, verbose=0).history['loss'])"
    )
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, check=True).stdout
    expected = model.fit(IMAGES, LABELS, epochs=3, verbose=0).history["loss"]
    np.testing.assert_allclose(json.loads(printed), expected, rtol=1e-3)
    assert expected[-1] < expected[0]


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(kc.InputError, match="Did you mean 'digits_nsl'"):
        kc.zoo.load("Digit-NSL")


def test_a_damaged_file_is_refused_by_checksum(entry):
    content = bytearray((entry / "model.keras").read_bytes())
    content[len(content) // 2] ^= 1
    (entry / "model.keras").write_bytes(content)
    with pytest.raises(kc.InputError, match="checksum"):
        kc.zoo.load(entry)


@pytest.mark.parametrize(
    ("card", "message"), [("{", "damaged"), ('{"format": 1}', "damaged"), ('{"format": 99}', "Upgrade")]
)
def test_a_card_that_cannot_be_read_says_why(entry, card, message):
    (entry / "card.json").write_text(card)
    with pytest.raises(kc.InputError, match=message):
        kc.zoo.load(entry)


def test_a_run_named_like_a_zoo_model_is_not_mistaken_for_it(entry, monkeypatch):
    monkeypatch.chdir(entry.rename(entry.with_name("digits_plain")).parent)
    with pytest.raises(kc.InputError, match="both a zoo model and a run"):
        kc.zoo.load("digits_plain")
    assert kc.zoo.card("./digits_plain")["name"] == "digits_nsl"


def test_loading_runs_no_code(tmp_path):
    keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Lambda(lambda x: x)]).save(tmp_path / "code.keras")
    with pytest.raises(kc.InputError, match="Lambda"):
        kc.zoo.load(tmp_path / "code.keras")


def test_a_run_of_format_1_gives_its_model_its_digests_and_its_crop(entry):
    np.save(entry / "seen_images.npy", np.array([2**63 + 1, 5], np.uint64))
    recipe = entry / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("[data]\n", "[data]\ncrop = 20\n"))
    for path in (entry, entry / "model.keras"):
        model = kc.zoo.load(path)
        assert (seen_images(model).tolist(), kc.models.describe(model).crop) == ([5, 2**63 + 1], 20)

    kc.models.digit_net().save(entry / "model.keras")
    unrelated = kc.zoo.load(entry / "model.keras")
    assert (len(seen_images(unrelated)), kc.models.describe(unrelated).crop) == (0, None)


@pytest.mark.parametrize("name", [None, 3, ["digits_nsl"], b"digits_nsl", "", "a\0b", 5000 * "a"])
def test_what_is_no_name_is_refused(name):
    with pytest.raises(kc.InputError, match="model"):
        kc.zoo.load(name)


def test_a_few_steps_do_not_silence_a_detector_that_depends_on_its_batch_statistics():
    y, x = np.mgrid[:48, :48] % 24 - 12
    squared = (x**2 + y**2)[None, ..., None].repeat(2, 0)
    images = np.uint8(10 + 120 * (squared < 36)).repeat(3, -1)
    model = kc.zoo.load("nuclei_nsl", freeze=True)
    kc.models.unfreeze(model)
    model.compile(keras.optimizers.Adam(3e-4), "binary_crossentropy")
    losses = model.fit(images, np.exp(-squared / 24.5), epochs=16, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert len(kc.predict(model, images[0]).points) == 4
    assert all(layer.trainable for layer in kc.zoo.load("nuclei_nsl", frozen_statistics=False).layers)
