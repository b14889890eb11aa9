"""The range of values that a kind of image file uses, which a model carries so that all such files scale alike."""

from dataclasses import dataclass

type ValueRange = tuple[float, float]
"""The values that stand for black and white."""

SENSOR_BITS = (8, 10, 11, 12, 14, 16)
OVERSHOOTS = ((1.0, 2), (255.0, 281))
"""The nominal maxima of float images, each with the value below which reflectances and resampling overshoot it."""


def nominal_range(low: float, high: float, floating: bool) -> ValueRange:
    """Black and white for values from `low` to `high`: 0..1 for such floats, or else the smallest common bit depth.

    The values themselves are not stretched to fill the range, which would turn an empty image into noise.

    >>> nominal_range(96, 3900, floating=False)
    (0.0, 4095.0)
    """
    if low < 0:
        return float(low), float(max(high, low + (1 if floating else 255)))
    for white, limit in OVERSHOOTS if floating else ():
        if high < limit:
            return 0.0, float(max(high, white))
    return 0.0, next((2.0**bits - 1 for bits in SENSOR_BITS if high <= 2**bits - 1), float(high))


@dataclass(frozen=True)
class Sensor:
    """The range that training images of more than 8 bits shared. `data.images.intensity` says which images fit it."""

    black: float
    white: float
    floating: bool
    darkest: float
    """The width of the `nominal_range` of the darkest of those images."""
