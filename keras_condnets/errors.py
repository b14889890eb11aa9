"""The error that users can act on, and the wording that its messages share."""

import difflib
import importlib
import os
import reprlib
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from types import ModuleType, UnionType

from keras_condnets.types import PathLike

MOST_LEVELS = 32


class InputError(ValueError):
    """Something is wrong with a file, name or setting that the user gave. The message says what to change."""


def unknown(what: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one as a suggestion."""
    choices = list(known)
    folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.5)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(choices[:20]) + (f" and {len(choices) - 20} more" if len(choices) > 20 else "")
    return InputError(f"Unknown {what} {name!r}.{hint} Choose from: {listed}.")


def require_type(name: str, value: object, kind: type | UnionType, expected: str) -> None:
    """Raise unless the argument `name` is an instance of `kind`, which `expected` puts into words."""
    if not isinstance(value, kind):
        raise InputError(f"Expected `{name}` as {expected}. Received: {reprlib.repr(value)} ({type(value).__name__})")


def require_count(name: str, value: object, most: int, least: int = 1) -> None:
    """Raise unless the argument `name` is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(
            f"Expected `{name}` as a whole number from {least} to {most:,}. Received: {reprlib.repr(value)}"
        )


def require_shallow(content: object, subject: str) -> None:
    """Raise if tables and lists are nested so deeply that later steps could overflow the stack."""
    level = [content]
    for _ in range(MOST_LEVELS):
        nested = {id(x): x for x in level if isinstance(x, Mapping | list | tuple)}.values()
        level = [item for x in nested for item in (x.values() if isinstance(x, Mapping) else x)]
    if level:
        raise InputError(f"{subject} nested too deeply, beyond {MOST_LEVELS} levels.")


def as_path(name: str, value: PathLike) -> Path:
    """The argument `name` as a path, with `~` expanded. Empty text is refused, since it would mean this folder."""
    require_type(name, value, str | os.PathLike, "a path")
    if not (text := os.fsdecode(value)) or "\0" in text:
        raise InputError(f"Expected `{name}` as a path. Received: {reprlib.repr(text)}")
    return Path(os.path.expanduser(text))  # noqa: PTH111 - `Path.expanduser` raises for "~name" of no user.


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        command = f'pip install "keras-condnets[{extra}]"'
        raise InputError(f"This needs {error.name}, which is not installed. Run: {command}") from error


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Turn whatever goes wrong while reading `path` into an `InputError` that starts with its name."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except FileNotFoundError as error:
        raise InputError(f"{path}: No such file.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: Not UTF-8 text. Save it as UTF-8 (in Excel, as 'CSV UTF-8').") from error
    except RecursionError:
        raise InputError(f"{path}: Cannot be read: it is nested too deeply.") from None
    except MemoryError:
        raise InputError(f"{path}: Cannot be read: it is too large for this machine's memory.") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error, zlib.error) as error:  # Decoders use them all.
        reason = getattr(error, "strerror", None) or error.__cause__ or error
        raise InputError(f"{path}: Cannot be read: {str(reason).rstrip('.')}.") from error


def root_cause(error: BaseException) -> str:
    """The first error of a chain. Keras buries it under the model's config, and `requests` under its retries."""
    while error.__context__ is not None:
        error = error.__context__
    return str(error)[:500]
