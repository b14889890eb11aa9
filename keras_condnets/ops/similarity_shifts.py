"""Neighbour products with few offsets and channels, where matrices would be tiny: shift the map and multiply."""

from keras import ops

from keras_condnets.ops.similarity_types import Products
from keras_condnets.ops.types import Tensor


def shift_products(u: Tensor, size: int, include_center: bool) -> Products:
    """Neighbour products of `u` (B, H, W, C), of which only C must be known in advance."""
    batch, height, width, _ = ops.shape(u)
    radius, pitch = size // 2, width + size // 2
    pixels, margin = batch * (height + radius) * pitch, radius * pitch + radius
    # With all pixels in one line, zeros between the rows, a neighbour is a fixed number of steps away.
    offsets = range(-radius, radius + 1)
    steps = [dy * pitch + dx for dy in offsets for dx in offsets if dy or dx or include_center]

    def to_lines(x: Tensor) -> Tensor:
        """(B, H, W, D) to (D, margin + pixels + margin)."""
        x = ops.pad(x, ((0, 0), (0, radius), (0, radius), (0, 0)))
        return ops.pad(ops.transpose(ops.reshape(x, (pixels, x.shape[-1]))), ((0, 0), (margin, margin)))

    def to_image(lines: Tensor) -> Tensor:
        """(D, pixels) to (B, H, W, D)."""
        return ops.reshape(ops.transpose(lines), (batch, height + radius, pitch, lines.shape[0]))[:, :height, :width]

    def shift(lines: Tensor, step: Tensor) -> Tensor:
        return lines[..., margin + step : margin + step + pixels]

    lines = to_lines(u)

    def pull_back(g: Tensor) -> Tensor:
        g = ops.unstack(to_lines(g))
        terms = ((shift(g[v], 0) + shift(g[-1 - v], step)) * shift(lines, step) for v, step in enumerate(steps))
        return to_image(sum(terms, next(terms)))

    # y(x, -v) = y(x - v, v), so half of the offsets give the rest.
    half, here = len(steps) // 2, shift(lines, 0)
    ahead = [ops.sum(here * shift(lines, step), axis=0) for step in steps[half:]]
    behind = [ops.pad(ahead[-1 - v], ((-step, 0),))[:pixels] for v, step in enumerate(steps[:half])]
    return to_image(ops.stack(behind + ahead)), pull_back
