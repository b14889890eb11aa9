"""Neighbour products on a small map: multiply all pixels with each other, then pick the neighbours."""

import numpy as np
from keras import ops

from keras_condnets.ops.similarity.interface import Products
from keras_condnets.types import Tensor


def pair_products(u: Tensor, size: int, include_center: bool) -> Products:
    """Neighbour products of `u` (B, H, W, C), of which all but B must be known in advance."""
    _, height, width, channels = u.shape
    pixels = height * width
    pixel = np.arange(pixels)[:, None]
    dy, dx = np.indices((size, size)).reshape(2, -1) - size // 2
    kept = (dy != 0) | (dx != 0) | include_center
    y, x = pixel // width + dy[kept], pixel % width + dx[kept]
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    pair_of_output = np.where(inside, pixel * pixels + y * width + x, -1)
    u = ops.reshape(u, (-1, pixels, channels))

    def pull_back(g: Tensor) -> Tensor:
        output_of_pair = np.full((pixels, pixels), -1)
        output_of_pair.flat[pair_of_output[inside]] = np.flatnonzero(inside)
        weights = _pick(ops.reshape(g, (-1, inside.size)), output_of_pair, output_of_pair.T)
        return ops.reshape(ops.matmul(ops.reshape(weights, (-1, pixels, pixels)), u), (-1, height, width, channels))

    pairs = ops.reshape(ops.matmul(u, ops.swapaxes(u, 1, 2)), (-1, pixels**2))
    return ops.reshape(_pick(pairs, pair_of_output), (-1, height, width, inside.shape[1])), pull_back


def _pick(x: Tensor, *indices: np.ndarray) -> Tensor:
    """The sum of `x[:, index]` over the indices, in which -1 picks zero."""
    # With the batch last, each index moves a whole row, which is worth two transposes.
    rows = ops.pad(ops.transpose(x), ((1, 0), (0, 0)))
    first, *rest = (ops.take(rows, (index.ravel() + 1).astype("int32"), axis=0) for index in indices)
    return ops.transpose(sum(rest, first))
