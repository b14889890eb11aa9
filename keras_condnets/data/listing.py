"""The form in which every source hands over its examples, and the checks that need no file to be opened."""

import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from rich.console import Console
from rich.progress import track

from keras_condnets.data.columns import (
    MISSING,
    SPLITS,
    as_domains,
    find_column,
    numbers,
    one_spelling,
    per_value,
    text_key,
)
from keras_condnets.data.images.geo import parse_pixel_size
from keras_condnets.data.images.part import Part, PartImage
from keras_condnets.data.images.stored import ArrayImage, StoredImage
from keras_condnets.data.options import DataOptions
from keras_condnets.errors import InputError, unknown
from keras_condnets.types import Array

if TYPE_CHECKING:
    from keras_condnets.data.targets.annotations import Annotations

WINDOW = "image_window"
"""The column that says which window of its image a row is, if any row is one."""
_SHOWN = 10
_BATCH = 16
_exists = os.path.exists  # `Path.exists` is several times slower, and raises on a name that no file could have.


class DataWarning(UserWarning):
    """Something in a dataset is left out, or is read in a way that the user may not expect."""


class Findings:
    """Findings by kind. All are counted, and the first few of each kind get a message, so a million cost little.

    Args:
        source: The manifest, folder or archive that the user named.
        unit: What its examples are called in messages ("row"), or "" if their file names say it all.
    """

    def __init__(self, source: str, unit: str = "") -> None:
        self.source, self._unit = source, unit
        self.aliases: dict[int, int] = {}
        """For each row that is a window, the row of its image."""
        self._counts: Counter[str] = Counter()
        self._lines: defaultdict[str, list[str]] = defaultdict(list)

    def place(self, row: int) -> str:
        return f"{self._unit} {self.aliases.get(row, row)}" if self._unit else ""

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

    def paragraphs(self) -> Iterator[str]:
        """One for each kind."""
        for kind, lines in self._lines.items():
            more = self._counts[kind] - len(lines)
            yield "\n  ".join([f"{kind}:", *dict.fromkeys(lines), *[f"and {more:,} more"] * bool(more)])


class Problems(Findings):
    """What stops a dataset from being used. Its `notes` do not, and become warnings."""

    def __init__(self, source: str, unit: str = "", *, skip_unusable: bool = False) -> None:
        super().__init__(source, unit)
        self.notes, self.skip_unusable = Findings(source), skip_unusable

    def add_unusable(self, kind: str, cases: Collection[Any], advice: str = "mend them") -> None:
        """Note what could be left out. That is a problem unless the user has agreed to it."""
        if self.skip_unusable:
            self.notes.add_all(f"{kind}, and are left out", cases, str)
        else:
            self.add_all(f"{kind} ({advice}, or leave them out with --set data.skip_unusable=true)", cases, str)

    def check(self) -> None:
        """Raise one `InputError` that lists the problems, if there are any."""
        if total := self._counts.total():
            self.warn()  # What is left out may be the cause.
            heading = f"{self.source} has {total:,} problem{'s' if total > 1 else ''}."
            raise InputError("\n\n".join([heading, *self.paragraphs()]))

    def warn(self) -> None:
        for paragraph in self.notes.paragraphs():
            warnings.warn(paragraph, DataWarning, stacklevel=4)


@dataclass(frozen=True)
class OnDemand:
    """Stands for a stack of arrays, each of which is made only when it is asked for."""

    make: Callable[[int], Array | ArrayImage]

    def __getitem__(self, row: int) -> Array | ArrayImage:
        return self.make(int(row))


