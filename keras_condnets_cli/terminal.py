"""Printing, and starting the library quietly."""

import os
import signal
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table

# Markup is off, so that a file or class named "[red]" is printed as it is.
console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160)


@contextmanager
def library(trains: bool = False) -> Iterator[None]:
    """Inside, import and use `keras_condnets`. An error that the user can fix ends the command with no traceback."""
    if "tensorflow" not in sys.modules:
        _tune_tensorflow(trains)
    try:
        mistake = _import_quietly()
        try:
            warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
            yield
        except (mistake, OSError) as error:
            _stop(f"Error: {error}")
    except MemoryError as error:
        _stop(f"Error: Out of memory. {error}".rstrip())
    except KeyboardInterrupt:
        _stop("Interrupted.", 128 + signal.SIGINT)


def _tune_tensorflow(trains: bool) -> None:
    """Settings of the whole process, which a command may make and a library may not."""
    # Otherwise each large feature map comes fresh from the system, and its page faults take a quarter of the time.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**22))  # In effect none. Its own is 64 GB.
    if trains and sysconfig.get_platform() == "linux-x86_64":
        # TensorFlow turns these kernels on only for the newest processors. On others too, they shorten a step.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def _import_quietly() -> type[Exception]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # TensorFlow announces itself from C++ before it reads that setting.
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        from keras_condnets.errors import InputError
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    return InputError


def _stop(message: str, status: int = 1) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(status) from None


def say(text: str = "") -> None:
    """Print a line without wrapping it, so that commands and paths can be copied."""
    console.print(text, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """Print text in the first `text_columns` columns, and numbers in the rest."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, title in enumerate(header):
        table.add_column(title, justify="left" if i < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"
