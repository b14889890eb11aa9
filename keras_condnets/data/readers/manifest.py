"""Datasets listed in a table, and tables as people save them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

import pandas as pd

from keras_condnets.data.columns import (
    NEVER_NUMERIC,
    ROLES,
    assign_roles,
    candidates,
    column_key,
    find_column,
    with_unit,
)
from keras_condnets.data.files import suffix_of
from keras_condnets.data.images.source import IMAGE_SUFFIXES
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.spreadsheet import Rows, open_sheets
from keras_condnets.data.targets.annotations import ANNOTATION_SUFFIXES
from keras_condnets.errors import InputError, naming
from keras_condnets.tasks import TASKS

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_GENERIC_STEMS = ("metadata", "index", "manifest", "labels", "data", "dataset")
MAX_ROWS = 5_000_000
MAX_BYTES = 2 * 2**30
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_FIELD = re.compile(r"\{([^{}:]+)(?::0(\d\d?)d?)?\}")
_TARGET_SUFFIXES = (*IMAGE_SUFFIXES, *ANNOTATION_SUFFIXES)
_CHUNK = 20_000
_SIGN = "[-+\N{MINUS SIGN}]?"
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
type _Score = Callable[[list[str]], int]
type _Header = tuple[int, str, list[str]]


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


def _best(readings: list[_Header], score: _Score) -> _Header:
    if not any(any(names) for _, _, names in readings):
        raise InputError("The file is empty.")
    return max(readings, key=lambda reading: (score(reading[2]), sum(map(bool, reading[2])), -reading[0]))


@contextmanager
def _open_sheet(path: Path, score: _Score) -> Iterator[tuple[_Header, Rows]]:
    """The header and the rows of the sheet whose header scores highest."""
    with open_sheets(path, _LINES_ABOVE_HEADER) as sheets:
        readings = {
            title: [(number, "", [*map(column_key, cells)]) for number, cells in enumerate(start, 1)]
            for title, (start, _) in sheets.items()
        }
        header = _best([reading for each in readings.values() for reading in each], score)
        fitting = [title for title, each in readings.items() if header in each]
        rivals = [title for title, each in readings.items() if any(score(x[2]) == score(header[2]) > 1 for x in each)]
        if len(rivals) > 1:
            raise InputError(f"Each of the sheets {rivals} could be the table. Join them, or hide all but one.")
        yield header, sheets[fitting[0]][1]


def find_header(path: Path, score: _Score) -> _Header:
    """The line number, delimiter and column names of the header: the first line whose names `score` highest.

    If no line scores, it is the first one with the most cells.
    """
    if suffix_of(path) == ".xlsx":
        with _open_sheet(path, score) as (header, _):
            return header
    with _open(path) as file:
        lines = list(islice(iter(lambda: file.readline(100_000), ""), _LINES_ABOVE_HEADER))
    readings = [
        (number, delimiter, [column_key(cell) for cell in cells])
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    return _best(readings, score)


def _check_limits(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"It has {size:,} bytes. The limit for a table is {MAX_BYTES:,}.")
    with path.open("rb") as file:
        lines = sum(max(block.count(b"\n"), block.count(b"\r")) for block in iter(lambda: file.read(2**20), b""))
    if lines > MAX_ROWS + _LINES_ABOVE_HEADER:
        raise InputError(f"It has {lines:,} rows. The limit is {MAX_ROWS:,}.")


def read_table(path: Path, score: _Score, problems: Problems) -> pd.DataFrame:
    """A CSV or Excel file as stripped text, indexed by the row numbers that a spreadsheet shows.

    Titles above the header, empty rows, repeats of the header and unnamed columns are left out. See `find_header` on
    `score`.
    """
    if suffix_of(path) == ".xlsx":
        with _open_sheet(path, score) as (header, rows):
            return _table(header, (cells[: len(header[2])] for cells in islice(rows(), header[0], None)), problems)
    _check_limits(path)
    header = find_header(path, score)
    with _open(path) as file:
        lines = islice(file, header[0], None)
        return _table(header, csv.reader(lines, delimiter=header[1], skipinitialspace=True, strict=True), problems)


def _table(header: _Header, rows: Iterable[list[str]], problems: Problems) -> pd.DataFrame:
    header_line, delimiter, names = header
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise InputError(f"The header on row {header_line} has more than one column {', '.join(sorted(twice))}.")

    def records() -> Iterator[tuple[int, list[str]]]:
        number = header_line
        try:
            for cells in rows:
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

    chunks, stream = [], records()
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


def is_template(name: str) -> bool:
    """Whether it builds a cell from other columns, or names one annotation file for all rows."""
    return bool(_FIELD.search(name)) or suffix_of(name) in ANNOTATION_SUFFIXES


def _filled(template: str, table: pd.DataFrame) -> pd.Series:
    """Where a column that it needs is empty, so is the result. `{uid:04d}` pads with zeros."""
    pieces = _FIELD.split(template)
    result, lacking = pd.Series(pieces[0], table.index, str), False
    for name, width, text in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        column = table[find_column(name, table.columns)]
        if column.str.fullmatch(r"(\d+\.0)?").all():  # What a table library makes of whole numbers beside gaps.
            column = column.str.removesuffix(".0")
        result, lacking = result + column.str.zfill(int(width or 0)) + text, lacking | (column == "")
    return result.mask(pd.Series(lacking, table.index), "")


def _roles_among(names: list[str], options: DataOptions) -> set[str]:
    needs = {
        role: [field for field, _ in _FIELD.findall(name)] if is_template(name) else [name]
        for role, name in options.columns.items()
        if name
    }
    chosen = {role for role, columns in needs.items() if all(column_key(name) in names for name in columns)}
    return chosen | {role for role in ROLES if candidates(role, names)}


def header_score(options: DataOptions) -> _Score:
    # Cells such as "images" or "city" occur in the data too, but rarely as many as in the header.
    return lambda names: len(_roles_among(names, options))


def is_manifest(path: Path, options: DataOptions) -> bool:
    """Whether a table that lies in a dataset's folder has columns for images and their targets."""
    with naming(path):
        roles = _roles_among(find_header(path, header_score(options))[2], options) if path.stat().st_size else set()
    return "image" in roles and not roles.isdisjoint(task.target for task in TASKS.values())


