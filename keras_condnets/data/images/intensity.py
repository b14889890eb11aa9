"""The rules that bring any array of samples to pixels: height x width x channels, on the 0..255 scale."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from keras_condnets.errors import InputError
from keras_condnets.types import Array

ValueRange: TypeAlias = tuple[float, float]

MAX_CHANNELS = 16
SENSOR_BITS = (8, 10, 11, 12, 14, 16)
WIDENINGS = (16, 256, 257)
"""The factors by which programs turn 8 bits into 12 or 16."""
OVERSHOOTS = ((1.0, 2), (255.0, 281))
"""Whites of float images, each with the value below which reflectances and resampled images overshoot it."""
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def full_scale(samples: Array) -> ValueRange:
    """The two values that stand for black and white in an image with these samples.

    White is the top of the smallest common sensor depth that holds every sample, or 1 for floats in 0..1. So nothing
    is clipped, and a nearly empty image is not stretched into noise. An 8-bit picture that was widened gets its own
    white back, however dark it is.

    >>> full_scale(np.array([96, 3900], np.uint16))
    (0.0, 4095.0)
    """
    floating = samples.dtype.kind == "f"
    if floating:
        samples = samples[np.isfinite(samples)]
    low, high = (float(samples.min()), float(samples.max())) if samples.size else (0.0, 0.0)
    if low < 0:
        return low, max(high, low + (1 if floating else 255))
    for white, limit in OVERSHOOTS if floating else ():
        if high < limit:
            return 0.0, max(high, white)
    steps = [] if floating else _possible_widenings(high)
    widened = [255 * step for step in steps if not (samples % step).any()]
    return 0.0, next((2.0**bits - 1 for bits in SENSOR_BITS if max([high, *widened]) <= 2**bits - 1), high)


def deciding_samples(samples: Array) -> list[Any]:
    """The few of these finite samples that `full_scale` goes by, so that a raster can be scaled window by window."""
    low, high = samples.min(), samples.max()
    steps = _possible_widenings(float(high))
    return [low, high, *(samples.flat[(samples % step).argmax()] for step in steps)]


def _possible_widenings(high: float) -> list[int]:
    """The largest sample rules most out, with no pass over the others. Up to 255 it may be of 8 bits as it is."""
    return [step for step in WIDENINGS if high > 255 and high % step == 0]


def rescale(samples: Array, value_range: ValueRange | None = None) -> Array:
    """Map `value_range` (by default `full_scale`) onto 0..255. 8-bit samples stay uint8; the rest become float32."""
    if samples.dtype == bool:
        return samples.astype(np.uint8) * np.uint8(255)
    if samples.dtype.kind not in "uif":
        raise InputError(f"Expected pixels that are real numbers, got {samples.dtype}.")
    if samples.dtype == np.uint8 and value_range is None:
        return samples
    black, white = value_range or full_scale(samples)
    if not -np.inf < black < white < np.inf:
        raise InputError(f"Expected value_range as (black, white) with black below white, got {value_range}.")
    scaled = samples.astype(np.result_type(samples.dtype, np.float32))
    scaled -= black
    scaled *= 255 / (white - black)
    return np.asarray(np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled), np.float32)


def check_channels(found: int, wanted: int | None) -> None:
    """Raise unless `adapt_channels` can turn `found` channels into `wanted`."""
    if not 1 <= found <= MAX_CHANNELS:
        raise InputError(f"Expected 1 to {MAX_CHANNELS} channels, on the last axis, got {found}. `bands` picks some.")
    if wanted not in (None, found) and {found, wanted} != {1, 3}:
        hint = " Choose which to use with `bands`." if found > 1 else ""
        raise InputError(f"Expected {wanted} channel(s), got {found}.{hint}")


def adapt_channels(pixels: Array, channels: int | None) -> Array:
    """Repeat grey into RGB, or reduce RGB to its luma. Any other change in the number of channels is an error."""
    check_channels(pixels.shape[-1], channels)
    if channels in (None, pixels.shape[-1]):
        return pixels
    if channels == 3:
        return np.repeat(pixels, 3, axis=-1)
    # Not a matrix product, whose rounding depends on the shape: a window must give what the whole image gives.
    luma = sum(pixels[..., [band]] * weight for band, weight in enumerate(LUMA))
    return np.asarray(np.rint(luma) if pixels.dtype == np.uint8 else np.minimum(luma, 255), pixels.dtype)


def band_indices(bands: tuple[int, ...], count: int) -> list[int]:
    """Zero-based positions of the user's one-based `bands`, in an image that has `count`."""
    if not bands or not all(1 <= band <= count for band in bands):
        raise InputError(f"Expected bands from 1 to {count}, got {list(bands)}.")
    return [band - 1 for band in bands]


def as_pixels(array: ArrayLike, *, channels: int | None = None, value_range: ValueRange | None = None) -> Array:
    """An HW or HWC array as HWC pixels in 0..255, by the rules that `read_image` applies to a file.

    >>> as_pixels(np.full((2, 2), 0.5), channels=3)[0, 0]
    array([127.5, 127.5, 127.5], dtype=float32)
    """
    samples = np.asarray(array)
    if samples.ndim not in (2, 3) or not samples.size:
        raise InputError(f"Expected an image of shape (height, width[, channels]), got {samples.shape}.")
    return adapt_channels(rescale(np.atleast_3d(samples), value_range), channels)
