"""Numbered versions. A server loads any folder with a number for a name within a second, finished or not."""

import shutil
import tempfile
from pathlib import Path


def versions(folder: Path) -> list[Path]:
    """The versions in a model's folder, oldest first."""
    return sorted((path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name))


def add_version(finished: Path, folder: Path) -> Path:
    """Move `finished` into `folder` under the next number, all at once."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        draft = Path(shutil.move(finished, scratch))  # Between file systems, this is a slow copy.
        while True:
            target = folder / str(max((int(path.name) for path in versions(folder)), default=0) + 1)
            try:
                return draft.rename(target)
            except OSError:
                # A rename never replaces a folder with something in it: another export took this number first.
                if not target.exists():
                    raise