def list_manifest(path: Path, options: DataOptions) -> Listing:
    """Read a manifest, and copy the columns that have a role to that role's name."""
    problems = Problems(str(path), "row")
    with naming(path):
        table = read_table(path, header_score(options), problems)
        built = {role: _filled(name, table) for role, name in options.columns.items() if is_template(name)}
        table = table.assign(**built)
        roles = assign_roles(list(table), options.columns | {role: role for role in built})
        if "image" not in roles:
            found = ", ".join(table.columns[:20])
            advice = "Name yours with --column image=NAME, or build it, as in --column 'image=images/{NAME}.png'."
            raise InputError(f"Expected a column `image`. Received: {found}. {advice}")
        if table.empty:
            problems.check()
            raise InputError("There are no rows under the header.")
    if "label" not in options.columns and "label" in roles:
        if roles.keys() & {"mask", "points", "instances"}:
            if roles["label"] != "label" and (not options.task or TASKS[options.task].dense):
                del roles["label"]  # A `category` beside masks is ordinary metadata.
        elif table[roles["label"]].head(100).str.lower().str.endswith(_TARGET_SUFFIXES).mean() > 0.5:
            roles["mask"] = roles.pop("label")  # Medical imaging calls its masks labels.
    filled = {role: with_unit(column, table[column]) for role, column in roles.items()}
    table = table.drop(columns=[column for column in table if column in ROLES]).assign(**filled)
    folder = path.absolute().parent
    return Listing(folder.name if path.stem.lower() in _GENERIC_STEMS else path.stem, table, problems, folder)
