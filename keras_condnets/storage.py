"""Files that appear whole or not at all, the records that are stored in them, and the folders that jobs write."""

import dataclasses
import hashlib
import io
import json
import os
import reprlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pydantic

from keras_condnets.errors import InputError, naming, require_shallow
from keras_condnets.types import Array

type Identity = Mapping[str, Any]
"""All that decides a job's results, as JSON values under names that a message can show."""
IDENTITY, SCRATCH = "identity.json", ".partial-"
FIRST_FIELDS = 12
"""How many fields a model's description had in format 1."""


class WriteError(OSError):
    """A result could not be written, as on a full disk. Nothing that is incomplete counts as done."""


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Name `target` in the error of a failed write, which names no file or only a hidden draft."""
    try:
        yield
    except WriteError, FileNotFoundError:
        raise
    except OSError as error:
        failure = WriteError(f"Cannot write {target}: {str(error.strerror or error).rstrip('.')}.")
        failure.errno = error.errno
        raise failure from error


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden path at which to make a file or folder, and rename it to `target` if the block succeeds.

    A file replaces what is there. A folder replaces only an empty folder.
    """
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=SCRATCH) as scratch:
            draft = Path(scratch, target.name)
            yield draft
            draft.replace(target)


def refuse_to_overwrite(*targets: Path, overwrite: bool = False) -> None:
    """Raise if one of `targets` is a file or a folder with something in it, unless `overwrite` is set."""
    for target in targets:
        if not overwrite and (target.is_file() or (target.is_dir() and any(target.iterdir()))):
            raise InputError(f"{target} exists already. Choose another place, or pass --overwrite to replace it.")


