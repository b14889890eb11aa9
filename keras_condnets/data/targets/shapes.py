"""The shapes of an annotation file, whatever its format: what each stands for, and how they fall on an image."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import groupby, pairwise
from threading import Lock
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import shapely

from keras_condnets.data.columns import column_key, find_column
from keras_condnets.data.images.geo import WGS84, Georeference, gdal_errors
from keras_condnets.data.images.regions import overlap, size_of, whole, window_of, within
from keras_condnets.errors import InputError
from keras_condnets.types import Array, Size

ONTO_ARRAY = Lock()
"""Held while rasterio draws onto an array. It turns warnings off meanwhile, and two threads would leave them off."""
_CLASS_FIELDS = ("class", "label", "classification", "class_name", "classname")


class Role(IntEnum):
    OBJECT = 0
    BOX = 1  # Only says where an object is, and not its outline.
    CROWD = 2  # Many objects under one outline.
    CELL = 3  # A detection in QuPath.
    DRAWING = 4  # An annotation in QuPath: an object, or a region that holds objects.
    REGION = 5  # A part of the image in which everything is annotated.
    IGNORED = 6


class Shape(NamedTuple):
    """A shapely geometry and its class. With a boolean `bitmap`, the geometry is the box that this fills."""

    geometry: Any
    name: str = ""
    role: Role = Role.OBJECT
    bitmap: Array | None = None

    @classmethod
    def of_bitmap(cls, bitmap: Array, left: int, top: int, name: str, role: Role = Role.OBJECT) -> Shape:
        return cls(shapely.box(left, top, left + bitmap.shape[1], top + bitmap.shape[0]), name, role, bitmap)


@dataclass(frozen=True, eq=False)
class Shapes:
    """The fields of many a `Shape`, as arrays. In pixels, (0, 0) is the image's top left corner.

    Attributes:
        space: What the coordinates are. "either" is the map for a georeferenced image, and pixels for any other.
        crs: That of map coordinates. None stands for the image's own.
        from_qupath: Whether pixels count from the corner of the area that was scanned, and not of the whole slide.
        size: That of the image, if the file states it.
        centred: Whether a centre that is given in pixels counts from the middle of the first one, as points do.
        unusable: A message for each shape of the file that could not be read.
        notes: What the user should know about how the file was read.
    """

    geometries: Array
    names: Array
    roles: Array
    bitmaps: Array
    space: Literal["pixels", "map", "either"] = "pixels"
    crs: str | None = None
    from_qupath: bool = False
    size: Size | None = None
    centred: bool = False
    unusable: Sequence[str] = ()
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, shapes: Sequence[Shape], **about: Any) -> Self:
        geometries, names, roles, bitmaps = (np.fromiter((s[i] for s in shapes), object, len(shapes)) for i in range(4))
        return cls(geometries, names, roles.astype(np.int8), bitmaps, **about)

    @classmethod
    def of_each[T](cls, items: Iterable[T], read: Callable[[T], Iterable[Shape]], unit: str, **about: Any) -> Self:
        """The shapes that `read` finds in each of a file's items. One that is malformed does not stop the rest."""
        shapes, unusable = list[Shape](), []
        for number, item in enumerate(items, 1):
            try:
                shapes += list(read(item))
            except KeyError as error:
                unusable.append(f"{unit} {number} lacks {error}")
            except (ValueError, TypeError, AttributeError, IndexError, OverflowError, OSError) as error:
                unusable.append(f"{unit} {number}: {error}")
        return cls.of(shapes, unusable=unusable, **about)

    def __len__(self) -> int:
        return len(self.geometries)

    def __iter__(self) -> Iterator[Shape]:
        return map(Shape, self.geometries, self.names, self.roles, self.bitmaps, strict=True)

    def __getitem__(self, index: Array) -> Self:
        fields = ("geometries", "names", "roles", "bitmaps")
        return replace(self, **{name: getattr(self, name)[index] for name in fields})

    @cached_property
    def _tree(self) -> Any:
        return shapely.STRtree(self.geometries)

    def on(self, size: Size, georeference: Georeference | None, corner: tuple[int, int]) -> tuple[Self, Array]:
        """The shapes on an image, in its pixels, and their positions here. `corner` is the x and y of a window."""
        if self.space == "map" and not georeference:
            raise InputError("Its shapes are on the map, and its image has no CRS. Georeference the image.")
        if self.space == "pixels" or not georeference:
            frame = shapely.box(*corner, corner[0] + size[1], corner[1] + size[0])
            near = np.sort(self._tree.query(frame, "intersects"))
            return self[near]._moved(lambda xy: xy - corner) if any(corner) else self[near], near
        from rasterio.crs import CRS
        from rasterio.warp import transform, transform_bounds

        own, target = CRS.from_string(self.crs) if self.crs else georeference.crs, georeference.crs
        if self.crs == WGS84 and self._exceeds_degrees:
            raise InputError("Its image is a map, so it needs longitudes and latitudes, or to name its `crs`.")

        def to_pixels(xy: Array) -> Array:
            return georeference.to_pixels(xy if own == target else np.transpose(transform(own, target, *xy.T))) + 0.5

        corners = georeference.to_map([(x, y) for x in (-1, size[1]) for y in (-1, size[0])])
        with gdal_errors("Its coordinates lie far from its image"):
            bounds = *corners.min(axis=0), *corners.max(axis=0)
            left, bottom, right, top = bounds if own == target else transform_bounds(target, own, *bounds)
            spans = [(left, right)] if left <= right else [(left, 360), (-360, right)]  # Across the date line.
            frames = [shapely.box(west, bottom, east, top) for west, east in spans]
            near = np.unique(self._tree.query(frames, "intersects")[1])
            moved = replace(self[near]._moved(to_pixels), centred=False)
        touching = shapely.intersects(shapely.box(0, 0, *size[::-1]), moved.geometries)
        return moved[touching], near[touching]

    @cached_property
    def _exceeds_degrees(self) -> bool:
        return bool((np.abs(shapely.bounds(self.geometries)) > [360, 90, 360, 90]).any())

    def _moved(self, move: Callable[[Array], Array]) -> Self:
        return replace(self, geometries=shapely.transform(self.geometries, move)) if len(self) else self

    def areas(self) -> Array:
        areas: Array = shapely.area(self.geometries)
        for i, bitmap in self._with_bitmaps():
            areas[i] = np.count_nonzero(bitmap)
        return areas

    def centres(self) -> Array:
        """(n, 2) centres of mass, as x and y."""
        centres: Array = shapely.get_coordinates(shapely.centroid(self.geometries))
        bounds = shapely.bounds(self.geometries)
        # The loops of an outline that crosses itself weigh against each other, and can put its centre anywhere.
        crossed = ~shapely.is_valid(self.geometries)
        centres[crossed] = (bounds[crossed, :2] + bounds[crossed, 2:]) / 2
        for i, bitmap in self._with_bitmaps():
            centres[i] = bounds[i, :2] + np.mean(np.nonzero(bitmap), axis=1)[::-1] + 0.5
        return centres

    def draw(self, size: Size) -> Array:
        """An HW array that is i + 1 at the pixels whose centre the i-th shape covers, or else 0. The smaller wins."""
        from rasterio.features import rasterize

        plane, order = np.zeros(size, np.int32), np.argsort(-self.areas(), kind="stable").tolist()
        for are_outlines, run in groupby(order, lambda i: self.bitmaps[i] is None):
            if are_outlines:
                parts, owners = shapely.get_parts(self.geometries[chosen := np.array([*run])], return_index=True)
                with ONTO_ARRAY:
                    rasterize(zip(_as_geojson(parts), (chosen[owners] + 1).tolist(), strict=True), out=plane)
                continue
            for i in run:
                left, top, right, bottom = map(round, self.geometries[i].bounds)
                box = window_of([(top, bottom), (left, right)])
                if min(size_of(seen := overlap(box, whole(size)))) > 0:
                    plane[seen][self.bitmaps[i][within(seen, box)]] = i + 1
        return plane

    def _with_bitmaps(self) -> list[tuple[int, Array]]:
        return [(i, bitmap) for i, bitmap in enumerate(self.bitmaps) if bitmap is not None]


