"""How stored values become pixels in 0..255: which value is black, which is white, and how channels convert."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from keras_condnets.errors import InputError
from keras_condnets.layers.sensor import Sensor, ValueRange, nominal_range
from keras_condnets.types import Array

MAX_CHANNELS = 16
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
WIDENINGS = (16, 256, 257)
"""The factors by which programs turn 8 bits into 12 or 16."""
STRAY_ONE_IN, FEWEST_STRAYS, LEAST_PIXELS = 500, 9, 64
"""One pixel in 500 may be a stray. A small image may have nine, but no more than one in 64."""
LINE_GAP, LEAST_LINES = 4, 16
"""So may one row or column, of an image that has 16, if it is four times as bright as the rest."""
SOLID = 4
"""Bright pixels that fill a block of this side are an object and no strays, however rare they are."""
FILL_VALUES = (999, 9999, 32767, 32768, 65535)
"""Positive values that mark missing data, as do longer runs of nines and anything above a billion."""
MOST_FILLS, FLOAT_GAP = 3, 100
"""Among floats, any value is a fill value that is a hundred times further away than the others are spread."""
TOLERANCE, DARKEST = 1 / 8, 1 / 8
"""As shares of a sensor's range: how far an image may exceed it, and how narrow the image's own range may be."""


class Extent(NamedTuple):
    """The lowest and highest value of an image, not counting nodata, stray pixels and undeclared fill values."""

    low: float
    high: float
    dtype: np.dtype[np.generic]
    widening: int = 1
    """The factor by which an 8-bit original seems to have been multiplied."""
    dimmest: float = np.inf
    """For a batch of images, the highest value of the darkest one."""

    @classmethod
    def of(cls, samples: Array, measured: Array) -> Self:
        """Of HWC samples. `measured` has their shape, and is false at nodata."""
        pixels = np.count_nonzero(measured) // samples.shape[-1]
        strays = samples.shape[-1] * max(pixels // STRAY_ONE_IN, min(pixels // LEAST_PIXELS, FEWEST_STRAYS))
        for _ in range(MOST_FILLS if strays else 0):
            if not (fills := _fill_values(samples[measured], strays)):
                break
            measured = measured & ~np.isin(samples, fills)
        values = samples[measured]
        line = samples.shape[-1] * min(max(samples.shape[:2]), pixels // LEAST_LINES) * bool(strays)
        (low, high), (_, under_line) = _trimmed(values, strays, strays + line)
        solid = _brightest_block(np.where(measured, samples, samples.dtype.type(low)))
        if high > LINE_GAP * max(under_line, solid) > 0:  # A hot row or column.
            high = under_line
        high = max(high, solid)
        return cls(low, high, samples.dtype, _widening(values[values <= high], high, strays))

    @classmethod
    def exact(cls, values: Array) -> Self:
        """With every one of these finite values counted, so that scaling by its range clips nothing."""
        [(low, high)] = _trimmed(values, 0)
        return cls(low, high, values.dtype, _widening(values, high, 0))

    @property
    def floating(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def range(self) -> ValueRange:
        """The image's own black and white. A widened 8-bit picture gets its white back, however dark it is."""
        return nominal_range(self.low, max(self.high, 255 * self.widening * (self.widening > 1)), self.floating)

    def fits(self, sensor: Sensor) -> bool:
        """Whether the image lies within the sensor's range, and is not so dark that it must be of another depth."""
        width, (black, white) = sensor.white - sensor.black, self.range
        if self.low < sensor.black - TOLERANCE * width or self.high > sensor.white + TOLERANCE * width:
            return False
        if self.floating and not sensor.floating and white < 2**9:  # Small floats are in other units.
            return False
        return white - black >= min(sensor.darkest, DARKEST * width)

    def sensor_among(self, sensors: Sequence[Sensor]) -> Sensor | None:
        """The first that the image fits. Failing that, 16 bits that hold so little are an empty field of any."""
        is_empty = not self.floating and self.dtype.itemsize == 2 and self.range == (0, 255)
        fitting = [*filter(self.fits, sensors), *(sensor for sensor in sensors if is_empty and not sensor.floating)]
        return fitting[0] if fitting else None


