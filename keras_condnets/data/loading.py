"""From whatever the user names to a checked `Dataset`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from keras_condnets.data.columns import ROLES, column_key
from keras_condnets.data.dataset import Dataset, Images, Targets, sensors_of
from keras_condnets.data.files import is_hidden, relative_names, suffix_of
from keras_condnets.data.images.source import IMAGE_SUFFIXES, find_images
from keras_condnets.data.leakage import report_divided_groups
from keras_condnets.data.listing import WINDOW, Listing, Problems, target_role, tidy
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.arrays import list_archives, list_arrays
from keras_condnets.data.readers.coco import find_coco_files, is_coco, list_coco
from keras_condnets.data.readers.companions import TABLE_SUFFIXES, with_images_found
from keras_condnets.data.readers.folder import has_mask_images, list_folder
from keras_condnets.data.readers.manifest import MANIFEST_SUFFIXES, is_manifest, list_manifest
from keras_condnets.data.readers.public import list_published
from keras_condnets.data.readers.tfds import could_be_name, list_named
from keras_condnets.data.readers.voc import list_voc
from keras_condnets.data.survey import survey_images, with_image_columns
from keras_condnets.data.targets.annotations import ANNOTATION_SUFFIXES, Annotations, has_outlines
from keras_condnets.data.targets.instances import read_instances
from keras_condnets.data.targets.labels import read_labels, read_values, with_joined_columns
from keras_condnets.data.targets.masks import read_masks
from keras_condnets.data.targets.points import read_points, with_unannotated_as_nodata
from keras_condnets.data.targets.volume_masks import read_volumes
from keras_condnets.data.volumes import VolumeDataset, Volumes, lists_volumes, survey_volumes
from keras_condnets.data.windows import cut_large_images
from keras_condnets.errors import InputError, as_path, naming, require_type
from keras_condnets.layers.described import TaskName, as_class_names
from keras_condnets.tasks import TASKS
from keras_condnets.types import PathLike

_TargetReader = Callable[[Listing, Images, DataOptions, Sequence[str] | None], Targets]
_TARGET_READERS: dict[str, _TargetReader] = {
    "label": read_labels,
    "mask": read_masks,
    "points": read_points,
    "instances": read_instances,
    "values": read_values,
}
"""By `Task.target`."""


def load(
    source: PathLike | Listing,
    options: DataOptions | None = None,
    *,
    class_names: Sequence[str] | None = None,
    channels: int | None = None,
) -> Dataset:
    """Read and check a labelled dataset. One `InputError` lists everything that is wrong with it.

    Args:
        source: A manifest, a folder, an annotation file, a `.npz` file, a TFDS name, or a `Listing`.
        options: Column names, filters and the like.
        class_names: Those of an existing model. Labels are matched to them by name, and any other is an error.
        channels: Those of an existing model. Grey and RGB are converted to fit.

    >>> load("patches.csv", DataOptions(columns={"domain": "hospital"})).class_names
    ('normal', 'tumour')
    """
    class_names = None if class_names is None else as_class_names(class_names)
    listing, options = _listing(source, options, class_names, labelled=True)
    listing = with_joined_columns(listing, options, class_names)
    task = _task(listing, options)
    if options.crop and TASKS[task].dense:
        raise InputError(f"`crop` is for classification, and {listing.name} is for {task}.")
    read = read_volumes if lists_volumes(listing) else _read_images
    listing, images, targets = read(listing, options, task, class_names, channels)
    table = with_image_columns(listing.table, images, options)
    if not options.drop_leaks:
        report_divided_groups(table, table["split"].replace("", "train"), listing.problems)
    dataset = _checked(listing, task, table, options, images, targets)
    return dataset.with_positive(options.positive) if options.positive and not class_names else dataset


def _read_images(
    listing: Listing, options: DataOptions, task: TaskName, class_names: Sequence[str] | None, channels: int | None
) -> tuple[Listing, Images, Targets]:
    target = TASKS[task].target
    if TASKS[task].dense:
        listing = cut_large_images(listing, options, target_role(listing, target), target)
    listing = replace(listing, annotations=(annotations := Annotations(listing, options, target)))
    images = survey_images(listing, options, channels)
    targets = _TARGET_READERS[target](listing, images, options, class_names)
    annotations.finish()
    images = with_unannotated_as_nodata(listing, images) if target == "points" else images
    return listing, images, targets


def load_unlabelled(
    source: PathLike | Listing, options: DataOptions | None = None, *, channels: int | None = None
) -> Dataset:
    """Read and check images without targets: one file, every image under a folder, or any source of `load`."""
    listing, options = _listing(source, options, None, labelled=False)
    survey = survey_volumes if lists_volumes(listing) else survey_images
    if survey is survey_images and (options.window or (options.task and TASKS[options.task].dense)):
        listing = cut_large_images(listing, options, None, "")
    images = survey(listing, options, channels)

    def no_target(position: int) -> NoReturn:
        raise InputError(f"{listing.name} was loaded without labels.")

    targets = Targets(no_target, (), np.zeros(len(listing.table), np.uint64))
    table = with_image_columns(listing.table, images, options)
    return _checked(listing, options.task or "classification", table, options, images, targets)


def from_arrays(
    name: str,
    arrays: Mapping[str, ArrayLike],
    options: DataOptions | None = None,
    *,
    class_names: Sequence[str] | None = None,
    channels: int | None = None,
) -> Dataset:
    """`load` for arrays in memory, named as in a `.npz` file.

    >>> from_arrays("digits", {"image": images, "label": labels, "domain": writers})
    """
    require_type("arrays", arrays, Mapping, "a dict such as {'image': images, 'label': labels}")
    named = {column_key(key): np.asanyarray(array) for key, array in arrays.items()}
    listing = list_arrays(name, [("", named)], options or DataOptions())
    return load(listing, options, class_names=class_names, channels=channels)


def _listing(
    source: PathLike | Listing, options: DataOptions | None, class_names: Sequence[str] | None, *, labelled: bool
) -> tuple[Listing, DataOptions]:
    require_type("options", options := options or DataOptions(), DataOptions, "`DataOptions`")
    listing = source if isinstance(source, Listing) else _list(as_path("source", source), options, labelled=labelled)
    implied = {key: value for key, value in listing.implied.items() if not getattr(options, key)}
    for key in implied.keys() & {"classes", "mask_values"}:
        if class_names and set(class_names[1:]).isdisjoint(implied[key]):  # The model knows them only by number.
            del implied[key]
    if implied:
        with naming(listing.root):
            options = DataOptions.model_validate(options.model_dump(include=set(DataOptions.model_fields)) | implied)
    return tidy(listing, options), options


def _checked(
    listing: Listing, task: TaskName, table: pd.DataFrame, options: DataOptions, images: Images, targets: Targets
) -> Dataset:
    listing.problems.check()
    listing.problems.warn()
    table = table.reset_index(drop=True)
    if WINDOW in table:
        table["name"] += (" (" + table[WINDOW] + ")").where(table[WINDOW] != "", "")
    dataset = Dataset(listing.name, task, table, options, images, targets, table, np.arange(len(table)))
    if WINDOW in table and not (empty := (table[WINDOW] != "") & images.blank & images.has_nodata).all():
        dataset = dataset.select(~empty)  # The margins of a mosaic.
    return VolumeDataset.of(dataset) if isinstance(images, Volumes) else dataset.with_sensors(sensors_of([dataset]))


def _list(path: Path, options: DataOptions, *, labelled: bool) -> Listing:
    suffix = suffix_of(path)
    if not path.exists():
        if could_be_name(path):
            return list_named(path.as_posix(), options, labelled=labelled)
        raise InputError(f"{path}: No such file or folder.")
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file() and not is_hidden(file.name))
        tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES and is_manifest(file, options)]
        if len(tables) > 1:
            raise InputError(f"{path} holds several manifests. Name one: {', '.join(map(str, tables))}.")
        if tables:
            return with_images_found(list_manifest(tables[0], options))
        if published := list_published(path, options, labelled=labelled):
            return published
        if labelled and not options.columns.keys() & {"image", "mask", "points", "instances"}:
            is_dense = not options.task or TASKS[options.task].dense
            if is_dense and not has_mask_images(path) and (coco := find_coco_files(path)):
                return list_coco(path, coco, options)
            if voc := list_voc(path, options):
                return voc
        archives = [file for file in files if file.suffix.lower() == ".npz"]
        if archives and not find_images(path):
            return list_archives(path.resolve().name, archives, options, named_splits=True)
        return list_folder(path, options) if labelled else _list_images(path)
    if suffix == ".npz":
        generic = path.stem.lower() in ("train", "val", "validation", "test", "data")
        return list_archives(path.resolve().parent.name if generic else path.stem, [path], options)
    if suffix in MANIFEST_SUFFIXES:
        return list_manifest(path, options)
    if suffix == ".json" and is_coco(path):
        return list_coco(path, [path], options)
    if suffix in IMAGE_SUFFIXES and not labelled:
        return _list_images(path)
    if suffix in IMAGE_SUFFIXES or suffix in ANNOTATION_SUFFIXES:
        return list_folder(path.parent, options, only=path.name)
    hint = " Save the sheet as .xlsx or 'CSV UTF-8'." if suffix in (".xls", ".ods") else ""
    raise InputError(f"{path}: Expected a manifest, a folder, an annotation file or a .npz file.{hint}")


def _list_images(path: Path) -> Listing:
    root, files = (path, find_images(path)) if path.is_dir() else (path.parent, [path])
    if not files:
        raise InputError(f"{path} holds no images.")
    table = pd.DataFrame({"image": relative_names(files, root)})
    return Listing(path.resolve().stem, table, Problems(str(path)), root.absolute())


def _task(listing: Listing, options: DataOptions) -> TaskName:
    table, source = listing.table, listing.problems.source
    possible = [task for task in TASKS if TASKS[task].target in table and TASKS[task].target in ROLES]
    if options.task and any(role in table for role in TASKS[options.task].roles):
        return options.task
    possible = list({TASKS[task].target: task for task in reversed(possible)}.values())[::-1]  # The first of each kind.
    named = [task for task in possible if TASKS[task].target in options.columns] or possible
    if len(named) == 1 and not options.task:
        return "detection" if TASKS[named[0]].target == "mask" and not has_outlines(listing, options) else named[0]
    if len(named) > 1 and not options.task:
        choices = " or ".join(f"--column {TASKS[task].target}={TASKS[task].target}" for task in named)
        raise InputError(f"{source} has targets for {' and '.join(named)}. Choose with `task`, or {choices}.")
    listing.problems.check()  # Such as masks that fit no image.
    roles = TASKS[options.task].roles if options.task else [role for role in _TARGET_READERS if role in ROLES]
    found = ", ".join(column for column in table if column not in ROLES) or "no other column"
    raise InputError(
        f"{source}: Expected {' or '.join(roles)}. Received: {found}. Name yours with --column {roles[0]}=NAME."
    )
