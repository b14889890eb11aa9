"""Neighbour products on a map of any size: one small matrix product for each tile.

A tile's pixels times those of its halo give every product that the tile needs, among some that it does not:

    tiles (n, tile, C)  @  halos (n, halo, C)^T  ->  pairs (n, tile, halo)  -- pick ->  y (n, tile, offsets)
    g (n, tile, offsets)  -- place ->  weights (n, tile, halo)  @  halos (n, halo, C)  ->  d (n, tile, C)

Picking single numbers would take longer than the product, so the shapes are chosen to move `size` at a time. A tile
is `size` pixels wide. Its halo is `2 * size` wide, and leaves out its last pixel, which nothing needs. So each row of
`pairs` is one short of a multiple of `size`, which cancels the step to the right from one pixel to the next: every row
of every neighborhood is a run that starts on a multiple of `size`.

The images are stacked into one tall sheet, with margins of zeros, and the sheet is cut into bands that fit in a cache.
"""

import math

import numpy as np
from keras import ops

from keras_condnets.ops.similarity_types import Products
from keras_condnets.ops.types import Tensor

_BAND_NUMBERS = 2**20
_MOST_BANDS = 16
_BANDS_FOR_ANY_SIZE = 8


def tile_products(u: Tensor, size: int, include_center: bool) -> Products:
    """Neighbour products of `u` (B, H, W, C), of which only C must be known in advance."""
    grid = _Grid(u, size)
    bands = grid.split(u)
    halos = [grid.halos(band) for band in bands]

    def products(band: Tensor, halos: Tensor) -> Tensor:
        y = grid.pick(ops.matmul(grid.tiles(band), ops.swapaxes(halos, 1, 2)))
        center = size**2 // 2
        return y if include_center else ops.concatenate([y[:, :center], y[:, center + 1 :]], axis=1)

    def pull_back(g: Tensor) -> Tensor:
        weights = grid.place([_add_mirror(band, size) for band in grid.split(g)])
        return grid.join(list(map(ops.matmul, weights, halos)))

    return grid.join(list(map(products, bands, halos))), pull_back


