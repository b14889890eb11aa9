"""Datasets in COCO's format: one file, or the folders that COCO, CVAT and Roboflow export."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from keras_condnets.data.columns import SPLITS, assign_roles, column_key, text_key
from keras_condnets.data.files import find_files, is_hidden, relative_names
from keras_condnets.data.images.source import IMAGE_SUFFIXES
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.data.targets.annotations import parse
from keras_condnets.data.targets.coco import Coco, as_posix
from keras_condnets.errors import InputError, naming

_SIGNS = rb'"(file_name|image_id)"\s*:', rb'"(images|annotations)"\s*:\s*\['
_OTHER_TASKS = re.compile(r"(captions|person_keypoints|panoptic|stuff|image_info|labels)_.*")
_STANDARD = "id file_name width height license flickr_url coco_url date_captured path url".split()  # noqa: SIM905
_AUGMENTED = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]+\.\w+$")
_MOST_FILES = 30  # More JSON files in one folder are one for each image.


def is_coco(path: Path) -> bool:
    with naming(path), path.open("rb") as file:
        start = file.read(2**20)
    return all(re.search(sign, start) for sign in _SIGNS)


def find_coco_files(folder: Path) -> list[Path]:
    """Those in `folder` and its subfolders. Beside files of instances, those for COCO's other tasks do not count."""
    with naming(folder):
        folders = [folder, *sorted(x for x in folder.iterdir() if x.is_dir() and not is_hidden(x.name))]
    listed = ([x for x in sorted(each.glob("*.[jJ][sS][oO][nN]")) if not is_hidden(x.name)] for each in folders)
    found = [file for files in listed if len(files) <= _MOST_FILES for file in files if is_coco(file)]
    return [file for file in found if not _OTHER_TASKS.fullmatch(file.stem)] or found


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def _split(names: Sequence[str]) -> str:
    """From a file's name, as in instances_val2017, or else from its folder's."""
    return next((SPLITS[word] for name in names for word in _words(name) if word in SPLITS), "")


class _Images:
    """The images under a folder. A COCO file does not say where its paths start from."""

    def __init__(self, root: Path) -> None:
        self.names = relative_names(find_files(root, IMAGE_SUFFIXES), root)
        self._by_name = defaultdict(list)
        for name in self.names:
            self._by_name[text_key(name.rpartition("/")[2])].append(name)

    def find(self, written: str, file: PurePosixPath) -> list[str]:
        """Those that share most of their path with `written`, and then with the annotation `file`."""
        path = as_posix(written)
        if len(found := self._by_name.get(text_key(path.name), [])) < 2:
            return found
        hints = {*file.stem.lower().split("_"), _split([file.stem])} - {""}

        def fit(name: str) -> tuple[int, bool, bool, bool]:
            parts = name.split("/")
            same = [*(a == b for a, b in zip(parts[::-1], path.parts[::-1], strict=False)), False].index(False)
            folders = {word for part in parts[:-1] for word in (part.lower(), _split([part]))}
            return same, name == str(file.parent / path), bool(hints & folders), "images" in folders

        return [name for name in found if fit(name) == max(map(fit, found))]


def list_coco(source: Path, files: Sequence[Path], options: DataOptions) -> Listing:
    """`source` is the folder that holds the `files`, or the only one of them."""
    root = Path(os.path.abspath(source if source.is_dir() else source.parent))  # noqa: PTH100 (links stay)
    if not source.is_dir() and not find_files(root, IMAGE_SUFFIXES) and re.match("ann|label|json", root.name.lower()):
        root = root.parent  # The images lie beside annotations/.
    problems, images = Problems(str(source), skip_unusable=options.skip_unusable), _Images(root)
    parsed, rows = dict[Path, Any](), list[dict[str, str]]()
    for path in files:
        file = PurePosixPath(os.path.relpath(path, root))
        if not isinstance(coco := parse(path, options), Coco):
            raise InputError(f"{path}: Expected a COCO file, with `images` and `annotations`.")
        parsed[root / file] = coco
        split = _split([file.stem, file.parent.name]) if source.is_dir() else ""
        shared = {"mask": str(file)} | ({"split": split} if split else {})
        problems.add_unusable("Annotations of images that are not listed", [f"{file}: id {x}" for x in coco.orphans])
        for entry in coco.images:
            if len(found := images.find(written := entry["file_name"], file)) == 1:
                rows.append(_columns(entry) | shared | {"image": found[0]})
            elif found:
                problems.add("Names that fit several images (move the others away)", f"{written}: {found[:4]}")
            else:
                problems.add_unusable(f"Images that are not under {root}", [f"{file}: {written}"], "copy them there")
    if not rows:
        problems.check()
        raise InputError(f"{source} lists no image that is under {root}.")
    table = pd.DataFrame(rows).fillna("")
    twice = table["image"][table["image"].duplicated()]
    problems.add_all("Images that are listed twice (if several files cover them, name one)", twice, str)
    unlisted = sorted(set(images.names).difference(table["image"]))
    problems.notes.add_all("Images that no COCO file lists, and that are left out", unlisted, str)
    if (originals := table["image"].str.extract(_AUGMENTED)[0]).notna().any() and "source_image" not in table:
        table["source_image"] = originals.fillna("")  # Roboflow saves several altered copies of an image.
    table = table.assign(**{role: table[name] for role, name in assign_roles(list(table), options.columns).items()})
    return Listing(root.resolve().name, table, problems, root, parsed=parsed)


def _columns(entry: dict[str, Any]) -> dict[str, str]:
    """What else the file says of an image, such as its patient or site."""
    plain = {key: value for key, value in entry.items() if isinstance(value, str | int | float)}
    return {column_key(key): str(value).strip() for key, value in plain.items() if key not in _STANDARD}
