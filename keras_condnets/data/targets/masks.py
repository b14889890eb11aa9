"""Targets for segmentation: a class index for each pixel, from mask images or from polygons."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_condnets.data.dataset import Images, Targets, digest
from keras_condnets.data.files import suffix_of
from keras_condnets.data.images.geo import Georeference, gdal_errors
from keras_condnets.data.images.part import PartImage
from keras_condnets.data.images.regions import Window, overlap, size_of, whole, window_of
from keras_condnets.data.images.source import open_stored
from keras_condnets.data.images.stored import ArrayImage, StoredImage
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.data.targets.annotations import ANNOTATION_SUFFIXES, Placed
from keras_condnets.data.targets.mask_values import Encoding, Mark, ValueCounts, colour_value, settle_encoding
from keras_condnets.data.targets.shapes import ONTO_ARRAY
from keras_condnets.errors import InputError, naming
from keras_condnets.tasks.task import IGNORE
from keras_condnets.types import Array, Size

_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif")
_MOST_MARKS = 2**16
_NODATA = Mark("nodata", nodata=True)


class Mask(NamedTuple):
    """A mask before its values have a meaning: `marks[plane[y, x]]` is at each pixel."""

    plane: Array
    marks: list[Mark]

    @classmethod
    def of(cls, samples: Array, palette: Array | None = None) -> Mask:
        """From HWC samples. Marks are numbered in the order in which they first occur."""
        if samples.dtype.kind not in "bui" and not (np.isfinite(samples) & (samples == np.rint(samples))).all():
            raise InputError("Expected whole numbers in a mask. It holds fractions. `mask_threshold` splits them.")
        coloured = samples.shape[-1] >= 3 and (samples[..., :3] != samples[..., :1]).any()
        if samples.shape[-1] not in (1, 3, 4) or (coloured and samples.dtype != np.uint8):
            raise InputError(
                f"Expected a mask on one page, grey or 8-bit RGB. Received: {samples.shape[-1]} x {samples.dtype}."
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

    def without(self, missing: Array, mark: Mark) -> Mask:
        """With `mark` wherever `missing` is true."""
        if not missing.any():
            return self
        plane, kept = pd.factorize(np.where(missing, len(self.marks), self.plane).ravel())
        return Mask(plane.reshape(self.plane.shape), [[*self.marks, mark][i] for i in kept])

    def onto(self, own: Georeference, other: Georeference, size: Size) -> Mask:
        """Resampled to an image that lies on another grid. What the mask does not cover is nodata."""
        from rasterio.warp import reproject

        corners = [(x, y) for x in (0, size[1]) for y in (0, size[0])]
        if (
            own.crs == other.crs
            and self.plane.shape == size
            and np.allclose(own.to_pixels(other.to_map(corners)), corners, atol=0.25)
        ):
            return self
        plane, grids = np.zeros(size, np.int32), {"src_transform": own.transform, "src_crs": own.crs}
        with ONTO_ARRAY:
            reproject(self.plane.astype(np.int32) + 1, plane, **grids, dst_transform=other.transform, dst_crs=other.crs)
        if not plane.any():
            raise InputError("By their georeferences, it does not overlap its image.")
        return Mask(plane - 1, self.marks).without(plane == 0, _NODATA)

    def value_counts(self) -> ValueCounts:
        plane, marks = self
        counts = np.bincount(plane.ravel(), minlength=len(marks)).tolist()
        pixels = {mark: count for mark, count in zip(marks, counts, strict=True) if count}
        if len(pixels) <= 2:
            return ValueCounts(pixels, pixels.keys())
        corner = plane[:-1, :-1]
        filled = (corner == plane[1:, :-1]) & (corner == plane[:-1, 1:]) & (corner == plane[1:, 1:])
        return ValueCounts(pixels, [marks[i] for i in pd.unique(corner[filled])])


class MaskFiles:
    """The masks that one column of a listing names, each checked against the size of its image."""

    def __init__(self, listing: Listing, role: str, images: Images, threshold: int | None = None) -> None:
        self._listing, self._role, self._images, self._threshold = listing, role, images, threshold
        self._rows = listing.table.index.to_numpy()
        self._image_names: list[str] = listing.table["image"].tolist()
        self.names: list[str] = listing.table[role].tolist()

    def path(self, position: int) -> Path:
        if not self.names[position]:
            raise InputError(f"{self._image_names[position]} has no {self._role} file.")
        return self._listing.path(self.names[position])

    def is_drawn(self, position: int) -> bool:
        """Whether an example's file holds shapes, and not pixels."""
        return self._role not in self._listing.arrays and suffix_of(self.names[position]) in ANNOTATION_SUFFIXES

    def size(self, position: int) -> Size:
        """That of an example's image, or one pixel if that cannot be read."""
        height, width = self._images.sizes[position].tolist()
        return height or 1, width or 1

    def shapes(self, position: int) -> Placed:
        assert self._listing.annotations, "`load` sets it"
        height, width = self._images.sizes[position].tolist()
        georeference, part = self._images.georeferences[position], self._listing.part_at(position)
        return self._listing.annotations.place(self._role, position, (height, width), georeference, part)

    def objects(self, position: int) -> tuple[Array, list[str]] | None:
        """If the file holds shapes: their `Placed.draw`, and the class of each object, or ""."""
        if not self.is_drawn(position):
            return None
        placed = self.shapes(position)
        return placed.draw(self.size(position)), placed.objects.names.tolist()

    def read(self, position: int, path: Path | None = None) -> Mask:
        """The mask of an example, or the one at `path` that belongs to it."""
        if not path and (drawn := self.objects(position)):
            numbers = {name: number for number, name in enumerate(sorted(set(drawn[1])), 1)}
            marks = np.array([0, *map(numbers.get, drawn[1]), len(numbers) + 1], np.int32)
            return Mask(marks.take(drawn[0]), [Mark(0), *map(Mark, numbers), _NODATA])
        path, part = path or self.path(position), self._listing.part_at(position)
        height, width = self._images.sizes[position].tolist()
        opened: AbstractContextManager[StoredImage]
        if self._role in self._listing.arrays:
            opened = nullcontext(ArrayImage(np.asanyarray(self._listing.arrays[self._role][self._rows[position]])))
        else:
            opened = open_stored(path)
        with naming(path), opened as stored:
            lossy = path.suffix.lower() in _LOSSY_SUFFIXES
            if (
                (other := self._images.georeferences[position])
                and "transform" in (profile := stored.profile or {})
                and not profile["transform"].is_identity
            ):
                own = Georeference(profile["crs"] or other.crs, profile["transform"])  # A world file gives no CRS.
                if not part:
                    return _from_stored(stored, self._threshold, lossy).onto(own, other, (height, width))
                if min(size_of(window := _under(own, stored.size, other, (height, width)))) < 1:
                    return Mask(np.zeros((height, width), np.int32), [_NODATA])
                mask = _from_stored(PartImage(stored, window, {}), self._threshold, lossy)
                return mask.onto(own.from_corner(window[1].start, window[0].start), other, (height, width))
            if height and stored.size != (size := part.size if part else (height, width)):
                found, image = f"{stored.size[1]} x {stored.size[0]}", self._image_names[position]
                raise InputError(f"It is {found}, but its image {image} is {size[1]} x {size[0]}.")
            return _from_stored(self._listing.part(position, stored), self._threshold, lossy)

    def outside(self, position: int) -> Array:
        """For a field of view: where it is 0."""
        if not self.names[position]:
            return np.zeros((), bool)
        plane, marks = self.read(position)
        return np.asarray(np.array([mark.value == 0 or mark.nodata for mark in marks])[plane])


