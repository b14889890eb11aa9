"""Neighbour products on a small map: multiply all pixels with each other, then pick the neighbours."""

from collections.abc import Callable

import numpy as np
from keras import ops

from keras_condnets.ops.types import Tensor


def all_pairs(u: Tensor, size: int, include_center: bool) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`y(x, v) = <u(x), u(x + v)>` and the function from y's gradient to u's, for a fixed height and width."""
    _, height, width, channels = u.shape
    pixels = height * width
    row, column = np.divmod(np.arange(pixels, dtype="int32")[:, None], width)
    dy, dx = np.mgrid[:size, :size].reshape(2, -1) - size // 2
    kept = (dy != 0) | (dx != 0) | include_center
    row, column = row + dy[kept], column + dx[kept]
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)

    # Where each output lies in the (pixels, pixels) matrix of products, and which output each product is.
    pair_of = np.where(inside, np.arange(pixels)[:, None] * pixels + row * width + column, -1).ravel()
    output_of = np.full(pixels**2, -1)
    output_of[pair_of[inside.ravel()]] = np.flatnonzero(inside)

    u = ops.reshape(u, (-1, pixels, channels))

    def pull_back(g: Tensor) -> Tensor:
        weights = ops.reshape(_pick(ops.reshape(g, (-1, inside.size)), output_of), (-1, pixels, pixels))
        d = ops.matmul(weights + ops.swapaxes(weights, 1, 2), u)
        return ops.reshape(d, (-1, height, width, channels))

    pairs = ops.reshape(ops.matmul(u, ops.swapaxes(u, 1, 2)), (-1, pixels**2))
    return ops.reshape(_pick(pairs, pair_of), (-1, height, width, inside.shape[1])), pull_back


def _pick(x: Tensor, index: np.ndarray) -> Tensor:
    """`x[:, index]`, with zero where the index is -1."""
    return ops.take(ops.pad(x, ((0, 0), (1, 0))), (index + 1).astype("int32"), axis=1)
