"""Targets in the `label` column: one class name for each image, or the values that a task makes of its cell."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from keras_condnets.data.columns import column_key, numbers, one_spelling, per_value, text_key
from keras_condnets.data.dataset import Images, Targets, digest
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.layers.metadata import MOST_NUMBERED_CATEGORIES
from keras_condnets.tasks import TASKS
from keras_condnets.tasks.values import SEPARATORS, Values


def _label_key(label: str) -> str:
    # "3.0" is what a table library makes of 3. Single letters keep their case: "a" and "A" can be two classes.
    return label if len(label) == 1 else re.sub(r"^(\d+)[.,]0+$", r"\1", text_key(label)).removesuffix(".")


def in_class_order(names: Iterable[str]) -> tuple[str, ...]:
    """Numbered classes by number, then the others by name."""
    return tuple(sorted(names, key=lambda name: (int(name) if name.isdecimal() else np.inf, text_key(name), name)))


def class_indices(names: Iterable[str], class_names: Sequence[str]) -> dict[str, int]:
    """The position in `class_names` of each of `names` that is there: by its exact spelling, or else a near one."""
    exact = {name: index for index, name in enumerate(class_names)}
    near = {_label_key(name): index for name, index in exact.items()}
    return {name: index for name in names if (index := exact.get(name, near.get(_label_key(name)))) is not None}


def _are_measurements(labels: pd.Series) -> bool:
    """Whether labels are numbers that hardly repeat, or many fractions. Grades such as 0.5 and 1 are classes."""
    values, wrong = numbers(pd.Series(labels.unique(), dtype=str))
    values = values[~np.isnan(values)]
    many, hardly_repeat = len(values) > MOST_NUMBERED_CATEGORIES, len(values) > max(2, len(labels) / 2)
    return bool(wrong.sum() <= len(values) / 4 and (many + hardly_repeat + bool((values % 1).any())) >= 2)


def read_labels(listing: Listing, images: Images, options: DataOptions, class_names: Sequence[str] | None) -> Targets:
    """Turn the `label` column into indices: into `class_names` if given, else into the sorted names that it holds."""
    written, problems = listing.table["label"], listing.problems
    names = tuple(class_names or options.classes or ())
    if not names:
        names = in_class_order(set(one_spelling(written, _label_key).unique()) - {""})
        if _are_measurements(written):
            kind = (
                "Labels that look like measurements (set `task` to regression, or bin them, or list them in `classes`)"
            )
            problems.add(kind, f"{len(names):,} different numbers for {len(written):,} images, such as {names[0]}.")
        if len(names) == 1:
            problems.add("Too few classes", f"Every image has the label {names[0]!r}.")
    indices = class_indices(written.unique(), names)
    if not indices and options.classes:  # Numbered labels, whose names the user has given in order.
        positions = class_indices(options.classes, names)
        numbered = class_indices(written.unique(), [str(i) for i in range(len(options.classes))])
        named = {label: options.classes[i] for label, i in numbered.items()}
        indices = {label: positions[name] for label, name in named.items() if name in positions}
    labels = per_value(written, lambda label: indices.get(label, -1)).to_numpy(np.int64)

    files = listing.table["image"]
    problems.add_rows("Images without a label", written.index[written == ""], files.get)
    known = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    unknown = written.index[(labels < 0) & (written != "")]
    problems.add_rows(f"Unknown labels (the classes are {known})", unknown, lambda r: f"{written[r]!r} ({files[r]})")
    return Targets(lambda position: int(labels[position]), names, labels, labels)


def _own_order(options: DataOptions, class_names: Sequence[str] | None) -> tuple[str, ...]:
    """The classes as the data lists its values. A model may have the same ones in another order."""
    is_same = set(class_names or ()) == set(options.classes or ())
    return tuple((None if is_same else class_names) or options.classes or ())


def with_joined_columns(listing: Listing, options: DataOptions, class_names: Sequence[str] | None) -> Listing:
    """Where a task's values stand in a column for each class, the listing with them joined into `label`."""
    task, keys = TASKS.get(str(options.task)), [column_key(name) for name in _own_order(options, class_names)]
    if not (task and issubclass(task, Values) and keys) or "label" in options.columns or set(keys) - set(listing.table):
        return listing
    rows = np.column_stack([numbers(listing.table[key])[0] for key in keys])
    blank = listing.table.index[np.isnan(rows).any(axis=1)]
    listing.problems.add_rows(
        "Not a number for each class", blank, lambda row: str(listing.table.loc[row, keys].tolist())
    )
    listing.problems.check()
    return replace(listing, table=listing.table.assign(label=[SEPARATORS[0].join(task.cell_of(row)) for row in rows]))


def read_values(listing: Listing, images: Images, options: DataOptions, class_names: Sequence[str] | None) -> Targets:
    """Have the task that `options` names parse each distinct cell of the `label` column."""
    task, written = cast(type[Values], TASKS[str(options.task)]), listing.table["label"]
    codes, texts = pd.factorize(written)
    cells = list(map(task.split, texts.tolist()))
    if not (names := _own_order(options, class_names)):
        names = tuple(one_spelling(pd.Series(in_class_order(task.names_in(cells)), dtype=str), _label_key).unique())
    if not names:
        listing.problems.add("Too few classes", "No image has a label.")
    indices = class_indices({part for cell in cells for part in cell}, names)
    indices = indices or {str(i): i for i in range(len(names))}  # Numbered labels, whose names are given in order.
    values, faults = np.zeros((len(cells), len(names))), {}
    for code, cell in enumerate(cells):
        try:
            values[code] = task.parse(cell, [indices.get(part) for part in cell], len(names))
        except ValueError as error:
            faults[texts[code]] = f"{texts[code]!r}: {error}"
    wrong = written.index[written.isin(faults)]
    listing.problems.add_rows(f"Labels that do not fit {task.name}", wrong, lambda row: faults[written[row]])
    if class_names:
        values, names = values[:, list(map(names.index, class_names))], tuple(class_names)
    digests = np.array([digest(row) for row in values], np.uint64)
    return Targets(lambda position: values[codes[position]].copy(), names, digests[codes])
