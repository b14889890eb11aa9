"""Pascal VOC folders, as the challenge, CVAT and labelme write them."""

import re
from pathlib import Path

import pandas as pd

from keras_condnets.data.columns import SPLITS
from keras_condnets.data.files import find_files, is_hidden, relative_names
from keras_condnets.data.images.source import IMAGE_SUFFIXES
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.companions import with_tables
from keras_condnets.errors import InputError, naming
from keras_condnets.tasks.task import IGNORE

_FOLDERS = {
    "segmentation": ("SegmentationClass",),
    "detection": ("Annotations", "SegmentationObject"),
    "instances": ("SegmentationObject",),
}
"""For each task, the folders that can hold its targets, best first."""


def list_voc(root: Path, options: DataOptions) -> Listing | None:
    """List `root` if it is such a folder, or holds only one, as VOCdevkit does."""
    with naming(root):
        inside = [entry for entry in root.iterdir() if entry.is_dir() and not is_hidden(entry.name)]
    if len(inside) == 1 and inside[0].name.startswith("VOC") and not inside[0].is_symlink():
        return list_voc(inside[0], options)
    if not (root / "JPEGImages").is_dir():
        return None

    def by_name(folder: str) -> dict[str, str]:
        suffixes = {".xml"} if folder == "Annotations" else IMAGE_SUFFIXES
        names = relative_names(find_files(root / folder, suffixes), root) if (root / folder).is_dir() else []
        return {name.partition("/")[2].rpartition(".")[0]: name for name in names}

    tasks = [options.task] if options.task else _FOLDERS
    choices = ((task, folder, by_name(folder)) for task in tasks for folder in _FOLDERS.get(task, ()))
    if not (chosen := next((choice for choice in choices if choice[2]), None)):
        return None
    (task, folder, targets), images = chosen, by_name("JPEGImages")
    problems = Problems(str(root), skip_unusable=options.skip_unusable)
    problems.add_unusable("Files without an image", [name for key, name in targets.items() if key not in images])
    bare = [name for key, name in images.items() if key not in targets]
    problems.notes.add_all(f"Images that have no file in {folder}, and are left out", bare, str)
    splits = _splits(root / "ImageSets" / ("Main" if folder == "Annotations" else "Segmentation"), problems)
    rows = [(images[key], name, splits.get(key, "")) for key, name in targets.items() if key in images]
    if not rows:
        problems.check()
        raise InputError(f"{root}: No file in {folder} is named like an image in JPEGImages.")
    implied: dict[str, object] = {"task": task} | ({"ignore": IGNORE} if folder == "SegmentationObject" else {})
    if task == "segmentation" and not (options.classes or options.mask_values):
        implied |= _classes(root)
    table = pd.DataFrame(rows, columns=["image", "mask", "split"])
    table = with_tables(table if splits else table.drop(columns="split"), root, options, problems)
    return Listing(root.resolve().name, table, problems, root.absolute(), implied=implied)


def _lines(path: Path) -> list[str]:
    with naming(path):
        lines = path.read_text(encoding="utf-8-sig").splitlines() if path.is_file() else []
    return [line.strip() for line in lines if line.strip() and not line.startswith("#")]


def _splits(folder: Path, problems: Problems) -> dict[str, str]:
    splits: dict[str, str] = {}
    for file in sorted(folder.glob("*.txt")):
        for name in _lines(file) if (split := SPLITS.get(file.stem.lower(), "")) else ():
            if splits.setdefault(name, split) != split:
                problems.add(f"Images that {folder} lists in two splits", name)
    return splits


def _classes(root: Path) -> dict[str, object]:
    """CVAT gives each class's colour, and labelme lists the names of the indices."""
    if lines := _lines(path := root / "labelmap.txt"):
        fields = [re.match(r"([^:]+):\s*(\d+),\s*(\d+),\s*(\d+)", line) or line for line in lines]
        if odd := [field for field in fields if isinstance(field, str)]:
            raise InputError(f"{path}: Expected lines such as roof:250,50,83::. Received: {odd[0]!r:.80}")
        return {"mask_values": {x[1]: "#" + "".join(f"{int(x[i]):02x}" for i in (2, 3, 4)) for x in fields}}
    names = [name.strip("_") for name in _lines(root / "class_names.txt")]
    return {"classes": names} if names else {}
