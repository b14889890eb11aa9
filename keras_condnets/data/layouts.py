"""Recognising a folder as a published dataset, and pairing its files by the patterns in their names."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from keras_condnets.data.columns import TARGET_ROLES
from keras_condnets.data.images import IMAGE_SUFFIXES, find_files, is_litter, naming, relative_names
from keras_condnets.data.listing import Listing, with_roles
from keras_condnets.data.options import DataOptions
from keras_condnets.data.problems import Problems
from keras_condnets.errors import InputError
from keras_condnets.layers.described import TaskName


@dataclass(frozen=True)
class Layout:
    """How one public dataset lies on disk.

    Attributes:
        title: What its creators call it.
        task: What its targets are for.
        homepage: Where to get it.
        example: Paths as they are published, for messages.
        landmarks: A folder is in this layout if it holds one of these paths. Each level is a regular expression.
        reader: Lists such a folder. Images that are published without a target have an empty cell for it.
    """

    title: str
    task: TaskName
    homepage: str
    example: str
    landmarks: tuple[str, ...]
    reader: Callable[[Path, DataOptions], Listing]

    @property
    def instructions(self) -> str:
        return f"Get {self.title} from {self.homepage} and unpack it there. It holds files such as {self.example}."

    def find(self, folder: Path) -> Path:
        """Where the dataset starts, in a `folder` that may hold others beside it."""
        if root := self.root(folder):
            return root
        roots = sorted(filter(None, (self.root(Path(entry)) for entry in _entries(folder))))
        if len(roots) > 1:
            raise InputError(f"{folder} holds {self.title} more than once. Name one: {', '.join(map(str, roots))}.")
        if not roots:
            raise InputError(f"Found no {self.title} in {folder} or its subfolders. {self.instructions}")
        return roots[0]

    def root(self, folder: Path) -> Path | None:
        """Where the dataset starts: at `folder`, or inside the lone folder that unpacking an archive leaves in it."""
        if any(_holds(folder, landmark.split("/")) for landmark in self.landmarks):
            return folder
        entries = [entry for entry in _entries(folder) if not entry.name.lower().endswith((".zip", ".txt", ".md"))]
        return self.root(Path(entries[0])) if len(entries) == 1 and not entries[0].is_symlink() else None

    def list(self, root: Path, options: DataOptions, *, labelled: bool = True) -> Listing:
        """List the dataset at `root`. With `labelled`, a split whose targets are withheld is left out."""
        listing = self.reader(root, options)
        table = listing.table
        known = table[TARGET_ROLES[self.task]] != ""
        if labelled and "split" in table and known.any():
            table = table[(table["split"] != "test") | known[table["split"] == "test"].any()]
        return replace(listing, table=with_roles(table, options))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with naming(folder):
        return [entry for entry in os.scandir(folder) if not is_litter(entry.name)] if folder.is_dir() else []


def _holds(folder: Path, levels: list[str]) -> bool:
    matching = re.compile(levels[0], re.IGNORECASE).fullmatch
    return any(matching(e.name) and (len(levels) == 1 or _holds(Path(e), levels[1:])) for e in _entries(folder))


def pair_files(root: Path, patterns: Mapping[str, str], unused: str = "") -> Listing:
    """A row for each image, with the files of other roles whose paths give the same `id`.

    `patterns` holds a regular expression for each role, which matches the end of a path without its extension. The
    image's other named groups become columns. A group named `file` stands for the path, where that is a folder.
    """
    problems = Problems(str(root))
    names = relative_names(find_files(root, IMAGE_SUFFIXES | {".gz"}), root)
    unpacked = set(names)
    names = [name for name in names if not (name.endswith(".gz") and name[:-3] in unpacked)]
    rows: dict[str, dict[str, str]] = {}
    strangers = set(names)
    for role, pattern in {**patterns, "unused": unused}.items():
        expression = re.compile(rf"(?P<above>.*/)??(?:{pattern})\.\w+(\.gz)?", re.IGNORECASE)
        for found in filter(None, map(expression.fullmatch, names)):
            strangers.discard(found[0])
            if role == "unused":
                continue
            fields = found.groupdict("")
            path = found[0][: found.end("file")] if "file" in fields else found[0]
            row = rows.setdefault(fields.get("within", "") + fields["id"].lower(), {})
            if row.setdefault(role, path) != path:
                problems.add(f"Two {role} files for one example", f"{row[role]} and {path}")
            if role == "image":
                row |= {name: text for name, text in fields.items() if name not in ("above", "within")}
    lonely = [path for row in rows.values() if "image" not in row for path in row.values()]
    problems.add_all("Files without an image", lonely, str)
    paired = [row for row in rows.values() if "image" in row]
    shelves = {row["image"].rpartition("/")[0] for row in paired}
    strays = sorted(name for name in strangers if name.rpartition("/")[0] in shelves and not name.endswith(".tar.gz"))
    problems.add_all("Images that are not named like the dataset's own (move them, or write a manifest)", strays, str)
    if not paired:
        problems.check()
        raise InputError(f"{root} holds the dataset's folders, but none of its images.")
    table = pd.DataFrame(paired, columns=list(dict.fromkeys([*patterns, *paired[0]]))).fillna("")
    return Listing(root.resolve().name, table, problems, root.absolute())
