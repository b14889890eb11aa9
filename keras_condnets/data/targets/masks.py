"""Targets for segmentation: a class index for each pixel, from mask images or from polygons."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_condnets.data.dataset import Pictures, Targets, digest
from keras_condnets.data.images.picture import read_samples
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.data.targets.geojson import GEOJSON_SUFFIXES, draw_shapes, read_shapes
from keras_condnets.data.targets.mask_values import Census, Encoding, Mark, colour_value, settle_encoding
from keras_condnets.errors import InputError
from keras_condnets.tasks.task import IGNORE
from keras_condnets.types import Array

_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif")
_MOST_MARKS = 2**16


class Mask(NamedTuple):
    """A mask before its values have a meaning: `marks[plane[y, x]]` is at each pixel."""

    plane: Array
    marks: list[Mark]

    @classmethod
    def of(cls, samples: Array, palette: Array | None = None) -> "Mask":
        """From HWC samples. Marks are numbered in the order in which they first occur."""
        if samples.dtype.kind not in "bui" and not (np.isfinite(samples) & (samples == np.rint(samples))).all():
            raise InputError("Expected whole numbers in a mask, got fractions or NaN. `mask_threshold` splits them.")
        coloured = samples.shape[-1] >= 3 and (samples[..., :3] != samples[..., :1]).any()
        if samples.shape[-1] not in (1, 3, 4) or (coloured and samples.dtype != np.uint8):
            raise InputError(
                f"Expected a mask of one channel or 8-bit RGB, got {samples.shape[-1]} of {samples.dtype}."
            )
        packed = samples[..., :3] @ np.array([1 << 16, 1 << 8, 1], np.int32) if coloured else samples[..., 0]
        plane, found = pd.factorize(packed.ravel().astype(packed.dtype.newbyteorder("="), copy=False))
        if len(found) > _MOST_MARKS:
            raise InputError(f"It holds {len(found):,} different values, so it is a picture and not a mask.")
        values = [int(value) for value in found]
        if palette is not None:
            marks = [Mark(colour_value(*palette[value].tolist()), value) for value in values]
        else:
            marks = [Mark(colour_value(*value.to_bytes(3)) if coloured else value) for value in values]
        return cls(plane.reshape(packed.shape), marks)

    def census(self) -> Census:
        plane, marks = self
        counts = np.bincount(plane.ravel(), minlength=len(marks)).tolist()
        pixels = {mark: count for mark, count in zip(marks, counts, strict=True) if count}
        if len(pixels) <= 2:
            return Census(pixels, pixels.keys())
        corner = plane[:-1, :-1]
        filled = (corner == plane[1:, :-1]) & (corner == plane[:-1, 1:]) & (corner == plane[1:, 1:])
        return Census(pixels, [marks[i] for i in pd.unique(corner[filled])])


class MaskFiles:
    """The masks that one column of a listing names, each checked against the size of its image."""

    def __init__(self, listing: Listing, role: str, pictures: Pictures, threshold: int | None = None) -> None:
        self._listing, self._role, self._pictures, self._threshold = listing, role, pictures, threshold
        self._rows = listing.table.index.to_numpy()
        self._images: list[str] = listing.table["image"].tolist()
        self.names: list[str] = listing.table[role].tolist()

    def path(self, position: int) -> Path:
        if not self.names[position]:
            raise InputError(f"{self._images[position]} has no {self._role} file.")
        return self._listing.path(self.names[position])

    def read(self, position: int, path: Path | None = None) -> Mask:
        """The mask of an example, or the one at `path` that belongs to it."""
        path = path or self.path(position)
        height, width = self._pictures.sizes[position].tolist()
        if path.suffix.lower() in GEOJSON_SUFFIXES:
            place = self._pictures.places.get(position)
            plane, names = draw_shapes(read_shapes(path, place), (height or 1, width or 1), place)
            return Mask(plane, [Mark(0), *map(Mark, names)])
        if self._role in self._listing.arrays:
            samples, palette = np.atleast_3d(self._listing.arrays[self._role][self._rows[position]]), None
        else:
            samples, palette = read_samples(path)
        try:
            if height and samples.shape[:2] != (height, width):
                found = f"{samples.shape[1]} x {samples.shape[0]}"
                raise InputError(f"It is {found}, but its image {self._images[position]} is {width} x {height}.")
            lossy = path.suffix.lower() in _LOSSY_SUFFIXES
            if not (self._threshold or lossy):
                return Mask.of(samples, palette)
            levels = (samples if palette is None else palette[samples[..., 0]]).max(axis=-1, keepdims=True)
            if not self._threshold and np.mean((levels > 64) & (levels < 192)) > 0.1:
                raise InputError("JPEG blurs values, so only a black and white mask survives it. Save masks as PNG.")
            return Mask.of((levels >= (self._threshold or 128)) * np.uint8(255))
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def read_masks(
    listing: Listing, pictures: Pictures, options: DataOptions, class_names: Sequence[str] | None
) -> Targets:
    """Read every mask once, settle what the values mean, and note each stray value."""
    table, problems = listing.table, listing.problems
    masks = MaskFiles(listing, "mask", pictures, options.mask_threshold)
    views = MaskFiles(listing, "fov", pictures) if "fov" in table else None

    def outside(position: int) -> Array:
        if not (views and views.names[position]):
            return np.zeros((), bool)
        plane, marks = views.read(position)
        return np.asarray(np.array([mark.value == 0 for mark in marks])[plane])

    def inspect(position: int) -> tuple[Census, int]:
        mask = masks.read(position)
        return mask.census(), digest(mask.plane.astype(np.uint16), outside(position))

    first = listing.first_alike("image", "mask", "fov")
    seen = dict(listing.read_each("mask", inspect, np.unique(first)))
    drawn = [position for position in seen if masks.names[position].lower().endswith(GEOJSON_SUFFIXES)]
    _report_stranded_polygons(listing, masks, pictures, {position: seen[position][0] for position in drawn})
    digests = np.zeros(len(table), np.uint64)
    try:
        encoding = settle_encoding([census for census, _ in seen.values()], options, class_names, drawn=bool(drawn))
    except InputError as error:
        problems.add("Unclear mask values", str(error))
        encoding, seen = Encoding((), {}, by_entry=False), {}

    expected = ", ".join(map(repr, list(encoding.indices)[:12])) + (", ..." if len(encoding.indices) > 12 else "")
    kind = f"Stray mask values (expected {expected}; `mask_values`, `ignore` or `mask_threshold` can say otherwise)"
    for position, ((counts, _), shape) in seen.items():
        strays = [f"{encoding.value(m)!r} in {n:,} px" for m, n in counts.items() if encoding.index(m) is None]
        if strays:
            problems.add(kind, f"{masks.names[position]} has {', '.join(strays[:5])}", table.index[position])
        else:
            digests[position] = digest(np.array([shape, *map(encoding.index, counts)], np.uint64))

    def read(position: int) -> Array:
        plane, marks = masks.read(position)
        indices = np.array([encoding.indices.get(encoding.value(mark), IGNORE) for mark in marks], np.uint8)
        return np.where(outside(position), np.uint8(IGNORE), indices[plane])

    return Targets(read, encoding.class_names, digests[first])


def _report_stranded_polygons(listing: Listing, masks: MaskFiles, pictures: Pictures, drawn: dict[int, Census]) -> None:
    """Polygons that miss all of their images are in other coordinates, and would pass for an empty mask."""
    landed = {masks.names[position] for position, census in drawn.items() if census.pixels.keys() != {Mark(0)}}
    stranded = {masks.names[p]: p for p in drawn if masks.names[p] not in landed and pictures.sizes[p].all()}
    kind = "No polygon falls on the image (use map coordinates for a GeoTIFF, and pixels for any other image)"
    for name, position in stranded.items():
        if read_shapes(masks.path(position), pictures.places.get(position)).geometries:
            listing.problems.add(kind, name, listing.table.index[position])
