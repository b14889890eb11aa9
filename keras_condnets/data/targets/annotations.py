"""A dataset's annotation files: reading each once, deciding what its shapes are for, and noting all that is lost."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import shapely

from keras_condnets.data.columns import text_key
from keras_condnets.data.files import suffix_of
from keras_condnets.data.images.geo import Georeference
from keras_condnets.data.images.part import Part
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.data.targets.coco import Coco
from keras_condnets.data.targets.geojson import compact, read_geojson
from keras_condnets.data.targets.gis import GIS_FORMATS, read_gis
from keras_condnets.data.targets.labelme import read_labelme, read_voc_boxes
from keras_condnets.data.targets.shapes import Role, Shapes
from keras_condnets.errors import InputError, naming
from keras_condnets.types import Array, Size

ANNOTATION_SUFFIXES = (".geojson", ".json", ".xml", *GIS_FORMATS)
MAX_BYTES = 4 * 2**30
"""Of a text file, which is read whole."""
_SIGNS = {
    ".json": re.compile(rb'"(shapes|features|geometry|coordinates|annotations)"\s*:\s*[\[{]|^\W*$'),
    ".xml": re.compile(rb"<(ASAP_)?annotations?[\s>]", re.IGNORECASE),
}
_REGION_NAMES, _IGNORED_NAMES = ("region*",), ("ignore*", "__ignore__")  # QuPath's and labelme's own.
_BACKGROUND = "background"


def is_annotation(path: Path) -> bool:
    """Whether a file that lies among images holds shapes, and not a scanner's settings or the like."""
    if (suffix := path.suffix.lower()) not in _SIGNS:
        return suffix in ANNOTATION_SUFFIXES
    return bool(_SIGNS[suffix].search(start_of(path)))


def start_of(path: Path) -> bytes:
    """Enough of a text file to tell its format by its keys, which without the zeros are the same in UTF-16."""
    with naming(path), path.open("rb") as file:
        return file.read(2**20).replace(b"\0", b"")


def parse(path: Path, options: DataOptions) -> Shapes | Coco:
    """An annotation file in any format."""
    with naming(path):
        if path.suffix.lower() in GIS_FORMATS:
            return read_gis(path, options.layer, options.class_field)
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(f"It has {size:,} bytes. The limit for an annotation file is {MAX_BYTES:,}.")
        if path.suffix.lower() == ".xml":
            return read_voc_boxes(path)
        content = json.loads(path.read_bytes(), object_hook=compact)
        try:
            if "shapes" in content:
                return read_labelme(content)
            if "images" in content or "annotations" in content:
                return Coco(content)
            return read_geojson(content, options.class_field)
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"Expected GeoJSON, COCO or labelme, but {reason}.") from error


def has_outlines(listing: Listing, options: DataOptions) -> bool:
    """False if the `mask` column names annotations that are only points and boxes, to judge by the first few."""
    found = False
    for name in listing.table["mask"].head(1000).unique()[:20]:
        if "mask" in listing.arrays or suffix_of(name) not in ANNOTATION_SUFFIXES:
            return True
        if (path := listing.path(name)) not in listing.parsed:
            try:
                listing.parsed[path] = parse(path, options)
            except InputError:  # It is reported with the rest.
                continue
        if isinstance(parsed := listing.parsed[path], Coco):
            return parsed.has_outlines
        is_frame = (parsed.roles == Role.DRAWING) & (parsed.names == "") & (parsed.areas() == 0).any()
        if ((shapely.get_dimensions(parsed.geometries) > 0) & (parsed.roles != Role.BOX) & ~is_frame).any():
            return True
        found |= bool(len(parsed))
    return not found


