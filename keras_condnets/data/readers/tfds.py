"""Datasets given by their TensorFlow Datasets name. TFDS is imported only once such a name is used."""

import difflib
import io
import re
import threading
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_condnets.data.columns import SPLITS, column_key
from keras_condnets.data.images.picture import decode, from_pillow
from keras_condnets.data.images.stored import ArrayImage
from keras_condnets.data.listing import Listing, OnDemand, Problems, with_roles
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.public import LAYOUTS
from keras_condnets.errors import InputError, import_extra, naming

_NAME = re.compile(r"[a-z][a-z0-9_]*(/[\w-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?")
_MOST_BYTES_IN_MEMORY = 2 * 2**30
_SPLIT_COLUMN = "tfds_split"


def could_be_name(path: Path) -> bool:
    """Whether a path at which there is nothing has the form `name[/config][:version]`, and starts in no folder."""
    return bool(_NAME.fullmatch(path.as_posix())) and not Path(path.parts[0]).exists()


def list_named(name: str, options: DataOptions, *, labelled: bool) -> Listing:
    """List a dataset of `LAYOUTS` from its own files, or one from TFDS's catalogue, which is downloaded if need be."""
    try:
        tfds = import_extra("tensorflow_datasets", "tfds")
    except InputError as error:
        raise InputError(f"{name}: No such file or folder. Is it a TFDS name? {error}") from error
    if name in LAYOUTS:
        return LAYOUTS[name].list(_published_folder(tfds, name), options, labelled=labelled)
    # TFDS itself would look for an unknown name in an index on the network.
    known = set(tfds.core.registered.list_imported_builders()) - set(LAYOUTS)
    if (stem := re.split("[/:]", name)[0]) not in known:
        nearest = difflib.get_close_matches(stem, [*LAYOUTS, *known], 1, 0.75)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"{name}: No such file or folder, and no TFDS dataset of that name.{hint}")
    try:
        builder = tfds.builder(name)
    except (ValueError, AssertionError) as error:
        raise InputError(f"{name}: {error}") from error
    return _list_records(tfds, name, builder, options, labelled)


def _published_folder(tfds: Any, name: str) -> Path:
    """The files themselves are read, since they also hold georeferences, other observers and further columns."""
    import_module("keras_condnets.data.builders")
    builder = tfds.builder(name)
    prepared_from = builder.info.metadata.get("folder")
    if prepared_from and Path(prepared_from).is_dir():
        return LAYOUTS[name].find(Path(prepared_from))
    return LAYOUTS[name].find(Path(builder.data_dir_root, "downloads", "manual"))


def _image_and_label(tfds: Any, name: str, info: Any, labelled: bool) -> tuple[str, str]:
    """The features to use. This is known before anything is downloaded."""
    features = dict(info.features.items()) if isinstance(info.features, tfds.features.FeaturesDict) else {}
    preferred = [key for key in info.supervised_keys or () if isinstance(key, str)] + ["image", "label"]
    keys = [key for key in (*preferred, *features) if key in features]
    images = [k for k in keys if isinstance(features[k], tfds.features.Image) and features[k].np_dtype != np.float32]
    labels = [key for key in keys if isinstance(features[key], tfds.features.ClassLabel) and key in preferred]
    if not images or (labelled and not labels):
        raise InputError(f"{name}: Expected an image and a class label per example. Received: {', '.join(features)}")
    return images[0], "".join(labels[:1])


def _prepared(tfds: Any, name: str, builder: Any) -> Any:
    """A builder whose records are on disk: the user's own if they can be indexed or fit in memory, or else ours.

    TFDS installs array_record, its indexed format, on Linux only. Elsewhere, records always go through memory.
    """
    exists = Path(builder.data_dir).is_dir() and builder.is_prepared()  # Asked about no folder, TFDS logs a warning.
    if exists and (_is_indexed(tfds, builder) or builder.info.dataset_size <= _MOST_BYTES_IN_MEMORY):
        return builder
    root = Path(builder.data_dir_root)
    if find_spec("array_record"):
        # Kept apart, since `tfds.load` cannot read this format and would no longer work for the dataset.
        builder = tfds.builder(name, data_dir=root / "random_access", file_format="array_record")
    try:
        builder.download_and_prepare(
            download_dir=root / "downloads", download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    except (OSError, AssertionError, tfds.download.DownloadError) as error:  # It asserts that manual files exist.
        raise InputError(f"TFDS could not prepare {name} in {root}: {error}") from error
    return builder


def _is_indexed(tfds: Any, builder: Any) -> bool:
    return builder.info.file_format in tfds.core.FileFormat.with_random_access()


def _records(tfds: Any, builder: Any, split: str, image: str) -> Sequence[dict[str, Any]]:
    """The examples of a split by position, with their images still encoded."""
    decoders = {image: tfds.decode.SkipDecoding()}
    if _is_indexed(tfds, builder):
        source: Sequence[dict[str, Any]] = builder.as_data_source(split, decoders=decoders)
        return source
    # Files read one after another give the order that random access gives, so `limit` picks the same examples.
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return list(tfds.as_numpy(builder.as_dataset(split, decoders=decoders, read_config=in_order)))


def _chosen_splits(found: list[str], options: DataOptions) -> list[str]:
    """Train, validation and test. Others, such as SVHN's half a million `extra`, only if `where` asks for them."""
    asked = [split for key, splits in options.where.items() if column_key(key) == _SPLIT_COLUMN for split in splits]
    if asked:
        return [split for split in found if split in asked] or found
    return [split for split in found if split in SPLITS] or found


def _list_records(tfds: Any, name: str, builder: Any, options: DataOptions, labelled: bool) -> Listing:
    image, label = _image_and_label(tfds, name, builder.info, labelled)
    builder = _prepared(tfds, name, builder)
    features = builder.info.features
    classes = {key: kind.names for key, kind in features.items() if isinstance(kind, tfds.features.ClassLabel)}
    scalars = [key for key, kind in features.items() if isinstance(kind, tfds.features.Tensor) and kind.shape == ()]

    def cell(key: str, value: Any) -> str:
        if key in classes:
            return "" if value < 0 else str(classes[key][value] if classes[key] else value)
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

    rows, places = [], []
    # Under `tfds.testing.mock_data`, a dataset names no splits.
    for split in _chosen_splits(list(builder.info.splits) or ["train"], options):
        records = _records(tfds, builder, split, image)
        for i in range(len(records)):
            record = records[i]
            row = {column_key(key): cell(key, record[key]) for key in scalars}
            row |= {"label": cell(label, record[label])} if label else {}
            if not labelled or row["label"]:  # Withheld labels are stored as -1.
                rows.append(row | {"image": f"{split}/{i}", "split": SPLITS.get(split, ""), _SPLIT_COLUMN: split})
                places.append((records, i))
    if not rows:
        raise InputError(f"{name} has no labelled examples in the chosen splits.")
    lock = threading.Lock()  # The readers of a data source open their files on first use.

    def pixels(row: int) -> ArrayImage:
        records, i = places[row]
        with lock:
            encoded = records[i][image]
        with naming(rows[row]["image"]):
            return from_pillow(decode(io.BytesIO(encoded)))

    table = with_roles(pd.DataFrame(rows), options)
    return Listing(name, table, Problems(name), arrays={"image": OnDemand(pixels)})
