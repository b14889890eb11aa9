"""Which cuts of an image a dense model must see to predict one window of it, and how their outputs join."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from keras_condnets.data.images.regions import Window, blocks, overlap, size_of, spans_of, whole, window_of, within
from keras_condnets.errors import InputError
from keras_condnets.layers import Description
from keras_condnets.types import Array, Size

type Span = tuple[int, int]
type Flip = tuple[int, ...]
"""The axes to reverse."""
type Margins = tuple[Span, ...]
"""For each axis of a cut, how many cells of the model's grid lie before and after the part that is kept."""
NO_MARGINS: Margins = ((0, 0), (0, 0))

MEMORY = 650 * 2**20
"""Bytes that the feature maps of one tile may take. TensorFlow itself takes about 1.2 GB."""
BLOCK = 256
"""The side of a block in the TIFFs that are written, and of the smallest default tile."""
BLENDED_TILE = 1024
"""Also the window of a model that does not know its training size."""


class Cut(NamedTuple):
    window: Window
    flip: Flip


@dataclass(frozen=True)
class Tiling(ABC):
    """Cuts are placed by the whole image, never by the window asked for, so no prediction depends on `tile`."""

    tile: int
    """The side of the part that is kept."""
    uncut: int
    """A side of up to this many pixels is not divided."""
    flips: Sequence[Flip]

    def tiles(self, size: Size) -> list[Window]:
        height, width = (side if side <= self.uncut else self.tile for side in size)
        return blocks(whole(size), (height, width))

    def cuts(self, wanted: Window, size: Size) -> list[Cut]:
        def along(axis: int, reverse: bool) -> list[Span]:
            (start, stop), length = spans_of(wanted)[axis], size[axis]
            if not reverse:
                return self._spans(start, stop, length)
            return [(length - b, length - a) for a, b in self._spans(length - stop, length - start, length)]

        return [
            Cut(window_of(spans), flip)
            for flip in self.flips
            for spans in product(along(0, 0 in flip), along(1, 1 in flip))
        ]

    def margins(self, cuts: Sequence[Cut], wanted: Window) -> Margins:
        """Those that all of `cuts` have around `wanted`."""
        return NO_MARGINS

    def join(self, cuts: Sequence[Cut], outputs: Sequence[Array], wanted: Window) -> Array:
        """The probabilities in `wanted`, from the model's output for each of `cuts`."""
        if (found := outputs[0].shape[:2]) != (expected := size_of(cuts[0].window)):
            raise InputError(f"Expected an output of the input's size. For {expected} the model gives {found}.")
        if len(cuts) == 1:
            return outputs[0][within(wanted, cuts[0].window)]
        total = np.zeros((*size_of(wanted), outputs[0].shape[-1]), np.float32)
        weight = np.zeros((*size_of(wanted), 1), np.float32)
        rows, columns = (self._weights(side) for side in expected)
        for (window, flip), output in zip(cuts, outputs, strict=True):
            shared = overlap(window, wanted)
            taken, put = within(shared, window), within(shared, wanted)
            weights = 1.0 if rows is None or columns is None else np.outer(rows[taken[0]], columns[taken[1]])[..., None]
            total[put] += weights * np.flip(output, flip)[taken]
            weight[put] += weights
        return np.divide(total, weight, out=total)

    @abstractmethod
    def _spans(self, start: int, stop: int, length: int) -> list[Span]:
        """Along one axis of `length` pixels, the cuts that cover `start:stop`."""

    def _weights(self, side: int) -> Array | None:
        """How much each position along a cut counts, unless all count alike."""
        return None


@dataclass(frozen=True)
class Exact(Tiling):
    """For a bounded receptive field: one cut that starts on the grid and holds all that the window's pixels see."""

    grid: int
    halo: int

    def margins(self, cuts: Sequence[Cut], wanted: Window) -> Margins:
        if len(cuts) > 1:
            return NO_MARGINS
        axes = zip(within(wanted, cuts[0].window), size_of(cuts[0].window), strict=True)
        return tuple(
            (kept.start // self.grid, (_round_up(side, self.grid) - kept.stop) // self.grid) for kept, side in axes
        )

    def _spans(self, start: int, stop: int, length: int) -> list[Span]:
        first, last = (start - self.halo) // self.grid * self.grid, _round_up(stop + self.halo, self.grid)
        return [(max(0, first), min(length, last))]


@dataclass(frozen=True)
class Blended(Tiling):
    """For a model with image-wide statistics: cuts of its training size that overlap by half and fade out."""

    side: int

    def _spans(self, start: int, stop: int, length: int) -> list[Span]:
        side = min(self.side, length)
        starts = [*range(0, length - side, max(1, side // 2)), length - side]
        return [(first, first + side) for first in starts if start - side < first < stop]

    def _weights(self, side: int) -> Array:
        return np.asarray(np.sin((np.arange(side) + 0.5) * np.pi / side) ** 2, np.float32)


def choose_tiling(description: Description, tile: int | None, flips: Sequence[Flip], bytes_per_pixel: float) -> Tiling:
    """How to cut images for a dense model. The default tile weighs repeated work in the halo against memory."""
    if (halo := description.halo) is None:
        side = description.input_size or BLENDED_TILE
        tile = tile or max(BLENDED_TILE, 2 * side)
        return Blended(tile, tile, flips, side)
    if tile:
        tile = uncut = _round_up(tile, description.grid)
    else:
        roomy, utmost = (int(math.sqrt(times * MEMORY / bytes_per_pixel)) - 2 * halo for times in (1, 2))
        # Around a tile under eight halos lies more than half as much again, so it may take twice the memory.
        # One over 16 gains little.
        tile = min(max(roomy, min(8 * halo, utmost), BLOCK), max(1024, 16 * halo))
        tile = _round_up(tile // (BLOCK // 2) * (BLOCK // 2), description.grid)
        uncut = max(tile, min(roomy, 2 * tile)) + 2 * halo
    return Exact(tile, uncut, flips, description.grid, halo)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
