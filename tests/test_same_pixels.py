"""Training, evaluation, prediction and the serving client give a network the same pixels for the same file."""

import json
from dataclasses import dataclass, field

import keras
import numpy as np
import pytest
import rasterio
import tensorflow as tf
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import keras_condnets as kc
from keras_condnets.evaluation.scoring import dataset_stats
from keras_condnets.serving import protocol
from keras_condnets.serving.client import Client
from keras_condnets.tasks import TASKS
from keras_condnets.training import Recipe
from keras_condnets.training.batches import Sampler
from keras_condnets.training.plan import make_plan

pytestmark = pytest.mark.filterwarnings("ignore")

SIDE = 24
DEPTHS = {"8 bits": ("u1", 255), "12 bits": ("u2", 4095), "16 bits": ("u2", 65535), "floats": ("f4", 1)}


@dataclass
class Recorder:
    description: kc.layers.Description
    channels: int = 3
    images: list = field(default_factory=list)

    def __call__(self, images):
        self.images += list(images)
        return np.full((*images.shape[: 1 if self.description.task == "classification" else 3], 2), 0.5, "float32")

    def as_server(self, signature, content):
        if signature == protocol.DESCRIBE:
            return {
                "manifest": json.dumps(protocol.Manifest(self.description, 3, 2**20, 2**20, "f").to_json()).encode()
            }
        images = np.frombuffer(content[16:], "<f4").reshape(np.frombuffer(content[:16], "<i4"))
        return {"fingerprint": b"f", "probabilities_bytes": tf.io.serialize_tensor(self(images)).numpy()}


def write(path, samples, kind, microns, hole):
    """Writes RGB `samples`, with nodata in `hole` and a pixel size wherever the kind of file can state them."""
    deep, valid = samples.dtype != np.uint8, ~hole[..., None]
    if kind == "picture" and not deep:
        Image.fromarray(np.dstack([samples, valid * np.uint8(255)])).save(path, "PNG", dpi=(25_400 / microns,) * 2)
    elif kind in ("picture", "map"):
        place = {
            "crs": "EPSG:32633",
            "transform": rasterio.Affine(microns, 0, 5e5 + 1e3 * int(path.stem), 0, -microns, 5e6),
        }
        is_png = kind == "picture" and samples.dtype.kind == "u"
        options = {"driver": "PNG"} if is_png else {"driver": "GTiff", **place}
        with rasterio.open(
            path, "w", width=samples.shape[1], height=len(samples), count=3, dtype=samples.dtype, nodata=0, **options
        ) as file:
            file.write(np.moveaxis(samples * valid, -1, 0))
    elif kind == "pyramid":
        with tifffile.TiffWriter(path, ome=True) as file:
            file.write(samples, subifds=1, tile=(16, 16), photometric="rgb", metadata={"PhysicalSizeX": microns})
            file.write(samples[::2, ::2], subfiletype=1, tile=(16, 16), photometric="rgb")
    else:
        samples = np.where(valid, samples, np.nan) if samples.dtype.kind == "f" else samples
        tags = {"imagej": True, "resolution": (1 / microns,) * 2, "metadata": {"unit": "um", "axes": "CYX"}}
        tifffile.imwrite(path, np.moveaxis(samples, -1, 0), **tags)


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["picture", "map", "pyramid", "imagej"]),
    depth=st.sampled_from(list(DEPTHS)),
    task=st.sampled_from(["label", "cropped label", "mask"]),
    zoom=st.sampled_from([1, 2]),
    nodata=st.booleans(),
    hot=st.booleans(),
)
def test_every_command_gives_the_network_the_same_pixels(tmp_path_factory, kind, depth, task, zoom, nodata, hot):
    folder, random, (dtype, white) = tmp_path_factory.mktemp("same"), np.random.default_rng(0), DEPTHS[depth]
    rows = [f"image,{task.split()[-1]},split"]
    for i, split in enumerate(["validation", "train", "train", "train"]):
        # The first image is a dim one, and may have finer pixels than the others.
        side, scale = (SIDE * zoom, 1 / zoom) if i == 0 else (SIDE, 1)
        samples = (random.uniform(0.05, 0.2 if i == 0 else 1, (side, side, 3)) * white).astype(dtype)
        samples[-1, -1] = {"u1": 255, "u2": 65535, "f4": 1e4}[dtype] if hot else samples[0, 0]
        hole = np.add(*np.indices((side, side))) < side // 2 * nodata
        write(folder / f"{i}.tif", samples, kind, 0.5 * scale, hole)
        Image.fromarray(np.eye(side, dtype=bool)).save(folder / f"{i}.png")
        rows.append(f"{i}.tif,{f'{i}.png' if task == 'mask' else i % 2},{split}")
    (folder / "m.csv").write_text("\n".join(rows))
    crop = {"crop": 16} if task == "cropped label" else {}
    plan = make_plan(Recipe.parse({"data": {"source": folder / "m.csv", **crop}, "model": {"input_size": 48}}))
    evaluated, predicted, served = (Recorder(plan.description) for _ in range(3))

    sampler = Sampler(
        plan.splits.validation,
        TASKS[plan.description.task](plan.description),
        side=48,
        batch_size=1,
        steps_per_epoch=1,
        seed=0,
    )
    trained, target, _ = sampler.example(0)(np.zeros(4))
    dataset_stats(kc.inference.Predictor(evaluated), kc.data.load(folder / "m.csv").select([0]))
    patches = None if task == "mask" else False
    result = kc.predict(predicted, folder / "0.tif", patches=patches)
    kc.predict(Client(served.as_server, "test"), folder / "0.tif", patches=patches)

    for recorder in (evaluated, predicted, served):
        np.testing.assert_allclose(recorder.images[0], trained, atol=1e-3)
    assert 0.1 * 255 < np.median(trained) < 0.15 * 255
    if task == "mask":
        np.testing.assert_array_equal(plan.splits.validation.target(0) == 255, result.mask == 255)
        assert (target == 255).any() == (result.mask == 255).any()


def test_a_dataset_that_was_read_without_the_models_bands_is_refused():
    model = kc.zoo.load("digits_plain", bands=(3, 2, 1))
    dataset = kc.data.from_arrays("x", {"image": np.zeros((10, 8, 8, 3), "uint8"), "label": np.arange(10)})
    with pytest.raises(kc.InputError, match=r"bands \[3, 2, 1\]"):
        kc.evaluate(model, dataset)


def test_strays_in_stock_fit_do_not_set_the_range_and_its_images_are_not_called_unseen():
    images, labels = np.random.default_rng(0).random((10, 28, 28, 3), "float32"), np.arange(10)
    dirty = images.copy()
    dirty[0, 5], dirty[1, 9, 9], dirty[2, :8] = 1000, -500, -9999
    model = kc.zoo.load("digits_plain")
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    model.fit(dirty, labels, verbose=0)
    assert kc.models.describe(model).input_range == (0, 1)
    assert "stock Keras" in " ".join(kc.evaluate(model, (images, labels), resamples=0)["warnings"])


def test_a_classifier_labels_the_patches_that_it_was_trained_on(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(12, 224, 224, 3), dtype="uint8")
    np.savez(tmp_path / "data.npz", image=images, label=np.resize(["til-negative", "til-positive"], 12), mpp=[0.5] * 12)
    plan = make_plan(Recipe.of(tmp_path / "data.npz", {"model.from": "til_conditional"}))
    assert kc.predict(Recorder(plan.description), images[0], pixel_size="0.5um").label