def _as_geojson(polygons: Array) -> list[dict[str, Any]]:
    """All at once, which is several times quicker than asking each."""
    rings, owners = shapely.get_rings(polygons, return_index=True)
    ends = np.cumsum(shapely.get_num_coordinates(rings)).tolist()
    corners = shapely.get_coordinates(rings)
    points = list(zip(corners[:, 0].tolist(), corners[:, 1].tolist(), strict=True))
    found: list[dict[str, Any]] = [{"type": "Polygon", "coordinates": []} for _ in polygons]
    for owner, (start, end) in zip(owners.tolist(), pairwise([0, *ends]), strict=True):
        found[owner]["coordinates"].append(points[start:end])
    return found


def vertices(coordinates: Any) -> Array:
    """(n, 2) x and y, without any height."""
    try:
        found = np.asarray(coordinates)
    except ValueError:  # Only some have a height.
        found = np.array([vertex[:2] for vertex in coordinates])
    if found.dtype.kind == "U":
        with suppress(ValueError):
            found = found.astype(float)
    if found.dtype.kind not in "if" or found.ndim != 2 or found.shape[1] < 2 or not np.abs(found).max() < 1e15:
        raise InputError(f"Expected coordinates as pairs of numbers. Received: {found.tolist()!s:.60}")
    return found[:, :2].astype(float, copy=False)


def polygon(shell: Any, *holes: Any) -> Any:
    """From rings of coordinates, closed or not."""
    rings = [vertices(ring) for ring in (shell, *holes)]
    if min(map(len, rings)) < 3:
        raise InputError(f"Expected a polygon of three or more corners. Received: {rings[0].tolist()!s:.60}")
    return shapely.polygons(rings[0], [shapely.linearrings(ring) for ring in rings[1:]] or None)


def class_fields(fields: Collection[str], chosen: str | None) -> list[str]:
    """The attributes of a file that name classes, best first."""
    keys = {name: column_key(name) for name in fields}
    wanted = [find_column(chosen, keys.values())] if chosen else _CLASS_FIELDS
    return [name for key in wanted for name in fields if keys[name] == key]


def class_name(value: Any) -> str:
    if isinstance(value, Mapping):  # QuPath nests the name, and gives that of a derived class as a list.
        value = value.get("name") or ": ".join(value.get("names", []))
    if isinstance(value, float):  # GIS programs keep whole numbers as fractions if any cell is empty.
        value = None if np.isnan(value) else f"{value:.15g}"
    return "" if value is None else str(value).strip()


def unused_fields(columns: Mapping[str, Collection[Any]]) -> list[str]:
    """A note, if a file without classes has attributes that look like them: a few values that repeat."""
    likely = [
        f"{name} ({', '.join(sorted(found)[:3])})"
        for name, values in columns.items()
        if 1 < len(found := set(map(class_name, values)) - {""}) <= min(20, len(values) - 1)
    ]
    return [f"all shapes are one class, unless `class_field` names {' or '.join(likely[:5])}"] if likely else []
