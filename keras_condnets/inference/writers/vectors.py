"""Outlines and points as GeoJSON: in WGS 84 for an image on the map, and in its pixels for any other."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_condnets.data import Georeference
from keras_condnets.data.images.geo import WGS84
from keras_condnets.types import Array

_AT_ONCE = 1000
"""Features for each change of coordinates, which is slow to set up."""


class Feature(NamedTuple):
    kind: str
    rings: list[Array]
    """`(n, 2)` x and y: one point, or a polygon's outline and then its holes."""
    properties: dict[str, Any]


def point_features(points: Array) -> Iterator[Feature]:
    return (Feature("Point", [row[None, :2]], {"score": round(float(row[2]), 6)}) for row in points)


def outlines(
    classes: Any, names: Sequence[str], pixel_size: float | None, cell: tuple[float, float] = (1, 1)
) -> Iterator[Feature]:
    """A polygon, in pixel corners, for each connected area of an array or rasterio band that is not 0.

    Args:
        names: The class of each value from 1 on.
        pixel_size: In metres, to give areas in square metres too.
        cell: How many of the image's pixels a value spans, in x and y.
    """
    from rasterio.features import shapes

    for geometry, value in shapes(classes, mask=classes > 0 if isinstance(classes, np.ndarray) else classes):
        rings = [np.multiply(ring, cell) for ring in geometry["coordinates"]]
        outer, *holes = (abs(_signed_area(ring)) for ring in rings)
        area = outer - sum(holes)
        properties = {"class": names[int(value) - 1], "area_px": round(area)}
        if pixel_size:
            properties["area_m2"] = float(f"{area * pixel_size**2:.6g}")
        yield Feature("Polygon", rings, properties)


def write_features(path: Path, features: Iterable[Feature], georeference: Georeference | None) -> None:
    """Write a feature collection, without holding all of it."""
    remaining, separator = iter(features), "\n"
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        while batch := list(islice(remaining, _AT_ONCE)):
            for kind, rings, properties in _in_degrees(batch, georeference) if georeference else batch:
                geometry = {"type": kind, "coordinates": _coordinates(kind, rings, digits=9 if georeference else 2)}
                file.write(separator + json.dumps({"type": "Feature", "geometry": geometry, "properties": properties}))
                separator = ",\n"
        file.write("\n]}\n")


def _in_degrees(features: list[Feature], georeference: Georeference) -> Iterator[Feature]:
    from rasterio.warp import transform

    # A point counts from the centre of the first pixel, as `georeference` does, and an outline from its corner.
    pixels = [ring - (0 if feature.kind == "Point" else 0.5) for feature in features for ring in feature.rings]
    degrees = np.transpose(transform(georeference.crs, WGS84, *georeference.to_map(np.concatenate(pixels)).T))
    rings = iter(np.split(degrees, np.cumsum(list(map(len, pixels)))))
    return (feature._replace(rings=[next(rings) for _ in feature.rings]) for feature in features)


def _coordinates(kind: str, rings: list[Array], digits: int) -> Any:
    if kind == "Point":
        return rings[0][0].round(digits).tolist()
    # RFC 7946: outlines run anticlockwise, and holes clockwise.
    turned = (ring if (_signed_area(ring) > 0) == (i == 0) else ring[::-1] for i, ring in enumerate(rings))
    return [ring.round(digits).tolist() for ring in turned]


def _signed_area(ring: Array) -> float:
    x, y = (ring - ring[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2