class Placed(NamedTuple):
    """The shapes on one example, in its pixels.

    Attributes:
        annotated: The areas in which everything is annotated. None if that is the whole image.
        tally: That of their file, in which `positions` are those of the objects.
    """

    objects: Shapes
    annotated: Shapes | None
    ignored: Shapes
    tally: _Tally
    positions: Array

    def draw(self, size: Size) -> Array:
        """An HW array that is i + 1 inside the i-th object, 0 outside, and -1 where nothing is known."""
        plane = self.objects.draw(size)
        self.tally.drawn[self.positions] = True
        starts = np.append(plane[:, 0], plane[:, 1:][plane[:, 1:] != plane[:, :-1]])
        self.tally.shown[self.positions[starts[starts > 0] - 1]] = True
        if (unknown := self.unannotated(size)) is not None:
            plane[unknown] = -1
        return plane

    def unannotated(self, size: Size) -> Array | None:
        """An HW array that is true where nothing is known, unless everything is."""
        unknown = None if self.annotated is None else self.annotated.draw(size) == 0
        if len(self.ignored):
            # As among objects, the smaller wins: a person in front of a crowd is known.
            both = Shapes.of([*self.objects, *self.ignored]).draw(size) > len(self.objects)
            return both if unknown is None else both | unknown
        return unknown


@dataclass
class _Tally:
    """What has become of each shape of a file, over all the examples that it serves."""

    name: str
    row: int
    has_regions: bool
    landed: Array
    drawn: Array
    shown: Array
    are_empty: dict[int, bool] = field(default_factory=dict)
    """For each tile or window that counts all over, whether it has no shape."""
    is_tiled: bool = False
    """Whether the file may describe more than any one example shows."""


