"""Datasets in NumPy archives, and in memory."""

import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from keras_condnets.data.columns import SPLITS, assign_roles, column_key, with_unit
from keras_condnets.data.images.stored import ArrayImage
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.errors import InputError, naming
from keras_condnets.tasks import TASKS
from keras_condnets.tasks.values import SEPARATORS, Values
from keras_condnets.types import Array

MAX_ARCHIVE_BYTES = 32 * 2**30
_SPLIT_WORD = "|".join(filter(None, SPLITS))
_SPLIT_IN_NAME = re.compile(rf"^({_SPLIT_WORD})(?:_|$)|_({_SPLIT_WORD})$")


def _without_split(name: str) -> tuple[str, str]:
    """("x", "train") for "x_train" or "train_x"."""
    key = column_key(name)
    found = _SPLIT_IN_NAME.search(key)
    return (key.replace(found[0], "", 1), SPLITS[found[1] or found[2]]) if found else (key, "")


def _read(path: Path) -> dict[str, Array]:
    with naming(path):
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
            if size > MAX_ARCHIVE_BYTES:
                raise InputError(f"It unpacks to {size:,} bytes. The limit is {MAX_ARCHIVE_BYTES:,}: use image files.")
            with np.load(path, allow_pickle=False) as arrays:
                return {name: np.asarray(array) for name, array in arrays.items()}
        except (zipfile.BadZipFile, zlib.error, MemoryError) as error:
            raise InputError(f"Cannot be read as a .npz archive: {error}.") from error


def _as_text(values: Array) -> Array:
    whole = values.dtype.kind == "f" and np.isfinite(values).all() and not (values % 1).any()
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8")
    text = (values.astype(np.int64) if whole else values).astype(str)
    return np.where(np.isnan(values), "", text) if values.dtype.kind == "f" else text


def _part(arrays: Mapping[str, Array], options: DataOptions) -> tuple[pd.DataFrame, dict[str, Array]]:
    """The table, and the stacks of images and masks, of arrays that have one entry for each example."""
    arrays = dict(arrays)
    if "x" in arrays and arrays["x"].ndim > 2:
        arrays["image"] = arrays.pop("x")
        if "y" in arrays:
            arrays["label"] = arrays.pop("y")
    class_names = arrays.pop("class_names", None)
    roles = assign_roles(list(arrays), options.columns)
    filled = {role: arrays[name] for role, name in roles.items()}
    arrays = {name: array for name, array in arrays.items() if name not in options.columns} | filled
    if "image" not in arrays or arrays["image"].ndim not in (3, 4) or not arrays["image"].size:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items()) or "nothing"
        raise InputError(
            f"Expected an array `image` of shape (n, height, width[, channels]). Received: {shapes}. "
            "Name yours with --column image=NAME."
        )
    count = len(arrays["image"])
    for role in roles.keys() | ({"label", "mask"} & arrays.keys()):
        if arrays[role].shape[:1] != (count,):
            raise InputError(f"There are {count} images, but `{role}` has shape {arrays[role].shape}.")

    if "label" in arrays and arrays["label"].ndim > 2:
        arrays["mask"] = arrays.pop("label")
    if "label" in arrays and options.task and issubclass(task := TASKS[options.task], Values):
        if arrays["label"].ndim == 2:
            arrays["label"] = np.array([SEPARATORS[0].join(task.cell_of(row)) for row in arrays["label"]])
    elif "label" in arrays:
        arrays["label"] = _labels(arrays["label"], class_names)
    rasters = ("image", "mask", "instances", "fov")
    stacks: dict[str, Array] = {role: arrays.pop(role) for role in rasters if role in arrays}
    columns = {name: _as_text(array) for name, array in arrays.items() if array.shape == (count,)}
    if "pixel_size" in columns:
        columns["pixel_size"] = with_unit(roles["pixel_size"], pd.Series(columns["pixel_size"])).to_numpy(str)
    return pd.DataFrame(columns | dict.fromkeys(stacks, np.arange(count).astype(str))), stacks


def _labels(labels: Array, class_names: Array | None) -> Array:
    if labels.ndim == 2 and labels.shape[1] > 1:
        if labels.dtype.kind not in "buif" or (np.count_nonzero(labels, axis=1) != 1).any():
            raise InputError(f"Expected one label for each image, or one-hot rows. Received: shape {labels.shape}")
        labels = labels.argmax(axis=1)
    labels = labels.ravel()
    if class_names is None or labels.dtype.kind not in "uif":
        return labels
    if not np.isin(labels, np.arange(len(class_names))).all():
        raise InputError(f"Expected labels from 0 to {len(class_names) - 1}, one for each of `class_names`.")
    return class_names.take(labels.astype(int))


def list_arrays(name: str, parts: Sequence[tuple[str, Mapping[str, Array]]], options: DataOptions) -> Listing:
    """List `(split, arrays)` parts, whose arrays are named as a manifest's columns are. The split can be ""."""
    tables: list[pd.DataFrame] = []
    stacks: defaultdict[str, list[Array | ArrayImage]] = defaultdict(list)
    for split, arrays in parts:
        table, content = _part(arrays, options)
        if split and "split" not in table and "split" not in options.columns:
            table["split"] = split
        if len(parts) > 1:
            table["image"] = f"{split or len(tables)}/" + table["image"]
        if tables and content.keys() != stacks.keys():
            raise InputError(f"One part holds {', '.join(stacks)}, and another {', '.join(content)}.")
        tables.append(table)
        for role, stack in content.items():
            stack = stack.view()
            stack.flags.writeable = False  # `Dataset.image` hands out views of it.
            stacks[role] += ArrayImage.split(stack) if role == "image" else list(stack)
    return Listing(name, pd.concat(tables, ignore_index=True).fillna(""), Problems(name, "example"), arrays=stacks)


def list_archives(name: str, paths: Sequence[Path], options: DataOptions, named_splits: bool = False) -> Listing:
    """List `.npz` files. Arrays like `x_train` give the splits, and with `named_splits` so do files like `test.npz`."""
    parts = []
    for path in paths:
        by_split: defaultdict[str, dict[str, Array]] = defaultdict(dict)
        for key, array in _read(path).items():
            role, split = _without_split(key)
            by_split[split][role] = array
        shared = by_split.pop("", {})
        file_split = _without_split(path.stem)[1] if named_splits else ""
        parts += [(split, shared | arrays) for split, arrays in by_split.items()] or [(file_split, shared)]
    parts.sort(key=lambda part: list(SPLITS).index(part[0]))
    with naming(paths[0] if len(paths) == 1 else paths[0].parent):
        return list_arrays(name, parts, options)