@dataclass(frozen=True)
class Listing:
    """Examples that have been found but not yet checked. A reader for a new layout only has to return one of these.

    Attributes:
        name: What reports call the dataset.
        table: Text cells, in columns named by role (`image`, `label`, `domain`, ...) or as the user likes. Its index
            holds the numbers by which messages name the rows.
        problems: What is wrong so far.
        root: The folder that paths in the table start from.
        arrays: For a role whose content is in no file (`image`, `mask`, `fov`), that content by row number. The
            role's column then holds a different name for each row.
        implied: Options that the layout states, such as the names of its classes. The user's own come first.
        parsed: The annotation files that have been read and are kept.
        parts: By row number, the rows that are a window of their image.
        annotations: What reads its annotation files, once the task is known.
    """

    name: str
    table: pd.DataFrame
    problems: Problems
    root: Path = Path()
    arrays: Mapping[str, Sequence[Array | ArrayImage] | Array | OnDemand] = field(default_factory=dict)
    implied: Mapping[str, Any] = field(default_factory=dict)
    parsed: dict[Path, Any] = field(default_factory=dict)
    parts: Mapping[int, Part] = field(default_factory=dict)
    annotations: Annotations | None = None

    def part_at(self, position: int) -> Part | None:
        return self.parts.get(self.table.index[position]) if self.parts else None

    def part(self, position: int, image: StoredImage) -> StoredImage:
        """What an example is of its image: a window, or all of it."""
        return PartImage(image, part.window, part.memo) if (part := self.part_at(position)) else image

    def path(self, written: str) -> Path:
        """The file that a cell names. Windows and macOS spell paths in ways that other systems do not find."""
        path = self.root / written.replace("\\", "/")
        spellings = (self.root / normalize(form, written.replace("\\", "/")) for form in ("NFC", "NFD"))
        return path if written.isascii() else next(filter(_exists, chain([path], spellings)), path)

    def first_alike(self, *roles: str) -> Array:
        """For each row, the position of the first that names the same files in `roles`, so that they are read once."""
        columns = [role for role in (*roles, WINDOW) if role in self.table]
        codes = self.table.groupby(columns, sort=False).ngroup().to_numpy()
        return np.asarray(np.unique(codes, return_index=True)[1][codes])

    def existing(self, role: str, positions: Array) -> Array:
        """Those of `positions` whose file exists. The others become problems, far faster than by trying to read."""
        if role in self.arrays:
            return positions
        names, root = self.table[role].iloc[positions], f"{self.root}/"
        there = np.array(
            [bool(name) and (_exists(root + name) or self._respelt(name)) for name in names.tolist()], bool
        )
        kind = f"Missing {role} files (paths start from {self.root})"
        self.problems.add_rows(kind, names.index[~there], lambda row: names[row] or "The cell is empty.")
        return np.asarray(positions[there])

    def _respelt(self, name: str) -> bool:
        plain = name.isascii() and "\\" not in name and not name.startswith("/")
        return not plain and _exists(self.path(name))

    def read_each[T](self, role: str, read: Callable[[int], T], chosen: Array) -> Iterator[tuple[int, T]]:
        """`read` each chosen position on all cores. An `InputError` becomes a problem of its row instead."""
        positions = chosen.tolist()

        def attempt(position: int) -> T | InputError:
            try:
                return read(position)
            except InputError as error:
                # The bare message: a traceback would keep the pixels alive.
                return InputError(str(error).removeprefix(f"{self.root}/"))

        def batch(start: int) -> list[T | InputError]:
            return [attempt(position) for position in positions[start : start + _BATCH]]

        starts = range(0, len(positions), _BATCH)
        pool = ThreadPoolExecutor(1 if role in self.arrays else min(8, os.cpu_count() or 1))
        try:
            batches = pool.map(batch, starts)
            if sys.stderr.isatty() and role not in self.arrays:
                title = f"Checking {role} files"
                batches = iter(track(batches, title, len(starts), console=Console(stderr=True), transient=True))
            for position, result in zip(positions, chain.from_iterable(batches), strict=True):
                if isinstance(result, InputError):
                    self.problems.add(f"Unusable {role} files", str(result), self.table.index[position])
                else:
                    yield position, result
        finally:
            pool.shutdown(cancel_futures=True)  # So that Ctrl-C does not wait for the rest.


def target_role(listing: Listing, target: str) -> str:
    """The column that holds the targets of a task whose `Task.target` is `target`. Objects can come from masks."""
    return next((role for role in (target, "instances", "mask", "points") if role in listing.table), target)


