"""A feature map divided into cells: from pixels to one value per cell, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from keras import ops

from keras_condnets.types import Tensor


@dataclass(frozen=True)
class Division:
    """`length` pixels of one axis, cut into `count` cells of `cell` pixels. The last cell may be ragged.

    Each size is a Python integer or, where it is known only at run time, a scalar tensor.
    """

    length: Tensor
    cell: Tensor
    count: Tensor

    @classmethod
    def of(cls, length: Tensor, cell: Tensor | None) -> Self:
        """Cut `length` pixels into cells of `cell`. With `None` they stay one cell."""
        return cls(length, length, 1) if cell is None else cls(length, cell, (length + cell - 1) // cell)

    def pixels_in(self, index: Tensor) -> Tensor:
        """The length of the cells at `index`: zero for those outside the map."""
        return ops.where(index < 0, 0, ops.clip(self.length - index * self.cell, 0, self.cell))

    def split(self, x: Tensor) -> Tensor:
        """(N, length, D) to (N, count, cell, D). Zeros fill a ragged cell."""
        if self._may_be_ragged:
            x = ops.pad(x, [[0, 0], [0, self.count * self.cell - self.length], [0, 0]])
        outer, _, inner = ops.shape(x)
        return ops.reshape(x, (outer, self.count, self.cell, inner))

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `split`."""
        outer, _, _, inner = ops.shape(x)
        x = ops.reshape(x, (outer, self.count * self.cell, inner))
        return ops.slice(x, (0, 0, 0), (outer, self.length, inner)) if self._may_be_ragged else x

    @property
    def _may_be_ragged(self) -> bool:
        if all(isinstance(size, int) for size in (self.length, self.cell, self.count)):
            return bool(self.count * self.cell != self.length)
        return not (self.cell is self.length or _is_one(self.cell))


class Grid:
    """The cells of a (B, *sides, C) map, counted from its first pixel. By default the whole map is one cell.

    Work at full resolution sees the map as (B, cells along the first axis, their side, all the rest). Every sum and
    broadcast then runs over one middle axis, along long contiguous lines, which TensorFlow does quickly without XLA.

    Args:
        x: A map of the shape to divide.
        cell: The side of a cell along each axis.
    """

    def __init__(self, x: Tensor, cell: Sequence[Tensor] | None = None) -> None:
        _, *sides, self.channels = ops.shape(x)
        self.axes = list(map(Division.of, sides, cell or [None] * len(sides)))
        self.counts = [axis.count for axis in self.axes]

    def areas(self) -> Tensor:
        """The number of pixels in each cell, as (*counts, 1) integers."""
        return box_sizes([axis.pixels_in(ops.arange(axis.count, dtype="int32")) for axis in self.axes])

    def sum(self, x: Tensor) -> Tensor:
        """Add up each cell: (B, *sides, C) to (B, *counts, C)."""
        if self._is_pixels:
            return x
        for axis in range(len(self.axes)):
            x = ops.sum(self._split(x, axis), axis=2)
        return ops.reshape(x, (-1, *self.counts, self.channels))

    def affine(self, x: Tensor, scale: Tensor | None, shift: Tensor) -> Tensor:
        """`x * scale + shift`, where both broadcast to (B, *counts, C): one value for each cell."""
        if self._is_pixels or all(map(_is_one, self.counts)):
            return (x if scale is None else x * scale) + shift
        bands = self._split(x, 0)
        if scale is not None:
            bands = bands * self._to_lines(scale)
        return ops.reshape(self.axes[0].join(bands + self._to_lines(shift)), ops.shape(x))

    def spread(self, values: Tensor) -> Tensor:
        """Give each pixel the value of its cell: (B, *counts, D) to (B, *sides, D)."""
        for axis, division in enumerate(self.axes, start=1):
            values = ops.take(values, ops.arange(division.length, dtype="int32") // division.cell, axis=axis)
        return values

    @property
    def _is_pixels(self) -> bool:
        return all(_is_one(axis.cell) for axis in self.axes)

    def _line(self, axis: int) -> Tensor:
        """How many numbers lie between a pixel and the next along `axis`."""
        return math.prod((later.length for later in self.axes[axis + 1 :]), start=self.channels)

    def _split(self, x: Tensor, axis: int) -> Tensor:
        """To (N, count, cell, line), from a map whose axes from `axis` on are at full resolution."""
        return self.axes[axis].split(ops.reshape(x, (-1, self.axes[axis].length, self._line(axis))))

    def _to_lines(self, values: Tensor) -> Tensor:
        """Repeat each cell's values along all axes but the first, so that they broadcast against the bands."""
        batch, *counts, _ = ops.shape(values)
        for axis in reversed(range(1, len(counts))):
            division, outer, line = self.axes[axis], math.prod(counts[:axis], start=batch), self._line(axis)
            values = ops.reshape(values, (outer, counts[axis], 1, line))
            values = division.join(ops.broadcast_to(values, (outer, division.count, division.cell, line)))
        return ops.reshape(values, (batch, counts[0], 1, self._line(0)))


def box_sizes(sides: Sequence[Tensor]) -> Tensor:
    """The pixels in each box of a grid, as (*counts, 1), from the sides of the boxes along each axis."""
    return math.prod(ops.reshape(side, (-1, *[1] * (len(sides) - axis))) for axis, side in enumerate(sides))


def _is_one(size: Tensor) -> bool:
    return isinstance(size, int) and size == 1
