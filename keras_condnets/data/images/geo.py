"""How large an image's pixels are, and where they lie on the Earth."""

import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from keras_condnets.errors import InputError
from keras_condnets.types import Array

type Raster = Any
"""An open rasterio dataset."""

WGS84 = "EPSG:4326"
_OUTSIDE = "Its coordinates lie outside the area of its CRS"
_EQUATORIAL_RADIUS = 6_378_137.0
_ECCENTRICITY_SQUARED = 0.00669437999014
_PREFIXES = {"centi": 1e-2, "milli": 1e-3, "micro": 1e-6, "nano": 1e-9}
_METRES = {
    **dict.fromkeys(("", "m", "meter", "meters", "metre", "metres"), 1.0),
    **dict.fromkeys(("um", "\N{GREEK SMALL LETTER MU}m", "micron", "microns", "mpp"), 1e-6),
    **{f"{prefix}met{end}": size for prefix, size in _PREFIXES.items() for end in ("er", "ers", "re", "res")},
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
    except ValueError, KeyError, ZeroDivisionError:
        metres = math.nan
    if not 0 < metres < math.inf:
        raise InputError(f"Expected a pixel size such as 0.3 (metres), 30cm, 0.5um or 40x. Received: {text!r}.")
    return float(f"{metres:.12g}")


@contextmanager
def gdal_errors(summary: str) -> Iterator[None]:
    """Turn the errors that rasterio passes on from GDAL, whose classes it keeps private, into an `InputError`."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.startswith("rasterio") and not isinstance(error, OSError | ValueError):
            raise InputError(f"{summary}: {error}") from error
        raise


def earth_centred(latitude: ArrayLike, longitude: ArrayLike) -> Array:
    """(..., 3) positions in metres on the WGS 84 ellipsoid. Distances between them hold at poles and date line too."""
    phi, lam = np.radians(latitude), np.radians(longitude)
    normal = _EQUATORIAL_RADIUS / np.sqrt(1 - _ECCENTRICITY_SQUARED * np.sin(phi) ** 2)
    ring = normal * np.cos(phi)
    return np.stack([ring * np.cos(lam), ring * np.sin(lam), normal * (1 - _ECCENTRICITY_SQUARED) * np.sin(phi)], -1)


def east_and_north(offsets: Array, latitude: ArrayLike, longitude: ArrayLike) -> Array:
    """(..., 2) metres on the ground at a place, from (..., 3) differences between `earth_centred` positions."""
    phi, lam = np.radians(latitude), np.radians(longitude)
    x, y, z = np.moveaxis(offsets, -1, 0)
    outward = x * np.cos(lam) + y * np.sin(lam)
    return np.stack([y * np.cos(lam) - x * np.sin(lam), z * np.cos(phi) - outward * np.sin(phi)], -1)


class Footprint(NamedTuple):
    """An image's centre in degrees, and in metres its pixel size and the extent of a north-up box around it."""

    latitude: float
    longitude: float
    pixel_size: float
    east_west: float
    north_south: float


@dataclass(frozen=True)
class Georeference:
    """A raster's CRS and affine transform. In its x and y, the centre of the top left pixel is (0, 0)."""

    crs: Any
    transform: Any

    @classmethod
    def of(cls, raster: Raster) -> Self | None:
        """The georeference of an open raster, or None if it is not tied to the Earth."""
        crs = raster.crs
        on_earth = crs and (crs.is_geographic or crs.is_projected) and not raster.transform.is_identity
        return cls(crs, raster.transform) if on_earth else None

    def from_corner(self, left: int, top: int) -> Self:
        """The georeference of a crop that starts at this pixel."""
        from rasterio import Affine

        shifted = self._matrix @ [[1, 0, left], [0, 1, top], [0, 0, 1]]
        return replace(self, transform=Affine(*shifted[:2].flat))

    @property
    def _matrix(self) -> Array:
        return np.reshape([*self.transform[:6], 0, 0, 1], (3, 3))

    def to_map(self, pixels: ArrayLike) -> Array:
        """(n, 2) coordinates in the CRS, from (n, 2) x and y."""
        return np.asarray(np.add(pixels, 0.5) @ self._matrix[:2, :2].T + self._matrix[:2, 2])

    def to_pixels(self, coordinates: Array) -> Array:
        """The inverse of `to_map`."""
        return np.asarray(np.linalg.solve(self._matrix[:2, :2], (coordinates - self._matrix[:2, 2]).T).T - 0.5)

    def locate(self, x: float, y: float) -> tuple[float, float]:
        """The latitude and longitude of a pixel."""
        latitude, longitude = self._degrees([(x, y)])
        return float(latitude[0]), float(longitude[0])

    def footprint(self, height: int, width: int) -> Footprint:
        """Where an image of this size lies. Lengths are measured on the ground, since a CRS's own units can mislead."""
        x, y = (width - 1) / 2, (height - 1) / 2
        latitude, longitude = self._degrees([(x, y), (x + 1, y), (x, y + 1)])
        here, *next_ones = earth_centred(latitude, longitude)
        steps = east_and_north(np.array(next_ones) - here, latitude[0], longitude[0])  # One pixel right, and one down.
        size = np.sqrt(abs(np.linalg.det(steps)))
        return Footprint(*map(float, (latitude[0], longitude[0], size, *([width, height] @ np.abs(steps)))))

    def _degrees(self, pixels: ArrayLike) -> tuple[Array, Array]:
        from rasterio.warp import transform

        with gdal_errors(_OUTSIDE):
            longitude, latitude = np.array(transform(self.crs, WGS84, *self.to_map(pixels).T))
        if not (np.abs(latitude) <= 90).all():
            raise InputError(f"{_OUTSIDE}: latitude {latitude[0]:g}.")
        return latitude, longitude


def ground_pixel_size(raster: Raster) -> float | None:
    """The size in true metres of the raster's central pixel, or None if it is not a map.

    Degrees, feet and Mercator's stretched metres all come out as metres on the ground.
    """
    place = Georeference.of(raster)
    return place.footprint(raster.height, raster.width).pixel_size if place else None
