"""MNIST-m, -p, -s and -v: the shapes of MNIST's digits, drawn by other means than white ink on black.

They are from section 4 of Tasdizen et al., "Appearance invariance in convolutional networks with neighborhood
similarity". Each takes light digits on a dark ground as (n, height, width, channels) in 0..255, and returns uint8.

>>> mnist_p(digits, seed=1).shape
(10000, 28, 28, 1)
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_condnets.data.pixels import adapt_channels
from keras_condnets.errors import InputError
from keras_condnets.tasks.task import Array

Seed: TypeAlias = int | Sequence[int]

_PLUS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)
_CROSS = np.array([[1, 0, 1], [0, 1, 0], [1, 0, 1]], bool)


def _grey(digits: Array) -> Array:
    if digits.ndim != 4:
        raise InputError(f"Expected digits of shape (n, height, width, channels), got {digits.shape}.")
    return adapt_channels(digits, 1)


def _foreground(digits: Array) -> Array:
    return _grey(digits) >= 64


def mnist_m(digits: Array, photographs: Sequence[Array], seed: Seed = 0) -> Array:
    """The absolute difference between each digit and a random patch of an RGB photograph (Ganin and Lempitsky)."""
    grey, random = _grey(digits), np.random.default_rng(seed)
    height, width = grey.shape[1:3]
    patches = np.empty((len(grey), height, width, 3), np.float32)
    chosen = random.integers(len(photographs), size=len(grey))
    for index in np.unique(chosen):
        photograph = photographs[index]
        if photograph.shape[0] < height or photograph.shape[1] < width:
            found = f"{photograph.shape[1]} x {photograph.shape[0]}"
            raise InputError(f"Expected photographs of at least {width} x {height}, got one of {found}.")
        windows = sliding_window_view(photograph, (height, width, 3))[:, :, 0]
        top, left = random.integers(windows.shape[:2], size=((chosen == index).sum(), 2)).T
        patches[chosen == index] = windows[top, left]
    return np.asarray(np.rint(np.abs(patches - grey)), np.uint8)


def mnist_p(digits: Array, seed: Seed = 0) -> Array:
    """Points: half of the digit's pixels are white, and one in twenty of the others."""
    foreground = _foreground(digits)
    draws = np.random.default_rng(seed).random(foreground.shape, np.float32)
    return (draws < np.where(foreground, 0.5, 0.05)) * np.uint8(255)


def mnist_s(digits: Array, seed: Seed = 0) -> Array:
    """Shapes: a 3 x 3 plus on one in four of the digit's pixels, and a diagonal cross on one in fifty of the others."""
    from scipy.ndimage import binary_dilation

    foreground = _foreground(digits)
    stamped = np.random.default_rng(seed).random(foreground.shape, np.float32) < np.where(foreground, 0.25, 0.02)
    pluses = binary_dilation(stamped & foreground, _PLUS[None, :, :, None])
    crosses = binary_dilation(stamped & ~foreground, _CROSS[None, :, :, None])
    return np.asarray((pluses | crosses) * np.uint8(255))


def mnist_v(digits: Array, seed: Seed = 0) -> Array:
    """Variance: Gaussian noise around mid-grey, with a standard deviation of 64 on the digit and 8 elsewhere."""
    foreground = _foreground(digits)
    noise = np.random.default_rng(seed).standard_normal(foreground.shape, np.float32)
    return np.asarray(np.rint(127.5 + noise * np.where(foreground, 64, 8)).clip(0, 255), np.uint8)
