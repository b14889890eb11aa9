"""Means over a sliding window."""

from keras import ops

from keras_condnets.ops.types import Tensor


def window_mean(x: Tensor, size: int) -> Tensor:
    """The mean of `x` (B, H, W, C) over the `size` x `size` pixels around each pixel that lie inside the image."""
    columns = ops.average_pool(x, (size, 1), strides=1, padding="same", data_format="channels_last")
    return ops.average_pool(columns, (1, size), strides=1, padding="same", data_format="channels_last")
