"""How unlike its training data a model finds an image: from features to levels, and from levels to one score.

A level is the base 2 logarithm of a novelty. A classifier gives one for an image, and a dense model one for each cell.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from keras_condnets.data import Georeference
from keras_condnets.data.images.geo import WGS84
from keras_condnets.data.images.regions import Window
from keras_condnets.inference import formats
from keras_condnets.layers.feature_summary import FeatureSummary
from keras_condnets.types import Array, Size, Tensor

UNFAMILIAR = 2.0
"""The novelty above which an image is taken to be of another kind."""
CELL, WINDOW = 16, 5
"""The side of a cell in pixels at working scale, and the side in cells of what its features are averaged over."""
LARGE, TILE = 1024, 256
"""An image with a side of over `LARGE` pixels also gets a novelty for each `TILE` x `TILE` at working scale."""
HIGHEST_LEVEL = 3.0
"""Levels are squashed below this, so that a blank margin or a label cannot outweigh the rest of an image."""


class NoveltyScore(NamedTuple):
    novelty: float
    unfamiliar: bool

    @classmethod
    def at(cls, level: float) -> Self:
        return cls(2**level, 2**level > UNFAMILIAR)


def levels(summary: FeatureSummary, features: Tensor) -> Tensor:
    """For features with any leading axes: 0 at the summary's edge, and 1 at its limit."""
    ops = keras.ops
    scores = summary.score(ops.reshape(features, (-1, features.shape[-1])), ops)
    slope = math.atanh(1 / HIGHEST_LEVEL) / (summary.limit - summary.edge)
    return ops.reshape(HIGHEST_LEVEL * ops.tanh((scores - summary.edge) * slope), ops.shape(features)[:-1])


def by_pixel(cells: Array, size: Size) -> Array:
    """A dense model's levels for an image of `size`, as `(height, width, 1)`."""
    return cells.repeat(CELL, 1)[:, : size[1]].repeat(CELL, 0)[: size[0], :, None]


class NoveltyTally:
    """The mean level of one image or volume, gathered piece by piece. If `tiled`, also that of each of its tiles."""

    __slots__ = ("_side", "_size", "_sums", "count", "tiled", "total")
    _size: Size
    _side: int

    def __init__(self, tiled: bool = False) -> None:
        self.tiled, self.total, self.count = tiled, 0.0, 0
        self._sums: Array | None = None

    def add(self, found: Sequence[Any]) -> None:
        """The levels of whole images."""
        self.total, self.count = self.total + float(sum(found)), self.count + len(found)

    def add_patches(self, found: Array, cells: Array, size: Size, side: int) -> None:
        """The levels of the patches of `side` at these rows and columns, in an image of `size` at working scale."""
        self.add(found.tolist())
        self._grid(size, side)[:, *cells.T] = found, np.ones(len(found))

    def add_map(self, found: Array, window: Window, size: Size) -> None:
        """The level of each pixel in a window of an image of `size` at working scale, with NaN for nodata."""
        known = ~np.isnan(found)
        starts = [np.unique(np.arange(span.start, span.stop) // TILE, return_index=True) for span in window]
        (rows, tops), (columns, lefts) = starts
        sums = np.stack(
            [
                np.add.reduceat(np.add.reduceat(values, lefts, 1, np.float32), tops, 0, np.float64)
                for values in (found if known.all() else np.nan_to_num(found), known)
            ]
        )
        self.total, self.count = self.total + float(sums[0].sum()), self.count + int(sums[1].sum())
        if self.tiled and max(size) > LARGE:
            self._grid(size, TILE)[:, rows[:, None], columns] += sums

    @property
    def score(self) -> NoveltyScore | None:
        """`None` if the model saw no pixel, as in an image that is all nodata."""
        return NoveltyScore.at(self.total / self.count) if self.count else None

    def tiles(self, size: Size) -> Array | None:
        """Rows of x, y, width, height and novelty, in an image of `size`, for the tiles of which the model saw any."""
        if self._sums is None:
            return None
        cells, (total, count) = np.argwhere(self._sums[1]), self._sums[:, self._sums[1] > 0]
        step = self._side * np.divide(size, self._size)
        starts, stops = (np.minimum(np.rint((cells + end) * step), size)[:, ::-1] for end in (0, 1))
        return np.column_stack([starts, stops - starts, np.exp2(total / count)])

    def _grid(self, size: Size, side: int) -> Array:
        if self._sums is None:
            self._size, self._side, self._sums = size, side, np.zeros((2, *(-(-length // side) for length in size)))
        return self._sums


def joint_score(tallies: Iterable[NoveltyTally]) -> NoveltyScore | None:
    """Of the slices of one volume."""
    joint = NoveltyTally()
    for tally in tallies:
        joint.total, joint.count = joint.total + tally.total, joint.count + tally.count
    return joint.score


def as_cells(novelty: float) -> tuple[str, str]:
    """The `novelty` and `unfamiliar` columns of a table."""
    return f"{novelty:.6f}", str(novelty > UNFAMILIAR)


def write_tiles(path: Path, tiles: Array, georeference: Georeference | None) -> None:
    """In a geo-referenced image each tile also gets the place of its centre, so that a GIS can open the table."""
    header = ["x", "y", "width", "height", "novelty", "unfamiliar"]
    rows: Iterator[tuple[object, ...]] = ((*map(int, tile[:4]), *as_cells(tile[4])) for tile in tiles)
    if georeference:
        from rasterio.warp import transform

        places = transform(georeference.crs, WGS84, *georeference.to_map(tiles[:, :2] + tiles[:, 2:4] / 2 - 0.5).T)
        header += ["longitude", "latitude"]
        rows = ((*row, round(x, 7), round(y, 7)) for row, x, y in zip(rows, *places, strict=True))
    formats.write_table(path, header, rows)


def read_tiles(path: Path) -> Array:
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(5), ndmin=2)
