"""Neighborhood similarity and its exact gradient. docs/nsl.md derives both.

Three functions compute the products of each pixel of `u` (B, *sides, C) with its neighbours, on a grid of any
dimension. Each is the fastest for some shapes, and all need C to be known in advance.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from keras import ops

from keras_condnets.ops.windows import window_mean
from keras_condnets.types import Tensor

type Pullback = Callable[[Tensor], Tensor]
"""From the gradient at a function's output to the gradient at its input."""
type Products = tuple[Tensor, Pullback]
"""`y(x, v) = <u(x), u(x + v)>`, and its pullback `d(x) = sum over v of (g(x, v) + g(x + v, -v)) * u(x + v)`."""

# By the pixels in a neighborhood. Measured on a CPU, forward and backward.
_MOST_CHANNELS_TO_SHIFT = {3**2: math.inf, 5**2: 8, 3**3: 32, 7**2: 4}
_MOST_CHANNELS_FIRST = 16
_BAND_NUMBERS = 2**20  # About how many numbers one of the `Bands` may hold.


def neighborhood_similarity(
    x: Tensor, size: int, include_center: bool = False, centering_window: int | None = None, epsilon: float = 1e-6
) -> Tensor:
    """The cosine between each pixel's centred features and those in the square or cube of side `size` around it.

    `x` is (B, *sides, C) in float32 or float64, with only C known in advance. The result is (B, *sides, offsets).
    `keras_condnets.layers.NeighborhoodSimilarity` describes the arguments and checks them.
    """
    products = _fastest_products(x, size)

    @ops.custom_gradient
    def cosines(c: Tensor) -> tuple[Tensor, Pullback]:
        scale = ops.rsqrt(_dot(c, c) + epsilon)
        u = c * scale
        y, pull_back = products(u, size, include_center)

        def gradient(g: Tensor) -> Tensor:
            d = pull_back(ops.convert_to_tensor(g))
            return (d - u * _dot(u, d)) * scale

        return y, gradient

    if centering_window is None:
        return cosines(_center(x))
    x = _level(x)
    return cosines(x - window_mean(x, centering_window))


