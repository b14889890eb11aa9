"""GeoJSON, as GIS programs and QuPath write it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from keras_condnets.data.images.geo import WGS84
from keras_condnets.data.targets.shapes import (
    Role,
    Shape,
    Shapes,
    class_fields,
    class_name,
    polygon,
    unused_fields,
    vertices,
)
from keras_condnets.errors import InputError

_QUPATH_ROLES = {
    **dict.fromkeys(("cell", "detection", "PathCellObject", "PathDetectionObject"), Role.CELL),
    **dict.fromkeys(("annotation", "PathAnnotationObject"), Role.DRAWING),
    **dict.fromkeys(("tmaCore", "tma_core", "TMACoreObject"), Role.REGION),
}


def compact(member: dict[str, Any]) -> dict[str, Any]:
    """A hook for the JSON parser. As lists of floats, the cells of a slide would take ten times the file's size."""
    if member.get("type") == "Polygon":
        with suppress(KeyError, TypeError, ValueError):  # It is reported with its feature.
            member["coordinates"] = [np.array(ring) for ring in member["coordinates"]]
    for unused in ("measurements", "nucleusGeometry"):
        member.pop(unused, None)
    return member


def _features(listed: list[Any]) -> Iterator[dict[str, Any]]:
    """QuPath can nest objects in those that hold them."""
    for feature in listed:
        yield feature
        yield from _features((feature.get("properties") or {}).get("childObjects") or [])


def _single_parts(geometry: dict[str, Any]) -> list[Any]:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        return [part for member in geometry["geometries"] for part in _single_parts(member)]
    members = [x for x in (geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]) if x]
    if kind.endswith("Polygon"):
        return [polygon(*rings) for rings in members]
    if kind.endswith("Point"):
        return [shapely.Point(vertices([point])[0]) for point in members]
    if kind.endswith("LineString") and all(len(line) > 1 for line in members):
        return [shapely.LineString(vertices(line)) for line in members]
    raise InputError(f"Expected a polygon, point or line. Received: {geometry!s:.60}")


def _qupath_role(feature: dict[str, Any]) -> Role:
    """Each version of QuPath says it elsewhere."""
    properties = feature.get("properties") or {}
    kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    return _QUPATH_ROLES.get(str(kind), Role.OBJECT)


def read_geojson(content: Any, chosen_field: str | None) -> Shapes:
    """Each part of a multi-part geometry is an object, since GIS programs and QuPath merge neighbours into these."""
    collection: dict[str, Any] = {"features": content} if isinstance(content, list) else content
    if "features" not in collection and "type" not in collection and "geometry" not in collection:
        raise InputError(f"Expected GeoJSON, COCO or labelme. Received the keys: {', '.join(collection):.100}")
    features = list(_features(collection.get("features", [collection])))
    tables = [feature.get("properties") or {} for feature in features]
    fields = {name: None for table in tables for name in table}
    named = class_fields(fields, chosen_field) if features else []
    empty = 0

    def read(feature: dict[str, Any]) -> list[Shape]:
        nonlocal empty
        geometry, table = feature.get("geometry", feature), feature.get("properties") or {}
        parts = _single_parts(geometry) if geometry else []
        empty += not parts
        name = class_name(next((table[key] for key in named if table.get(key) is not None), None))
        return [Shape(part, name, _qupath_role(feature)) for part in parts]

    stated = (collection.get("crs") or {}).get("properties", {}).get("name", "CRS84")
    # Only the code is used: GDAL would fetch a CRS that is given as an address.
    crs = WGS84 if stated.endswith("CRS84") else f"EPSG:{stated.replace('/', ':').split(':')[-1]}"
    notes: list[str] = []
    shapes = Shapes.of_each(features, read, "feature", space="either", crs=crs, centred=True, notes=notes)
    notes += [f"{empty:,} feature(s) have no geometry"] * bool(empty)
    if not named and not shapes.roles.any():
        notes += unused_fields({name: [table.get(name) for table in tables[:1000]] for name in fields})
    return replace(shapes, from_qupath=bool(shapes.roles.any()))
