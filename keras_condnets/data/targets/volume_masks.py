"""Targets for volumes: a label for each, or a class index for each voxel, from NIfTI masks."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from scipy import ndimage

from keras_condnets.data.dataset import Images, Targets, digest
from keras_condnets.data.images.source import read_volume
from keras_condnets.data.images.volume import Volume
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.data.targets.labels import read_labels
from keras_condnets.data.targets.mask_values import Mark, Value, ValueCounts, settle_encoding
from keras_condnets.data.volumes import Volumes, survey_volumes
from keras_condnets.errors import InputError, naming
from keras_condnets.tasks.task import IGNORE
from keras_condnets.types import Array

ROUNDING = 0.01
"""Saving labels with a slope and an intercept moves them off the whole numbers, by less than this."""


def read_volumes(
    listing: Listing, options: DataOptions, task: str, class_names: Sequence[str] | None, channels: int | None
) -> tuple[Listing, Images, Targets]:
    if task not in ("segmentation", "classification"):
        raise InputError(f"Volumes can be segmented or classified, and {listing.name} is for {task}.")
    volumes = survey_volumes(listing, options, channels)
    read = _read_masks if task == "segmentation" else read_labels
    return listing, volumes, read(listing, volumes, options, class_names)


def _read_masks(listing: Listing, images: Volumes, options: DataOptions, class_names: Sequence[str] | None) -> Targets:
    """Read every mask once, and settle what the values mean. A target is in the order of its volume's file."""
    table, problems = listing.table, listing.problems
    if "fov" in table:
        raise InputError("`fov` is for images. In the mask of a volume, give the outside a value, and set `ignore`.")

    names = table["mask"].tolist()

    def values_of(position: int) -> Array:
        name, scan = names[position], images.scans[position]
        if not name or not scan:
            raise InputError(f"{table['image'].iloc[position]} has no mask file.")
        mask = read_volume(path := listing.path(name))
        with naming(path):
            return on_grid(_whole_numbers(mask.stored, options.mask_threshold), mask, scan.outline)

    def inspect(position: int) -> tuple[ValueCounts, int]:
        values, scan = values_of(position), images.scans[position]
        assert scan
        marked = (flat := values.ravel("K"))[flat != 0]
        found, counts = np.unique(marked, return_counts=True)
        pairs = zip([0, *found.tolist()], [values.size - marked.size, *counts.tolist()], strict=True)
        pixels = {Mark(value): count for value, count in pairs if count}
        return ValueCounts(pixels, pixels.keys()), digest(scan.outline.upright(values).astype(np.uint8, "C"))

    first = listing.first_alike("image", "mask")
    readable = np.array([position for position in np.unique(first) if images.scans[position]], int)
    seen = dict(listing.read_each("mask", inspect, readable))
    digests = np.zeros(len(table), np.uint64)
    try:
        encoding = settle_encoding([counts for counts, _ in seen.values()], options, class_names, drawn=False)
    except InputError as error:
        problems.add("Unclear mask values", str(error))
        problems.check()
    kind = f"Stray mask values (expected {list(encoding.indices)[:12]}; `mask_values` or `ignore` can say otherwise)"
    for position, (counts, shape) in seen.items():
        if strays := [f"{m.value} in {n:,} voxels" for m, n in counts.pixels.items() if encoding.index(m) is None]:
            problems.add(kind, f"{names[position]} has {', '.join(strays[:5])}", table.index[position])
        else:
            digests[position] = digest(np.array([shape, *map(encoding.index, counts.pixels)], np.uint64))

    def read(position: int) -> Array:
        values, marks = values_of(position), seen[first[position]][0].pixels
        classes: dict[Value, Any] = {mark.value: encoding.index(mark) for mark in marks}
        if all(index == value for value, index in classes.items()):
            return values.astype(np.uint8, copy=False)
        indices = np.full_like(values, IGNORE, np.uint8)
        for value, index in classes.items():
            indices[values == value] = index
        return indices

    return Targets(read, encoding.class_names, digests[first])


def _whole_numbers(stored: Array, threshold: int | None) -> Array:
    if stored.shape[3] > 1:
        raise InputError(f"Expected one label for each voxel. Received {stored.shape[3]} volumes. Merge them into one.")
    if threshold:
        return np.asarray(stored[..., 0] >= threshold).view(np.uint8)
    if stored.dtype.kind != "f":
        return stored[..., 0]
    with np.errstate(invalid="ignore"):
        rounded = np.rint(stored[..., 0]).astype(np.int32)
        if not np.abs(stored[..., 0] - rounded).max() <= ROUNDING:
            raise InputError("Expected whole numbers in a mask. It holds fractions or NaN. Threshold it.")
    return np.asarray(rounded)


def on_grid(values: Array, mask: Volume, image: Volume) -> Array:
    """The `values` of a mask at the voxels of its image, by where both lie in space."""
    shape = image.stored.shape[:3]
    if values.shape == shape and np.array_equal(mask.affine, image.affine):
        return values
    if mask.geometry.shape == image.geometry.shape:
        corners = (_corners(volume) for volume in (mask, image))
        if np.abs(np.subtract(*corners)).max() <= 1000 * image.spacing.max() / 2:
            turned = np.empty(shape, values.dtype, order="F")
            image.upright(turned)[:] = mask.upright(values)
            return turned
    if values.shape == shape and not (_is_placed(mask) and _is_placed(image)):
        return values
    sizes = [" x ".join(map(str, sides)) for sides in (values.shape, shape)]
    if values.shape == shape:
        raise InputError("Its affine differs from its image's. If their voxels match, save it with the image's affine.")
    if not (_is_placed(mask) and _is_placed(image)):
        raise InputError(f"It has {sizes[0]} voxels and its image {sizes[1]}, and no affine says where it lies.")
    to_mask = np.linalg.solve(mask.affine, image.affine)
    resampled = ndimage.affine_transform(values, to_mask, output_shape=shape, order=0, mode="grid-constant")
    if np.count_nonzero(resampled) * abs(np.linalg.det(to_mask)) < np.count_nonzero(values) / 2:
        raise InputError(f"It has {sizes[0]} voxels and its image {sizes[1]}, and its labels lie outside the image.")
    return np.asarray(resampled)


def _corners(volume: Volume) -> Array:
    """Where the corners of its `voxels` lie, in millimetres."""
    indices = np.array(list(product(*((0, length - 1) for length in volume.stored.shape[:3]))))
    return volume.upright((indices @ volume.affine[:3, :3].T + volume.affine[:3, 3]).reshape(2, 2, 2, 3))


def _is_placed(volume: Volume) -> bool:
    """A script that saves a bare array gives it no affine, or the identity. ITK mirrors that."""
    has_codes = volume.header is None or bool(volume.header["sform_code"] or volume.header["qform_code"])
    return has_codes and not np.array_equal(np.abs(volume.affine), np.eye(4))
