"""Physical pixel sizes, as people write them."""

import math
import re
import unicodedata

from keras_condnets.errors import InputError

_METRES = {
    **dict.fromkeys(("", "m", "meter", "meters", "metre", "metres"), 1.0),
    **dict.fromkeys(("um", "\N{GREEK SMALL LETTER MU}m", "micron", "microns", "mpp"), 1e-6),
    **{"km": 1e3, "cm": 1e-2, "mm": 1e-3, "nm": 1e-9, "ft": 0.3048, "in": 0.0254},
}
_MAGNIFICATION = ("x", "\N{MULTIPLICATION SIGN}")
_METRES_AT_1X = 1e-5  # Slide scanners call 0.25 um per pixel "40x", and 0.5 um "20x".
_SIZE = re.compile(r"(?P<number>[\d.,]+(?:e[-+]?\d+)?)\s*(?P<unit>[^\s/]*)\s*(?:(?:/|per)\s*(?:px|pixel))?")


def parse_pixel_size(text: str | float) -> float:
    """The side of a pixel in metres, from a number of metres, a length with its unit, or a slide's magnification.

    >>> parse_pixel_size("30cm"), parse_pixel_size("0.5 um"), parse_pixel_size("40x")
    (0.3, 5e-07, 2.5e-07)
    """
    match = _SIZE.fullmatch(unicodedata.normalize("NFKC", str(text)).strip().lower())
    try:
        number, unit = (float(match["number"].replace(",", ".")), match["unit"]) if match else (math.nan, "")
        metres = _METRES_AT_1X / number if unit in _MAGNIFICATION else number * _METRES[unit]
    except (ValueError, KeyError, ZeroDivisionError):
        metres = math.nan
    if not 0 < metres < math.inf:
        raise InputError(f"Expected a pixel size such as 0.3 (metres), 30cm, 0.5um or 40x, got {text!r}.")
    return float(f"{metres:.12g}")
