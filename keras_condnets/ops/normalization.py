"""Batch and group statistics, and their use, in few passes over the features.

Statistics are taken about a *pivot*, a first estimate of the mean that carries no gradient. What remains of the
features is small, so the variance loses nothing to cancellation, and the rounding error of the pivot is measured
and taken out too: a flat image of any brightness normalises to zero.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_condnets.ops.cells import Division, Grid
from keras_condnets.ops.replicas import sum_over_replicas
from keras_condnets.ops.types import Tensor


class Moments(NamedTuple):
    """The statistics that normalise a map. All but `residual` hold one value per cell and channel."""

    residual: Tensor
    """The features minus `pivot`, (B, H, W, C)."""
    pivot: Tensor
    offset: Tensor
    """The mean minus `pivot`."""
    variance: Tensor


def normalize(moments: Moments, scale: Tensor, shift: Tensor, grid: Grid, epsilon: float) -> Tensor:
    """`(features - mean) / sqrt(variance + epsilon) * scale + shift`, as one multiply-add at full resolution."""
    gain = scale * ops.rsqrt(moments.variance + epsilon)
    return grid.affine(moments.residual, gain, shift - moments.offset * gain)


def batch_moments(x: Tensor, synchronized: bool = False) -> Moments:
    """Each channel's statistics over the batch, and over all replicas if `synchronized`, as (1, 1, 1, C)."""
    grid = Grid(x)
    total = sum_over_replicas if synchronized else lambda local: local
    batch, height, width, _ = ops.shape(x)
    count = total(ops.cast(batch, x.dtype) * ops.cast(height * width, x.dtype))
    return _moments(x, grid, lambda sums: total(ops.sum(sums, axis=0, keepdims=True)) / count, lambda means: means)


def group_moments(x: Tensor, groups: int, grid: Grid, window: int | None = None) -> Moments:
    """Each group's statistics over the `window` x `window` cells around each cell, as (B, rows, columns, C)."""
    members = grid.channels // groups
    cells = (-1, grid.rows.count, grid.columns.count)
    count = ops.cast(grid.areas(), x.dtype) * members

    def average(sums: Tensor) -> Tensor:
        return ops.reshape(ops.sum(ops.reshape(sums, (-1, members)), axis=1), (*cells, groups)) / count

    def to_channels(values: Tensor) -> Tensor:
        return ops.reshape(ops.tile(ops.reshape(values, (-1, 1)), (1, members)), (*cells, grid.channels))

    residual, pivot, offset, variance = _moments(x, grid, average, to_channels)
    if window is not None:
        for axis, division in enumerate((grid.rows, grid.columns), start=1):
            offset, variance = _merge_neighbors(pivot, offset, variance, axis, division, window)
    return Moments(residual, to_channels(pivot), to_channels(offset), to_channels(variance))


def _moments(
    x: Tensor, grid: Grid, average: Callable[[Tensor], Tensor], to_channels: Callable[[Tensor], Tensor]
) -> Moments:
    """`average` turns each cell's sums into the means wanted, and `to_channels` hands those back to the channels."""
    pivot = ops.stop_gradient(average(grid.sum(x)))
    residual = grid.affine(x, None, to_channels(-pivot))
    offset = average(grid.sum(residual))
    variance = ops.relu(average(grid.sum(ops.square(residual))) - ops.square(offset))
    return Moments(residual, pivot, offset, variance)


def _merge_neighbors(
    pivot: Tensor, offset: Tensor, variance: Tensor, axis: int, division: Division, window: int
) -> tuple[Tensor, Tensor]:
    """Pool each cell's offset and variance with those of the `window` cells around it on one axis.

    The pooled variance is the mean of the variances plus the variance of the means. Only differences between
    neighbours enter it, so nothing outside the window has any effect, not even on rounding.
    """
    neighbors = ops.expand_dims(ops.arange(division.count, dtype="int32"), 1) + ops.arange(window) - window // 2
    pixels = ops.cast(division.pixels_in(neighbors), offset.dtype)
    weights = ops.reshape(pixels / ops.sum(pixels, axis=1, keepdims=True), (-1, window) + (1,) * (3 - axis))

    def around(values: Tensor) -> Tensor:
        return ops.take(values, ops.clip(neighbors, 0, division.count - 1), axis=axis)

    means = around(pivot) - ops.expand_dims(pivot, axis + 1) + around(offset)
    offset = ops.sum(weights * means, axis=axis + 1)
    spread = ops.square(means - ops.expand_dims(offset, axis + 1))
    return offset, ops.sum(weights * (around(variance) + spread), axis=axis + 1)
