"""How unlike its training data a model finds an image: from features to levels, and from levels to one score.

A level is the base 2 logarithm of a novelty. A classifier gives one for an image, and a dense model one for each cell.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from keras_condnets.data.images.regions import Window
from keras_condnets.layers.feature_summary import FeatureSummary
from keras_condnets.types import Array, Size, Tensor

UNFAMILIAR = 2.0
"""The novelty above which an image is taken to be of another kind."""
CELL, WINDOW = 16, 5
"""The side of a cell in pixels at working scale, and the side in cells of what its features are averaged over."""
TILE = 256
"""The side, at working scale, of the parts of a large image that each get a novelty."""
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
        if self.tiled and max(size) > TILE:
            self._grid(size, TILE)[:, rows[:, None], columns] += sums

    @property
    def score(self) -> NoveltyScore | None:
        """`None` if the model saw no pixel, as in an image that is all nodata."""
        return NoveltyScore.at(self.total / self.count) if self.count else None

    def tiles(self, size: Size) -> tuple[Array, tuple[float, float]] | None:
        """Each tile's novelty, NaN where the model saw nothing, and a tile's height and width in an image of `size`."""
        if self._sums is None:
            return None
        with np.errstate(invalid="ignore"):
            novelty = np.exp2(self._sums[0] / self._sums[1], dtype=np.float32)
        return novelty, (self._side * size[0] / self._size[0], self._side * size[1] / self._size[1])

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
