"""Changing how every image of a dataset looks, to test a model on it or as a baseline's preprocessing.

MNIST-m, -p, -s and -v are from section 4 of Tasdizen et al., "Appearance invariance in convolutional networks with
neighborhood similarity". Each takes light digits on a dark ground as (n, height, width, channels) in 0..255, and
returns uint8.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationInfo, field_validator, model_validator

from keras_condnets.data.images.intensity import adapt_channels
from keras_condnets.data.images.source import find_images, read_image
from keras_condnets.errors import InputError
from keras_condnets.types import Array

type Seed = int | Sequence[int]

_PLUS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)
_CROSS = np.array([[1, 0, 1], [0, 1, 0], [1, 0, 1]], bool)
# Enough for all of BSDS500, MNIST-m's own source, at nearly its full height. They take 150 MB.
_MOST_PHOTOGRAPHS, _PHOTOGRAPH_SIDE = 500, 320


def _grey(digits: Array) -> Array:
    if digits.ndim != 4:
        raise InputError(f"Expected digits of shape (n, height, width, channels). Received: {digits.shape}")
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
            raise InputError(f"Expected photographs of at least {width} x {height}. Received: one of {found}")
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


class Appearance(BaseModel):
    """A change to the pixels that leaves the targets as they are. In TOML, a kind alone stands for the table.

    Attributes:
        kind: One of the four digit variants; "contrast"; or the preprocessing "equalized" or "local_contrast".
        factor: For "contrast": what each pixel's difference from the image's mean is multiplied by.
        photographs: For "mnist_m": a folder of photographs to cut the backgrounds from.
        seed: For the digit variants.

    >>> load("mnist", DataOptions(appearance="mnist_v"))
    >>> load("dsb2018", DataOptions(appearance={"kind": "contrast", "factor": 0.1}))
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: Literal["mnist_m", "mnist_p", "mnist_s", "mnist_v", "contrast", "equalized", "local_contrast"]
    factor: float | None = Field(None, gt=0)
    photographs: Path | None = None
    seed: NonNegativeInt = 0

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @field_validator("photographs")
    @classmethod
    def _from_the_recipe(cls, folder: Path | None, info: ValidationInfo) -> Path | None:
        if folder is None or str(folder).startswith("$"):
            return folder
        return Path((info.context or {}).get("folder", ""), folder.expanduser()).resolve()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for key, kind in (("factor", "contrast"), ("photographs", "mnist_m")):
            if (getattr(self, key) is None) == (self.kind == kind):
                raise ValueError(f'`{key}` and "{kind}" go together, as in {{ kind = "{kind}", {key} = ... }}.')
        return self

    @property
    def is_preprocessing(self) -> bool:
        """Whether a model that was trained on such images needs the same done to those it is tested on."""
        return self.kind in ("equalized", "local_contrast")

    def change(self) -> Callable[[Array, int], Array]:
        """The change, as a function of HWC pixels and a number that sets this image's randomness apart."""
        photographs = _read_photographs(Path(os.path.expandvars(self.photographs))) if self.photographs else []
        changes: dict[str, Callable[[Array, Seed], Array]] = {
            "mnist_m": lambda pixels, seed: mnist_m(pixels[None], photographs, seed)[0],
            "mnist_p": lambda pixels, seed: mnist_p(pixels[None], seed)[0],
            "mnist_s": lambda pixels, seed: mnist_s(pixels[None], seed)[0],
            "mnist_v": lambda pixels, seed: mnist_v(pixels[None], seed)[0],
            "contrast": lambda pixels, _: _scale_contrast(pixels, self.factor or 1),
            "equalized": lambda pixels, _: _map_intensity(pixels, _equalize),
            "local_contrast": lambda pixels, _: _map_intensity(pixels, _equalize_locally),
        }
        return lambda pixels, identity: changes[self.kind](pixels, (self.seed, identity))


def _read_photographs(folder: Path) -> list[Array]:
    if not (files := find_images(folder)):
        raise InputError(f"{folder} holds no photographs for the backgrounds of MNIST-m.")

    def middle(pixels: Array) -> Array:
        top, left = (max(0, (side - _PHOTOGRAPH_SIDE) // 2) for side in pixels.shape[:2])
        return pixels[top : top + _PHOTOGRAPH_SIDE, left : left + _PHOTOGRAPH_SIDE].copy()

    return [middle(read_image(file, channels=3)) for file in files[:_MOST_PHOTOGRAPHS]]


def _like(pixels: Array, changed: Array) -> Array:
    """8-bit images stay 8-bit: a faint one has few levels, as it would from a camera."""
    return np.asarray((np.rint(changed) if pixels.dtype == np.uint8 else changed).clip(0, 255), pixels.dtype)


def _scale_contrast(pixels: Array, factor: float) -> Array:
    mean = pixels.mean(axis=(0, 1), dtype=np.float64).astype(np.float32)
    return _like(pixels, mean + factor * (pixels - mean))


def _map_intensity(pixels: Array, mapping: Callable[[Array], Array]) -> Array:
    """Map each pixel's brightest channel, in 0..1, and scale the others with it to keep hue and saturation.

    With the mean of the channels instead, the red and green of a fundus photograph would clip across its middle.
    """
    intensity = pixels.max(axis=-1, keepdims=True).astype(np.float32)
    if intensity.min() == intensity.max():
        return pixels
    colour = np.divide(pixels, intensity, out=np.ones(pixels.shape, np.float32), where=intensity > 0)
    return _like(pixels, 255 * colour * mapping(intensity[..., 0] / 255)[..., None])


def _equalize(intensity: Array) -> Array:
    """Each level's place in the cumulative histogram. There are no bins: the levels of a 16-bit image lie close."""
    _, levels, counts = np.unique(intensity, return_inverse=True, return_counts=True)
    above_darkest = counts.cumsum() - counts[0]
    return np.asarray((above_darkest / above_darkest[-1])[levels])


def _equalize_locally(intensity: Array) -> Array:
    from skimage.exposure import equalize_adapthist

    return np.asarray(equalize_adapthist(intensity, clip_limit=0.01))
