import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import keras_condnets as kc
from keras_condnets.data import DataOptions, as_dataset, memory

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 8, 6, 3), np.uint8)
LABELS, MASKS, SITES = np.arange(12) % 3, (IMAGES[..., 0] > 127).astype("uint8"), np.array(list("ab") * 6)
RAGGED = [image[: 4 + i % 3] for i, image in enumerate(IMAGES)]
slices = tf.data.Dataset.from_tensor_slices


def examples(images, targets):
    return sorted((x.tobytes(), np.asarray(y, int).ravel().tolist()) for x, y in zip(images, targets, strict=True))


def content(dataset):
    return examples(map(dataset.image, range(len(dataset))), map(dataset.target, range(len(dataset))))


@pytest.mark.parametrize("targets", [LABELS, np.eye(3)[LABELS], MASKS, MASKS[..., None]], ids=np.shape)
@pytest.mark.parametrize("images", [IMAGES, IMAGES[..., 0]], ids=["colour", "grey"])
@pytest.mark.parametrize(
    "make",
    [
        lambda x, y: (x, y),
        lambda x, y: (list(x), list(y)),
        lambda x, y: (tf.constant(x), tf.constant(y)),
        lambda x, y: {"Images": x, "Labels": y, "site": SITES},
        lambda x, y: pd.DataFrame({"image": list(x), "label": list(y)}, index=range(50, 38, -1)),
        lambda x, y: slices((x, y)),
        lambda x, y: slices((x, y)).shuffle(12).batch(5).filter(lambda *_: tf.constant(True)),
        lambda x, y: slices(({"image": x, "site": SITES}, y)).batch(4),
    ],
    ids=["pair", "lists", "tensors", "dict", "frame", "tf", "batches", "nested"],
)
def test_every_container_gives_the_examples_that_went_in(make, images, targets):
    expected = LABELS if targets.ndim == 2 else targets
    assert content(as_dataset(make(images, targets))) == examples(images, expected)


def test_images_and_masks_may_differ_in_size():
    masks = [(image[..., 0] > 127).astype("uint8") for image in RAGGED]
    assert content(as_dataset((RAGGED, masks))) == examples(RAGGED, masks)
    assert content(as_dataset(pd.DataFrame({"image": RAGGED, "label": LABELS}))) == examples(RAGGED, LABELS)


def test_a_shuffled_pipeline_is_the_same_data_each_time():
    pipeline = slices({"image": IMAGES, "label": LABELS, "site": SITES}).shuffle(12).batch(5)
    first, second = as_dataset(pipeline), as_dataset(pipeline)
    assert (first.name, first.fingerprint()) == (second.name, second.fingerprint())
    assert set(first.table.domain) == {"a", "b"}
    assert as_dataset((IMAGES, LABELS)).name != as_dataset((255 - IMAGES, LABELS)).name


def test_files_mean_what_they_mean_in_a_manifest_or_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [tmp_path / "all" / site / f"{i}.png" for i, site in enumerate(SITES)]
    for path, image in zip(paths, IMAGES, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    frame = pd.DataFrame({"file": [path.relative_to(tmp_path) for path in paths], "kind": LABELS, "mpp": 0.5})
    frame.assign(hospital=SITES).to_csv("all.csv", index=False)
    options = DataOptions(columns={"label": "kind"}, where={"hospital": "b"})
    found, expected = as_dataset(frame.assign(hospital=SITES), options), kc.data.load("all.csv", options)
    pd.testing.assert_frame_equal(found.table, expected.table)
    assert found.fingerprint() == expected.fingerprint()
    assert as_dataset(frame.assign(file=list(IMAGES), label=LABELS)).table.pixel_size[0] == pytest.approx(5e-7)
    assert as_dataset(keras.utils.image_dataset_from_directory("all", image_size=(8, 6))).class_names == ("a", "b")
    paths[3].unlink()
    with pytest.raises(kc.InputError, match=r"row 3: all/b/3\.png"):
        as_dataset((frame.file, LABELS))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: slices((IMAGES, LABELS)).repeat(), "is infinite"),
        (lambda: slices((IMAGES, LABELS)).repeat().filter(lambda *_: tf.constant(True)), "goes on past 50 examples"),
        (lambda: slices((IMAGES, LABELS)).repeat(10**9), "holds over 8 GiB"),
        (lambda: slices((IMAGES, LABELS)).take(0), "is empty"),
        (lambda: slices(IMAGES), r"Expected `\(images, labels\)`"),
        (lambda: (IMAGES, LABELS, LABELS), r"Expected `\(images, labels\)`"),
        (lambda: (IMAGES, LABELS[:5]), "There are 12 images"),
        (lambda: (IMAGES, None), "an entry for each example"),
        (lambda: (IMAGES[:0], LABELS[:0]), "is empty"),
        (lambda: pd.DataFrame({"image": list(IMAGES), "label": [None, *"ab" * 5, np.nan]}), "without a label"),
        (lambda: pd.DataFrame({"image": [*IMAGES[1:], None], "label": LABELS}), "example 11 has None"),
        (lambda: pd.DataFrame({"image": list(IMAGES), "mask": "a.png"}), "arrays and `mask` paths"),
        (lambda: IMAGES, "Expected data as a path"),
    ],
)
def test_what_cannot_be_read_is_refused(make, message, monkeypatch):
    monkeypatch.setattr(memory, "UNKNOWN_EXAMPLES", 50)
    with pytest.raises(kc.InputError, match=message):
        as_dataset(make())


@pytest.mark.parametrize("targets", [LABELS % 2, MASKS], ids=["labels", "masks"])
def test_a_dataset_takes_a_models_classes_and_channels_and_refuses_other_options(targets):
    dataset = as_dataset((IMAGES[..., 0], targets))
    fitted = as_dataset(dataset, class_names=dataset.class_names[::-1], channels=3)
    assert content(fitted) == examples(IMAGES[..., [0, 0, 0]], 1 - targets)
    with pytest.raises(kc.InputError, match=r"data\.limit says how to read files"):
        as_dataset(dataset, DataOptions(limit=3))
    with pytest.raises(kc.InputError, match="The model is for"):
        as_dataset(dataset, class_names=["x", "y"])
