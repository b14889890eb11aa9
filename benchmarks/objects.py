"""What objects cost and how well they are outlined. The tables with real images need KERAS_CONDNETS_DATA.

python benchmarks/objects.py [speed] [memory] [outlines] [diameters]

The data is what tuning/buildings/data.py and tuning/nuclei_instances/data.py make.
"""

import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import keras
import numpy as np
import rasterio
import shapely
import tensorflow as tf
from keras import layers
from rasterio.features import rasterize
from scipy import ndimage
from timing import Rows, print_tables

import keras_condnets as kc
from keras_condnets.data.dataset import digest
from keras_condnets.data.images.regions import at_size, blocks, size_of, spans_of, whole
from keras_condnets.tasks import watershed
from keras_condnets.tasks.detection import count_matches
from keras_condnets.tasks.instances import areas_of, compare_objects, diameter_of
from keras_condnets.types import Array, Tensor

DATA = Path(os.environ.get("KERAS_CONDNETS_DATA", ""))


def examples(*domains: str) -> kc.data.Dataset:
    return kc.data.load(DATA / "nuclei_instances", kc.data.DataOptions(where={"split": "test", "domain": domains}))


def stardist() -> keras.Model:
    """The layers of StarDist's 2-D network with a grid of 2, a depth of 3 and 32 rays. The weights are random."""

    def convolutions(x: Tensor, *widths: int) -> Tensor:
        for width in widths:
            x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
        return x

    x, skips = layers.MaxPooling2D()(convolutions(image := keras.Input((None, None, 3)), 32, 32)), []
    for width in (32, 64, 128):
        skips.append(x := convolutions(x, width, width))
        x = layers.MaxPooling2D()(x)
    x = convolutions(x, 256, 128)
    for width, skip in zip((128, 64, 32), reversed(skips), strict=True):
        x = convolutions(layers.Concatenate()([layers.UpSampling2D()(x), skip]), width, max(32, width // 2))
    return keras.Model(image, layers.Conv2D(33, 1)(convolutions(x, 128)))


def speed() -> Rows:
    """CPU time on two of MoNuSeg's test images. StarDist is spared its own post-processing."""
    images = list(map(examples("MoNuSeg, test sites").image, range(2)))
    model, peer = kc.zoo.load("nuclei_instances"), tf.function(stardist())
    padded = [np.pad(image, [(0, 8), (0, 8), (0, 0)])[None].astype(np.float32) for image in images]
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "StarDist's network alone": lambda: [peer(image).numpy() for image in padded],
            "nuclei_instances, to numbered objects": lambda: kc.predict(model, images),
            "The same, to TIFF and GeoJSON files": lambda: kc.predict(model, images, tempfile.mkdtemp(dir=folder)),
        }
        seconds = np.array([[cpu_seconds(run) for run in runs.values()] for _ in range(4)])[1:]
    yield ["", "CPU ms an image", "Times as fast"]
    for name, taken in zip(runs, medians := np.median(seconds, axis=0), strict=True):
        yield [name, f"{1e3 * taken / len(images):.0f}", f"{medians[0] / taken:.1f}"]


def cpu_seconds(run: Callable[[], object]) -> float:
    began = time.process_time()
    run()
    return time.process_time() - began


class Lookup:
    """Stands in for a network, so that the rest is measured alone: a pixel's value is its class."""

    description = kc.layers.Description("instances", ("background", "object", "boundary"), grid=16, halo=112)
    channels = 1

    def __call__(self, images: Array) -> Array:
        return np.eye(3, dtype=np.float32).take(images[..., 0].astype(np.uint8), axis=0, mode="clip")


def _peak(path: Path) -> list[object]:
    began, found = time.process_time(), kc.predict(Lookup(), path, path.with_suffix(""))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return [f"{found.count:,}", f"{peak:.2f}", f"{time.process_time() - began:.0f}"]


def memory() -> Rows:
    """From a GeoTIFF that repeats the nuclei of one MoNuSeg image, to both files, each in a process of its own."""
    truth = examples("MoNuSeg, test sites").target(0)
    pattern = kc.tasks.Instances(Lookup.description).encode(truth, truth.shape, truth.shape)[..., 0]
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.3, 0, 500_000, 0, -0.3, 5_000_000)}
    yield ["Side", "Objects", "Peak GB", "CPU seconds"]
    for side in (4000, 10_000):
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as process:
            path, layout = Path(folder, "scene.tif"), {"tiled": True, "compress": "deflate", "zlevel": 1}
            with rasterio.open(path, "w", "GTiff", side, side, 1, dtype="uint8", **place, **layout) as raster:
                for window in blocks(whole((side, side)), (len(pattern), side)):
                    raster.write(np.resize(pattern.T, size_of(window)[::-1]).T, 1, window=spans_of(window))
            yield [f"{side:,}", *process.submit(_peak, path).result()]


