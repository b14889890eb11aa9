"""Neighbour products on a map of any size: one small matrix product for each tile.

A tile's pixels times those of its halo give every product that the tile needs, among some that it does not:

    tiles (n, tile, C)  @  halos (n, halo, C)^T  ->  pairs (n, tile, halo)  -- pick ->  y (n, tile, offsets)
    g (n, tile, offsets)  -- place ->  weights (n, tile, halo)  @  halos (n, halo, C)  ->  d (n, tile, C)

Picking single numbers would take longer than the product, so the shapes are chosen to move `size` at a time. A tile
is `size` pixels wide. Its halo is `2 * size` wide, and leaves out its last pixel, which nothing needs. So each row of
`pairs` is one short of a multiple of `size`, which cancels the step to the right from one pixel to the next: every row
of every neighborhood is a run that starts on a multiple of `size`.
"""

import math

import numpy as np
from keras import ops

from keras_condnets.ops.similarity.bands import Bands, column, flatten, line
from keras_condnets.ops.similarity.interface import Products
from keras_condnets.types import Tensor


def tile_products(u: Tensor, size: int, include_center: bool) -> Products:
    """Neighbour products of `u` (B, H, W, C), of which only C must be known in advance."""
    _, _, width, channels = ops.shape(u)
    # Taller tiles copy fewer halo pixels, and compute more pairs in vain. This height about balances the two.
    radius, rows = size // 2, max(2, math.isqrt(channels))
    tile, halo = rows * size, (rows + size - 1) * 2 * size - 1
    across = (width + size - 1) // size
    pitch = (across + 1) * size
    bands = Bands(u, radius, pitch, step=rows, work=halo + halo * channels // tile, most=16)
    down = bands.height // rows
    pixels = list(map(flatten, bands.split(u)))

    # Which run of a tile's pairs holds row `dy` of the neighborhood of its pixel (y, x).
    y, x, dy = np.indices((rows, size, size), dtype="int32").reshape(3, -1)
    runs = ((y * size + x) * halo + (y + dy) * 2 * size + x) // size

    def cut(count: int, columns: int, inset: int) -> list[Tensor]:
        """For each band, (n, count, C): the first `count` pixels of a rectangle at each tile."""
        corners = ops.reshape(column(down) * (rows * pitch) + line(across) * size, (-1, 1))
        index = corners + ((line(count) // columns + inset) * pitch + line(count) % columns + inset)
        return [ops.take(band, index, axis=0) for band in pixels]

    def join(tiles: list[Tensor]) -> Tensor:
        y, x = line(bands.height), line(width)
        return bands.join(tiles, y // rows * (across * tile) + y % rows * size, x // size * tile + x % size)

    def products(tiles: Tensor, halos: Tensor) -> Tensor:
        pairs = ops.reshape(ops.matmul(tiles, ops.swapaxes(halos, 1, 2)), (-1, rows * halo, size))
        picked, center = ops.reshape(ops.take(pairs, runs, axis=1), (-1, size**2)), size**2 // 2
        return picked if include_center else ops.concatenate([picked[:, :center], picked[:, center + 1 :]], axis=1)

    def pull_back(g: Tensor) -> Tensor:
        # For each run of the weights, the run of `g` that it takes, or else one of zeros from the right margin.
        used, source_y, source_x, source_dy = sources = np.zeros((4, rows * halo), "int32")
        sources[:, runs] = np.ones_like(y), y, x, dy
        pixel = column(across) * size + (ops.multiply(source_y, pitch) + source_x + radius)
        index = ops.where(used.astype(bool), pixel * size + source_dy, (width + 2 * radius) * size)

        def gradient(g: Tensor, halos: Tensor) -> Tensor:
            weights = ops.take(ops.reshape(_add_mirror(g, size), (down, -1, size)), index, axis=1)
            return ops.matmul(ops.reshape(weights, (-1, tile, halo)), halos)

        return join(list(map(gradient, bands.split(g), halos)))

    tiles, halos = cut(tile, size, inset=radius), cut(halo, 2 * size, inset=0)
    return join(list(map(products, tiles, halos))), pull_back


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
        index = column(height) * offsets + (1 + (radius + dy) * offsets + channel)
        return ops.take(lines, ops.where(channel < 0, 0, index), axis=0)

    dy = np.arange(size**2, dtype="int32") // size - radius
    own, mirror = take(0 * dy, channel), take(dy, channel[::-1])
    # Reading `size` lines as if each were one longer moves each a pixel further left than the one before.
    mirror = ops.pad(ops.reshape(mirror, (-1, size * pitch)), ((0, 0), (radius, radius + 1)))
    mirror = ops.reshape(mirror, (height, size**2, pitch + 1))[..., :-1]
    return ops.swapaxes(own + mirror, 1, 2)
