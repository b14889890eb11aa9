"""Points and polygons with their properties, as GeoJSON for any program and QuPath, and as a GeoPackage."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

import numpy as np
import shapely

from keras_condnets.data import ImageSource
from keras_condnets.data.images.geo import WGS84, earth_centred, east_and_north
from keras_condnets.data.images.stored import MICROSCOPIC
from keras_condnets.errors import InputError, import_extra, require_type
from keras_condnets.inference import polygons
from keras_condnets.inference.overlays import class_color
from keras_condnets.inference.stitching import Measures
from keras_condnets.types import Array

KINDS = ("geojson", "geopackage")


@dataclass(frozen=True)
class Outlining:
    """How objects become polygons. `predict` describes the fields, and None leaves the choice to the task."""

    simplify: float | None = None
    min_area: float | None = None
    square: bool = False

    def __post_init__(self) -> None:
        require_type("square", self.square, int | np.bool_, "True or False")
        for name in ("simplify", "min_area"):
            require_type(name, value := getattr(self, name), int | float | np.number | None, "a number of pixels")
            if value is not None and not 0 <= value < np.inf:
                raise InputError(f"Expected `{name}` as a number of pixels, 0 or more. Received: {value}")


class Features(NamedTuple):
    """Shapely geometries in the image's pixels, and a value for each of them in every column."""

    shapes: Array
    columns: dict[str, Array]


class VectorFiles:
    """Writes the same features to each of `paths`, which are keyed by `KINDS`, a batch at a time.

    Args:
        class_names: Those that features can have.
        are_objects: Whether they are things to count, such as cells, and not regions. QuPath tells these apart.
    """

    def __init__(
        self, paths: Mapping[str, Path], source: ImageSource, class_names: Sequence[str], are_objects: bool
    ) -> None:
        self.paths, self.georeference, self.origin = paths, source.georeference, source.stored.origin
        self.pixel_size, self.size = source.pixel_size, source.size
        self.class_names, self.are_objects = np.array(class_names, object), are_objects
        self._text: TextIO | None = None
        self._separator, self._has_layer = "\n", False

    @contextmanager
    def opened(self) -> Iterator[Self]:
        path = self.paths.get("geojson")
        with path.open("w", encoding="utf-8") if path else nullcontext() as self._text:
            self._print('{"type": "FeatureCollection", "features": [')
            yield self
            self._print("\n]}\n")

    def add_points(self, points: Array) -> None:
        """From `(n, 3)` rows of x, y and score. They count from the centre of the first pixel."""
        self._add(Features(shapely.points(points[:, :2]), {"score": points[:, 2].round(6)}), "Point", 0)

    def add_polygons(self, numbers: Array, shapes: Array, measures: Measures, outlining: Outlining) -> None:
        """From what an `Outliner` gives. Area and centre are those of the pixels, before any simplifying."""
        areas, tolerance = shapely.area(shapes), outlining.simplify or 0
        columns = {
            "id": numbers,
            "class": self.class_names[measures.kinds[numbers - 1]],
            "confidence": measures.confidences[numbers - 1].round(4),
            "area_px": np.rint(areas).astype(int),
        }
        if self.pixel_size:
            units = {"area_m2": 1} | ({"area_um2": 1e-6} if self.pixel_size < MICROSCOPIC else {})
            for name, unit in units.items():
                columns[name] = np.strings.mod("%.6g", areas * (self.pixel_size / unit) ** 2).astype(float)
        columns["centre"] = shapely.get_coordinates(shapely.centroid(shapes))
        if outlining.square:
            shapes = polygons.squared(shapes, max(1, tolerance), self._ground)
        else:
            shapes = polygons.simplified(shapes, tolerance)
        self._add(Features(shapes, columns), "MultiPolygon", 0.5)

    @cached_property
    def _ground(self) -> Array:
        """The shape of a pixel on the ground. In degrees, for one, it is no square."""
        if not self.georeference:
            return np.eye(2)
        y, x = np.divide(self.size, 2)
        places = np.array([self.georeference.locate(x + dx, y + dy) for dx, dy in ((0, 0), (1, 0), (0, 1))])
        here, *others = earth_centred(*places.T)
        steps = east_and_north(np.array(others) - here, *places[0])
        return np.asarray(steps / np.sqrt(abs(np.linalg.det(steps))))

    def _print(self, text: str) -> None:
        if self._text:
            self._text.write(text)

    def _add(self, features: Features, geometry: str, first_centre: float) -> None:
        for line in self._lines(self._placed(features, first_centre, in_degrees=True)) if self._text else ():
            self._print(self._separator + line)
            self._separator = ",\n"
        if "geopackage" in self.paths and (len(features.shapes) or not self._has_layer):
            self._append(self._placed(features, first_centre, in_degrees=False), geometry)
            self._has_layer = True

    def _placed(self, features: Features, first_centre: float, in_degrees: bool) -> Features:
        """On the map or, for an image that has none, in pixels from the corner at which viewers show it."""
        from rasterio.warp import transform

        def place(xy: Array) -> Array:
            if not self.georeference or not len(xy):
                return np.asarray((xy - self.origin[::-1]).round(2))
            xy = self.georeference.to_map(xy - first_centre)
            return np.transpose(transform(self.georeference.crs, WGS84, *xy.T)).round(9) if in_degrees else xy

        columns = dict(features.columns)
        if "centre" in columns:
            columns["centre_x"], columns["centre_y"] = place(columns.pop("centre")).T
        # RFC 7946: outlines run anticlockwise, and holes clockwise.
        return Features(shapely.orient_polygons(polygons.valid(shapely.transform(features.shapes, place))), columns)

    def _lines(self, features: Features) -> Iterator[str]:
        colors = {name: class_color(index) for index, name in enumerate(self.class_names, 1)}
        rows = zip(*(column.tolist() for column in features.columns.values()), strict=True)
        for geometry, row in zip(shapely.to_geojson(features.shapes), rows, strict=True):
            properties: dict[str, Any] = dict(zip(features.columns, row, strict=True))
            if not self.georeference:  # QuPath reads only these.
                name = properties.get("class", self.class_names[0])
                properties["objectType"] = "detection" if self.are_objects else "annotation"
                properties["classification"] = {"name": name, "color": colors[name]}
                measured = (key for key in features.columns if key.startswith(("id", "conf", "score", "area_um")))
                properties["measurements"] = {key: properties[key] for key in measured}
            yield f'{{"type": "Feature", "geometry": {geometry}, "properties": {json.dumps(properties)}}}'

    def _append(self, features: Features, geometry: str) -> None:
        raw, errors = import_extra("pyogrio.raw", "gis"), import_extra("pyogrio.errors", "gis")
        layer = {"layer": "objects", "driver": "GPKG", "geometry_type": geometry, "append": self._has_layer}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            try:
                raw.write(
                    self.paths["geopackage"],
                    shapely.to_wkb(features.shapes),
                    list(features.columns.values()),
                    list(features.columns),
                    crs=self.georeference.crs.to_wkt() if self.georeference else None,
                    promote_to_multi=geometry != "Point",
                    **layer,
                )
            except (errors.DataSourceError, errors.DataLayerError) as error:
                raise OSError(f"A GeoPackage came out incomplete. The disk may be full. {error}") from error