class Replay:
    """Runs a model once on each input."""

    def __init__(self, name: str) -> None:
        self.network, self.outputs = kc.inference.Predictor(name).network, dict[int, Array]()
        self.description, self.channels = self.network.description, self.network.channels

    def __call__(self, images: Array) -> Array:
        if (key := digest(images)) not in self.outputs:
            self.outputs[key] = self.network(images)
        return self.outputs[key]


def outlines() -> Rows:
    """Polygons, drawn again and scored as objects, on every fifth of the xBD images that the entries are tested on."""
    tests = kc.data.load(DATA / "buildings/instances.csv", kc.data.DataOptions(where={"split": "test"}))
    tests = tests.select(slice(None, None, 5))
    images, truths = (list(map(read, range(len(tests)))) for read in (tests.image, tests.target))
    networks = {name: Replay(name) for name in ("buildings_conditional", "buildings_instances")}
    yield ["Model", "Options", "Polygons", "Buildings", "Median vertices", "F-score"]
    for name, options in [*((name, {}) for name in networks), ("buildings_instances", {"square": True})]:
        counts, vertices = np.zeros(3, int), []
        with tempfile.TemporaryDirectory() as folder:
            results = kc.predict(networks[name], images, folder, tile=2048, pixel_size=0.5, geojson=True, **options)
            for result, truth in zip(results, truths, strict=True):
                shapes = shapely.get_parts(shapely.from_geojson(result.files["geojson"].read_text()))
                counts += compare_objects(_drawn(shapes, truth.shape), truth)[0]["counts"]
                vertices += list(shapely.get_num_coordinates(shapes) - 1)
        yield [name, options, *counts[1:], f"{np.median(vertices):.0f}", f"{200 * counts[0] / counts[1:].sum():.1f}"]


def _drawn(shapes: Iterable[shapely.Geometry], size: tuple[int, ...]) -> Array:
    numbered = [(shape, number) for number, shape in enumerate(shapes, 1)]
    return rasterize(numbered, size, dtype="int32") if numbered else np.zeros(size, np.int32)


def diameters() -> Rows:
    """F-scores on every eighth of DSB's held-out images, enlarged."""
    dataset = examples("DSB 360x360", "DSB 640x512", "DSB 347x260").select(slice(None, None, 8))
    yield ["Model", "Enlarged", "As it is", "With the true diameter", "With auto", "Estimates within 25%"]
    for name in ("nuclei_instances", "nuclei_nsl"):
        model = kc.zoo.load(name)
        for zoom in (1, 5):
            counts, close = np.zeros((3, 2)), []
            for i in range(len(dataset)):
                image, truth = dataset.image(i)[:192, :192], dataset.target(i)[:192, :192]
                image, truth = (
                    at_size(image, size := (192 * zoom,) * 2).astype(np.uint8),
                    watershed.resized(truth, size),
                )
                if truth.any():
                    true = diameter_of(np.median(areas_of(truth)))
                    results = [kc.predict(model, image, diameter=given) for given in (None, true, "auto")]
                    counts += [_matches(result, truth, true) for result in results]
                    close.append(abs(results[-1].diameter / true - 1) <= 0.25)
            scores = (f"{200 * matched / total:.1f}" for matched, total in counts)
            yield [name, zoom, *scores, f"{sum(close)} of {len(close)}"]


def _matches(result: kc.inference.Prediction, truth: Array, diameter: float) -> tuple[int, int]:
    """The pairs, and all objects found or true. A point must lie within a third of a diameter of a centre."""
    if result.count is not None:
        matched, found, true = compare_objects(result.instances, truth)[0]["counts"]
        return matched, found + true
    centres = np.array(ndimage.center_of_mass(truth > 0, truth, np.unique(truth[truth > 0])))[:, ::-1]
    return count_matches(result.points[:, :2], centres, diameter / 3), len(result.points) + len(centres)


if __name__ == "__main__":
    print_tables([speed, memory, outlines, diameters])