def _under(own: Georeference, size: Size, other: Georeference, other_size: Size) -> Window:
    """The window of a mask that lies under an image on the grid of `other`."""
    from rasterio.warp import transform

    corners = other.to_map([(x - 0.5, y - 0.5) for x in (0, other_size[1]) for y in (0, other_size[0])])
    with gdal_errors("By their georeferences, it lies far from its image"):
        corners = own.to_pixels(np.transpose(transform(other.crs, own.crs, *corners.T)))[:, ::-1] + 0.5
    ends = np.floor(corners.min(axis=0) + 0.01), np.ceil(corners.max(axis=0) - 0.01)
    return overlap(window_of((int(start), int(stop)) for start, stop in zip(*ends, strict=True)), whole(size))


def _from_stored(stored: StoredImage, threshold: int | None, lossy: bool) -> Mask:
    """A mask means its stored values, and not how a viewer shows them."""
    window, palette = stored.require_whole(), stored.palette
    samples = stored.samples(window, stored.order or [i for i in range(stored.count) if i != stored.alpha])
    if stored.declared_range == (0, 1):  # One bit, which other formats give as 0 and 255.
        samples = samples * np.uint8(255)
    hidden: Array = np.asarray(~np.isfinite(samples).all(axis=-1))
    if (unmasked := stored.unmasked(window)) is not None:
        hidden |= ~np.atleast_3d(unmasked).all(axis=-1)
    if stored.alpha is not None:
        samples, hidden = _without_alpha(samples, palette, stored.samples(window, [stored.alpha])[..., 0] == 0)
    declared: Array = np.zeros((), bool) if stored.nodata is None else (samples == stored.nodata).all(axis=-1)
    if hidden.any():
        samples = np.where(hidden[..., None], samples.dtype.type(0), samples)
    if threshold or lossy:
        levels = (samples if palette is None else palette[samples[..., 0]]).max(axis=-1, keepdims=True)
        if not threshold and np.mean((levels > 64) & (levels < 192)) > 0.1:
            raise InputError("JPEG blurs values, so only a black and white mask survives it. Save masks as PNG.")
        mask = Mask.of((levels >= (threshold or 128)) * np.uint8(255))
        return mask.without(hidden | (declared & bool(stored.nodata)), _NODATA)
    mask = Mask.of(samples, palette)
    if (declared := declared & ~hidden).any():
        mask = mask.without(declared, mask.marks[mask.plane[declared][0]]._replace(nodata=True))
    return mask.without(hidden, _NODATA)


