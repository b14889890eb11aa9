"""The size and range of the images that a model is fitted on, gathered inside the training step."""

from typing import NamedTuple, Self

import numpy as np
from keras import ops

from keras_condnets.ops.replicas import max_over_replicas
from keras_condnets.types import Array, Tensor

SMALL = 32
"""Fractional values that all lie this close to zero look normalised."""
DECAY = 0.9
NOTHING = np.array([[0] + 7 * [-np.inf]] * 2, np.float32)
"""The state before any batch. Its second row is for batches that look normalised, and its first for all others.

A row holds a decaying count of its batches, and then the fields of `InputStatistics` times `SIGNS`, as running maxima.
"""
SIGNS = np.array([-1, 1, 1, -1, 1, -1, 1], np.float32)


class InputStatistics(NamedTuple):
    """Of all the batches so far.

    Attributes:
        low, high: The extreme values.
        high_of_pairs: The highest value that two neighbouring pixels both reach, which no hot pixel moves.
        dimmest: The highest value of the darkest image.
        fraction: How far a value was from a whole number, at most.
        shortest, longest: The extremes of an image's longer side.
    """

    low: float
    high: float
    high_of_pairs: float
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
    pairs, fraction = ops.minimum(x, ops.roll(x, 1, axis=2)), ops.abs(x - ops.round(x))
    found = [ops.min(x), ops.max(brightest), ops.max(pairs), ops.min(brightest), ops.max(fraction), side, side]
    maxima = ops.stack(found) * SIGNS
    maxima = max_over_replicas(ops.where(ops.isfinite(maxima), maxima, -np.inf))

    normalised = ops.logical_and(ops.max(maxima[:2]) < SMALL, maxima[4] > 0)
    row = ops.stack([ops.logical_not(normalised), normalised])[:, None]
    is_blank = maxima[0] + maxima[1] <= 0
    counts = ops.where(is_blank, state[:, :1], DECAY * state[:, :1] + ops.cast(row, "float32"))
    return ops.concatenate([counts, ops.where(row, ops.maximum(state[:, 1:], maxima), state[:, 1:])], axis=1)
