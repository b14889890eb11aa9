"""Datasets listed in a CSV file, with a row for each image."""

from collections.abc import Callable
from pathlib import Path

from keras_condnets.data.columns import ROLES, TARGET_ROLES, assign_roles, candidates, column_key
from keras_condnets.data.images import IMAGE_SUFFIXES, naming
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.data.problems import Problems
from keras_condnets.data.spreadsheets import find_header, read_table
from keras_condnets.errors import InputError

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
_GENERIC_STEMS = ("metadata", "index", "manifest", "labels", "data", "dataset")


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
    return "image" in roles and not roles.isdisjoint(TARGET_ROLES.values())


def list_manifest(path: Path, options: DataOptions) -> Listing:
    """Read a manifest, and copy the columns that have a role to that role's name."""
    problems = Problems(str(path), "row")
    with naming(path):
        table = read_table(path, _header_score(options), problems)
        roles = assign_roles(list(table), options.columns)
        if "image" not in roles:
            found = ", ".join(table.columns[:20])
            raise InputError(f"Expected a column `image`, got {found}. Name yours with --column image=NAME.")
        if table.empty:
            problems.check()
            raise InputError("There are no rows under the header.")
    if "label" not in options.columns and "label" in roles:
        if roles.keys() & {"mask", "points"}:
            if roles["label"] != "label" and options.task != "classification":
                del roles["label"]  # A `category` beside masks is only a remark.
        elif table[roles["label"]].head(100).str.lower().str.endswith((*IMAGE_SUFFIXES, ".geojson")).mean() > 0.5:
            roles["mask"] = roles.pop("label")  # Medical imaging calls its masks labels.
    filled = {role: table[column] for role, column in roles.items()}
    if roles.get("pixel_size") in ("mpp", "microns_per_pixel"):
        filled["pixel_size"] = filled["pixel_size"].str.replace(r"(\d)$", r"\1um", regex=True)
    table = table.drop(columns=[column for column in table if column in ROLES]).assign(**filled)
    folder = path.absolute().parent
    return Listing(folder.name if path.stem.lower() in _GENERIC_STEMS else path.stem, table, problems, folder)