class _Grid:
    """Where the bands, tiles, halos and runs lie. Sizes of the image are ints if known, and scalar tensors if not."""

    def __init__(self, u: Tensor, size: int) -> None:
        self.batch, self.height, self.width, channels = ops.shape(u)
        self.size, self.radius = size, size // 2
        # Taller tiles copy fewer halo pixels, and compute more pairs in vain. This height about balances the two.
        self.rows = max(2, math.isqrt(channels))
        self.tile, self.halo = self.rows * size, (self.rows + size - 1) * 2 * size - 1
        self.across = (self.width + size - 1) // size
        self.pitch = (self.across + 1) * size
        self.sheet_height = self.batch * (self.height + self.radius)

        # The bands are unrolled, because a loop with results of unknown shape does not convert to LiteRT's builtins.
        numbers = self.sheet_height // self.rows * self.across * self.halo * (self.tile + channels)
        self.bands = min(numbers // _BAND_NUMBERS + 1, _MOST_BANDS) if isinstance(numbers, int) else _BANDS_FOR_ANY_SIZE
        self.down = self.sheet_height // (self.bands * self.rows) + 1
        self.band_height = self.down * self.rows

        self._tile_pixels = self._pixels(self.tile, size, inset=self.radius)
        self._halo_pixels = self._pixels(self.halo, 2 * size, inset=0)
        y, x, dy = np.ogrid[: self.rows, :size, :size]
        self._runs = (((y * size + x) * self.halo + (y + dy) * 2 * size + x) // size).astype("int32")

    def split(self, x: Tensor) -> list[Tensor]:
        """(B, H, W, D) to bands (band_height + 2 * radius, pitch, D), which overlap by their margins."""
        radius, height = self.radius, self.band_height
        sheet = ops.pad(x, ((0, 0), (radius, 0), (radius, self.pitch - self.width - radius), (0, 0)))
        sheet = ops.reshape(sheet, (self.sheet_height, self.pitch, x.shape[-1]))
        sheet = ops.pad(sheet, ((0, self.bands * height + 2 * radius - self.sheet_height), (0, 0), (0, 0)))
        return [sheet[i * height : (i + 1) * height + 2 * radius] for i in range(self.bands)]

    def tiles(self, band: Tensor) -> Tensor:
        return ops.take(_flatten(band), self._tile_pixels, axis=0)

    def halos(self, band: Tensor) -> Tensor:
        return ops.take(_flatten(band), self._halo_pixels, axis=0)

    def pick(self, pairs: Tensor) -> Tensor:
        """A band's pairs (n, tile, halo) to its neighborhoods (n * tile, size**2)."""
        runs = ops.reshape(pairs, (-1, self.rows * self.halo, self.size))
        return ops.reshape(ops.take(runs, self._runs.ravel(), axis=1), (-1, self.size**2))

    def place(self, bands: list[Tensor]) -> list[Tensor]:
        """Neighborhoods (band_height, pitch, size**2) to where `pick` finds them in (n, tile, halo), among zeros."""
        size = self.size
        used, y, x, dy = np.zeros((4, self.rows * self.halo), "int32")
        used[self._runs] = 1
        y[self._runs], x[self._runs], dy[self._runs] = np.indices(self._runs.shape)
        pixel = _column(self.across) * size + (ops.multiply(y, self.pitch) + x + self.radius)
        blank = self.width + 2 * self.radius  # A pixel of the margin with no neighbour in the image.
        index = ops.where(used.astype(bool), pixel * size + dy, blank * size)
        runs = (ops.reshape(band, (self.down, -1, size)) for band in bands)
        return [ops.reshape(ops.take(band, index, axis=1), (-1, self.tile, self.halo)) for band in runs]

    def join(self, bands: list[Tensor]) -> Tensor:
        """Each band's pixels (..., D), tile by tile, to (B, H, W, D)."""
        y = _column(self.batch) * (self.height + self.radius) + _range(self.height)
        x = _range(self.width)
        down = y // self.rows * (self.across * self.tile) + y % self.rows * self.size
        index = ops.expand_dims(down, 2) + (x // self.size * self.tile + x % self.size)
        return ops.take(_flatten(ops.concatenate(bands)), index, axis=0)

    def _pixels(self, count: int, columns: int, inset: int) -> Tensor:
        """(n, count): where in a band the first `count` pixels of a rectangle at each tile lie."""
        corners = _column(self.down) * (self.rows * self.pitch) + _range(self.across) * self.size
        y, x = np.divmod(np.arange(count, dtype="int32"), columns)
        return ops.reshape(corners, (-1, 1)) + (ops.multiply(y + inset, self.pitch) + x + inset)


def _add_mirror(g: Tensor, size: int) -> Tensor:
    """`g(x, v) + g(x + v, -v)` for a band, less its top and bottom margins. A missing centre comes back as zeros."""
    height, pitch, offsets = ops.shape(g)
    radius = size // 2
    height -= 2 * radius
    # With one line for each row and offset, after a blank one, a move up or down is a choice of lines.
    lines = ops.pad(ops.reshape(ops.swapaxes(g, 1, 2), (-1, pitch)), ((1, 0), (0, 0)))
    channel = np.arange(offsets, dtype="int32")
    if offsets < size**2:
        channel = np.insert(channel, offsets // 2, -1)

    def take(dy: np.ndarray, channel: np.ndarray) -> Tensor:
        line = _column(height) * offsets + (1 + (radius + dy) * offsets + channel)
        return ops.take(lines, ops.where(channel < 0, 0, line), axis=0)

    dy = np.arange(size**2, dtype="int32") // size - radius
    own, mirror = take(0 * dy, channel), take(dy, channel[::-1])
    # Reading `size` lines as if each were one longer moves each a pixel further left than the one before.
    mirror = ops.pad(ops.reshape(mirror, (-1, size * pitch)), ((0, 0), (radius, radius + 1)))
    mirror = ops.reshape(mirror, (height, size**2, pitch + 1))[..., :-1]
    return ops.swapaxes(own + mirror, 1, 2)


def _flatten(x: Tensor) -> Tensor:
    return ops.reshape(x, (-1, x.shape[-1]))


def _range(count: Tensor) -> Tensor:
    return ops.arange(count, dtype="int32")


def _column(count: Tensor) -> Tensor:
    return ops.expand_dims(_range(count), 1)
