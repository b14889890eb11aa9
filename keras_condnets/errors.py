"""The error that users can act on, and the wording that its messages share."""

import difflib
import importlib
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from keras_condnets.types import PathLike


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
    except (OSError, ValueError, SyntaxError, EOFError, struct.error, zlib.error) as error:  # Decoders use them all.
        reason = getattr(error, "strerror", None) or error.__cause__ or error
        raise InputError(f"{path}: Cannot be read: {str(reason).rstrip('.')}.") from error


def root_cause(error: BaseException) -> str:
    """Keras wraps a failure in a dump of the model's config, and requests in layers of retries. The first one tells."""
    while error.__context__ is not None:
        error = error.__context__
    return str(error)[:500]
