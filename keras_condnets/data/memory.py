"""Datasets that a program holds: arrays, a DataFrame, a `tf.data.Dataset`, or a `Dataset` that is read already."""

import hashlib
import os
import reprlib
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from keras_condnets.data.columns import assign_roles, column_key
from keras_condnets.data.dataset import Dataset, Targets
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.loading import load
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.arrays import list_arrays
from keras_condnets.data.readers.manifest import is_template, list_manifest
from keras_condnets.data.targets.labels import class_indices
from keras_condnets.errors import InputError
from keras_condnets.tasks import TASKS
from keras_condnets.types import Array, PathLike

SCHEME = "memory://"
"""How a recipe's name for something in memory begins."""
KINDS = "`(images, labels)`, `(images, masks)`, a dict of arrays, a DataFrame, a `Dataset` or a `tf.data.Dataset`"
MOST_BYTES = 8 * 2**30
UNKNOWN_EXAMPLES, UNKNOWN_BYTES = 100_000, 2 * 2**30
"""A `tf.data.Dataset` of unknown length is taken for an infinite one beyond either of these."""


@dataclass(frozen=True, eq=False)
class Columns:
    """Arrays with an entry for each example. The name follows from the images, whatever held them."""

    name: str
    arrays: dict[str, Array]

    @classmethod
    def of(cls, data: Any) -> Self:
        named = _drained(data) if isinstance(data, tf.data.Dataset) else _named(data)
        arrays = {key: _column(key, values) for key, values in named.items()}
        if empty := [key for key, array in arrays.items() if not array.size]:
            raise InputError(f"Expected one or more examples, and `{empty[0]}` is empty.")
        rasters = [array for array in arrays.values() if array.ndim > 2] or list(arrays.values())
        return cls(f"data-{_digest([cell for array in rasters for cell in _cells(array)]).hex()[:8]}", arrays)

    def listing(self, options: DataOptions) -> Listing:
        if any(map(is_template, options.columns.values())):
            return self._manifest(options)
        arrays, roles = dict(self.arrays), assign_roles(list(self.arrays), options.columns)
        files = {role for role, key in roles.items() if arrays[key].dtype.kind == "U"} & {"image", "mask", "points"}
        rasters = [key for key in roles.values() if arrays[key].ndim > 2]
        if "points" in roles.keys() - files:
            raise InputError("Points are read from files. Give their paths, or instance masks with data.task.")
        if files and rasters:
            raise InputError(f"`{rasters[0]}` holds arrays and `{min(files)}` paths. Give both as one or the other.")
        if files:
            return self._manifest(options)
        listing = list_arrays(self.name, [("", arrays)], options)
        content: dict[str, Any] = dict(listing.arrays)
        for role, stack in content.items():
            if stack[0].dtype == object:
                content[role] = [getattr(box, "array", box).item() for box in stack]
        return replace(listing, arrays=content)

    def _manifest(self, options: DataOptions) -> Listing:
        """Through a CSV file, so that a table means just what it would mean there."""
        arrays = {key: array for key, array in self.arrays.items() if key != "class_names" and array.ndim == 1}
        if len({len(array) for array in arrays.values()}) > 1:
            raise InputError(f"Expected columns of one length. Received: { {k: len(v) for k, v in arrays.items()} }")
        with tempfile.TemporaryDirectory() as folder:
            pd.DataFrame(arrays).convert_dtypes().to_csv(path := Path(folder, "table.csv"), index=False)
            try:
                table = list_manifest(path, options).table
            except InputError as error:
                raise InputError(str(error).replace(str(path), "The table")) from None
        return Listing(self.name, table.set_axis(table.index - 2), Problems("The table", "row"), Path.cwd())


type Held = Columns | Dataset
type DataLike = PathLike | Dataset | pd.DataFrame | tf.data.Dataset | tuple[Any, Any] | Mapping[str, Any]


def is_in_memory(data: object) -> bool:
    """Whether this is data itself. A dict without an array in it may be a recipe."""
    if isinstance(data, Mapping | tuple):
        values = data.values() if isinstance(data, Mapping) else data
        has_arrays = any(hasattr(x[0] if isinstance(x, list | tuple) and x else x, "__array__") for x in values)
        is_recipe = isinstance(data, Mapping) and isinstance(data.get("data"), Mapping)
        return not is_recipe and (has_arrays or (len(data) > 1 and all(isinstance(x, list) for x in values)))
    return isinstance(data, Columns | Dataset | pd.DataFrame | tf.data.Dataset)


