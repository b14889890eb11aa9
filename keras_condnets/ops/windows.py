"""Means over a sliding window, one axis after the other.

No sum here runs further than its window and one short block, so the rounding error does not grow with the map, as
that of a summed-area table does.
"""

from collections.abc import Callable

from keras import ops

from keras_condnets.ops.cells import Division
from keras_condnets.types import Tensor

_BLOCK = 16


def window_mean(x: Tensor, size: int) -> Tensor:
    """The mean of `x` (B, H, W, C) over the `size` x `size` pixels around each pixel that lie inside the image.

    An even window reaches one pixel further down and right than up and left. Time grows in proportion to `size`.
    """

    def pool(x: Tensor) -> Tensor:
        for shape in ((size, 1), (1, size)):
            x = ops.average_pool(x, shape, strides=1, padding="same", data_format="channels_last")
        return x

    @ops.custom_gradient
    def centered_pool(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        # A centred window sum is its own transpose, and pooling is quicker than pooling's gradient.
        def gradient(g: Tensor) -> Tensor:
            _, height, width, _ = ops.shape(g)
            areas = ops.cast(ops.expand_dims(ops.outer(_inside(height, size), _inside(width, size)), -1), g.dtype)
            return pool(ops.convert_to_tensor(g) / areas) * areas

        return pool(x), gradient

    return centered_pool(x) if size % 2 else pool(x)


def full_window_mean(x: Tensor, size: int) -> Tensor:
    """Like `window_mean`, but a pixel near the border takes the nearest window that lies wholly inside the image.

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
