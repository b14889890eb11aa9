"""Whether the prediction depends on the tile, and what large rasters cost.

python benchmarks/tiling.py agreement MODEL IMAGE [--pixel-size SIZE]
python benchmarks/tiling.py crops MODEL DATA
python benchmarks/tiling.py rasters [--model MODEL] [--sides 5000 20000] [--strips]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import tensorflow as tf
from scipy import ndimage
from timing import milliseconds, print_table

import keras_condnets as kc
from keras_condnets.data.images.regions import blocks, size_of, spans_of, whole
from keras_condnets.runtime import stalls_on_one_image
from keras_condnets.tasks.task import resample, stack


def agreement(model_name: str, image: str, pixel_size: str | None) -> None:
    """Masks at several tiles against stock `model.predict` on the whole image at working scale."""
    model = kc.zoo.load(model_name)
    task = kc.tasks.task_of(model)
    with kc.data.open_image(image, kc.data.ReadOptions.for_model(task.description, model.inputs[0].shape[-1])) as file:
        pixels, size = file.read(), file.size
        metres = kc.data.parse_pixel_size(pixel_size) if pixel_size else file.pixel_size
    working = task.working_size(size, metres)
    stock = model.predict(np.asarray(resample(pixels, working))[None], verbose=0)[0]
    mask, probabilities = task.decode(stock, size), np.asarray(resample(stock, size))

    def row(tile: int | None) -> tuple[object, ...]:
        result = kc.predict(model, image, tile=tile, pixel_size=metres, probabilities=True)
        valid = result.mask != kc.data.IGNORE
        same, difference = (result.mask == mask)[valid], np.abs(result.probabilities - probabilities)[valid]
        return tile or "default", f"{same.mean():.4%}", f"{difference.max():.0e}"

    print(f"{size} px, {working} at working scale, halo {task.description.halo}, {np.mean(mask > 0):.1%} foreground\n")
    print_table(["Tile", "Pixels that agree", "Largest difference in probability"], map(row, (256, 1024, None)))


def crops(model_name: str, source: str) -> None:
    """A model's score on whole images against its score on the same pixels, cut into crops of its training size."""
    predictor = kc.inference.Predictor(model_name)
    task, side = predictor.task, predictor.task.description.input_size
    dataset = kc.data.load(source, class_names=task.description.class_names, channels=predictor.channels)
    stats = {"Whole images": [], f"Crops of {side} px": []}
    for i, pixel_size in enumerate(dataset.table["pixel_size"]):
        image = dataset.image(i)
        entire = next(predictor.probabilities([(image, pixel_size)]))
        scaled, joined = np.asarray(resample(image, entire.shape[:2])), np.empty_like(entire)
        for window in blocks(whole(entire.shape[:2]), (side, side)):
            joined[window] = predictor.network(scaled[window][None])[0]
        for kept, probabilities in zip(stats.values(), (entire, joined), strict=True):
            kept.append(task.example_stats(probabilities, dataset.target(i), image.shape[:2]))
    rows = ((name, f"{task.scores(stack(kept))[task.metric]:.2%}") for name, kept in stats.items())
    print_table(["", task.metric], rows)


def write_raster(path: Path, side: int, pixel_size: float, strips: bool) -> None:
    """Smooth blobs in a few shades, which compress well."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(3, 1024, 1024)), (0, 12, 12), mode="wrap")
    pattern = (np.clip(np.rint(noise / noise.std()), -2, 2) * 50 + 128).astype(np.uint8)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(pixel_size, 0, 500_000, 0, -pixel_size, 5_000_000)}
    layout = {"tiled": not strips, "compress": "deflate", "zlevel": 1}
    band = np.tile(pattern, -(-side // 1024))[..., :side]
    with rasterio.open(path, "w", "GTiff", side, side, 3, dtype="uint8", **place, **layout) as raster:
        for window in blocks(whole((side, side)), (1024, side)):
            raster.write(band[:, : size_of(window)[0]], window=spans_of(window))


def measure(model_name: str | None, path: Path, side: int, bare: bool) -> tuple[object, ...]:
    """Runs in a process of its own, for the sake of the peak memory."""
    model = kc.zoo.load(model_name) if model_name else kc.models.unet(widths=(4, 4))
    predictor = kc.inference.Predictor(model)
    predictor.network(np.zeros((1, 64, 64, 3), np.float32))
    start = time.perf_counter()
    kc.predict(model, path, path.with_suffix(""))
    taken, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    ratio = "-"
    if bare:
        stock, images = tf.function(model), tf.random.uniform((1 + stalls_on_one_image(), 1024, 1024, 3), 0, 255)
        per_pixel = milliseconds({"bare": partial(stock, images)}, rounds=3)["bare"] / 1e3 / (len(images) * 1024**2)
        ratio = f"{taken / side**2 / per_pixel:.2f}"
    return f"{side:,}", predictor.tiling.tile, f"{peak:.2f}", f"{taken * 1e9 / side**2:.0f}", ratio


def rasters(model_name: str | None, sides: list[int], strips: bool) -> None:
    """From a GeoTIFF on disk to its mask on disk. The bare model is the stock Keras one, on as many pixels."""
    pixel_size = (model_name and kc.models.describe(kc.zoo.load(model_name)).pixel_size) or 0.3

    def rows() -> Iterator[tuple[object, ...]]:
        for side in sides:
            context = multiprocessing.get_context("spawn")
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as process:
                write_raster(path := Path(folder, "scene.tif"), side, pixel_size, strips)
                yield process.submit(measure, model_name, path, side, side == min(sides)).result()

    header = ["Side", "Tile", "Peak GB", "ms per megapixel", "Time over the bare model's"]
    print_table(header, rows())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for function, positional in (
        (agreement, ["model_name", "image"]),
        (crops, ["model_name", "source"]),
        (rasters, []),
    ):
        command = commands.add_parser(function.__name__, help=function.__doc__)
        command.set_defaults(function=function)
        for name in positional:
            command.add_argument(name)
    commands.choices["agreement"].add_argument("--pixel-size")
    commands.choices["rasters"].add_argument("--model", dest="model_name")
    commands.choices["rasters"].add_argument("--sides", type=int, nargs="+", default=[5000, 20000])
    commands.choices["rasters"].add_argument("--strips", action="store_true", help="Store the input in strips.")
    arguments = vars(parser.parse_args())
    arguments.pop("function")(**arguments)