def _without_alpha(samples: Array, palette: Array | None, transparent: Array) -> tuple[Array, Array]:
    """The samples, and where they are nodata. Transparency is that only beside a background that is opaque."""
    black = ~(samples if palette is None else palette[samples[..., 0]]).any(axis=-1)
    if palette is None and black.all() and transparent.any() and not transparent.all():
        raise InputError("It is black on transparency, which could be a drawing or an empty mask. Draw in white.")
    if (black & ~transparent).any():
        return samples, transparent
    # A drawing program may store a layer as one colour all over, with the drawing in its transparency.
    return samples * ~transparent[..., None] if palette is None else samples, np.zeros_like(transparent)


def read_masks(listing: Listing, images: Images, options: DataOptions, class_names: Sequence[str] | None) -> Targets:
    """Read every mask once, settle what the values mean, and note each stray value."""
    table, problems = listing.table, listing.problems
    masks = MaskFiles(listing, "mask", images, options.mask_threshold)
    views = MaskFiles(listing, "fov", images) if "fov" in table else None

    def outside(position: int) -> Array:
        return views.outside(position) if views else np.zeros((), bool)

    def inspect(position: int) -> tuple[ValueCounts, int]:
        mask = masks.read(position)
        return mask.value_counts(), digest(mask.plane.astype(np.uint16), outside(position))

    first = listing.first_alike("image", "mask", "fov")
    seen = dict(listing.read_each("mask", inspect, np.unique(first)))
    drawn = any(map(masks.is_drawn, seen))
    digests = np.zeros(len(table), np.uint64)
    try:
        encoding = settle_encoding([counts for counts, _ in seen.values()], options, class_names, drawn=drawn)
    except InputError as error:
        problems.add("Unclear mask values", str(error))
        encoding, seen = Encoding((), {}, by_entry=False), {}

    for position, ((counts, _), shape) in seen.items():
        if strays := [mark for mark in counts if encoding.index(mark) is None]:
            found = ", ".join(f"{encoding.value(mark)!r} in {counts[mark]:,} px" for mark in strays[:5])
            problems.add(encoding.complaint(strays[0]), f"{masks.names[position]} has {found}", table.index[position])
        else:
            digests[position] = digest(np.array([shape, *map(encoding.index, counts)], np.uint64))

    def read(position: int) -> Array:
        plane, marks = masks.read(position)
        indices = np.array([IGNORE if (index := encoding.index(mark)) is None else index for mark in marks], np.uint8)
        valid = images.valid(position)
        return np.where(outside(position) | (valid is not None and ~valid), np.uint8(IGNORE), indices[plane])

    return Targets(read, encoding.class_names, digests[first])
