"""Finding the files under a folder."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath

from keras_condnets.data.columns import text_key
from keras_condnets.errors import InputError, naming
from keras_condnets.types import PathLike

_HIDDEN = re.compile(r"\..*|__MACOSX|@eaDir|\$RECYCLE\.BIN|~\$.*")
MAX_DEPTH = 100


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is hidden, or is one that operating systems leave behind."""
    return bool(_HIDDEN.fullmatch(name))


def suffix_of(path: PurePath | str) -> str:
    """In lower case. ".nii.gz" is one suffix."""
    name = (path if isinstance(path, str) else path.name).lower()
    return ".nii.gz" if name.endswith(".nii.gz") else os.path.splitext(name)[1]  # noqa: PTH122 (it is far quicker)


def stem_of(path: PurePath) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def find_files(folder: PathLike, suffixes: Collection[str] | None = None) -> list[Path]:
    """The files under `folder` with one of the lower-case `suffixes` or any, sorted, without hidden ones."""
    if not Path(folder).is_dir():
        raise InputError(f"{folder} is not a folder.")

    def walk(parent: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        if (real := parent.resolve()) in ancestors:  # A link that leads back up.
            return
        if len(ancestors) > MAX_DEPTH:
            raise InputError(f"{folder} has folders nested more than {MAX_DEPTH} deep.")
        with naming(parent):
            entries = sorted(os.scandir(parent), key=lambda entry: entry.name)
        for entry in entries:
            path = parent / entry.name
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                yield from walk(path, ancestors | {real})
            elif suffixes is None or suffix_of(entry.name) in suffixes or path.suffix.lower() in suffixes:
                yield path

    return list(walk(Path(folder), frozenset()))


def tails(path: str) -> list[str]:
    """A path, and what is left of it as its folders are dropped one by one, in a spelling for comparison."""
    parts = [part for part in text_key(path).replace("\\", "/").split("/") if part not in ("", ".")]
    return ["/".join(parts[i:]) for i in range(len(parts))]


def relative_names(files: Iterable[Path], root: Path) -> list[str]:
    """The paths of `files` from `root`, as text for a table."""
    names = [file.relative_to(root).as_posix() for file in files]
    if garbled := [name for name in names if re.search("[\ud800-\udfff]", name)]:
        raise InputError(f"{len(garbled)} file name(s) in {root} are not UTF-8, such as {garbled[0]!a}. Rename them.")
    return names
