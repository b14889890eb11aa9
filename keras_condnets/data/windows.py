"""Listing a slide or a large raster as many examples, one for each window, so that it is never in memory whole."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import shapely

from keras_condnets.data.files import suffix_of
from keras_condnets.data.images.geo import Georeference
from keras_condnets.data.images.part import Part
from keras_condnets.data.images.picture import PICTURE
from keras_condnets.data.images.raster import JPEG_2000
from keras_condnets.data.images.regions import Window, area, whole, window_of
from keras_condnets.data.images.slide import SLIDE
from keras_condnets.data.images.source import open_image
from keras_condnets.data.images.tiff import TIFF
from keras_condnets.data.listing import WINDOW, Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.data.targets.annotations import ANNOTATION_SUFFIXES, Annotations
from keras_condnets.errors import InputError
from keras_condnets.types import Array, Size

LARGE, LARGE_ALONE = 2**25, 2**22
"""An image with more pixels is cut. The second is for an annotated image that is the whole dataset."""
SIDES = 512, 2048
"""The least and the most for a window. Between them, there are enough windows to draw a validation set from."""
MOST_PIXELS = 3 * 10**10
"""In the windows of one image. Each is decoded before training starts."""
_ALIGNMENT = 64  # Windows start on whole pixels of a pyramid's levels.
_READ_BY_WINDOW = (*TIFF.suffixes, *SLIDE.suffixes, *JPEG_2000.suffixes, ".vrt")


class _Cut(NamedTuple):
    parts: list[Part]
    is_map: bool


def cut_large_images(listing: Listing, options: DataOptions, role: str | None, target: str) -> Listing:
    """With a row for each window that has an annotated part. `role` is the column of targets, if there are any."""
    table = listing.table
    if "image" in listing.arrays or role in listing.arrays:
        return listing
    # Whatever is wrong with a file is reported when its examples are read.
    annotations = Annotations(replace(listing, problems=Problems("")), options, target, keep=True)
    is_alone = len(table) == 1 and role and suffix_of(table[role].iloc[0]) in ANNOTATION_SUFFIXES
    large, side, cuts = LARGE_ALONE if is_alone else LARGE, options.window, dict[int, _Cut]()
    candidates = table["image"].str.lower().str.endswith(_READ_BY_WINDOW)
    for column in {role, "fov"}.intersection(table):  # A PNG mask would be decoded again for each window.
        candidates &= ~table[column].str.lower().str.endswith(tuple(PICTURE.suffixes))
    for position in np.flatnonzero(candidates | bool(side)).tolist():
        name = table["image"].iloc[position]
        try:
            with open_image(listing.path(name)) as image:
                size, georeference, origin = image.size, image.georeference, image.stored.origin
        except InputError:
            continue
        if not any(origin) and (max(size) <= side if side else math.prod(size) <= large):
            continue
        entire = Part(whole(size), size, {}, origin)
        windows = _windows(size, _annotated(annotations, listing, role, position, entire, georeference), side)
        if (pixels := sum(map(area, windows))) > MOST_PIXELS:
            advice = "Outline the annotated `regions`, or save it at a coarser scale"
            raise InputError(f"{name}: {pixels:,} pixels are too many, over {MOST_PIXELS:,}. {advice}.")
        cuts[table.index[position]] = _Cut([entire._replace(window=window) for window in windows], bool(georeference))
    return _with_windows(listing, cuts) if cuts else listing


def _annotated(
    annotations: Annotations, listing: Listing, role: str | None, position: int, image: Part, place: Georeference | None
) -> Array | None:
    """The outlines of what is annotated in an image, unless all of it is."""
    for column in (name for name in (role, "fov") if name and name in listing.table):
        if suffix_of(listing.table[column].iloc[position]) in ANNOTATION_SUFFIXES:
            try:
                placed = annotations.place(column, position, image.size, place, image)
            except InputError:
                return np.empty(0, object)  # One window is enough to report it.
            if (outlines := placed.objects if column == "fov" else placed.annotated) is not None:
                return outlines.geometries
    return None


def _windows(size: Size, outlines: Array | None, side: int | None) -> list[Window]:
    pixels = math.prod(size) if outlines is None else min(math.prod(size), shapely.area(outlines).sum())
    side = side or int(np.clip(math.sqrt(pixels) / 6, *SIDES))
    unit = _ALIGNMENT if side >= SIDES[0] else 1
    if outlines is None:
        return _grid(whole(size), side, unit)
    windows = [window for block in _blocks(outlines, size, side, unit) for window in _grid(block, side, unit)]
    if not windows:
        return _grid(whole(size), side, unit)[:1]
    # Between the centres of their pixels, so that touching an outline is not enough.
    boxes = [shapely.box(x.start + 0.5, y.start + 0.5, x.stop - 0.5, y.stop - 0.5) for y, x in windows]
    return [windows[i] for i in np.unique(shapely.STRtree(boxes).query(outlines, "intersects")[1])] or windows[:1]


def _grid(block: Window, side: int, unit: int) -> list[Window]:
    """Windows of about one size, so that none is a sliver."""

    def spans(span: slice) -> Iterable[tuple[int, int]]:
        starts = np.linspace(span.start, span.stop, math.ceil((span.stop - span.start) / (side + 2 * (unit - 1))) + 1)[
            :-1
        ]
        return pairwise([*(np.rint(starts / unit).astype(int) * unit).tolist(), span.stop])

    return [*map(window_of, product(*map(spans, block)))]


def _blocks(outlines: Array, size: Size, side: int, unit: int) -> list[Window]:
    """Parts of the image that hold the outlines and do not overlap. Each is large enough to give some context."""
    bounds, ends = shapely.bounds(outlines), np.array(size[::-1])
    margins = np.maximum(min(side, SIDES[0]) - (bounds[:, 2:] - bounds[:, :2]), 0) / 2
    starts = np.floor((bounds[:, :2] - margins).clip(0, ends - 1) / unit) * unit
    stops = np.minimum(np.ceil((bounds[:, 2:] + margins).clip(1) / unit) * unit, ends)
    boxes, count = shapely.box(*starts.T, *stops.T), 0
    while len(boxes) != count:
        boxes, count = shapely.envelope(shapely.get_parts(shapely.union_all(boxes))), len(boxes)
    corners = sorted(shapely.bounds(boxes).astype(int).tolist())
    return [window_of([(top, bottom), (left, right)]) for left, top, right, bottom in corners]


def _with_windows(listing: Listing, cuts: dict[int, _Cut]) -> Listing:
    table = listing.table
    parts = [part for cut in cuts.values() for part in cut.parts]
    table = table.loc[table.index.repeat([len(cuts[row].parts) if row in cuts else 1 for row in table.index])]
    rows, is_cut = table.index.to_numpy(), table.index.isin(cuts)
    numbers = np.where(is_cut, rows.max() + 1 + np.arange(len(rows)), rows)
    listing.problems.aliases.update(zip(numbers[is_cut].tolist(), rows[is_cut].tolist(), strict=True))
    table = table.set_axis(numbers).assign(**{WINDOW: ""})
    table.loc[is_cut, WINDOW] = [f"x {x.start}:{x.stop}, y {y.start}:{y.stop}" for (y, x), *_ in parts]
    # The windows of a map are tied by touching, so that a corner of it can be cut off for validation.
    if (unmapped := np.array([row in cuts and not cuts[row].is_map for row in rows])).any():
        known = table.get("source_image", "")
        table["source_image"] = np.where(unmapped & (known == ""), table["image"], known)
    return replace(listing, table=table, parts=dict(zip(numbers[is_cut].tolist(), parts, strict=True)))
