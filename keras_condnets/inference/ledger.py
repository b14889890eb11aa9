"""The output folder, with a ledger of what was written there, from which input and how.

The ledger is what lets a job carry on, and what tells our own untouched results from files that are the user's.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from keras_condnets.errors import InputError
from keras_condnets.storage import refuse_to_overwrite, sha256

FORMAT = 1
HIDDEN = ".keras-condnets"


@dataclass(frozen=True)
class Entry:
    """One line of the ledger: the results that share a name."""

    name: str
    settings: str
    """A digest of the model and of every option that changes the answer."""
    inputs: list[str]
    """As `Folder.key` spells them."""
    content: str = ""
    """A digest of the input."""
    extras: list[str] = field(default_factory=list)
    files: dict[str, list[str]] = field(default_factory=dict)
    """By kind: the path in the folder, and the SHA-256."""
    facts: dict[str, Any] = field(default_factory=dict)
    """The part of the answer that is small enough to keep here."""


class Folder:
    def __init__(self, root: Path, settings: str, overwrite: bool) -> None:
        self.root, self.settings, self.overwrite = root, settings, overwrite
        self._ledger, self._drafts = root / HIDDEN / "ledger.jsonl", root / HIDDEN / "drafts"
        self._absolute = root.resolve()
        self.entries: dict[str, Entry] = {}
        self._written: dict[str, set[str]] = {}
        self._inputs: set[str] = set()
        self._numbers = count()
        self._log: TextIO
        if root.exists() and not root.is_dir():
            raise InputError(f"Expected a folder for the results, but {root} is a file.")
        self._load()

    def key(self, path: Path) -> str:
        """A path from this folder, which stays true when a project is moved as a whole."""
        return Path(os.path.relpath(path.resolve(), self._absolute)).as_posix()

    def holds_result(self, path: Path) -> bool:
        return bool(self._written) and self.key(path) in self._written

    @contextmanager
    def claimed(self, inputs: Mapping[str, Collection[str]]) -> Iterator[None]:
        """Keep other jobs out, once it is sure that no result which `inputs` names belongs to another job."""
        self._ledger.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._ledger.with_name("lock")).acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another job is writing to {self.root}. Wait for it, or choose another folder.") from None
        with lock, self._ledger.open("a", encoding="utf-8") as self._log:
            self._load()
            self._inputs = {key.casefold() for keys in inputs.values() for key in keys}
            for name, keys in inputs.items():
                self._check_claim(name, keys)
            shutil.rmtree(self._drafts, ignore_errors=True)  # Left by a job that was killed.
            self._drafts.mkdir()
            try:
                yield
            finally:
                shutil.rmtree(self._drafts)

    def current(self, wanted: Entry) -> Entry | None:
        """The entry of an earlier run, if it made all that is `wanted` in the same way and its files are untouched."""
        entry = self._alike(wanted)
        complete = entry and set(wanted.extras) <= set(entry.extras)
        return entry if entry and complete and all(self._has(*file) for file in entry.files.values()) else None

    def check_free(self, names: Iterable[str]) -> None:
        """Refuse to replace an input, or without `overwrite` anything but an untouched result."""
        for name in names:
            if not (path := self.root / name).exists():
                continue
            if self.key(path).casefold() in self._inputs:
                raise InputError(f"Its result would replace the input {path}. Choose another folder.")
            if path.is_dir():
                raise InputError(f"Its result would replace the folder {path}. Choose another folder.")
            if not self._is_untouched(name):
                refuse_to_overwrite(path, overwrite=self.overwrite)

    def draft(self) -> Path:
        """A path at which to make a file for `commit`."""
        return self._drafts / f"{next(self._numbers)}.partial"

    def commit(self, entry: Entry, drafts: Mapping[str, tuple[str, Path]]) -> Entry:
        """Put the files of each kind in place under their names, and remove the results that they supersede."""
        self.check_free(name for name, _ in drafts.values())
        files = {kind: [name, sha256(draft)] for kind, (name, draft) in drafts.items()}
        if alike := self._alike(entry):
            files = {kind: file for kind, file in alike.files.items() if self._has(*file)} | files
        before, names = self.entries.get(entry.name), {name for name, _ in files.values()}
        for name, _ in before.files.values() if before else ():
            if name not in names and name.casefold() not in self._inputs and self._is_untouched(name):
                (self.root / name).unlink()
        # The line goes first. A job killed in between leaves an entry that lacks a file, never an unknown file.
        entry = replace(entry, files=files)
        self._log.write("\n" + json.dumps({"format": FORMAT, **vars(entry)}))
        self._log.flush()
        self._remember(entry)
        for name, draft in drafts.values():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(self.root / name)
        return entry

    def leftovers(self, names: Collection[str]) -> list[Path]:
        """Results that a job with these names did not make, and that could pass for its own."""
        return [
            path
            for entry in self.entries.values()
            if entry.name not in names
            and (entry.settings != self.settings or not self._inputs.isdisjoint(map(str.casefold, entry.inputs)))
            for path in self._present(entry)
        ]

    def _present(self, entry: Entry) -> list[Path]:
        return [path for name, _ in entry.files.values() if (path := self.root / name).exists()]

    def _check_claim(self, name: str, keys: Collection[str]) -> None:
        entry = self.entries.get(name)
        if self.overwrite or not entry or not (present := self._present(entry)):
            return
        if entry.settings != self.settings:
            origin = "with another model or other options"
        elif others := set(entry.inputs).difference(keys):
            origin = f"from another input, {os.path.normpath(self.root / min(others))}"
        else:
            return
        raise InputError(f"{present[0]} was made {origin}. Choose another folder, or pass --overwrite to replace it.")

    def _alike(self, wanted: Entry) -> Entry | None:
        entry = self.entries.get(wanted.name)
        return entry if entry and (entry.settings, entry.content) == (wanted.settings, wanted.content) else None

    def _has(self, name: str, digest: str) -> bool:
        return (self.root / name).is_file() and sha256(self.root / name) == digest

    def _is_untouched(self, name: str) -> bool:
        return (
            (self.root / name).is_file() and name in self._written and sha256(self.root / name) in self._written[name]
        )

    def _load(self) -> None:
        for line in self._ledger.read_bytes().splitlines() if self._ledger.is_file() else ():
            with suppress(json.JSONDecodeError):  # A line that a kill cut short.
                fields = json.loads(line)
                if (found := fields.pop("format")) != FORMAT:
                    raise InputError(f"{self._ledger} has format {found}, and this release reads {FORMAT}.")
                self._remember(Entry(**fields))

    def _remember(self, entry: Entry) -> None:
        self.entries[entry.name] = entry
        for name, digest in entry.files.values():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise InputError(f"{self._ledger} names a file outside its folder: {name}")
            self._written.setdefault(name, set()).add(digest)
