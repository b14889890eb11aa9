"""Means over a sliding window, one axis after the other.

No sum here runs further than its window and one short block, so the rounding error does not grow with the map, as
that of a summed-area table does.
"""

import math
from collections.abc import Callable

from keras import ops

from keras_condnets.ops.cells import Division, box_sizes
from keras_condnets.types import Tensor

_BLOCK = 16


def window_mean(x: Tensor, size: int) -> Tensor:
    """The mean of `x` (B, *sides, C) over the part inside the map of the square or cube of `size` around each pixel.

    An even window reaches one pixel further down and right than up and left. Time grows in proportion to `size`.
    """

    def pool(x: Tensor) -> Tensor:
        shape = ops.shape(x)
        # Pooling in two dimensions serves for any number, and is the only kind that LiteRT has.
        for axis in range(1, len(shape) - 1):
            rows = min(axis, len(shape) - 3)  # The last axis is pooled as columns, which is quicker.
            x = ops.reshape(x, (math.prod(shape[:rows]), shape[rows], math.prod(shape[rows + 1 : -1]), shape[-1]))
            window = (size, 1) if axis == rows else (1, size)
            x = ops.average_pool(x, window, strides=1, padding="same", data_format="channels_last")
        return ops.reshape(x, shape)

    @ops.custom_gradient
    def centered_pool(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        # A centred window sum is its own transpose, and pooling is quicker than pooling's gradient.
        def gradient(g: Tensor) -> Tensor:
            areas = ops.cast(box_sizes([_inside(side, size) for side in ops.shape(g)[1:-1]]), g.dtype)
            return pool(ops.convert_to_tensor(g) / areas) * areas

        return pool(x), gradient

    return centered_pool(x) if size % 2 else pool(x)


def full_window_mean(x: Tensor, size: int) -> Tensor:
    """Like `window_mean` on images, but a pixel near the border takes the nearest window that lies wholly inside.

    A window longer than an axis is that whole axis. Time does not depend on `size`.
    """
    for _ in range(2):
        batch, length, across, channels = ops.shape(x)
        extent = ops.minimum(size, length)
        starts = ops.clip(ops.arange(length, dtype="int32") - (size - 1) // 2, 0, length - extent)
        sums = _interval_sums(ops.reshape(x, (batch, length, across * channels)), starts, starts + extent)
        x = ops.swapaxes(ops.reshape(sums / ops.cast(extent, x.dtype), (batch, length, across, channels)), 1, 2)
    return x


def _inside(length: Tensor, size: int) -> Tensor:
    """How many pixels of the odd window around each of `length` pixels are inside the image."""
    index = ops.arange(length, dtype="int32")
    return ops.minimum(index, size // 2) + 1 + ops.minimum(length - 1 - index, size // 2)


def _interval_sums(x: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    """`x[:, start:stop]` of (N, length, D) added up, for each pair of bounds.

    Running sums restart in each block. An interval is the blocks from its start's up to its stop's, less the running
    sum at its start, plus that at its stop. Matrix products do the adding: TensorFlow's `cumsum` is ten times slower.
    """
    outer, length, inner = ops.shape(x)
    division = Division(length, _BLOCK, length // _BLOCK + 1)  # The last stop needs a block too.
    blocks = division.split(x)
    running = ops.reshape(ops.matmul(ops.tri(_BLOCK, k=-1, dtype=x.dtype), blocks), (outer, -1, inner))
    index = ops.arange(division.count, dtype="int32")
    spanned = (index >= ops.expand_dims(starts // _BLOCK, 1)) & (index < ops.expand_dims(stops // _BLOCK, 1))
    whole = ops.matmul(ops.cast(spanned, x.dtype), ops.sum(blocks, axis=2))
    return whole + (ops.take(running, stops, axis=1) - ops.take(running, starts, axis=1))
