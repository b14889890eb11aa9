"""The working scale: the size at which a dense model sees an image."""

from typing import TypeAlias

import keras

from keras_condnets.layers import Description
from keras_condnets.ops.types import Tensor

Size: TypeAlias = tuple[int, int]
"""Height and width."""

SAME_SCALE = 0.02
"""Pixel sizes this close count as equal: resampling would blur more than the difference matters."""


def working_size(description: Description, size: Size, pixel_size: float | None = None) -> Size:
    """The size to which an image of `size`, with `pixel_size` metres per pixel if known, is brought for the model."""
    if description.pixel_size and pixel_size and pixel_size > 0:
        zoom = pixel_size / description.pixel_size
        if abs(zoom - 1) <= SAME_SCALE:
            return size
        return max(1, round(size[0] * zoom)), max(1, round(size[1] * zoom))
    if description.image_size:
        return fit_side(size[0], max(size), description.image_size), fit_side(
            size[1], max(size), description.image_size
        )
    return size


def fit_side(side: Tensor, longer_side: Tensor, image_size: int) -> Tensor:
    """`side`, scaled as `longer_side` is to `image_size` and rounded up. Takes integers, or tensors in a graph."""
    return (side * image_size + longer_side - 1) // longer_side


def resample(maps: Tensor, size: tuple[Tensor, Tensor]) -> Tensor:
    """Images or probabilities, `([batch,] height, width, channels)`, at another size: bilinear, antialiased."""
    maps = keras.ops.cast(maps, "float32")
    if all(isinstance(side, int) for side in size) and tuple(maps.shape[-3:-1]) == tuple(size):
        return maps
    return keras.ops.image.resize(maps, size, antialias=True)