def _trimmed(values: Array, *counts: int) -> list[tuple[float, float]]:
    """For each count, the lowest and highest of `values` without so many at each end."""
    if not values.size or not any(counts):
        return [(float(values.min()), float(values.max())) if values.size else (0.0, 0.0)] * len(counts)
    ordered = np.sort(values)  # NumPy's vectorised sort is faster than its partition.
    return [(float(ordered[k]), float(ordered[-1 - k])) for k in np.minimum(counts, (values.size - 1) // 2)]


def _fill_values(values: Array, strays: int) -> list[float]:
    """The lowest value if it is negative, and the highest if it is a customary one, where a gap sets them apart."""
    [(least, most)] = _trimmed(values, 0)
    is_customary = most in FILL_VALUES or most > 1e9 or re.fullmatch(r"9{3,}(\.9+)?", f"{most:.7g}")
    floating = values.dtype.kind == "f"
    if least >= 0 and not (is_customary or (floating and most > FLOAT_GAP)):
        return []
    rest = values[(values != least) & (values != most) & ~np.isin(values, FILL_VALUES)]
    [(low, high)] = _trimmed(rest, strays)
    span = max(high - min(low, 0), 1e-30)
    gap = 1 if is_customary else FLOAT_GAP if floating and low < high else np.inf
    below = least < 0 and low < high and low - least > span / 16
    return [least] * below + [most] * bool(rest.size and most - high > span * gap)


def _brightest_block(samples: Array) -> float:
    rows, columns = (side // SOLID for side in samples.shape[:2])
    if not rows or not columns:
        return -np.inf
    strips = samples[: rows * SOLID, : columns * SOLID].reshape(rows, SOLID, -1).min(axis=1)
    return float(strips.reshape(rows * columns, SOLID, -1).min(axis=1).max())


def _widening(values: Array, high: float, strays: int) -> int:
    """The highest value rules out most factors with no pass over the others. Up to 255, it may have 8 bits as it is."""
    factors = [factor for factor in WIDENINGS if high > 255 and values.dtype.kind != "f" and high % factor == 0]
    allowed = min(strays, int(np.count_nonzero(values)) // 2) if factors else 0
    return max((factor for factor in factors if np.count_nonzero(values % factor) <= allowed), default=1)


def find_sensors(
    extents: Iterable[Extent | None], domains: Iterable[str], known: Sequence[Sensor] = ()
) -> tuple[Sensor, ...]:
    """One range for the images of each domain, shared by the domains that fit it. `known` ranges are kept.

    An image takes the first that it fits, so the widest comes first. `None` stands for an image that needs no range.
    """
    groups = defaultdict(list)
    for extent, domain in zip(extents, domains, strict=True):
        if extent and extent.widening < 256:
            groups[domain, extent.floating].append(extent)
    sensors = list(known)
    for pooled, sensor in sorted(map(_pooled, groups.values()), key=lambda pair: pair[1].black - pair[1].white):
        if (i := next((i for i, wider in enumerate(sensors) if pooled.fits(wider)), None)) is None:
            sensors.append(sensor)
        else:
            sensors[i] = replace(sensors[i], darkest=min(sensors[i].darkest, sensor.darkest))
    return tuple(sorted(sensors, key=lambda sensor: sensor.black - sensor.white))


def _pooled(extents: list[Extent]) -> tuple[Extent, Sensor]:
    """The extent of images from one sensor, and its range. One file in fifty may be of a far greater depth."""
    widths = np.array([white - black for black, white in (extent.range for extent in extents)])
    usual = np.sort(widths)[-1 - len(widths) // 50]
    extents = [extent for extent, width in zip(extents, widths, strict=True) if width <= 8 * usual]
    lows, highs, dtypes, widenings, _ = zip(*extents, strict=True)
    pooled = Extent(min(lows), max(highs), dtypes[0], min(widenings))
    black, white = pooled.range
    if pooled.floating and not black and pooled.high < 32:  # If no image comes near 255, that is not their white.
        white = max(1.0, pooled.high)
    own = [x._replace(high=min(x.high, x.dimmest)).range for x in extents if x.high > x.low]
    # Among floats that do come near 255, those within 0..1 were saved in other units.
    floor = 2 if pooled.floating and white < 2**9 and pooled.high > 128 else 0
    darkest = min((high - low for low, high in own if high - low >= floor), default=white - black)
    return pooled, Sensor(black, white, pooled.floating, darkest)


def rescale(samples: Array, value_range: ValueRange | None) -> Array:
    """Map `value_range` onto 0..255. Without it, the samples have 8 bits and stay uint8. Others become float32."""
    if samples.dtype == bool:
        return samples.astype(np.uint8) * np.uint8(255)
    if value_range is None:
        return samples
    black, white = value_range
    scaled = samples.astype(np.result_type(samples.dtype, np.float32))
    with np.errstate(over="ignore", invalid="ignore"):  # Fill values lie at the very end of a type's range.
        scaled -= black
        scaled *= 255 / (white - black)
    return np.asarray(np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled), np.float32)  # NaN is black.


def check_channels(found: int, wanted: int | None) -> None:
    """Raise unless `adapt_channels` can turn `found` channels into `wanted`."""
    if not 1 <= found <= MAX_CHANNELS:
        raise InputError(
            f"Expected 1 to {MAX_CHANNELS} channels, on the last axis. Received: {found}. `bands` picks some."
        )
    if wanted not in (None, found) and {found, wanted} != {1, 3}:
        hint = " Choose which to use with `bands`." if found > 1 else ""
        raise InputError(f"Expected {wanted} channel(s). Received: {found}.{hint}")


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
