"""Datasets in COCO's format: one file, or the folders that COCO, CVAT and Roboflow export."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from keras_condnets.data.columns import SPLITS, assign_roles, column_key
from keras_condnets.data.files import find_files, is_hidden, relative_names, tails
from keras_condnets.data.images.source import IMAGE_SUFFIXES
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.companions import with_tables
from keras_condnets.data.targets.annotations import parse, start_of
from keras_condnets.data.targets.coco import Coco
from keras_condnets.errors import InputError, naming

_SIGNS = rb'"(file_name|image_id)"\s*:', rb'"(images|annotations)"\s*:\s*\['
_OTHER_TASKS = re.compile(r"(captions|person_keypoints|panoptic|stuff|image_info|labels)_.*")
_STANDARD = "id file_name width height license flickr_url coco_url date_captured path url label mask".split()  # noqa: SIM905
_AUGMENTED = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]+\.\w+$")
_MOST_FILES = 30  # More JSON files in one folder are one for each image.


def is_coco(path: Path) -> bool:
    start = start_of(path)
    return all(re.search(sign, start) for sign in _SIGNS)


def find_coco_files(folder: Path) -> list[Path]:
    """Those in `folder` and its subfolders. Beside files of instances, those for COCO's other tasks do not count."""
    with naming(folder):
        folders = [folder, *sorted(x for x in folder.iterdir() if x.is_dir() and not is_hidden(x.name))]
        folders += [x / "annotations" for x in folders[1:] if (x / "annotations").is_dir()]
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
        self.root, self.names = root, relative_names(find_files(root, IMAGE_SUFFIXES), root)
        self._by_tail = defaultdict(list)
        for name in self.names:
            for tail in tails(name):
                self._by_tail[tail].append(name)

    def find(self, written: str, file: PurePosixPath) -> list[str]:
        """Those that share most of their path with `written`, and then with the annotation `file`."""
        if len(found := next(filter(None, map(self._by_tail.get, tails(written))), [])) < 2:
            return found
        hints = {*file.stem.lower().split("_"), _split([file.stem, *file.parent.parts])} - {""}

        def fit(name: str) -> tuple[bool, ...]:
            folders = {word for part in name.split("/")[:-1] for word in (part.lower(), _split([part]))}
            is_beside = name.startswith(f"{file.parent}/")
            return name == str(file.parent / written), is_beside, bool(hints & folders), "images" in folders

        best = max(fits := [*map(fit, found[:_MOST_FILES])])
        return [name for name, own in zip(found, fits, strict=False) if own == best]


def _images_for(source: Path, files: dict[Path, Coco]) -> _Images:
    """From the folder of a lone file or, if that holds only annotations, from the one above."""
    images = _Images(Path(os.path.abspath(source if source.is_dir() else source.parent)))  # noqa: PTH100 (links stay)
    names = [entry["file_name"] for coco in files.values() for entry in coco.images[:100]]
    if source.is_dir() or any(images.find(name, PurePosixPath()) for name in names):
        return images
    is_apart = re.match("ann|label|json|coco", images.root.name.lower()) or any(x.startswith("..") for x in names)
    return _Images(images.root.parent) if is_apart else images


def _parsed(path: Path, options: DataOptions) -> Coco:
    if not isinstance(coco := parse(path, options), Coco):
        raise InputError(f"{path}: Expected a COCO file, with `images` and `annotations`.")
    return coco


def list_coco(source: Path, paths: Sequence[Path], options: DataOptions) -> Listing:
    """`source` is the folder that holds the `paths`, or the only one of them."""
    images = _images_for(source, parsed := {path: _parsed(path, options) for path in paths})
    files = {PurePosixPath(os.path.relpath(path, images.root)): coco for path, coco in parsed.items()}
    problems, rows = Problems(str(source), skip_unusable=options.skip_unusable), list[dict[str, str]]()
    for file, coco in files.items():
        found = [(entry, images.find(entry["file_name"], file)) for entry in coco.images]
        if len(files) > 1 and not any(names for _, names in found):  # As when only one split was downloaded.
            problems.notes.add("COCO files whose images are not there, and that are left out", str(file))
            continue
        split = _split([file.stem, *file.parent.parts]) if source.is_dir() else ""
        shared = {"mask": str(file)} | ({"split": split} if split else {})
        rows += [_columns(entry) | shared | {"image": names[0]} for entry, names in found if len(names) == 1]
        unclear = [f"{entry['file_name']}: {', '.join(names[:4])}" for entry, names in found if len(names) > 1]
        problems.add_all("Names that fit several images (move the others away)", unclear, str)
        missing = [f"{file}: {entry['file_name']}" for entry, names in found if not names]
        problems.add_unusable(f"Images that are not under {images.root}", missing, "copy them there")
        problems.add_unusable("Annotations of images that are not listed", [f"{file}: id {x}" for x in coco.orphans])
    if not rows:
        problems.check()
        raise InputError(f"{source} lists no image that is under {images.root}.")
    table = pd.DataFrame(rows).fillna("")
    twice = table["image"][table["image"].duplicated()]
    problems.add_all("Images that are listed twice (if several files cover them, name one)", twice, str)
    unlisted = sorted(set(images.names).difference(table["image"]))
    problems.notes.add_all("Images that no COCO file lists, and that are left out", unlisted, str)
    chosen = {role: name for role, name in options.columns.items() if column_key(name) in ("", *table.columns)}
    table = table.assign(**{role: table[name] for role, name in assign_roles([*table], {"label": ""} | chosen).items()})
    table = with_tables(_with_originals(table, problems), images.root, options, problems)
    kept: dict[Path, Any] = {images.root / file: coco for file, coco in files.items()}
    return Listing(images.root.resolve().name, table, problems, images.root, parsed=kept)


def _with_originals(table: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """Roboflow saves several altered copies of an image, all in one split. They must stay together."""
    if (names := table["image"].str.extract(_AUGMENTED)[0].dropna()).empty or "source_image" in table:
        return table
    files = table["mask"].groupby(names).nunique()
    kind = "Images of one name in several splits (if they are copies, the scores will be too high)"
    problems.notes.add_all(kind, files.index[files > 1], str)
    return table.assign(source_image=(table["mask"] + ":" + names).fillna(""))


def _columns(entry: dict[str, Any]) -> dict[str, str]:
    """What else the file says of an image, such as its patient or site."""
    plain = {key: value for key, value in entry.items() if isinstance(value, str | int | float)}
    return {column_key(key): str(value).strip() for key, value in plain.items() if key not in _STANDARD}