def hold(data: Any) -> Held:
    """`data` in a form that can be read any number of times."""
    if not is_in_memory(data):
        raise InputError(f"Expected data as a path, {KINDS}. Received: {reprlib.repr(data)} ({type(data).__name__})")
    return data if isinstance(data, Columns | Dataset) else Columns.of(data)


def as_dataset(
    data: DataLike | Columns,
    options: DataOptions | None = None,
    *,
    class_names: Sequence[str] | None = None,
    channels: int | None = None,
) -> Dataset:
    """`load`, also for data in memory.

    Args:
        data: `(images, labels)`, `(images, masks)`, or a dict of arrays or a DataFrame with a manifest's columns, whose
            images are arrays or paths. Or a finite `tf.data.Dataset` of such pairs or dicts, batched or not, which is
            read once. Or a `Dataset`, which takes only the options that need no file to be read again.

    >>> as_dataset((images, labels), DataOptions(classes=["cat", "dog"])).class_names
    ('cat', 'dog')
    """
    if isinstance(data, str | os.PathLike):
        return load(data, options, class_names=class_names, channels=channels)
    held, options = hold(data), options or DataOptions()
    if isinstance(held, Columns):
        return load(held.listing(options), options, class_names=class_names, channels=channels)
    dataset = _with_options(held, options)
    if class_names and tuple(class_names) != dataset.class_names:
        dataset = _with_classes(dataset, tuple(class_names))
    return dataset if channels in (None, dataset.channels) else dataset.with_channels(channels or 0)


def _named(data: Any) -> dict[str, Any]:
    """A pair, a dict or a DataFrame, of examples or of one example, by column."""
    if isinstance(data, tuple) and len(data) == 2:
        first, second = (
            part if isinstance(part, Mapping) else {role: part}
            for role, part in zip(("image", "label"), data, strict=True)
        )
        data = {**first, **second}
    if not isinstance(data, Mapping | pd.DataFrame):
        raise InputError(f"Expected `(images, labels)`, `(images, masks)` or a dict. Received: {reprlib.repr(data)}")
    named = {column_key(str(key)): values for key, values in data.items()}
    if len(named) < len(data.keys()):
        raise InputError(f"Expected columns with different names. Received: {list(data.keys())}")
    return named


def _column(key: str, values: Any) -> Array:
    """Numbers or text. Images of several sizes are each boxed in one cell of an object array of shape (n, 1, 1)."""
    if isinstance(values, pd.Series):
        values = values.convert_dtypes().to_numpy(object) if values.dtype.kind != "f" else values.to_numpy(float)
    if not isinstance(values, list | tuple):
        values = np.asanyarray(values)
        if not values.ndim:
            raise InputError(f"Expected `{key}` as an array with an entry for each example. Received: {values!r:.80}")
        if values.dtype != object:
            return np.asanyarray(np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values)
    cells = [np.asanyarray(cell) for cell in values]
    if all(not cell.ndim for cell in cells):
        plain = [cell.item() for cell in cells]
        if all(cell.dtype.kind in "buif" for cell in cells):
            return np.array(plain)
        return np.array(
            [x.decode(errors="replace") if isinstance(x, bytes) else "" if pd.isna(x) else str(x) for x in plain]
        )
    if lacking := [i for i, cell in enumerate(cells) if not cell.ndim]:
        raise InputError(f"`{key}` holds arrays, but example {lacking[0]} has {cells[lacking[0]].item()!r:.80}.")
    if len({(cell.shape, cell.dtype) for cell in cells}) == 1:
        return np.stack(cells)
    boxes = np.empty((len(cells), 1, 1), object)
    boxes[:, 0, 0] = np.fromiter(cells, object)
    return boxes


def _cells(array: Array) -> list[Array]:
    return list(array.ravel()) if array.dtype == object and array.ndim == 3 else [array]


def _digest(values: Sequence[Any]) -> bytes:
    state = hashlib.sha256()
    for array in map(np.asarray, values):
        state.update(repr(array.tolist()).encode() if array.dtype.kind in "OMm" else np.ascontiguousarray(array).data)
    return state.digest()