def neighbor_offsets(size: int, dimensions: int, include_center: bool) -> list[tuple[int, ...]]:
    """The neighbour that each channel of the result stands for."""
    steps = range(-(size // 2), size // 2 + 1)
    return [offset for offset in itertools.product(steps, repeat=dimensions) if any(offset) or include_center]


def _fastest_products(x: Tensor, size: int) -> Callable[[Tensor, int, bool], Products]:
    _, *sides, channels = x.shape
    neighbors = size ** len(sides)
    # All pairs of pixels grow with the square of the map, so they are only for one about as small as a neighborhood.
    if all(isinstance(side, int) for side in sides) and math.prod(sides) <= min(max(4 * neighbors, 64), 1024):
        return pair_products
    return shift_products if channels <= _MOST_CHANNELS_TO_SHIFT.get(neighbors, 0) else tile_products


def _level(x: Tensor) -> Tensor:
    """Subtract one pixel, which centring undoes. The mean of a flat image rounds; a difference of equals does not."""
    return x - ops.stop_gradient(x[:, *[slice(1)] * (len(x.shape) - 2)])


@ops.custom_gradient
def _center(x: Tensor) -> tuple[Tensor, Pullback]:
    """Subtract the image's mean. That is a projection and so its own gradient, in fewer passes than autodiff takes."""

    def project(x: Tensor) -> Tensor:
        return x - ops.mean(x, axis=tuple(range(1, len(x.shape) - 1)), keepdims=True)

    return project(_level(x)), project


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return ops.sum(a * b, axis=-1, keepdims=True)


def pair_products(u: Tensor, size: int, include_center: bool) -> Products:
    """For a small map whose sides are known: multiply all pairs of pixels, then pick the neighbours."""
    _, *sides, channels = u.shape
    pixels = math.prod(sides)
    neighbors = box(sides).T[:, None] + neighbor_offsets(size, len(sides), include_center)
    inside = ((neighbors >= 0) & (neighbors < sides)).all(axis=-1)
    neighbor = np.ravel_multi_index(tuple(neighbors.T), sides, mode="clip").T
    pair_of_output = np.where(inside, np.arange(pixels)[:, None] * pixels + neighbor, -1)
    u = ops.reshape(u, (-1, pixels, channels))

    def pull_back(g: Tensor) -> Tensor:
        output_of_pair = np.full((pixels, pixels), -1)
        output_of_pair.flat[pair_of_output[inside]] = np.flatnonzero(inside)
        weights = _pick(ops.reshape(g, (-1, inside.size)), output_of_pair, output_of_pair.T)
        return ops.reshape(ops.matmul(ops.reshape(weights, (-1, pixels, pixels)), u), (-1, *sides, channels))

    pairs = ops.reshape(ops.matmul(u, ops.swapaxes(u, 1, 2)), (-1, pixels**2))
    return ops.reshape(_pick(pairs, pair_of_output), (-1, *sides, inside.shape[1])), pull_back


def _pick(x: Tensor, *indices: np.ndarray) -> Tensor:
    """The sum of `x[:, index]` over the indices, in which -1 picks zero."""
    # With the batch last, each index moves a whole row, which is worth two transposes.
    rows = ops.pad(ops.transpose(x), ((1, 0), (0, 0)))
    first, *rest = (ops.take(rows, (index.ravel() + 1).astype("int32"), axis=0) for index in indices)
    return ops.transpose(sum(rest, first))


def shift_products(u: Tensor, size: int, include_center: bool) -> Products:
    """For few offsets and channels, where matrices would be tiny: shift the map and multiply."""
    _, *sides, channels = ops.shape(u)
    radius, pitch = size // 2, sides[-1] + size - 1
    bands = Bands(u, radius, pitch, step=1, work=size ** len(sides) * channels // 2, most=8)
    # With a band as one line of pixels, a neighbour is a fixed number of steps away.
    steps = list(map(bands.pixels_to, neighbor_offsets(size, len(sides), include_center)))
    margin, length, half = bands.margin * pitch + radius, bands.height * pitch - 2 * radius, len(steps) // 2
    # Loops are quick along the last axis if it is long. So few channels go first, and many stay last.
    depth = int(channels > _MOST_CHANNELS_FIRST)
    arrange = ops.convert_to_tensor if depth else ops.transpose

    def split(x: Tensor) -> list[Tensor]:
        return [arrange(flatten(band)) for band in bands.split(x)]

    def join(lines: list[Tensor]) -> Tensor:
        return bands.join(list(map(arrange, lines)), line(bands.height) * pitch, line(sides[-1]))

    def shift(lines: Tensor, step: Tensor, before: Tensor = 0) -> Tensor:
        pixels = slice(margin + step - before, margin + step + length)
        return lines[pixels] if depth else lines[:, pixels]

    def products(u: Tensor) -> Tensor:
        # y(x, -v) = y(x - v, v), so half of the offsets give the rest, if they start in the margin.
        here = shift(u, 0, before=margin)
        ahead = [ops.sum(here * shift(u, step, before=margin), depth, keepdims=True) for step in steps[half:]]
        behind = [shift(ahead[-1 - v], steps[v]) for v in range(half)]
        return ops.concatenate(behind + [shift(y, 0) for y in ahead], depth)

    def gradient(u: Tensor, g: Tensor) -> Tensor:
        g = ops.split(g, len(steps), depth)
        terms = ((shift(g[v], 0) + shift(g[-1 - v], step)) * shift(u, step) for v, step in enumerate(steps))
        return sum(terms, next(terms))

    lines = split(u)
    return join(list(map(products, lines))), lambda g: join(list(map(gradient, lines, split(g))))


def tile_products(u: Tensor, size: int, include_center: bool) -> Products:
    """For a map of any size: one small matrix product for each tile.

    A tile's pixels times those of its halo give every product that the tile needs, among some that it does not:

        tiles (n, tile, C)  @  halos (n, halo, C)^T  ->  pairs (n, tile, halo)  -- pick ->  y (n, tile, offsets)
        g (n, tile, offsets)  -- place ->  weights (n, tile, halo)  @  halos (n, halo, C)  ->  d (n, tile, C)

    Picking single numbers would take longer than the product, so the shapes are chosen to move `size` at a time. A tile
    is `size` pixels wide. Its halo is `2 * size` wide, and leaves out its last pixel, which nothing needs. So each row
    of `pairs` is one short of a multiple of `size`, which cancels the step to the right from one pixel to the next:
    every row of every neighborhood is a run that starts on a multiple of `size`. In a volume, a tile lies in one slice
    and its halo in `size` of them.
    """
    _, *sides, channels = ops.shape(u)
    # Taller tiles copy fewer halo pixels, and compute more pairs in vain. This height about balances the two.
    tile_shape = (*[1] * len(sides), max(2, math.isqrt(channels)), size)[-len(sides) :]
    halo_shape = (*(side + size - 1 for side in tile_shape[:-1]), 2 * size)
    tile, halo, neighbors = math.prod(tile_shape), math.prod(halo_shape) - 1, size ** len(sides)
    radius, rows, width = size // 2, tile // size, sides[-1]
    across = (width + size - 1) // size
    pitch = (across + 1) * size
    bands = Bands(u, radius, pitch, step=rows, work=halo + halo * channels // tile, most=16)
    down = bands.height // rows
    pixels = list(map(flatten, bands.split(u)))

    # Which run of a tile's pairs holds each `row` of the neighborhood of each `pixel`.
    pixel, row = box((tile, neighbors // size))
    in_halo = box(tile_shape)[:, pixel] + box([size] * len(sides))[:, row * size]
    runs = ((pixel * halo + np.ravel_multi_index(tuple(in_halo), halo_shape)) // size).astype("int32")

    def cut(offsets: np.ndarray) -> list[Tensor]:
        """For each band, (n, offsets, C): the pixels at these offsets from each tile's first."""
        corners = ops.reshape(column(down) * (rows * pitch) + line(across) * size, (-1, 1))
        index = corners + (bands.pixels_to(offsets) + (bands.margin * pitch + radius))
        return [ops.take(band, index, axis=0) for band in pixels]

    def join(tiles: list[Tensor]) -> Tensor:
        y, x = line(bands.height), line(width)
        return bands.join(tiles, y // rows * (across * tile) + y % rows * size, x // size * tile + x % size)

    def products(tiles: Tensor, halos: Tensor) -> Tensor:
        pairs = ops.reshape(ops.matmul(tiles, ops.swapaxes(halos, 1, 2)), (-1, rows * halo, size))
        picked, center = ops.reshape(ops.take(pairs, runs, axis=1), (-1, neighbors)), neighbors // 2
        return picked if include_center else ops.concatenate([picked[:, :center], picked[:, center + 1 :]], axis=1)

    def pull_back(g: Tensor) -> Tensor:
        # For each run of the weights, the run of `g` that it takes, or else one of zeros from the right margin.
        used, y, x, source_row = sources = np.zeros((4, rows * halo), "int32")
        sources[:, runs] = np.ones_like(row), pixel // size, pixel % size, row
        source, each = column(across) * size + (pitch * y + x + radius), neighbors // size
        index = ops.where(used.astype(bool), source * each + source_row, (width + 2 * radius) * each)

        def gradient(g: Tensor, halos: Tensor) -> Tensor:
            weights = ops.take(ops.reshape(_add_mirror(g, bands, size), (down, -1, size)), index, axis=1)
            return ops.matmul(ops.reshape(weights, (-1, tile, halo)), halos)

        return join(list(map(gradient, bands.split(g), halos)))

    tiles, halos = cut(box(tile_shape)), cut(box(halo_shape)[:, :-1] - radius)
    return join(list(map(products, tiles, halos))), pull_back


def _add_mirror(g: Tensor, bands: Bands, size: int) -> Tensor:
    """`g(x, v) + g(x + v, -v)` for a band, less its top and bottom margins. A missing centre comes back as zeros."""
    height, pitch, offsets, radius = bands.height, bands.pitch, g.shape[-1], size // 2
    *to_row, to_column = box([size] * len(bands.shape[1:])) - radius
    neighbors = len(to_column)
    # With one line for each row and offset, after a blank one, a move to another row is a choice of lines.
    lines = ops.pad(ops.reshape(ops.swapaxes(g, 1, 2), (-1, pitch)), ((1, 0), (0, 0)))
    channel = np.arange(offsets, dtype="int32")
    if offsets < neighbors:
        channel = np.insert(channel, offsets // 2, -1)

    def take(rows_down: Tensor, channel: np.ndarray) -> Tensor:
        index = column(height) * offsets + (1 + (bands.margin + rows_down) * offsets + channel)
        return ops.take(lines, ops.where(channel < 0, 0, index), axis=0)

    own, mirror = take(0, channel), take(bands.rows_to(to_row), channel[::-1])
    # Reading `size` lines as if each were one longer moves each a pixel further left than the one before.
    mirror = ops.pad(ops.reshape(mirror, (-1, size * pitch)), ((0, 0), (radius, radius + 1)))
    mirror = ops.reshape(mirror, (height, neighbors, pitch + 1))[..., :-1]
    return ops.swapaxes(own + mirror, 1, 2)


class Bands:
    """A batch of maps as one tall sheet of their rows, cut into bands that fit in a CPU's cache.

    Zeros lie around each image, and in a volume around each slice too, so a neighbour is a fixed number of rows and
    columns away. Working band by band keeps large intermediate results out of memory. The bands are unrolled, because
    a loop whose results have an unknown shape does not convert to LiteRT's built-in operators.

    Args:
        like: A map (B, *sides, C) of the shape to cut. Sizes are ints if known and scalar tensors if not.
        radius: How far a neighbour may be along each axis.
        pitch: The width of a band, at least `radius` more than the last side.
        step: A band's own height is a multiple of this.
        work: How many numbers the caller's intermediate results hold for each pixel.
        most: The largest number of bands, since each adds to the graph. A map of unknown size gets half as many.

    Attributes:
        margin: The rows that each band has above and below its own `height`.
    """

    def __init__(self, like: Tensor, radius: int, pitch: Tensor, step: int, work: int, most: int) -> None:
        self.shape = batch, *sides, _ = ops.shape(like)[:-1]
        self.radius, self.pitch = radius, pitch
        period, *self._strides = (math.prod(side + radius for side in sides[i:]) for i in range(len(sides) + 1))
        self.margin = self.rows_to([radius] * len(sides))
        numbers = batch * period * pitch * work
        known = isinstance(numbers, int)
        count = min(numbers // _BAND_NUMBERS + 1, most) if known else most // 2
        if len(sides) > 1 and isinstance(period, int):
            # A volume's margins are whole slices, so thin bands would be mostly margin.
            count = min(count, (batch if known else 1) * period // (2 * self.margin) + 1)
        self.height = (batch * period // (count * step) + 1) * step
        self._tops = [i * self.height for i in range(count)]

        # For each row of the sheet, how many rows of the maps lie above it. JAX needs these as plain numbers.
        xp = np if known else ops
        row = xp.maximum(xp.arange(count * self.height + 2 * self.margin + 1, dtype="int32") - self.margin, 0)
        above, rows = 0, 1
        for side in reversed(sides):
            above = xp.minimum(row % (side + radius) * rows + above, side * rows)
            row, rows = row // (side + radius), side * rows
        self._above = xp.minimum(row * rows + above, batch * rows)

    def rows_to(self, offset: Iterable[Tensor]) -> Tensor:
        """How many rows down the sheet an offset along all axes but the last leads. Its parts may be arrays."""
        return sum(stride * steps for stride, steps in zip(self._strides, offset, strict=True))

    def pixels_to(self, offset: Iterable[Tensor]) -> Tensor:
        """How many pixels along a flattened band an offset leads."""
        *to_row, to_column = offset
        return self.pitch * self.rows_to(to_row) + to_column

    def split(self, x: Tensor) -> list[Tensor]:
        """(B, *sides, D) to bands (margin + height + margin, pitch, D), in which the maps start at column `radius`."""
        *outer, width = self.shape
        rows = ops.reshape(x, (math.prod(outer), width, x.shape[-1]))
        margins = (1, 0), (self.radius, self.pitch - width - self.radius), (0, 0)

        def band(above: Tensor) -> Tensor:
            # Row 0 is blank, and stands in wherever the sheet has no row of a map.
            index = (above[1:] - above[0]) * (above[1:] - above[:-1])
            return ops.take(ops.pad(rows[above[0] : above[-1]], margins), index, axis=0)

        return [band(self._above[top : top + self.height + 2 * self.margin + 1]) for top in self._tops]

    def join(self, bands: list[Tensor], row_starts: Tensor, columns: Tensor) -> Tensor:
        """Bands (..., D) to (B, *sides, D). A band's own pixel (y, x) is its number `row_starts[y] + columns[x]`."""
        batch, *sides, _ = self.shape
        sheet_rows = line(batch)
        for side in sides:
            sheet_rows = ops.reshape(ops.expand_dims(sheet_rows, 1) * (side + self.radius) + line(side), (-1,))
        starts = ops.expand_dims(ops.take(row_starts, sheet_rows % self.height), 1)

        def pixels(band: Tensor, top: Tensor) -> Tensor:
            first, stop = self._above[top + self.margin], self._above[top + self.margin + self.height]
            return ops.take(flatten(band), starts[first:stop] + columns, axis=0)

        return ops.reshape(ops.concatenate(list(map(pixels, bands, self._tops))), (*self.shape, bands[0].shape[-1]))


def box(shape: Sequence[int]) -> np.ndarray:
    """The coordinates of every pixel in a box, in row-major order, as (axes, pixels)."""
    return np.indices(shape, dtype="int32").reshape(len(shape), -1)


def flatten(x: Tensor) -> Tensor:
    """(..., D) to (pixels, D)."""
    return ops.reshape(x, (-1, x.shape[-1]))


def line(count: Tensor) -> Tensor:
    """The indices below `count`, as (count,)."""
    return ops.arange(count, dtype="int32")


def column(count: Tensor) -> Tensor:
    """The indices below `count`, as (count, 1)."""
    return ops.expand_dims(line(count), 1)
