"""The roles that a table's columns can play, the names people give them, and how their text is understood."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_condnets.errors import InputError, unknown
from keras_condnets.layers.metadata import MOST_NUMBERED_CATEGORIES
from keras_condnets.types import Array

_SYNONYMS = {
    "image": "images path file filename filepath image_path image_file image_name img img_path",
    "label": "labels class class_name category",
    "mask": "masks mask_path mask_file segmentation",
    "points": "points_path points_file",
    "instances": "instance_mask instance_masks",
    "fov": "fov_mask field_of_view",
    "domain": "site hospital centre center institution city scanner camera study",
    "split": "partition subset",
    # From the widest unit to the narrowest. Keeping the widest whole keeps the others whole, so the first one wins.
    "group": "group_id patient patient_id subject subject_id participant case_id barcode lesion_id slide slide_id",
    "source_image": "source_tile parent_image",
    "pixel_size": "metres_per_pixel meters_per_pixel gsd mpp microns_per_pixel",
    "latitude": "lat",
    "longitude": "lon lng long",
}
ROLES = {role: (role, *synonyms.split()) for role, synonyms in _SYNONYMS.items()}
SPLITS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
    "": "",
}
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
UNKNOWN_DOMAIN = "unknown"
NEVER_NUMERIC = {*ROLES["domain"], *ROLES["group"], *ROLES["label"], "id"}
_ALWAYS_NUMERIC = {*ROLES["latitude"], *ROLES["longitude"]}


def text_key(text: str) -> str:
    """What two spellings of one name share, whatever their case, spacing and way of writing accents."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def column_key(name: str) -> str:
    """A column's name as tables hold it: "Patient ID" is `patient_id`."""
    return re.sub(r"[ _-]+", "_", text_key(name))


def find_column(name: str, columns: Iterable[str]) -> str:
    """The one of `columns` that the user means by `name`."""
    squeezed = {column.replace("_", ""): column for column in columns}
    if (found := squeezed.get(column_key(name).replace("_", ""))) is None:
        raise unknown("column", name, squeezed.values())
    return found


def candidates(role: str, columns: Iterable[str]) -> list[str]:
    """The columns whose names suggest `role`, best first."""
    squeezed = {column.replace("_", ""): column for column in columns}
    return [squeezed[key] for name in ROLES[role] if (key := name.replace("_", "")) in squeezed]


def assign_roles(columns: list[str], chosen: Mapping[str, str]) -> dict[str, str]:
    """The column for each role that has one: the user's choice, the role's own name, or its only synonym."""
    roles: dict[str, str] = {}
    errors = []
    for role, name in chosen.items():
        try:
            roles |= {role: find_column(name, columns)} if name else {}
        except InputError as error:
            errors.append(f"For {role}: {error}")
    free = [column for column in columns if column not in roles.values()]
    for role in (role for role in ROLES if role not in chosen):
        found = candidates(role, free)
        if found and (len(found) == 1 or found[0] == role or role in ("group", "source_image")):
            roles[role] = found[0]
        elif found and role != "domain":  # Domains are optional. `split` asks for the column if it needs one.
            errors.append(f"Each of {', '.join(found)} could be the {role}. Choose with --column {role}={found[0]}.")
    if errors:
        raise InputError("\n".join(errors))
    return roles


def with_unit(name: str, column: pd.Series) -> pd.Series:
    """The column, with the unit that its name gives its bare numbers."""
    return column.str.replace(r"(\d)$", r"\1um", regex=True) if name in ("mpp", "microns_per_pixel") else column


def per_value(column: pd.Series, convert: Callable[[str], Any]) -> pd.Series:
    """`convert` of every cell, computed once for each distinct value."""
    codes, values = pd.factorize(column)
    return pd.Series([convert(value) for value in values.tolist()]).take(codes).set_axis(column.index)


def one_spelling(column: pd.Series, key: Callable[[str], str] = text_key) -> pd.Series:
    """The column with values that share a `key` replaced by their most frequent spelling."""
    usual: dict[str, str] = {}
    spellings = column.value_counts().index.tolist()
    chosen = {text: usual.setdefault(key(text), text) for text in spellings}
    return column if len(usual) == len(spellings) else per_value(column, chosen.__getitem__)


def as_domains(column: pd.Series) -> pd.Series:
    """The column as names of domains, with one spelling for each and a name for the empty cells."""
    return one_spelling(column).replace("", UNKNOWN_DOMAIN)


def numbers(column: pd.Series) -> tuple[Array, Array]:
    """The column as float64 with NaN for what is not a finite number, and which of those cells are not just blank."""
    signed = column.str.replace("\N{MINUS SIGN}", "-")
    values = pd.to_numeric(signed, errors="coerce").to_numpy(np.float64, na_value=np.nan, copy=True)
    wrong = ~np.isfinite(values)
    values[wrong] = np.nan
    wrong[wrong] = ~column[wrong].str.lower().isin(MISSING).to_numpy()
    return values, wrong


def as_metadata(name: str, column: pd.Series) -> Array:
    """float64 with NaN if the column holds quantities. Otherwise an object array of categories, with None."""
    if column.dtype.kind in "fiu":
        return np.asarray(column, np.float64)
    if name not in NEVER_NUMERIC and not name.endswith("_id"):
        values, wrong = numbers(column)
        if (unclear := column[wrong & column.str.fullmatch(r"-?\d{1,3},\d{3}")]).size:
            raise InputError(f"In column {name!r}, the comma of {unclear.iloc[0]!r} is unclear. Write 1234 or 1.234.")
        known = values[~np.isnan(values)]
        many = len(np.unique(known)) > MOST_NUMBERED_CATEGORIES and not column.str.match(r"0\d").any()
        if (many or (known % 1).any() or name in _ALWAYS_NUMERIC) and wrong.sum() <= len(known) / 4:
            if wrong.any():
                odd = ", ".join(map(repr, column[wrong].unique()[:5]))
                raise InputError(f"Column {name!r} holds numbers, but also {odd}. Correct those cells or empty them.")
            return values
    missing = column == (UNKNOWN_DOMAIN if name == "domain" else "")
    return np.where(missing, np.array(None), one_spelling(column).to_numpy(object))
