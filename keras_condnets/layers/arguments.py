"""Checks of the arguments that layers and factories take, made before any memory is spent on them."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from keras_condnets.errors import InputError

MAX_SIDE = 2**14
"""Of a window, a cell or a resized image, in pixels."""
MAX_WIDTH = 2**12
"""The channels of a layer."""
MAX_NEIGHBORHOOD = 101
MAP_RANKS = (4, 5)
"""Of a batch of feature maps: of images, and of volumes."""
MAP_SHAPES = "(batch, height, width, channels) or (batch, depth, height, width, channels)"


def whole(name: str, value: Any, low: int = 1, high: int = MAX_SIDE) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"Expected `{name}` as a whole number from {low} to {high:,}. Received: {name}={value!r}")
    return int(value)


def whole_or_none(name: str, value: Any, low: int = 1, high: int = MAX_SIDE) -> int | None:
    return None if value is None else whole(name, value, low, high)


def side_limit(limit: int, dimensions: int) -> int:
    """The longest side of a box in `dimensions` that has no more entries than a square of side `limit`."""
    return max(side for side in range(limit + 1) if side**dimensions <= limit**2)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    finite = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (finite and low <= value <= high):
        bounds = f" between {low:g} and {high:g}" if math.isfinite(high) else ""
        raise InputError(f"`{name}` must be a finite number{bounds}. Received: {name}={value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value) <= 0:
        raise InputError(f"`{name}` must be positive. Received: {name}={value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise InputError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def channel_counts(name: str, value: Any, fewest: int = 1) -> tuple[int, ...]:
    """The channels at each level of a network that halves the image from one level to the next."""
    if not isinstance(value, list | tuple | np.ndarray) or not fewest <= len(value) <= 10:
        raise InputError(f"`{name}` must list the channels of {fewest} to 10 levels. Received: {name}={value!r:.200}")
    return tuple(whole(f"{name}[{i}]", width, 1, MAX_WIDTH) for i, width in enumerate(value))