def with_roles(table: pd.DataFrame, options: DataOptions) -> pd.DataFrame:
    """A table whose roles are filled already, with the columns that the user chose in their place."""
    chosen = {role: find_column(name, table.columns) for role, name in options.columns.items() if name}
    return table.assign(**{role: table[column] for role, column in chosen.items()})


def tidy(listing: Listing, options: DataOptions) -> Listing:
    """Keep the rows that `options` asks for, with `domain`, `split`, `group` and the numeric roles in standard form."""
    if options.appearance and not options.appearance.is_preprocessing:
        # Under the same name, a report would count the changed images as a domain that the model has seen.
        listing = replace(listing, name=f"{listing.name} ({options.appearance.kind})")
    table, problems = listing.table, listing.problems
    problems.skip_unusable = options.skip_unusable
    table = table.drop(columns=[role for role, name in options.columns.items() if not name and role in table])
    if "image" not in table:
        raise InputError("The role `image` cannot be left unfilled.")
    table = table.rename(columns={name: f"given_{name}" for name in ("name", "height", "width")})
    table = table.assign(**{role: "" for role in ("domain", "split", "group", "pixel_size") if role not in table})
    table["split"] = per_value(table["split"], lambda text: SPLITS.get(text_key(text), text))
    table["domain"] = as_domains(table["domain"]) if (table["domain"] != "").any() else listing.name
    table = _chosen_rows(table, options)

    invalid = table["split"][~table["split"].isin(SPLITS)]
    kind = "Unknown splits (use train, validation or test, or ignore the column with --column split=)"
    problems.add_rows(kind, invalid.index, lambda row: repr(invalid[row]))
    if options.group_pattern:
        table["group"] = _groups_in_names(table["image"], re.compile(options.group_pattern), problems)
    for role in {"group", "source_image"} & set(table):
        table[role] = one_spelling(table[role].mask(table[role].str.lower().isin(MISSING), ""))
    table["pixel_size"] = options.pixel_size or _pixel_sizes(table["pixel_size"], problems)
    for role, bound in (("latitude", 90), ("longitude", 360)):
        if role in table:
            table[role] = _degrees(table[role], bound, problems)
    return replace(listing, table=table)


def _chosen_rows(table: pd.DataFrame, options: DataOptions) -> pd.DataFrame:
    keep = np.ones(len(table), bool)
    for name, values in options.where.items():
        column = table[find_column(name, table.columns)]
        keys = per_value(column, text_key)
        wanted = [SPLITS.get(key, key) if column.name == "split" else key for key in map(text_key, values)]
        if (keys == "").all():
            raise InputError(f"`where` cannot choose by {name}, which is empty in every row.")
        for value, key in zip(values, wanted, strict=True):
            if not (keys == key).any():
                raise unknown(name, value, column.unique()[:1000])
        keep &= keys.isin(wanted).to_numpy()
    if not keep.any():
        raise InputError(f"No row meets all of the conditions in `where`: {options.where}.")
    return table[keep].groupby("split").head(options.limit or len(table)).copy()


def _groups_in_names(names: pd.Series, pattern: re.Pattern[str], problems: Problems) -> pd.Series:
    groups = per_value(names, lambda name: (found := pattern.search(name)) and found[min(1, pattern.groups)])
    problems.add_rows(f"Names that do not match {pattern.pattern}", names.index[groups.isna()], names.get)
    return groups.fillna("").astype(str)


def _pixel_sizes(column: pd.Series, problems: Problems) -> pd.Series:
    def metres(text: str) -> float:
        with suppress(InputError):
            return parse_pixel_size(text)
        return np.nan

    sizes = per_value(column, metres)
    wrong = column.index[sizes.isna() & ~column.str.lower().isin(MISSING)]
    problems.add_rows("Unknown pixel sizes (write 0.3, 30cm, 0.5um or 40x)", wrong, lambda row: repr(column[row]))
    return sizes


def _degrees(column: pd.Series, bound: int, problems: Problems) -> Array:
    values, wrong = numbers(column)
    kind = f"Not a {column.name} in decimal degrees (or ignore the column with --column {column.name}=)"
    problems.add_rows(kind, column.index[wrong | (np.abs(values) > bound)], lambda row: repr(column[row]))
    return values
