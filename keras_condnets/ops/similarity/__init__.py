"""Neighborhood similarity and its exact gradient. docs/nsl.md derives both."""

import math
from collections.abc import Callable

from keras import ops

from keras_condnets.ops.similarity.interface import Products, Pullback
from keras_condnets.ops.similarity.pairs import pair_products
from keras_condnets.ops.similarity.shifts import shift_products
from keras_condnets.ops.similarity.tiles import tile_products
from keras_condnets.ops.windows import window_mean
from keras_condnets.types import Tensor

# By neighborhood size. Measured on a CPU, forward and backward.
_MOST_CHANNELS_TO_SHIFT = {3: math.inf, 5: 8, 7: 4}


def neighborhood_similarity(
    x: Tensor, size: int, include_center: bool = False, centering_window: int | None = None, epsilon: float = 1e-6
) -> Tensor:
    """The cosine between each pixel's centred features and those of the `size` x `size` pixels around it.

    `x` is (B, H, W, C) in float32 or float64, with only C known in advance. The result is (B, H, W, offsets).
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


def _fastest_products(x: Tensor, size: int) -> Callable[[Tensor, int, bool], Products]:
    _, height, width, channels = x.shape
    # All pairs of pixels grow with the square of the map, so they are only for one about as small as a neighborhood.
    if isinstance(height, int) and isinstance(width, int) and height * width <= min(max(4 * size**2, 64), 1024):
        return pair_products
    return shift_products if channels <= _MOST_CHANNELS_TO_SHIFT.get(size, 0) else tile_products


def _level(x: Tensor) -> Tensor:
    """Subtract one pixel, which centring undoes. The mean of a flat image rounds; a difference of equals does not."""
    return x - ops.stop_gradient(x[:, :1, :1])


@ops.custom_gradient
def _center(x: Tensor) -> tuple[Tensor, Pullback]:
    """Subtract the image's mean. That is a projection and so its own gradient, in fewer passes than autodiff takes."""

    def project(x: Tensor) -> Tensor:
        return x - ops.mean(x, axis=(1, 2), keepdims=True)

    return project(_level(x)), project


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return ops.sum(a * b, axis=-1, keepdims=True)
