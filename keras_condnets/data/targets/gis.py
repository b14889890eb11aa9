"""Shapefiles and GeoPackages, through pyogrio."""

from pathlib import Path

import numpy as np
import shapely

from keras_condnets.data.targets.shapes import Shapes, class_fields, class_name, unused_fields
from keras_condnets.errors import InputError, import_extra, unknown

GIS_FORMATS = {".shp": ("shapefile", b"\0\0\x27\x0a"), ".gpkg": ("GeoPackage", b"SQLite format 3\0")}
_MULTI_PART = shapely.GeometryType.MULTIPOINT


def read_gis(path: Path, layer: str | None, chosen_field: str | None) -> Shapes:
    """One layer. Each part of a multi-part geometry is an object, and curves come as short straight pieces."""
    from rasterio.crs import CRS

    pyogrio, (kind, start) = import_extra("pyogrio", "gis"), GIS_FORMATS[path.suffix.lower()]
    with path.open("rb") as file:
        if file.read(len(start)) != start:  # GDAL would open anything, even a file that points to a server.
            raise InputError(f"Not a {kind}.")
    if kind == "shapefile":
        for end in (".shx", ".dbf"):
            if not (path.with_suffix(end).exists() or path.with_suffix(end.upper()).exists()):
                raise InputError(f"A shapefile is several files, and {path.stem}{end} is missing. Copy it here too.")
    try:
        layers = [name for name, geometry in pyogrio.list_layers(path.absolute()) if geometry]
        if layer and kind != "shapefile" and layer not in layers:
            raise unknown("layer", layer, layers)
        if len(layers) != 1 and not layer:
            raise InputError(f"It has the layers {layers}. Choose one with `layer`." if layers else "It has no shapes.")
        about, _, binary, columns = pyogrio.raw.read(
            path.absolute(), layer=layer if layer in layers else layers[0], force_2d=True, datetime_as_string=True
        )
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise InputError(f"Cannot be read as a {kind}: {error}") from error

    table = dict(zip(about["fields"], columns, strict=True))
    named = class_fields(table, chosen_field)
    names = np.array([*map(class_name, table[named[0]].tolist())] if named else [""] * len(binary), object)
    geometries = shapely.from_wkb(binary, on_invalid="fix")
    parts, owners = geometries, np.arange(len(geometries))
    while (shapely.get_type_id(parts) >= _MULTI_PART).any():
        parts, within = shapely.get_parts(parts, return_index=True)
        owners = owners[within]
    kept = np.isfinite(shapely.bounds(parts)).all(axis=1)
    lost = np.setdiff1d(np.arange(len(geometries)), owners[kept])
    # The records of a shapefile that was cut short have no geometry either.
    unusable = [f"feature {i + 1} has no geometry that can be read" for i in lost]
    notes = [] if named else unused_fields({name: values[:1000].tolist() for name, values in table.items()})
    crs = about["crs"] and CRS.from_string(about["crs"])
    if not (on_earth := crs and (crs.is_geographic or crs.is_projected) and "Undefined" not in about["crs"]):
        notes.append("it names no CRS, so its coordinates are taken to be those of its image")
    count = int(kept.sum())
    return Shapes(
        parts[kept],
        names[owners[kept]],
        np.zeros(count, np.int8),
        np.full(count, None),
        space="map" if on_earth else "either",
        crs=about["crs"] if on_earth else None,
        unusable=unusable,
        notes=notes,
    )
