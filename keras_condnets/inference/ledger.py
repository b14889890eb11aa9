"""The output folder, with a ledger of what was written there, from which input and how.

The ledger is what lets a job carry on, and what tells our own untouched results from files that are the user's.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from keras_condnets import __version__
from keras_condnets.data import ReadOptions
from keras_condnets.errors import InputError
from keras_condnets.storage import locked, parse_record, refuse_to_overwrite, sha256, writing

FORMAT = 2
"""Format 1 lacks `Entry.release`."""
HIDDEN = ".keras-condnets"
JPEG_END = b"\xff\xd9"


@dataclass(frozen=True)
class Entry:
    """One line of the ledger: the results that share a name."""

    name: str
    settings: str
    """A digest of the model and of every option that changes the prediction. See `job_settings`."""
    inputs: list[str]
    """As `Folder.key` spells them."""
    content: str = ""
    """A digest of the input."""
    extras: list[str] = field(default_factory=list)
    files: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By kind: the path in the folder, and the SHA-256."""
    facts: dict[str, Any] = field(default_factory=dict)
    """The part of the prediction that is small enough to keep here."""
    release: str = ""
    """The version that wrote it. Another may read the input differently, so it predicts again."""


def job_settings(fingerprint: str, reading: ReadOptions, flips: bool, patches: bool | None) -> str:
    """A digest of a model and of `predict`'s options. The text is fixed, since the ledgers of all releases hold it."""
    shown = f"channels={reading.channels}, pixel_size={reading.pixel_size}, bands={reading.bands or ()}"
    shown += f", value_range={reading.value_range}, trained_range={reading.trained_range}"
    shown += f", modality={reading.modality}" if reading.modality else ""
    return hashlib.sha256(f"('0.1.0', {fingerprint!r}, Reading({shown}), {flips}, {patches})".encode()).hexdigest()


class Folder:
    """The output folder of one `predict` job, whose model and options have the digest `settings`."""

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
        """Lock the folder, and raise if another job made one of the results. `inputs` has each result's input keys."""
        lock = locked(self._ledger.with_name("lock"), self.root, "job")
        with lock, writing(self.root), self._ledger.open("a", encoding="utf-8") as self._log:
            self._load()
            self._inputs = {key.casefold() for keys in inputs.values() for key in keys}
            for name, keys in inputs.items():
                self._check_claim(name, keys)
            self._remove_drafts()  # Left by a job that was killed.
            self._drafts.mkdir(exist_ok=True)
            try:
                yield
            finally:
                self._remove_drafts()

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
            if not self.is_untouched(name):
                refuse_to_overwrite(path, overwrite=self.overwrite)

    def draft(self) -> Path:
        """A path at which to make a file for `commit`."""
        return self._drafts / f"{next(self._numbers)}.partial"

    def commit(self, entry: Entry, drafts: Mapping[str, tuple[str, Path]]) -> Entry:
        """Put the files of each kind in place under their names, and remove the results that they supersede."""
        self.check_free(name for name, _ in drafts.values())
        for name, draft in drafts.values():  # Pillow raises nothing if the last write of a JPEG is cut short.
            if name.endswith(".jpg") and not draft.read_bytes().endswith(JPEG_END):
                raise OSError("A JPEG file came out incomplete. The disk may be full.")
        files = {kind: (name, sha256(draft)) for kind, (name, draft) in drafts.items()}
        if alike := self._alike(entry):
            files = {kind: file for kind, file in alike.files.items() if self._has(*file)} | files
        before, names = self.entries.get(entry.name), {name for name, _ in files.values()}
        for name, _ in before.files.values() if before else ():
            if name not in names and name.casefold() not in self._inputs and self.is_untouched(name):
                (self.root / name).unlink()
        # The ledger is written first. A job killed in between leaves an entry that lacks a file, never an unknown file.
        entry = replace(entry, files=files, release=__version__)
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
            for path in self.present(entry)
        ]

    def _remove_drafts(self) -> None:
        for draft in self._drafts.glob("*.partial*"):
            draft.unlink()
        with suppress(OSError):
            self._drafts.rmdir()

    def present(self, entry: Entry) -> list[Path]:
        return [path for name, _ in entry.files.values() if (path := self.root / name).exists()]

    def _check_claim(self, name: str, keys: Collection[str]) -> None:
        entry = self.entries.get(name)
        if self.overwrite or not entry or not (present := self.present(entry)):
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
        origin = wanted.settings, wanted.content, __version__
        return entry if entry and (entry.settings, entry.content, entry.release) == origin else None

    def _has(self, name: str, digest: str) -> bool:
        return (self.root / name).is_file() and sha256(self.root / name) == digest

    def is_untouched(self, name: str) -> bool:
        path = self.root / name
        return path.is_file() and name in self._written and sha256(path) in self._written[name]

    def _load(self) -> None:
        for line in self._ledger.read_bytes().splitlines() if self._ledger.is_file() else ():
            try:
                self._remember(parse_record(line, Entry, self._ledger, FORMAT))
            except InputError as error:
                if not isinstance(error.__cause__, json.JSONDecodeError):  # Cut short by a kill or a full disk.
                    raise

    def _remember(self, entry: Entry) -> None:
        self.entries[entry.name] = entry
        for name, digest in entry.files.values():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise InputError(f"{self._ledger} names a file outside its folder: {name}")
            self._written.setdefault(name, set()).add(digest)
