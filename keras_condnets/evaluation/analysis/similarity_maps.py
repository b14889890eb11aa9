"""What the neighborhood similarity layer sees at a pixel: Figure 3 of Tasdizen et al."""

import os
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from keras_condnets import data, zoo
from keras_condnets.data.images.stored import ArrayImage
from keras_condnets.errors import InputError, require_type
from keras_condnets.evaluation.analysis.plots import saved
from keras_condnets.inference.inputs import Item
from keras_condnets.inference.overlays import overlay
from keras_condnets.layers import NeighborhoodSimilarity, PadToGrid
from keras_condnets.models.graph import all_layers, tap
from keras_condnets.tasks import Task, task_of
from keras_condnets.tasks.detection import move_points
from keras_condnets.tasks.task import resample
from keras_condnets.types import Array, PathLike

FEATURES_SHOWN, MOST_SHOWN = 3, 64
CONTEXT = 3
"""Of a large image, the plot shows this many neighborhoods' width around the pixels."""


class SimilarityMaps(NamedTuple):
    """`maps` is `(images, pixels, size, size)`, with NaN at the centre if the layer leaves that out.

    `features` holds the layer's `(height, width, channels)` input for each image, and `cells` is `(images, pixels, 2)`:
    the x and y in it at which each pixel falls.
    """

    maps: Array
    features: list[Array]
    cells: Array
    figure: Figure


class _Column(NamedTuple):
    """One image at working scale. Cell x, y of `features` covers `stride` pixels from `origin + stride * (x, y)`."""

    image: Array
    features: Array
    maps: Array
    cells: Array
    origin: Array
    stride: Array

    def nearby(self) -> tuple[Array, tuple[float, float, float, float]]:
        """The features around the chosen cells, and their left, right, bottom and top edge in the image."""
        margin = CONTEXT * self.maps.shape[-1]
        first = np.maximum(self.cells.min(axis=0) - margin, 0)
        last = np.minimum(self.cells.max(axis=0) + margin + 1, self.features.shape[1::-1])
        (left, top), (right, bottom) = (self.origin + self.stride * corner for corner in (first, last))
        return self.features[first[1] : last[1], first[0] : last[0]], (left, right, bottom, top)


def similarity_maps(
    model: zoo.ModelLike,
    images: PathLike | Sequence[PathLike | Array] | Array,
    pixels: Sequence[float] | Sequence[Sequence[float]] | None = None,
    out: PathLike | None = None,
) -> SimilarityMaps:
    """Each image, some features that enter the model's first NSL, and the similarities around chosen pixels.

    When only appearance differs between the images, the features change and the similarities hardly do.

    ```python
    kc.evaluation.similarity_maps("digits_nsl", ["white.png", "textured.png"], [(14, 8), (5, 20)], out="nsl.png")
    ```

    Args:
        images: A file, or a list or batch of files or HWC arrays.
        pixels: One x, y or several, in each image's own pixels. By default the centre.
    """
    require_type("model", model, keras.Model | str | os.PathLike, "a Keras model, a zoo name, a run or a .keras file")
    require_type("images", images, os.PathLike | Sequence | np.ndarray, "a file, an array or a list of them")
    network = zoo.as_model(model)
    layer = next((layer for layer in all_layers(network) if isinstance(layer, NeighborhoodSimilarity)), None)
    if layer is None:
        raise InputError(f"{network.name} has no neighborhood similarity layer. `models.insert_similarity` adds one.")
    reader, task, channels = tap(network, layer), task_of(network), network.inputs[0].shape[-1]
    if isinstance(images, str | os.PathLike) or (isinstance(images, np.ndarray) and images.ndim < 4):
        images = [images]
    if not 0 < len(images) <= MOST_SHOWN:
        raise InputError(f"Expected from 1 to {MOST_SHOWN} images, one for each column. Received: {len(images):,}")
    options, columns = data.ReadOptions.for_model(task.description, channels), []
    for image in images:
        require_type("images", image, str | os.PathLike | np.ndarray, "files or arrays")
        item = Item("The array", array=ArrayImage(image)) if isinstance(image, np.ndarray) else Item("", Path(image))
        with item.open(options) as source:
            columns.append(_measure(reader, layer, task, source.cropped(task.description.crop).read(), pixels))
    maps, cells = np.stack([column.maps for column in columns]), np.stack([column.cells for column in columns])
    return SimilarityMaps(maps, [column.features for column in columns], cells, saved(_draw(columns, task), out))


