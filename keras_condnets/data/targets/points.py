"""Targets for detection: the centre of each object, from a table, from GeoJSON or from instance masks."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_condnets.data.columns import numbers
from keras_condnets.data.dataset import Images, Targets, digest
from keras_condnets.data.images.geo import Georeference
from keras_condnets.data.images.source import find_images
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.manifest import MANIFEST_SUFFIXES, read_table
from keras_condnets.data.targets.geojson import GEOJSON_SUFFIXES, read_shapes
from keras_condnets.data.targets.masks import Mask, MaskFiles
from keras_condnets.errors import InputError, naming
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


def _from_geojson(path: Path, georeference: Georeference | None) -> Array:
    """Each point, and the middle of each other shape's bounds."""
    shapes = read_shapes(path, georeference)
    bounds = shapes.bounds[shapes.is_cell] if shapes.is_cell.any() else shapes.bounds
    middles: Array = (bounds[:, :2] + bounds[:, 2:]) / 2
    return georeference.to_pixels(middles) if georeference else middles


def _centres(objects: Array) -> Array:
    """The centre of mass, as x and y, of each number above 0 that an HW array holds."""
    y, x = np.nonzero(objects)
    owners = objects[y, x].astype(np.int64)
    areas = np.bincount(owners)
    return np.column_stack([np.bincount(owners, axis)[areas > 0] / areas[areas > 0] for axis in (x, y)])


def _objects(mask: Mask) -> Array:
    """The mask with 0 for background and another number for each other value."""
    return np.asarray(
        np.array([(mark.value != 0 and not mark.nodata) * i for i, mark in enumerate(mask.marks, 1)])[mask.plane]
    )


def _from_instances(mask: Mask) -> Array:
    """Each value is an object. In a mask with only one, each connected blob is."""
    from scipy.ndimage import label

    objects = _objects(mask)
    binary = sum(mark.value != 0 and not mark.nodata for mark in mask.marks) == 1
    return _centres(label(objects, np.ones((3, 3)))[0] if binary else objects)


def read_points(listing: Listing, images: Images, options: DataOptions, class_names: Sequence[str] | None) -> Targets:
    """Read the points of every example. In their x and y, the centre of the top left pixel is (0, 0)."""
    role = "points" if "points" in listing.table else "mask"
    files = MaskFiles(listing, role, images, options.mask_threshold)
    shared = listing.table[role].duplicated(keep=False).to_numpy()

    def read(position: int) -> Array:
        path, georeference = files.path(position), images.georeferences[position]
        if path.suffix.lower() in MANIFEST_SUFFIXES:
            points = _from_table(path)
        elif path.suffix.lower() in GEOJSON_SUFFIXES:
            points = _from_geojson(path, georeference)
        elif role not in listing.arrays and os.path.isdir(path):  # noqa: PTH112 (`is_dir` can raise)
            each = [_centres(_objects(files.read(position, file)) > 0) for file in find_images(path)]
            points = np.concatenate([np.empty((0, 2)), *each])
        else:
            points = _from_instances(files.read(position))
        height, width = images.sizes[position]
        inside = ((points >= -0.5) & (points <= [width, height])).all(axis=1)
        # A file of map points can serve many tiles.
        if height and not inside.all() and not (georeference and shared[position]):
            x, y = points[~inside][0]
            raise InputError(f"{path}: {(~inside).sum()} point(s) miss the {width} x {height} image: ({x:g}, {y:g}).")
        return np.asarray(points[inside].clip(0, [width - 1, height - 1]), np.float32)

    first = listing.first_alike("image", role)
    found = dict(listing.read_each(role, read, np.unique(first)))
    digests = np.zeros(len(first), np.uint64)
    for position, points in found.items():
        digests[position] = digest(points)

    def on_data(position: int) -> Array:
        points, valid = found[first[position]], images.valid(position)
        return points.copy() if valid is None else np.asarray(points[valid[*np.rint(points[:, ::-1]).astype(int).T]])

    return Targets(on_data, tuple(class_names or ("object",)), digests[first])
