"""Targets for classification: one class name for each image."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from keras_condnets.data.columns import numbers, one_spelling, per_value, text_key
from keras_condnets.data.dataset import Images, Targets
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.layers.metadata import MOST_NUMBERED_CATEGORIES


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
            kind = "Labels that look like measurements (for classes, bin them or list them in `classes`)"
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