def _measure(reader: keras.Model, layer: NeighborhoodSimilarity, task: Task, image: Array, pixels: object) -> _Column:
    size, working = image.shape[:2], task.working_size(image.shape[:2])
    try:
        points = np.atleast_2d(np.asarray(np.floor_divide(size[::-1], 2) if pixels is None else pixels, float))
    except TypeError, ValueError:
        points = np.empty(0)
    if (
        points.shape[1:] != (2,)
        or not 0 < len(points) <= MOST_SHOWN
        or not ((points >= 0) & (points < size[::-1])).all()
    ):
        raise InputError(
            f"Expected `pixels` as up to {MOST_SHOWN} pairs of x, y within {size[1]} x {size[0]}. "
            f"Received: {reprlib.repr(pixels)}"
        )
    image = np.asarray(resample(image, working))
    features, similarities = (
        keras.ops.convert_to_numpy(x[0]).astype(np.float32) for x in reader(image[None], training=False)
    )

    # A dense model pads up to its grid. After that, unpadded convolutions trim both sides alike.
    grid, count = task.description.grid, np.array(features.shape[1::-1])
    padded = np.ceil(np.array(working[::-1]) / grid) * grid
    frame = sum(pad.frame for pad in all_layers(reader) if isinstance(pad, PadToGrid))
    stride = 2 ** np.round(np.log2((padded + 2 * frame) / count))
    origin = (padded - stride * count) / 2 - 0.5
    cells = np.clip((move_points(points, size, working) - origin) // stride, 0, count - 1).astype(int)
    found = similarities[cells[:, 1], cells[:, 0]]
    if not layer.include_center:
        found = np.insert(found, layer.size**2 // 2, np.nan, axis=1)
    return _Column(image, features, found.reshape(-1, layer.size, layer.size), cells, origin, stride)


def _draw(columns: list[_Column], task: Task) -> Figure:
    parts = [column.nearby() for column in columns]
    shown = np.argsort(-parts[0][0].std(axis=(0, 1)))[:FEATURES_SHOWN]
    # One scale along a row, or the change with appearance would be scaled away.
    values = np.concatenate([features.reshape(-1, features.shape[-1]) for features, _ in parts])
    pixels, size = columns[0].maps.shape[:2]
    titles = ["Image", *(f"Feature {k}" for k in shown), *(f"Similarity at {i + 1}" for i in range(pixels))]
    figure = Figure(figsize=(1.2 * len(columns) + 1.2, 1.2 * len(titles)), layout="compressed")
    style = {"xticks": [], "yticks": [], "facecolor": "0.6"}
    grid = figure.subplots(len(titles), len(columns), squeeze=False, subplot_kw=style)
    for axes, title in zip(grid[:, 0], titles, strict=True):
        axes.set_ylabel(title, fontsize="small")
    for panels, column, (features, edges) in zip(grid.T, columns, parts, strict=True):
        picture, radius = panels[0], column.stride * size / 2
        picture.imshow(overlay(column.image, None, task), interpolation="nearest")
        picture.set(xlim=edges[:2], ylim=edges[2:])
        for axes, k in zip(panels[1:-pixels], shown, strict=True):
            axes.imshow(features[..., k], "gray", vmin=values[:, k].min(), vmax=values[:, k].max())
        for i, centre in enumerate(column.origin + column.stride * (column.cells + 0.5)):
            drawn = panels[i - pixels].imshow(column.maps[i], "RdBu_r", vmin=-1, vmax=1)
            badge = {"boxstyle": "circle,pad=0.1", "facecolor": "gold", "linewidth": 0}
            picture.text(*centre, str(i + 1), ha="center", va="center", fontsize="x-small", bbox=badge)
            picture.add_patch(Rectangle(centre - radius, *(2 * radius), fill=False, color="gold", linewidth=0.6))
    figure.colorbar(drawn, ax=grid, ticks=[-1, 0, 1], shrink=pixels / len(titles), anchor=(0, 0))
    return figure
