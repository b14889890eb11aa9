"""Neighbour products with few offsets and channels, where matrices would be tiny: shift the map and multiply."""

from keras import ops

from keras_condnets.ops.similarity.bands import Bands, flatten, line
from keras_condnets.ops.similarity.interface import Products
from keras_condnets.types import Tensor

_MOST_CHANNELS_FIRST = 16


def shift_products(u: Tensor, size: int, include_center: bool) -> Products:
    """Neighbour products of `u` (B, H, W, C), of which only C must be known in advance."""
    _, _, width, channels = ops.shape(u)
    radius, pitch = size // 2, width + size - 1
    bands = Bands(u, radius, pitch, step=1, work=size**2 * channels // 2, most=8)
    # With a band as one line of pixels, a neighbour is a fixed number of steps away.
    offsets = range(-radius, radius + 1)
    steps = [dy * pitch + dx for dy in offsets for dx in offsets if dy or dx or include_center]
    margin, length, half = radius * pitch + radius, bands.height * pitch - 2 * radius, len(steps) // 2
    # Loops are quick along the last axis if it is long. So few channels go first, and many stay last.
    depth = int(channels > _MOST_CHANNELS_FIRST)
    arrange = ops.convert_to_tensor if depth else ops.transpose

    def split(x: Tensor) -> list[Tensor]:
        return [arrange(flatten(band)) for band in bands.split(x)]

    def join(lines: list[Tensor]) -> Tensor:
        return bands.join(list(map(arrange, lines)), line(bands.height) * pitch, line(width))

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
