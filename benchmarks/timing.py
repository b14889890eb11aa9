"""Time several functions side by side, so that their ratios hold on a machine whose speed drifts."""

import statistics
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

Rows = Iterator[list[object]]
"""A header, and then the rows of a table."""


def milliseconds[Name: Hashable](
    runs: Mapping[Name, Callable[[], object]], rounds: int = 7, turn: float = 0.05
) -> dict[Name, float]:
    """The median time of one call of each function, which must return only when its work is done.

    The functions take turns for `rounds` rounds, after two calls each that pay for tracing and compiling. A turn
    repeats its function for at least `turn` seconds.
    """
    for run in runs.values():
        run()
        run()
    times: dict[Name, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            now = time.perf_counter()
            end = now + turn
            while now <= end:
                start = now
                run()
                now = time.perf_counter()
                times[name].append(now - start)
    return {name: 1e3 * statistics.median(samples) for name, samples in times.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("|", " | ".join(header), "|")
    print("|" + " --- |" * len(header))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def print_tables(tables: Sequence[Callable[..., Rows]], *arguments: object) -> None:
    """Print those that the command line names, or else all of them."""
    named = {table.__name__: table for table in tables}
    if set(sys.argv[1:]) - set(named):
        sys.exit(f"The tables are: {', '.join(named)}.")
    for name in sys.argv[1:] or named:
        rows = named[name](*arguments)
        print_table(next(rows), rows)
