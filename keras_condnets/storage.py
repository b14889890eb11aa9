"""Writing files and folders so that they appear whole or not at all."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keras_condnets.errors import InputError


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden path at which to make a file or folder, and rename it to `target` if the block succeeds.

    A file replaces what is there. A folder replaces only an empty folder.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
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


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