def _drained(data: tf.data.Dataset) -> dict[str, Any]:
    """The examples in an order that follows from their content, so that shuffling makes no difference."""
    if (length := int(data.cardinality())) == tf.data.INFINITE_CARDINALITY:
        raise InputError("The tf.data.Dataset is infinite. Pass it without `repeat()`, or end it with `take(n)`.")
    examples, size, is_batched = list[dict[str, Any]](), 0, None
    try:
        for element in data.as_numpy_iterator():
            parts = {key: np.asarray(x) for key, x in _named(element).items() if not isinstance(x, Mapping)}
            size += sum(part.nbytes for part in parts.values())
            if size * (1 if examples else max(length, 1)) > MOST_BYTES:
                raise InputError(f"The tf.data.Dataset holds over {MOST_BYTES >> 30} GiB. Give the images as files.")
            is_batched = _is_batch(list(parts.values())) if is_batched is None else is_batched
            rows = zip(*parts.values(), strict=True) if is_batched else [tuple(parts.values())]
            examples += [dict(zip(parts, row, strict=True)) for row in rows]
            if length < 0 and (len(examples) > UNKNOWN_EXAMPLES or size > UNKNOWN_BYTES):
                raise InputError(
                    f"The tf.data.Dataset has no known length, and goes on past {UNKNOWN_EXAMPLES:,} examples or "
                    f"{UNKNOWN_BYTES >> 30} GiB. If it ends, use `tf.data.experimental.assert_cardinality`."
                )
    except InputError:
        raise
    except (tf.errors.OpError, TypeError, ValueError) as error:
        raise InputError(f"The tf.data.Dataset cannot be read: {str(error)[:500]}") from error
    if not examples:
        raise InputError("The tf.data.Dataset is empty.")
    columns = defaultdict[str, Any](list)
    for example in sorted(examples, key=lambda example: _digest(list(example.values()))):
        for key, value in example.items():
            columns[key].append(value)
    # Keras's `image_dataset_from_directory` names its classes so.
    return columns | ({"class_names": names} if (names := getattr(data, "class_names", None)) else {})


def _is_batch(parts: list[Array]) -> bool:
    """Three axes are a batch of grey images if the last is too long for colours, and no mask fits the first two."""
    shapes = [part.shape for part in parts]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        return False
    largest = max(shapes, key=lambda shape: (len(shape), shape))
    if len(largest) == 3:
        return bool(largest[2] > 4 and not {largest[:2], (*largest[:2], 1)} & set(shapes))
    return len(largest) > 3 or any(part.dtype == object for part in parts)


def _with_options(dataset: Dataset, options: DataOptions) -> Dataset:
    default, own = DataOptions(), dataset.options
    wanted = {
        key
        for key in DataOptions.model_fields
        if getattr(options, key) not in (getattr(default, key), getattr(own, key))
    }
    wanted -= {"task"} if options.task == dataset.task else set()
    if refused := sorted(wanted - {"positive", "drop_leaks"}):
        raise InputError(
            f"data.{refused[0]} says how to read files, and {dataset.name} is read already. Pass it to `kc.data.load` "
            "among the `DataOptions`, or use the dataset's `select` and `with_domain`."
        )
    dataset = replace(dataset, options=own.model_copy(update={key: getattr(options, key) for key in wanted}))
    return dataset.with_positive(options.positive) if options.positive else dataset


def _with_classes(dataset: Dataset, names: tuple[str, ...]) -> Dataset:
    targets, found = dataset._targets, class_indices(dataset.class_names, names)
    kind = TASKS[dataset.task].target
    if kind == "instances" and len(names) == len(dataset.class_names) == 3:  # One class of object, by any name.
        return replace(dataset, _targets=replace(targets, class_names=names))
    if kind in ("instances", "values") or len(found) < len(dataset.class_names):  # Those hold no class indices.
        raise InputError(
            f"The model is for {list(names)}, and the dataset for {list(dataset.class_names)}. Load it with the "
            "model's `class_names`."
        )
    indices = np.array([found[name] for name in dataset.class_names])
    if targets.labels is not None:
        labels = indices[targets.labels]
        return replace(dataset, _targets=Targets(lambda i: int(labels[i]), names, labels, labels))
    lookup = np.append(indices, np.arange(len(indices), 256)).astype(np.uint8)
    return replace(dataset, _targets=replace(targets, read=lambda i: lookup[targets.read(i)], class_names=names))
