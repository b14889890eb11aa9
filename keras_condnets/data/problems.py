"""Collecting everything that is wrong with a dataset, to report it in one go."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from keras_condnets.errors import InputError

_SHOWN = 10


class Problems:
    """Problems by kind. All are counted, and the first few of each kind are worded, so a million cost little.

    Args:
        source: The manifest, folder or archive that the user named.
        unit: What its examples are called in messages ("row"), or "" if their file names say it all.
    """

    def __init__(self, source: str, unit: str = "") -> None:
        self.source, self._unit = source, unit
        self._counts: Counter[str] = Counter()
        self._lines: defaultdict[str, list[str]] = defaultdict(list)

    def place(self, row: int) -> str:
        return f"{self._unit} {row}" if self._unit else ""

    def add(self, kind: str, message: str, row: int | None = None) -> None:
        """Note one problem. `kind` is the heading it is listed under, and says how to fix it if that is not plain."""
        self._counts[kind] += 1
        if len(self._lines[kind]) < _SHOWN:
            self._lines[kind].append(self._in_row(message, row))

    def add_all(self, kind: str, cases: Collection[Any], describe: Callable[[Any], str]) -> None:
        """Note a problem for each of `cases`."""
        for case in islice(cases, _SHOWN):
            self.add(kind, describe(case))
        self._counts[kind] += max(0, len(cases) - _SHOWN)

    def add_rows(self, kind: str, rows: Collection[int], describe: Callable[[int], str]) -> None:
        """Note a problem in each of `rows`."""
        self.add_all(kind, rows, lambda row: self._in_row(describe(row), row))

    def _in_row(self, message: str, row: int | None) -> str:
        return f"{self.place(row)}: {message}" if self._unit and row is not None else message

    def check(self) -> None:
        """Raise one `InputError` that lists what was noted, if anything was."""
        if not (total := self._counts.total()):
            return
        report = [f"{self.source} has {total:,} problem{'s' if total > 1 else ''}."]
        for kind, lines in self._lines.items():
            report += ["", f"{kind}:", *(f"  {line}" for line in lines)]
            if more := self._counts[kind] - len(lines):
                report.append(f"  and {more:,} more")
        raise InputError("\n".join(report))
