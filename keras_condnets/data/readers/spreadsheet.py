"""Excel workbooks, as the text that their cells show."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from keras_condnets.errors import InputError

MAX_UNPACKED = 2 * 2**30
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_MOST_MERGED = 10**7
Rows = Callable[[], Iterator[list[str]]]

warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions, which hold no values.


def _text(cell: Any) -> str:
    if (value := cell.value) is None:
        return ""
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        padded = re.fullmatch("0+", cell.number_format)  # Excel keeps 007 as 7, in the format "000".
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    return str(value)


def _has_merged_cells(path: Path) -> bool:
    from openpyxl.utils.cell import range_boundaries

    with zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_UNPACKED:
            raise InputError(f"Unpacked, it has {size:,} bytes. The limit is {MAX_UNPACKED:,}. Save it as CSV.")
        sheets = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
        spans = [range_boundaries(span.decode()) for sheet in sheets for span in _MERGED.findall(sheet)]
    if sum((right - left + 1) * (bottom - top + 1) for left, top, right, bottom in spans) > _MOST_MERGED:
        raise InputError(f"It merges more than {_MOST_MERGED:,} cells. Unmerge them, or save it as CSV.")
    return any(bottom > top for _, top, _, bottom in spans)


def _rows(sheet: Any) -> Iterator[list[str]]:
    """Cells that are merged down a column, such as a patient beside several images, all get their value."""
    merged = {
        (row, span.min_col): sheet.cell(span.min_row, span.min_col)
        for span in getattr(sheet, "merged_cells", ())
        for row in range(span.min_row, span.max_row + 1)
    }
    if hasattr(sheet, "reset_dimensions"):  # Some programs state a wrong size.
        sheet.reset_dimensions()
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = (merged.get((number, column), cell) for column, cell in enumerate(row, 1)) if merged else row
        yield [*map(_text, cells)]


@contextmanager
def open_sheets(path: Path, lines: int) -> Iterator[dict[str, tuple[list[list[str]], Rows]]]:
    """For each visible sheet, its first `lines` rows, and what gives them all. A formula gives its saved result."""
    from openpyxl import load_workbook

    try:
        # Reading row by row takes less time and memory, but does not tell which cells are merged.
        book = load_workbook(path, read_only=not _has_merged_cells(path), data_only=True, keep_links=False)
    except (zipfile.BadZipFile, KeyError, TypeError) as error:
        raise InputError("Not an Excel workbook, or one with a password. Save it again as .xlsx or CSV.") from error
    with closing(book):
        sheets = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        yield {sheet.title: ([*islice(_rows(sheet), lines)], partial(_rows, sheet)) for sheet in sheets}
