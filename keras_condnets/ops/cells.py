"""A feature map divided into cells: from pixels to one value per cell, and back."""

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
    """The cells of a (B, H, W, C) map, counted from its top-left corner. By default the whole map is one cell.

    Work at full resolution sees the map as (B, rows of cells, cell height, W * C). Every sum and broadcast then runs
    over one middle axis, along long contiguous lines, which is what TensorFlow does quickly without XLA.
    """

    def __init__(self, x: Tensor, cell_height: Tensor | None = None, cell_width: Tensor | None = None) -> None:
        _, height, width, self.channels = ops.shape(x)
        self.rows = Division.of(height, cell_height)
        self.columns = Division.of(width, cell_width)

    def areas(self) -> Tensor:
        """The number of pixels in each cell, as (rows, columns, 1) integers."""
        heights, widths = (axis.pixels_in(ops.arange(axis.count, dtype="int32")) for axis in (self.rows, self.columns))
        return ops.reshape(heights, (-1, 1, 1)) * ops.reshape(widths, (1, -1, 1))

    def sum(self, x: Tensor) -> Tensor:
        """Add up each cell: (B, H, W, C) to (B, rows, columns, C)."""
        if self._is_pixels:
            return x
        lines = ops.reshape(ops.sum(self._to_bands(x), axis=2), (-1, self.columns.length, self.channels))
        cells = ops.sum(self.columns.split(lines), axis=2)
        return ops.reshape(cells, (-1, self.rows.count, self.columns.count, self.channels))

    def affine(self, x: Tensor, scale: Tensor | None, shift: Tensor) -> Tensor:
        """`x * scale + shift`, where both are (B or 1, rows or 1, columns or 1, C): one value for each cell."""
        if self._is_pixels or (_is_one(self.rows.count) and _is_one(self.columns.count)):
            return (x if scale is None else x * scale) + shift
        bands = self._to_bands(x)
        if scale is not None:
            bands = bands * self._to_lines(scale)
        return ops.reshape(self.rows.join(bands + self._to_lines(shift)), ops.shape(x))

    def spread(self, values: Tensor) -> Tensor:
        """Give each pixel the value of its cell: (B, rows, columns, D) to (B, H, W, D)."""
        for axis, division in enumerate((self.rows, self.columns), start=1):
            values = ops.take(values, ops.arange(division.length, dtype="int32") // division.cell, axis=axis)
        return values

    @property
    def _is_pixels(self) -> bool:
        return _is_one(self.rows.cell) and _is_one(self.columns.cell)

    def _to_bands(self, x: Tensor) -> Tensor:
        return self.rows.split(ops.reshape(x, (-1, self.rows.length, self.columns.length * self.channels)))

    def _to_lines(self, values: Tensor) -> Tensor:
        """Repeat each cell's values across its width, so that they broadcast against the bands."""
        batch, rows, columns, _ = ops.shape(values)
        values = ops.reshape(values, (batch * rows, columns, 1, self.channels))
        repeated = ops.broadcast_to(values, (batch * rows, self.columns.count, self.columns.cell, self.channels))
        return ops.reshape(self.columns.join(repeated), (batch, rows, 1, self.columns.length * self.channels))


def _is_one(size: Tensor) -> bool:
    return isinstance(size, int) and size == 1