class Annotations:
    """The annotation files of a listing, for a task whose `Task.target` is `target`. It serves any thread.

    A file that serves several examples stays in memory, and with `keep` every file does.
    """

    def __init__(self, listing: Listing, options: DataOptions, target: str, keep: bool = False) -> None:
        self._listing, self._options, self._target, self._keep = listing, options, target, keep
        self._lock = Lock()
        self._columns: dict[str, tuple[list[str], Array]] = {}
        self._kept: dict[tuple[str, str, Any], tuple[Shapes, bool]] = {}
        self._tallies: dict[tuple[str, str, Any], _Tally] = {}
        self._classes: set[str] = set()
        self.partial: set[int] = set()
        """The positions of the examples placed so far that are not annotated all over."""

    def place(
        self, role: str, position: int, size: Size, georeference: Georeference | None, part: Part | None
    ) -> Placed:
        """The shapes of the file that an example has in the column `role`."""
        with self._lock:
            shapes, bounded, tally = self._read(role, position)
        tally.is_tiled = bool(part or (georeference and shapes.space != "pixels"))
        with naming(self._listing.path(self._column(role)[0][position])):
            if shapes.size and shapes.size != (actual := part.size if part else size) and all(size):
                raise InputError(
                    f"It was drawn on an image of {shapes.size[1]} x {shapes.size[0]}, and "
                    f"{self._column('image')[0][position]} is {actual[1]} x {actual[0]}. Was that resized or turned?"
                )
            if all(size):
                (x, y), (top, left) = (part.corner, part.origin) if part else ((0, 0), (0, 0))
                shapes, near = shapes.on(size, georeference, (x - left, y - top) if shapes.from_qupath else (x, y))
            else:  # The image cannot be read, and its shapes are not to blame.
                shapes, tally.landed[:] = shapes[near := np.arange(0)], True
        tally.landed[near] = True
        objects, regions, ignored = (shapes.roles == kind for kind in (Role.OBJECT, Role.REGION, Role.IGNORED))
        if tally.is_tiled and not bounded and role != "fov":
            tally.are_empty[position] = not objects.any()
        if bounded or ignored.any():
            self.partial.add(position)
        annotated = shapes[regions if tally.has_regions else objects] if bounded else None
        return Placed(shapes[objects], annotated, shapes[ignored], tally, near[objects])

    def _column(self, role: str) -> tuple[list[str], Array]:
        """Its cells, and which of them occur more than once."""
        if role not in self._columns:
            column = self._listing.table[role]
            self._columns[role] = column.tolist(), column.duplicated(keep=False).to_numpy()
        return self._columns[role]

    def _read(self, role: str, position: int) -> tuple[Shapes, bool, _Tally]:
        listing, (names, shared) = self._listing, self._column(role)
        name, image, keep = names[position], self._column("image")[0][position], self._keep or shared[position]
        if (parsed := listing.parsed.get(path := listing.path(name))) is None:
            try:
                parsed = parse(path, self._options)
            except InputError as error:
                parsed = str(error)
            if keep:
                listing.parsed[path] = parsed
        if isinstance(parsed, str):
            raise InputError(parsed)
        with naming(path):
            entry = parsed.entry(str(listing.path(image))) if isinstance(parsed, Coco) else {}
            if (found := self._kept.get(key := (name, role, entry.get("id")))) is None:
                shapes = parsed.shapes(entry) if isinstance(parsed, Coco) else parsed
                found = (_outlines(shapes), False) if role == "fov" else self._interpreted(shapes)
        if keep and (not entry or listing.part_at(position)):
            self._kept[key] = found
        if key not in self._tallies:
            shapes, title = found[0], f"{name} ({image})" if entry else name
            listing.problems.add_unusable("Shapes that cannot be used", [f"{title}: {x}" for x in shapes.unusable])
            listing.problems.notes.add_all("How annotations are read", shapes.notes, lambda x: f"{title}: {x}")
            self._classes.update(shapes.names[(shapes.roles == Role.OBJECT) & (role != "fov")])
            has_regions, flags = bool((shapes.roles == Role.REGION).any()), np.zeros((3, len(shapes)), bool)
            self._tallies[key] = _Tally(title, listing.table.index[position], has_regions, *flags)
        return *found, self._tallies[key]

    def _interpreted(self, shapes: Shapes) -> tuple[Shapes, bool]:
        """With only objects, regions and ignored areas, under the user's names, and whether the rest is ignored."""
        options, as_objects = self._options, self._target != "mask"
        keys = np.array([text_key(name) for name in shapes.names], object)
        roles, dimensions = shapes.roles.copy(), shapely.get_dimensions(shapes.geometries)
        notes, unusable = list(shapes.notes), list(shapes.unusable)

        def named(*names: object) -> Array:
            return np.isin(keys, [text_key(str(name)) for name in names])

        roles[named(*_IGNORED_NAMES, *options.ignored) | ((roles == Role.CROWD) & as_objects)] = Role.IGNORED
        roles[named(*_REGION_NAMES, *(options.regions or ()))] = Role.REGION
        is_mark = (roles == Role.CELL) | (dimensions == 0)
        if (drawn := (roles == Role.DRAWING) & (dimensions == 2)).any():
            roles[_holders(shapes, drawn & (keys == ""), roles < Role.REGION)] = Role.REGION
            roles[_holders(shapes, drawn & as_objects, is_mark)] = Role.REGION

        names = np.where(keys == "_background_", _BACKGROUND, shapes.names)
        if (keys[roles < Role.REGION] != "").any():
            names[(roles == Role.CELL) & (keys == "")] = "cell"
        for name, values in options.mask_values.items():
            names[named(*values)] = name
        kept = ~((names == _BACKGROUND) & as_objects & (roles < Role.REGION))
        if (roles == Role.CELL).any() and (spare := (roles == Role.DRAWING) & (as_objects | (keys == ""))).any():
            notes.append(f"its cells are the objects, so {spare.sum():,} annotation(s) that hold none are not used")
            kept &= ~spare
        needs_area = (roles >= Role.REGION) | (self._target != "points")
        for i in np.flatnonzero(wrong := kept & needs_area & ((dimensions < 2) | (roles == Role.BOX))):
            kind = ("point", "line", "box")[dimensions[i]]
            x, y = shapes.geometries[i].bounds[:2]
            advice = ". Only --task detection can use it" * bool(roles[i] < Role.REGION)
            unusable.append(f"{names[i]!r} at ({x:.8g}, {y:.8g}) is a {kind!r}, and not an outline{advice}")
        roles[roles < Role.REGION] = Role.OBJECT
        shapes = replace(shapes, names=names, roles=roles, notes=notes, unusable=unusable)[kept & ~wrong]
        return shapes, self._is_bounded(shapes, notes)

    def _is_bounded(self, shapes: Shapes, notes: list[str]) -> bool:
        options, is_region = self._options, shapes.roles == Role.REGION
        if options.outside == "background":
            return False
        if not is_region.any():
            if options.regions or (options.outside and self._target != "mask"):
                found = ", ".join(map(repr, sorted(set(shapes.names))[:10])) or "no shapes"
                raise InputError(f"It outlines no annotated region. Name their class in `regions`. It has {found}.")
            return bool(options.outside)
        if options.outside or options.regions:
            return True
        objects, count = shapes.geometries[shapes.roles == Role.OBJECT], int(is_region.sum())
        inside = shapely.STRtree(objects).query(shapes.geometries[is_region], "intersects")[1]
        if outside := len(objects) - len(np.unique(inside)):
            advice = 'To use only these, set `outside = "ignore"`'
            notes.append(f"{outside:,} shape(s) lie outside its {count} region(s), so the whole image counts. {advice}")
        else:
            notes.append(f'what lies outside its {count} region(s) is ignored, unless `outside = "background"`')
        return not outside

    def finish(self) -> None:
        """Once every example is read, report the shapes that have not come to anything."""
        problems = self._listing.problems
        for tally in self._tallies.values():
            if len(tally.landed) and not tally.landed.any():
                kind = "No polygon falls on the image (use map coordinates for a GeoTIFF, and pixels for any other)"
                problems.add(kind, tally.name, tally.row)
            elif count := int((~tally.landed).sum()):
                missed = f"{tally.name}: {count:,} of {len(tally.landed):,}"
                if self._target == "points" and not tally.is_tiled:
                    problems.add_unusable("Points that miss their image", [missed])
                else:
                    problems.notes.add("Shapes that lie on no image", missed)
            if (count := sum(tally.are_empty.values())) > max(1, len(tally.are_empty) / 2):
                kind = "Tiles or windows without a shape, which count as background (or see `regions` and `outside`)"
                problems.notes.add(kind, f"{tally.name}: {count:,} of {len(tally.are_empty):,}")
            if count := int((tally.drawn & ~tally.shown).sum()):
                kind = "Shapes that get no pixel, being thinner than one or covered by others"
                problems.notes.add(kind, f"{tally.name}: {count:,} of {len(tally.landed):,}")
        if self._target == "points" and len(self._classes) > 1:
            kind = "Detection has one class (to leave some out, list them in `mask_values.background`)"
            problems.notes.add(kind, f"All of these are objects: {', '.join(map(repr, sorted(self._classes)[:20]))}")


def _outlines(shapes: Shapes) -> Shapes:
    return replace(shapes, roles=np.zeros_like(shapes.roles))[shapely.get_dimensions(shapes.geometries) == 2]


def _holders(shapes: Shapes, outer: Array, inner: Array) -> Array:
    """The positions of the `outer` shapes in which an `inner` one lies that is much smaller."""
    outer, inner, areas = np.flatnonzero(outer), np.flatnonzero(inner), shapes.areas()
    if not len(outer) or not len(inner):
        return outer[:0]
    holder, held = shapely.STRtree(shapely.centroid(shapes.geometries[inner])).query(
        shapes.geometries[outer], "intersects"
    )
    return np.asarray(outer[holder[areas[outer[holder]] > 4 * areas[inner[held]]]])
