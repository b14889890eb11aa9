"""Annotations in GeoJSON or labelme files: on the map for a geo-referenced image, and in pixels for any other."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from keras_condnets.data.images.geo import WGS84, Georeference, gdal_errors
from keras_condnets.errors import InputError, naming
from keras_condnets.types import Array

GEOJSON_SUFFIXES = (".geojson", ".json")
_CLASS_PROPERTIES = ("class", "label", "classification")


@dataclass(frozen=True)
class Shapes:
    """The geometries of a file, each with its class name ("" if it has none) and its bounds."""

    geometries: list[dict[str, Any]]
    names: list[str]
    bounds: Array  # (n, 4): least x, least y, greatest x, greatest y
    is_cell: Array  # Which QuPath marks as detected objects. Its annotations beside them are regions.


def _class_name(properties: dict[str, Any]) -> str:
    lowered = {key.lower(): value for key, value in properties.items()}
    value = next((lowered[key] for key in _CLASS_PROPERTIES if lowered.get(key) is not None), "")
    if isinstance(value, dict):  # QuPath nests the name, and gives that of a derived class as a list.
        value = value.get("name") or ": ".join(value.get("names", []))
    return str(value).strip()


def _from_labelme(shape: dict[str, Any]) -> dict[str, Any]:
    """A shape as a GeoJSON feature."""
    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float)
    if kind == "rectangle":
        (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
        points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    elif kind == "circle":  # Its centre, and a point on it.
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        points = points[0] + np.linalg.norm(points[1] - points[0]) * np.column_stack([np.cos(angles), np.sin(angles)])
    elif kind not in ("polygon", "point"):
        raise InputError(f"Expected labelme's polygons, rectangles, circles or points. Received: {kind!r}")
    ring = [*points.tolist(), points[0].tolist()]
    geometry = (
        {"type": "Point", "coordinates": ring[0]} if kind == "point" else {"type": "Polygon", "coordinates": [ring]}
    )
    return {"geometry": geometry, "properties": {"label": shape["label"]}}


def _single_parts(geometry: dict[str, Any]) -> list[dict[str, Any]]:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        return [part for member in geometry["geometries"] for part in _single_parts(member)]
    members = geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]
    return [{"type": kind.removeprefix("Multi"), "coordinates": member} for member in members if member]


def _bounds(geometry: dict[str, Any]) -> Array:
    """Least x and y, then greatest. It also vets the coordinates: text among them would crash rasterio."""
    coordinates = geometry["coordinates"]
    lines = {"Point": [[coordinates]], "LineString": [coordinates], "Polygon": coordinates}[geometry["type"]]
    vertices = np.array([vertex[:2] for line in lines for vertex in line])
    if vertices.dtype.kind not in "if" or vertices.shape[1:] != (2,) or not np.isfinite(vertices).all():
        raise InputError(f"Expected coordinates as pairs of numbers. Received: {coordinates!s:.60}")
    if geometry["type"] == "Polygon" and min(map(len, lines)) < 4:
        raise InputError(f"Expected a closed polygon of three or more corners. Received: {coordinates!s:.60}")
    return np.concatenate([vertices.min(axis=0), vertices.max(axis=0)])


@lru_cache(maxsize=8)  # One file often serves every tile of a city.
def _read(path: Path, crs: Any, modified: int) -> Shapes:
    from rasterio.crs import CRS
    from rasterio.warp import transform_geom

    content = json.loads(path.read_text(encoding="utf-8-sig"))
    collection: dict[str, Any] = {"features": content} if isinstance(content, list) else content
    if "shapes" in collection:
        if crs:
            raise InputError("labelme's shapes are in pixels, and a georeferenced image needs them on the map.")
        collection = {"features": list(map(_from_labelme, collection["shapes"]))}
    elif "annotations" in collection:
        raise InputError("COCO files cannot be read. Export masks, GeoJSON or labelme files.")
    geometries, names, is_cell = [], [], []
    for feature in collection.get("features", [collection]):
        geometry = feature.get("geometry", feature)
        for part in _single_parts(geometry) if geometry else []:
            geometries.append(part)
            names.append(_class_name(properties := feature.get("properties") or {}))
            is_cell.append(properties.get("objectType") in ("cell", "detection"))

    bounds = [_bounds(geometry) for geometry in geometries]
    if crs and geometries:
        stated = (collection.get("crs") or {}).get("properties", {}).get("name", "CRS84")
        # Only the code is used: GDAL would fetch a CRS that is given as an address.
        source = WGS84 if stated.endswith("CRS84") else CRS.from_epsg(int(stated.replace("/", ":").split(":")[-1]))
        if source == WGS84 and (np.abs(bounds) > [360, 90, 360, 90]).any():
            raise InputError("Its image is a map, so it needs longitudes and latitudes, or a `crs` member.")
        with gdal_errors("Its coordinates lie far from its image"):
            geometries = transform_geom(source, crs, geometries)
        bounds = [_bounds(geometry) for geometry in geometries]
    return Shapes(geometries, names, np.reshape(bounds, (-1, 4)), np.array(is_cell, bool))


def read_shapes(path: Path, georeference: Georeference | None) -> Shapes:
    """The shapes of a file: in the CRS of `georeference`, or as they are written if there is none."""
    with naming(path):
        try:
            return _read(path, georeference and georeference.crs, path.stat().st_mtime_ns)
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise InputError(f"Expected GeoJSON features, but it fails on {error}.") from error


def draw_shapes(shapes: Shapes, size: tuple[int, int], georeference: Georeference | None) -> tuple[Array, list[str]]:
    """An HW array that is 0 outside the polygons and i + 1 inside those of the i-th class, and the class names."""
    from rasterio import Affine
    from rasterio.features import rasterize

    transform = georeference.transform if georeference else Affine.identity()
    corners = np.array([(x, y) for x in (0, size[1]) for y in (0, size[0])])
    corners = georeference.to_map(corners - 0.5) if georeference else corners
    near = (shapes.bounds[:, :2] <= corners.max(0)).all(1) & (shapes.bounds[:, 2:] >= corners.min(0)).all(1)
    polygons = [i for i in np.flatnonzero(near) if shapes.geometries[i]["type"] == "Polygon"]
    names = sorted({shapes.names[i] for i in polygons})
    if not polygons:
        return np.zeros(size, np.uint8), names
    polygons.sort(key=lambda i: -np.prod(shapes.bounds[i, 2:] - shapes.bounds[i, :2]))  # Islands are drawn last.
    burnt = [(shapes.geometries[i], names.index(shapes.names[i]) + 1) for i in polygons]
    return rasterize(burnt, out_shape=size, transform=transform, dtype="int32"), names
