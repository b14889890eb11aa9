"""A run's folder, from the first step to the rename that finishes it."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import keras

from keras_condnets.errors import InputError
from keras_condnets.storage import write_text
from keras_condnets.training.loop import Diverged
from keras_condnets.training.plan import Plan

CHECKPOINT, IDENTITY = "checkpoint.npz", "identity.txt"


def identity_of(plan: Plan, model: keras.Model) -> str:
    """A digest of all that decides a run: the recipe, the first weights, and which examples play which part."""
    state = hashlib.sha256(repr(plan.recipe.choices()).encode())
    for weight in model.get_weights():
        state.update(weight.tobytes())
    for part in (*plan.splits[:3], *plan.tests, *([] if plan.unlabelled is None else [plan.unlabelled])):
        state.update((part.fingerprint() + part.table[["domain", "pixel_size"]].to_csv()).encode())
    for values in plan.splits.train.metadata(plan.recipe.data.metadata).values():
        state.update(repr(values.tolist()).encode())
    return state.hexdigest()


def holds(folder: Path, identity: str) -> bool:
    return (folder / IDENTITY).is_file() and (folder / IDENTITY).read_text() == identity


def refuse_if_not_a_run(folder: Path, sign: str) -> None:
    """Not even `overwrite` replaces a folder that training did not write."""
    if folder.exists() and not (folder / sign).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} holds something that is not a run. Choose a new or empty folder.")


@contextmanager
def unfinished(folder: Path, identity: str, overwrite: bool) -> Iterator[Path]:
    """The folder of a run in training: this process's alone, and holding no other run's checkpoint."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another process is training in {folder}.") from None
    try:
        refuse_if_not_a_run(folder, IDENTITY)
        if not holds(folder, identity):
            if (folder / CHECKPOINT).exists() and not overwrite:
                raise InputError(
                    f"{folder} holds an unfinished run with another recipe or other data. "
                    "Resume it with the command that began it, or pass --overwrite to start again."
                )
            (folder / CHECKPOINT).unlink(missing_ok=True)
            shutil.rmtree(folder / "logs", ignore_errors=True)
            write_text(folder / IDENTITY, identity)
        yield folder
    except Diverged:
        (folder / CHECKPOINT).unlink(missing_ok=True)  # Resuming would only repeat the failure.
        raise
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def put_in_place(folder: Path, out: Path) -> None:
    """Rename `folder` to `out`. Of a run that was there, whatever the user added is kept."""
    for added in out.iterdir() if out.exists() else []:
        if not (folder / added.name).exists():
            added.rename(folder / added.name)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".replaced-") as replaced:
        if out.exists():
            out.rename(Path(replaced, out.name))
        folder.rename(out)
    (out / CHECKPOINT).unlink()
