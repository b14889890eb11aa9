"""Targets for detection: the centre of each object, from a table, from GeoJSON or from instance masks."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from keras_condnets.data.columns import numbers
from keras_condnets.data.dataset import Images, Targets, digest
from keras_condnets.data.images.part import Part
from keras_condnets.data.images.source import ImageSource, find_images, from_pixels
from keras_condnets.data.listing import Listing, Problems, target_role
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.manifest import MANIFEST_SUFFIXES, read_table
from keras_condnets.data.targets.masks import Mask, MaskFiles
from keras_condnets.errors import InputError, naming
from keras_condnets.layers.sensor import Sensor
from keras_condnets.types import Array

_AXES = (("x", "y"), ("col", "row"), ("column", "row"), ("centroid_x", "centroid_y"), ("axis_1", "axis_0"))


def _axes(names: Sequence[str]) -> tuple[str, ...]:
    return next((pair for pair in _AXES if set(pair) <= set(names)), ())


def _from_table(path: Path) -> Array:
    problems = Problems("The table", "row")
    with naming(path):
        if not path.stat().st_size:
            return np.empty((0, 2))
        table = read_table(path, lambda names: len(_axes(names)), problems)
        if not (axes := list(_axes(list(table)))):
            raise InputError(f"Expected a header with columns x and y. Received: {', '.join(table.columns[:10])}")
        points = np.column_stack([numbers(table[axis])[0] for axis in axes])
        wrong = table.index[np.isnan(points).any(axis=1)]
        problems.add_rows("Not two numbers", wrong, lambda row: repr(table.loc[row, axes].tolist()))
        problems.check()
    return points


def _on_image(points: Array, part: Part | None, size: Array, path: Path) -> Array:
    """Those of a table's points that belong to an example, in its own pixels."""
    height, width = part.size if part else size
    if height and (missing := ((points < -0.5) | (points > [width, height])).any(axis=1)).any():
        x, y = points[missing][0]
        raise InputError(f"{path}: {missing.sum()} point(s) miss the {width} x {height} image: ({x:g}, {y:g}).")
    if not part:
        return points
    points = points.clip(0, [width - 1, height - 1]) - part.corner
    return np.asarray(points[((points >= -0.5) & (points < size[::-1] - 0.5)).all(axis=1)])


def _from_shapes(files: MaskFiles, position: int) -> Array:
    placed, (height, width) = files.shapes(position), files.size(position)
    centres = placed.objects.centres()
    if placed.tally.is_tiled:  # An object on the border of two tiles belongs to one.
        centres = centres[((centres >= 0) & (centres < [width, height])).all(axis=1)]
    return centres if placed.objects.centred else centres - 0.5


def _centres(objects: Array) -> Array:
    """The centre of mass, as x and y, of each number above 0 that an HW array holds."""
    y, x = np.nonzero(objects)
    owners = objects[y, x].astype(np.int64)
    areas = np.bincount(owners)
    return np.column_stack([np.bincount(owners, axis)[areas > 0] / areas[areas > 0] for axis in (x, y)])


def _objects(mask: Mask, ignored: Collection[int | str] = ()) -> Array:
    """The mask with 0 for background and another number for each other value."""
    counts = [x.value != 0 and not (x.nodata or x.value in ignored or x.entry in ignored) for x in mask.marks]
    return np.asarray((np.cumsum(counts) * counts)[mask.plane])


def _from_instances(mask: Mask, ignored: Collection[int | str]) -> Array:
    """Each value is an object. In a mask with only one, each connected blob is."""
    from scipy.ndimage import label

    objects = _objects(mask, ignored)
    return _centres(label(objects, np.ones((3, 3)))[0] if objects.max() == 1 else objects)


def read_points(listing: Listing, images: Images, options: DataOptions, class_names: Sequence[str] | None) -> Targets:
    """Read the points of every example. In their x and y, the centre of the top left pixel is (0, 0)."""
    role = target_role(listing, "points")
    files, table = MaskFiles(listing, role, images, options.mask_threshold), lru_cache(8)(_from_table)
    unannotated = _unannotated(listing, images)

    def read(position: int) -> Array:
        path, (height, width) = files.path(position), files.size(position)
        if files.is_drawn(position):
            points = _from_shapes(files, position)
        elif path.suffix.lower() in MANIFEST_SUFFIXES:
            points = _on_image(table(path), listing.part_at(position), images.sizes[position], path)
        elif role not in listing.arrays and os.path.isdir(path):  # noqa: PTH112 (`is_dir` can raise)
            each = [_centres(_objects(files.read(position, file)) > 0) for file in find_images(path)]
            points = np.concatenate([np.empty((0, 2)), *each])
        else:
            points = _from_instances(files.read(position), options.ignored)
        points = np.asarray(points.clip(0, [width - 1, height - 1]), np.float32)
        unknown = unannotated(position)
        return points if unknown is None else points[~unknown[*np.rint(points[:, ::-1]).astype(int).T]]

    first = listing.first_alike("image", role)
    found = dict(listing.read_each(role, read, np.unique(first)))
    digests = np.zeros(len(first), np.uint64)
    for position, points in found.items():
        digests[position] = digest(points)

    def on_data(position: int) -> Array:
        points, valid = found[first[position]], images.valid(position)
        return points.copy() if valid is None else np.asarray(points[valid[*np.rint(points[:, ::-1]).astype(int).T]])

    return Targets(on_data, tuple(class_names or ("object",)), digests[first])


def _unannotated(listing: Listing, images: Images) -> Callable[[int], Array | None]:
    """Gives an HW array that is true outside an example's regions or field of view, if it has any."""
    files = MaskFiles(listing, target_role(listing, "points"), images)
    views = MaskFiles(listing, "fov", images) if "fov" in listing.table else None

    def read(position: int) -> Array | None:
        is_partial = listing.annotations and position in listing.annotations.partial
        unknown = files.shapes(position).unannotated(files.size(position)) if is_partial else None
        if views and views.names[position]:
            return views.outside(position) if unknown is None else views.outside(position) | unknown
        return unknown

    return read


def with_unannotated_as_nodata(listing: Listing, images: Images) -> Images:
    """Points cannot say where nothing is known, so the image does. Call it after `read_points`."""
    first = listing.first_alike("image", target_role(listing, "points"))
    partial = np.isin(first, list(listing.annotations.partial if listing.annotations else ()))
    if "fov" in listing.table:
        partial |= (listing.table["fov"] != "").to_numpy()
    unannotated = _unannotated(listing, images)

    @contextmanager
    def open_annotated(position: int, sensors: tuple[Sensor, ...]) -> Iterator[ImageSource]:
        with images.open(position, sensors) as image:
            if not partial[position] or (unknown := unannotated(first[position])) is None:
                yield image
            else:
                valid = image.valid()
                known = from_pixels(image.read(), image.pixel_size, ~unknown if valid is None else valid & ~unknown)
                known.georeference = image.georeference
                yield known

    return replace(images, open=open_annotated, has_nodata=images.has_nodata | partial) if partial.any() else images