def write_text(target: Path, text: str) -> None:
    with staged(target) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(target: Path, content: object) -> None:
    write_text(target, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_array(target: Path, array: Array) -> None:
    """`np.save` to a path can leave a file cut short on a full disk, and raise nothing."""
    np.save(buffer := io.BytesIO(), array)
    with staged(target) as draft:
        draft.write_bytes(buffer.getvalue())


def check_format(found: object, origin: object, newest: int = 1) -> None:
    """Raise unless this release reads format `found`. It reads every format up to its own."""
    if type(found) is not int or found < 1:
        raise InputError(f"{origin} is damaged: expected a format number. Received: {reprlib.repr(found)}")
    if found > newest:
        raise InputError(f"{origin} has format {found}, and this release reads {newest}. Upgrade keras-condnets.")


def parse_record[T](text: bytes, kind: type[T], origin: object, newest: int = 1) -> T:
    """A JSON object with a `format` key, checked against `kind`: a dataclass, a `TypedDict` or `dict`."""
    try:
        content = json.loads(text)
    except RecursionError:
        raise InputError(f"{origin} is damaged: it is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{origin} is damaged: {error}") from error
    require_shallow(content, f"{origin} is damaged: it is")
    check_format(content.get("format") if isinstance(content, dict) else None, origin, newest)
    try:
        record: T = _validator(kind).validate_python(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{origin} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    return record


def read_record[T](path: Path, kind: type[T], newest: int = 1) -> T:
    with naming(path):
        text = path.read_bytes()
    return parse_record(text, kind, path, newest)


_validator: Callable[[Any], pydantic.TypeAdapter[Any]] = cache(pydantic.TypeAdapter)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_fingerprint(description: Any, arrays: Iterable[Array], reported: object = None) -> str:
    """A digest of a model's `Description`, of `arrays` such as its weights, and of the fingerprint a server reports.

    Fields that were added to the description count only if they are set, so a model keeps its digest across releases.
    """
    shown = [
        f"{field.name}={getattr(description, field.name)!r}"
        for number, field in enumerate(dataclasses.fields(description))
        if number < FIRST_FIELDS or (field.repr and getattr(description, field.name) != field.default)
    ]
    state = hashlib.sha256(f"(Description({', '.join(shown)}), {reported!r})".encode())
    for array in arrays:
        state.update(np.asarray(array).tobytes())
    return state.hexdigest()


@contextmanager
def locked(lock: Path, folder: Path, holder: str = "process") -> Iterator[None]:
    """Keep other processes out of `folder`, by a `lock` file that the system releases if this one dies."""
    with writing(folder):
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(lock, blocking=False).acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another {holder} is writing to {folder}. Wait for it, or choose another folder."
            ) from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release.
                lock.unlink()


@dataclasses.dataclass(frozen=True)
class OutputFolder:
    """The folder of a run, search or study. It belongs to one job, which `identity.json` describes.

    Only `results` are ever deleted, file by file, so whatever the user added stays even if the process dies.

    Attributes:
        kind: What the folder holds, such as "run".
        results: Lists the files that such a job writes into a folder. Those that mark it as finished come first.
        format: The format number of `identity.json`.
        migrate: Brings what an earlier release recorded in a folder to that format. It may get an empty identity.
    """

    path: Path
    kind: str
    identity: Identity
    results: Callable[[Path], Iterable[Path]]
    format: int = 1
    migrate: Callable[[Path, Identity], Identity] = lambda _, recorded: recorded

    def differences(self) -> list[str]:
        """The keys in which the folder's job differs from this one. All of them, if it holds none."""
        wanted, recorded = self._stamped(), self._recorded()
        return [key for key in {**wanted, **recorded} if key != "format" and wanted.get(key) != recorded.get(key)]

    def check(self, overwrite: bool, what: str = "") -> None:
        """Raise if the folder holds other things, or without `overwrite` the results of another job."""
        if self.path.is_file() or (self._recorded().get("kind") != self.kind and any(self.path.glob("[!.]*"))):
            raise InputError(f"{self.path} holds something that is not a {self.kind}. Choose a new or empty folder.")
        if not overwrite and self._present():
            self.verify(what)

    def verify(self, what: str = "") -> None:
        """Raise unless the folder holds this same job. `what` names the other job in the message."""
        if not self._recorded():
            raise InputError(f"{self.path} holds no {self.kind}. Every machine must see the same output folder.")
        if differing := self.differences():
            raise InputError(
                f"{self.path} holds {what or f'a {self.kind}'} with another recipe or other data: it differs from this "
                f"one in {', '.join(differing)}. Choose another folder, or pass --overwrite to discard its results."
            )

    @contextmanager
    def claim(self, overwrite: bool) -> Iterator[Path]:
        """Keep the folder to this process, to carry on with its job or, with `overwrite`, to start again."""
        self.check(overwrite)  # Before the lock is put into it.
        with locked(self.path / ".lock", self.path):
            self.check(overwrite)
            self.begin(discard=overwrite)
            yield self.path

    def begin(self, discard: bool) -> None:
        """Record this job as the folder's. With `discard`, first delete the results that are there."""
        for path in self._present() if discard else ():
            path.unlink()
            with suppress(OSError):  # Folders go once they are empty.
                for parent in path.relative_to(self.path).parents[:-1]:
                    (self.path / parent).rmdir()
        for scratch in self.path.glob(f"{SCRATCH}????????"):  # Left by a process that was killed.
            shutil.rmtree(scratch, ignore_errors=True)
        write_json(self.path / IDENTITY, self._stamped())

    def replace_with(self, finished: Path, last: Sequence[str]) -> None:
        """Move the same job's `finished` folder here. The files that are named in `last` follow the rest, in order."""
        with writing(self.path):
            if not os.path.lexists(self.path):
                finished.rename(self.path)
                return
            self.begin(discard=True)
            for entry in sorted(
                finished.iterdir(), key=lambda entry: last.index(entry.name) if entry.name in last else -1
            ):
                if entry.name != IDENTITY:
                    _merge(entry, self.path / entry.name)
            (finished / IDENTITY).unlink()
            finished.rmdir()

    def _present(self) -> list[Path]:
        return [path for path in self.results(self.path) if path.is_file() or path.is_symlink()]

    def _stamped(self) -> Identity:
        return {"format": self.format, "kind": self.kind, **self.identity}

    def _recorded(self) -> Identity:
        path = self.path / IDENTITY
        recorded = read_record(path, dict, self.format) if path.exists() else {}
        return self.migrate(self.path, recorded)


def _merge(source: Path, target: Path) -> None:
    """Move a file or folder, and replace nothing: of two files with one name, the second gets a number."""
    if source.is_dir() and not source.is_symlink() and target.is_dir():
        for entry in sorted(source.iterdir()):
            _merge(entry, target / entry.name)
        source.rmdir()
        return
    free, number = target, 1
    while os.path.lexists(free):
        number += 1
        free = target.with_name(f"{target.stem}-{number}{target.suffix}")
    shutil.move(source, free)
