"""The size and range of the images that a model is fitted on, gathered inside the training step."""

from typing import NamedTuple, Self

import numpy as np
from keras import ops

from keras_condnets.ops.replicas import max_over_replicas
from keras_condnets.types import Array, Tensor

SMALL = 32
"""Fractional values that all lie this close to zero look normalised."""
SOLID, FILL = 3, -9000
"""A value is solid if the pixel this far along the diagonal has it too. One below `FILL` marks missing data."""
DECAY = 0.9
NOTHING = np.array([[0] + 8 * [-np.inf]] * 2, np.float32)
"""The state before any batch. Its second row is for batches that look normalised, and its first for all others.

A row holds a decaying count of its batches, and then the fields of `InputStatistics` times `SIGNS`, as running maxima.
"""
SIGNS = np.array([-1, 1, -1, 1, -1, 1, -1, 1], np.float32)


class InputStatistics(NamedTuple):
    """Of all the batches so far.

    Attributes:
        low, high: The extreme values.
        solid_low, solid_high: The extremes that two nearby pixels both attain, which no stray ones move.
        dimmest: The highest value of the darkest image.
        fraction: How far a value was from a whole number, at most.
        shortest, longest: The extremes of an image's longer side.
    """

    low: float
    high: float
    solid_low: float
    solid_high: float
    dimmest: float
    fraction: float
    shortest: float
    longest: float

    @classmethod
    def of(cls, state: Array) -> Self | None:
        """`None` before any batch. Normalised batches overrule the others only if nearly all recent ones were so."""
        maxima = state[1, 1:] if state[1, 0] > 2 * state[0, 0] else state[:, 1:].max(axis=0)
        return cls(*(maxima * SIGNS).tolist()) if np.isfinite(maxima).all() else None


def updated(state: Tensor, images: Tensor) -> Tensor:
    """`state` after one more `(batch, height, width, channels)` batch."""
    x = ops.stop_gradient(ops.cast(images, "float32"))
    brightest, side = ops.max(x, axis=(1, 2, 3)), ops.cast(ops.maximum(*ops.shape(x)[1:3]), "float32")
    fraction, near = ops.abs(x - ops.round(x)), ops.roll(x, (SOLID, SOLID), axis=(1, 2))
    solid = ops.min(ops.where(x > FILL, ops.maximum(x, near), np.inf)), ops.max(ops.minimum(x, near))
    found = [ops.min(x), ops.max(brightest), *solid, ops.min(brightest), ops.max(fraction), side, side]
    maxima = ops.stack(found) * SIGNS
    maxima = max_over_replicas(ops.where(ops.isfinite(maxima), maxima, -np.inf))

    normalised = ops.logical_and(ops.max(maxima[2:4]) < SMALL, maxima[5] > 0)
    row = ops.stack([ops.logical_not(normalised), normalised])[:, None]
    is_blank = maxima[0] + maxima[1] <= 0
    counts = ops.where(is_blank, state[:, :1], DECAY * state[:, :1] + ops.cast(row, "float32"))
    return ops.concatenate([counts, ops.where(row, ops.maximum(state[:, 1:], maxima), state[:, 1:])], axis=1)
