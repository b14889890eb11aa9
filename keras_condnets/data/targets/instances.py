"""Targets for instances: an image that numbers the objects, from such a mask, a mask for each object, or polygons."""

import os
import zlib
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from keras_condnets.data.columns import one_spelling
from keras_condnets.data.dataset import Images, Targets, digest
from keras_condnets.data.images.source import find_images
from keras_condnets.data.listing import Listing, target_role
from keras_condnets.data.options import DataOptions
from keras_condnets.data.targets.labels import class_indices, in_class_order
from keras_condnets.data.targets.masks import Mask, MaskFiles
from keras_condnets.errors import InputError
from keras_condnets.tasks.instances import BACKGROUND, BOUNDARY
from keras_condnets.tasks.watershed import UNKNOWN
from keras_condnets.types import Array

UNNAMED = "object"


def _numbers(mask: Mask, ignored: Collection[int | str] = ()) -> Array:
    """0 for the background, and a number for each other value. In a mask with a palette, entry 0 is background."""
    numbers, count = [], 0
    for mark in mask.marks:
        if (mark.value if mark.entry is None else mark.entry) == 0:
            numbers.append(0)
        elif mark.nodata or mark.value in ignored or mark.entry in ignored:
            numbers.append(UNKNOWN)
        else:
            numbers.append(count := count + 1)
    return np.asarray(np.array(numbers, np.int32)[mask.plane])


def _from_mask(mask: Mask, ignored: Collection[int | str] = ()) -> Array:
    """Each value is an object. Where there is only one, or values are used over and over, each connected blob is."""
    from skimage.measure import label

    numbers = _numbers(mask, ignored)
    blobs, count = label(np.maximum(numbers, 0), connectivity=2, return_num=True)
    are_reused = numbers.max() == 1 or count > 2 * numbers.max()
    return np.where(numbers > 0, blobs, numbers).astype(np.int32) if are_reused else numbers


def _from_folder(files: MaskFiles, position: int, size: Array) -> Array:
    """A mask for each object. Where objects overlap, the smaller one is on top."""
    each = [np.flatnonzero(_numbers(files.read(position, file)) > 0) for file in find_images(files.path(position))]
    numbers = np.zeros(size, np.int32)
    for number, pixels in enumerate(sorted(each, key=len, reverse=True) if numbers.size else [], 1):
        numbers.flat[pixels] = number
    return numbers


def read_instances(
    listing: Listing, images: Images, options: DataOptions, class_names: Sequence[str] | None
) -> Targets:
    """Read the objects of every example. Polygons may name their classes. See `tasks.Instances` for the numbers."""
    role = target_role(listing, "instances")
    files, packed = MaskFiles(listing, role, images, options.mask_threshold), dict[int, bytes]()
    views = MaskFiles(listing, "fov", images) if "fov" in listing.table else None

    def objects(position: int) -> tuple[Array, list[str]]:
        if role not in listing.arrays and os.path.isdir(files.path(position)):  # noqa: PTH112 (`is_dir` can raise)
            if position not in packed:  # Hundreds of files are slow to read again.
                packed[position] = zlib.compress(_from_folder(files, position, images.sizes[position]).tobytes(), 1)
            return np.frombuffer(zlib.decompress(packed[position]), np.int32).reshape(images.sizes[position]), []
        return files.objects(position) or (_from_mask(files.read(position), options.ignored), [])

    def inspect(position: int) -> tuple[set[str], int]:
        numbers, names = objects(position)
        found = set(names or [""]) if (numbers > 0).any() else set()
        return found, digest(numbers, np.frombuffer("\n".join(names).encode(), np.uint8))

    first = listing.first_alike("image", role, "fov")
    seen = dict(listing.read_each(role, inspect, np.unique(first)))
    found = {name or UNNAMED for names, _ in seen.values() for name in names}
    given = [name for name in class_names or options.classes or () if name not in (BACKGROUND, BOUNDARY)]
    kinds = tuple(given) or in_class_order({*one_spelling(pd.Series(sorted(found), dtype=str))}) or (UNNAMED,)
    if reserved := {BACKGROUND, BOUNDARY}.intersection(kinds):
        raise InputError(f"No object can be of the class {min(reserved)!r}. Rename it, or choose `classes`.")
    indices = class_indices(found, kinds) if len(kinds) > 1 else dict.fromkeys(found, 0)
    digests = np.zeros(len(first), np.uint64)
    for position, (names, digests[position]) in seen.items():
        if strays := sorted(name or "no class" for name in names if (name or UNNAMED) not in indices):
            kind = f"Objects of unknown classes (the classes are {', '.join(kinds[:20])})"
            listing.problems.add(kind, f"{files.names[position]}: {strays[:5]}", listing.table.index[position])

    def read(position: int) -> Array:
        numbers, names = objects(position)
        if len(kinds) > 1 and numbers.max() > 0:
            classes = np.array([indices[name or UNNAMED] for name in names or [""] * numbers.max()])
            numbers = np.where(
                numbers > 0, (numbers - 1) * len(kinds) + classes[np.maximum(numbers - 1, 0)] + 1, numbers
            )
        valid = images.valid(position)
        unknown = (views is not None and views.outside(position)) | (valid is not None and ~valid)
        return np.where(unknown, UNKNOWN, numbers).astype(np.int32)

    return Targets(read, (BACKGROUND, *kinds, BOUNDARY), digests[first])
