"""Datasets listed in a CSV file, and CSV files as people save them."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

import pandas as pd

from keras_condnets.data.columns import NEVER_NUMERIC, ROLES, assign_roles, candidates, column_key, with_unit
from keras_condnets.data.images.source import IMAGE_SUFFIXES
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.errors import InputError, naming
from keras_condnets.tasks import TASKS

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
_GENERIC_STEMS = ("metadata", "index", "manifest", "labels", "data", "dataset")
MAX_ROWS = 5_000_000
MAX_BYTES = 2 * 2**30
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_CHUNK = 20_000
_SIGN = "[-+\N{MINUS SIGN}]?"
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"


def spreadsheet_text(value: object) -> str:
    """`value` as the text of a CSV cell that a spreadsheet will not run as a formula.

    >>> spreadsheet_text("=1+1"), spreadsheet_text("-3.5")
    ("'=1+1", '-3.5')
    """
    text = str(value)
    risky = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if risky and not re.fullmatch(r"[-+]\d+(\.\d+)?([eE][-+]?\d+)?", text) else text


def _open(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", newline="")


def find_header(path: Path, score: Callable[[list[str]], int]) -> tuple[int, str, list[str]]:
    """The line number, delimiter and column names of the header: the first line whose names `score` highest.

    If no line scores, it is the first one with the most cells.
    """
    with _open(path) as file:
        lines = list(islice(iter(lambda: file.readline(100_000), ""), _LINES_ABOVE_HEADER))
    readings = [
        (number, delimiter, [column_key(cell) for cell in cells])
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    if not any(any(names) for _, _, names in readings):
        raise InputError("The file is empty.")
    return max(readings, key=lambda reading: (score(reading[2]), sum(map(bool, reading[2])), -reading[0]))


def _check_limits(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"It has {size:,} bytes. The limit for a table is {MAX_BYTES:,}.")
    with path.open("rb") as file:
        lines = sum(max(block.count(b"\n"), block.count(b"\r")) for block in iter(lambda: file.read(2**20), b""))
    if lines > MAX_ROWS + _LINES_ABOVE_HEADER:
        raise InputError(f"It has {lines:,} rows. The limit is {MAX_ROWS:,}.")


def read_table(path: Path, score: Callable[[list[str]], int], problems: Problems) -> pd.DataFrame:
    """A CSV file as stripped text, indexed by the row numbers that a spreadsheet shows. See `find_header` on `score`.

    Titles above the header, empty rows, repeats of the header and unnamed columns are left out.
    """
    _check_limits(path)
    header_line, delimiter, names = find_header(path, score)
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise InputError(f"The header on row {header_line} has more than one column {', '.join(sorted(twice))}.")

    def records(file: TextIO) -> Iterator[tuple[int, list[str]]]:
        number = header_line
        try:
            lines = islice(file, header_line, None)
            for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
                number += 1
                if len(cells) != len(names):
                    if "".join(cells[len(names) :]).strip():
                        kind = f"More cells than the header's {len(names)} (quote any cell that holds {delimiter!r})"
                        problems.add(kind, delimiter.join(cells)[:200], number)
                        continue
                    cells = (cells + [""] * len(names))[: len(names)]
                yield number, cells
        except csv.Error as error:
            raise InputError(f"Row {number + 1} has a quotation mark out of place: {error}.") from error

    chunks = []
    with _open(path) as file:
        stream = records(file)
        while chunk := dict(islice(stream, _CHUNK)):
            chunks.append(pd.DataFrame(list(chunk.values()), index=list(chunk), columns=names, dtype=str))
    whole = pd.concat(chunks) if chunks else pd.DataFrame(columns=names, dtype=str)
    table = pd.DataFrame({name: whole[name].str.strip() for name in names if name}, index=whole.index)
    table = table[(table != "").any(axis=1)]
    repeats = table
    for name in table:
        repeats = repeats[repeats[name].str.lower().str.replace("[ _-]+", "_", regex=True) == name]
    table = table.drop(repeats.index)
    numeric = (name for name in table if name not in NEVER_NUMERIC)
    return table.assign(**{name: _with_decimal_points(table[name], delimiter) for name in numeric})


def _with_decimal_points(column: pd.Series, delimiter: str) -> pd.Series:
    """A column of numbers written as 0,5 or 1.234,5 or 1,234.5, in plain form. Any other column is left as it is."""
    odd = column[column.str.contains(f"[0-9][,{_SPACES}][0-9]|^,[0-9]")]
    # In 1,234 the comma may group thousands. Only in a file with semicolons is it taken as a decimal comma.
    if odd.empty or (delimiter != ";" and odd.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all()):
        return column
    for point, grouping in ((",", f"[.{_SPACES}]"), (".", f"[,{_SPACES}]")):
        digits = rf"(?:\d*|\d{{1,3}}(?:{grouping}\d{{3}})+)"
        if odd.str.fullmatch(rf"{_SIGN}{digits}(?:[{point}]\d+)?(?:[eE][-+]?\d+)?").all():
            return column.mask(
                column.index.isin(odd.index), odd.str.replace(grouping, "", regex=True).str.replace(",", ".")
            )
    return column


def _roles_among(names: list[str], options: DataOptions) -> set[str]:
    chosen = {role for role, name in options.columns.items() if name and column_key(name) in names}
    return chosen | {role for role in ROLES if candidates(role, names)}


def _header_score(options: DataOptions) -> Callable[[list[str]], int]:
    # Cells such as "images" or "city" occur in the data too, but rarely as many as in the header.
    return lambda names: len(_roles_among(names, options))


def is_manifest(path: Path, options: DataOptions) -> bool:
    """Whether a table that lies in a dataset's folder has columns for images and their targets."""
    with naming(path):
        roles = _roles_among(find_header(path, _header_score(options))[2], options) if path.stat().st_size else set()
    return "image" in roles and not roles.isdisjoint(task.target for task in TASKS.values())


def list_manifest(path: Path, options: DataOptions) -> Listing:
    """Read a manifest, and copy the columns that have a role to that role's name."""
    problems = Problems(str(path), "row")
    with naming(path):
        table = read_table(path, _header_score(options), problems)
        roles = assign_roles(list(table), options.columns)
        if "image" not in roles:
            found = ", ".join(table.columns[:20])
            raise InputError(f"Expected a column `image`. Received: {found}. Name yours with --column image=NAME.")
        if table.empty:
            problems.check()
            raise InputError("There are no rows under the header.")
    if "label" not in options.columns and "label" in roles:
        if roles.keys() & {"mask", "points"}:
            if roles["label"] != "label" and options.task != "classification":
                del roles["label"]  # A `category` beside masks is ordinary metadata.
        elif table[roles["label"]].head(100).str.lower().str.endswith((*IMAGE_SUFFIXES, ".geojson")).mean() > 0.5:
            roles["mask"] = roles.pop("label")  # Medical imaging calls its masks labels.
    filled = {role: with_unit(column, table[column]) for role, column in roles.items()}
    table = table.drop(columns=[column for column in table if column in ROLES]).assign(**filled)
    folder = path.absolute().parent
    return Listing(folder.name if path.stem.lower() in _GENERIC_STEMS else path.stem, table, problems, folder)
