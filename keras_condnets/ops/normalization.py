"""Batch and group statistics, and their use, in few passes over the features.

Statistics are taken about a *pivot*, a first estimate of the mean that carries no gradient. What remains of the
features is small, so the variance loses nothing to cancellation, and the rounding error of the pivot is measured
and taken out too: a flat image of any brightness normalises to zero.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_condnets.ops.cells import Grid
from keras_condnets.ops.replicas import sum_over_replicas
from keras_condnets.types import Tensor


class Moments(NamedTuple):
    """The statistics that normalise a map. All but `residual` hold one value per cell and group of channels."""

    residual: Tensor
    """The features minus `pivot`, (B, *sides, C)."""
    pivot: Tensor
    offset: Tensor
    """The mean minus `pivot`."""
    variance: Tensor


def normalize(moments: Moments, scale: Tensor, shift: Tensor, grid: Grid, epsilon: float) -> Tensor:
    """`(features - mean) / sqrt(variance + epsilon) * scale + shift`, as one multiply-add at full resolution."""
    gain = scale * _to_channels(ops.rsqrt(moments.variance + epsilon), grid.channels)
    return grid.affine(moments.residual, gain, shift + _to_channels(-moments.offset, grid.channels) * gain)


def batch_moments(x: Tensor, synchronized: bool = False) -> Moments:
    """Each channel's statistics over the batch, and over all replicas if `synchronized`, as (1, ..., 1, C)."""
    grid = Grid(x)
    total = sum_over_replicas if synchronized else lambda local: local
    batch, *sides, _ = ops.shape(x)
    count = total(ops.cast(batch, x.dtype) * ops.cast(math.prod(sides), x.dtype))
    return _moments(x, grid, lambda sums: total(ops.sum(sums, axis=0, keepdims=True)) / count)


def group_moments(x: Tensor, groups: int, grid: Grid, window: int | None = None) -> Moments:
    """Each group's statistics over the cells around each cell, `window` to a side, as (B, *counts, groups)."""
    members = grid.channels // groups
    count = ops.cast(grid.areas(), x.dtype) * members

    def average(sums: Tensor) -> Tensor:
        return ops.reshape(ops.sum(ops.reshape(sums, (-1, members)), axis=1), (-1, *grid.counts, groups)) / count

    moments = _moments(x, grid, average)
    if window is not None:
        for axis in range(len(grid.axes)):
            moments = _merge_neighbors(moments, grid, window, axis)
    return moments


def _moments(x: Tensor, grid: Grid, average: Callable[[Tensor], Tensor]) -> Moments:
    """The statistics that `average` makes of each cell's sums."""
    pivot = ops.stop_gradient(average(grid.sum(x)))
    residual = grid.affine(x, None, _to_channels(-pivot, grid.channels))
    offset = average(grid.sum(residual))
    variance = ops.relu(average(grid.sum(ops.square(residual))) - ops.square(offset))
    return Moments(residual, pivot, offset, variance)


def _merge_neighbors(moments: Moments, grid: Grid, window: int, axis: int) -> Moments:
    """Pool each cell's offset and variance with those of the `window` cells around it on one axis.

    The pooled variance is the mean of the variances plus the variance of the means. Only differences between
    neighbours enter it, so nothing outside the window has any effect, not even on rounding.
    """
    shape = batch, *counts, groups = ops.shape(moments.pivot)
    before, count, after = math.prod(counts[:axis], start=batch), counts[axis], math.prod(counts[axis + 1 :])
    own = ops.reshape(ops.arange(count, dtype="int32"), (-1, 1))
    steps = ops.reshape(ops.arange(window, dtype="int32") - window // 2, (window, 1, 1, 1))
    pixels = ops.cast(grid.axes[axis].pixels_in(own + steps), moments.pivot.dtype)
    weights = ops.expand_dims(pixels / ops.sum(pixels, axis=0), -1)
    # Cells are looked up by flat index, because a gather's gradient transposes on any axis but the first.
    cells = ops.reshape(ops.arange(before * count * after, dtype="int32"), (before, count, after))
    neighbors = cells + ops.where(pixels > 0, steps * after, 0)

    def around(values: Tensor) -> Tensor:
        """(B, *counts, groups) to (window, before, count, after, groups)."""
        return ops.take(ops.reshape(values, (-1, groups)), neighbors, axis=0)

    means = around(moments.pivot) - ops.reshape(moments.pivot, (before, count, after, groups)) + around(moments.offset)
    offset = ops.sum(weights * means, axis=0)
    variance = ops.sum(weights * (around(moments.variance) + ops.square(means - offset)), axis=0)
    return moments._replace(offset=ops.reshape(offset, shape), variance=ops.reshape(variance, shape))


def _to_channels(values: Tensor, channels: int) -> Tensor:
    """Repeat each group's value for its channels."""
    *cells, groups = ops.shape(values)
    if groups == channels:
        return values
    return ops.reshape(ops.tile(ops.reshape(values, (-1, 1)), (1, channels // groups)), (*cells, channels))
