"""Where a raster's pixels lie on the Earth, and how large they really are."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from keras_condnets.data.pixels import Array
from keras_condnets.data.rasters import Raster

WGS84 = "EPSG:4326"
_EQUATORIAL_RADIUS = 6_378_137.0
_ECCENTRICITY_SQUARED = 0.00669437999014


def earth_centred(latitude: ArrayLike, longitude: ArrayLike) -> Array:
    """(..., 3) positions in metres on the WGS 84 ellipsoid. Distances between them hold at poles and date line too."""
    phi, lam = np.radians(latitude), np.radians(longitude)
    normal = _EQUATORIAL_RADIUS / np.sqrt(1 - _ECCENTRICITY_SQUARED * np.sin(phi) ** 2)
    ring = normal * np.cos(phi)
    return np.stack([ring * np.cos(lam), ring * np.sin(lam), normal * (1 - _ECCENTRICITY_SQUARED) * np.sin(phi)], -1)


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
        return replace(self, transform=self.transform * self.transform.translation(left, top))

    def locate(self, x: float, y: float) -> tuple[float, float]:
        """The latitude and longitude of a pixel."""
        from rasterio.warp import transform

        east, north = self.transform * (x + 0.5, y + 0.5)
        (longitude,), (latitude,) = transform(self.crs, WGS84, [east], [north])
        return latitude, longitude

    def pixel_sides(self, x: float, y: float) -> tuple[float, float]:
        """A pixel's width and height on the ground, in metres: measured, since a CRS's own units can mislead."""
        here, right, below = (earth_centred(*self.locate(x + dx, y + dy)) for dx, dy in ((0, 0), (1, 0), (0, 1)))
        return float(np.linalg.norm(right - here)), float(np.linalg.norm(below - here))

    def pixel_size(self, x: float, y: float) -> float:
        """The side in metres of a square that covers as much ground as this pixel."""
        return float(np.sqrt(np.prod(self.pixel_sides(x, y))))


def ground_pixel_size(raster: Raster) -> float | None:
    """The size in true metres of the raster's central pixel, or None if it is not a map.

    Degrees, feet and Mercator's stretched metres all come out as metres on the ground.
    """
    place = Georeference.of(raster)
    return place and place.pixel_size((raster.width - 1) / 2, (raster.height - 1) / 2)
