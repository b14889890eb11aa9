"""What else a data folder holds: tables about its images, images in formats that are not read, and other files."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pandas as pd

from keras_condnets.data.columns import ROLES, assign_roles, candidates, per_value, text_key, with_unit
from keras_condnets.data.files import is_hidden, relative_names, stem_of, suffix_of, tails
from keras_condnets.data.images.source import find_images
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.manifest import header_score, read_table
from keras_condnets.errors import InputError, naming

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_UNREAD_IMAGES = re.compile(
    r"\.(czi|nd2|lif|lsm|oib|oir|ims|vsi|mrxs|vms|isyntax|mha|mhd|nrrd|mgz|img|ecw|sid|hdf|nc|ntf|jxl|jxr"
    r"|heic|heif|avif|cr2|cr3|nef|arw|dng|raw|psd|xcf|exr|tga|fits)"
)
_UNREAD_TABLES = (".xls", ".ods")
_PAPERS = re.compile(
    r"(readme|licen[cs]e|citation|thumbs|desktop|dataset\.json).*"
    r"|.*\.(md|pdf|html?|zip|tar|gz|tgz|toml|ya?ml|py|ipynb|log|shx|dbf|prj|cpg|qix|qmd|sb[nx]|ovr|[tjp][fgp2]w|wld"
    r"|aux\.xml|shp\.xml|gpkg-(wal|shm))",
    re.IGNORECASE,
)
"""What describes a dataset, or is read with another file."""
_MOST_TABLES = 5  # More in one folder are one for each image.
_FROM_FOLDERS = {"image", "label", "mask", "points", "instances", "fov"}


def with_tables(table: pd.DataFrame, root: Path, options: DataOptions, problems: Problems) -> pd.DataFrame:
    """`with_companions` for a layout that accounts for its other files itself."""
    files = (PurePosixPath(file.name) for file in root.iterdir() if not is_hidden(file.name))
    unsettled = DataOptions(
        columns={role: name for role, name in options.columns.items() if role not in table},
        group_pattern=options.group_pattern,
    )
    return with_companions(table, root, sorted(x for x in files if suffix_of(x) in TABLE_SUFFIXES), unsettled, problems)


def with_companions(
    table: pd.DataFrame, root: Path, others: Sequence[PurePosixPath], options: DataOptions, problems: Problems
) -> pd.DataFrame:
    """`table` with the columns of the tables among the `others`, the files that it does not name. The rest is noted."""
    used = {text_key(str(path.parent / stem_of(path))) for path in map(PurePosixPath, table["image"])} if others else ()
    unread, unused, given = [], [], pd.DataFrame(index=table.index)
    tables = Counter(file.parent for file in others if suffix_of(file) in TABLE_SUFFIXES)
    for file in others:
        if (suffix := suffix_of(file)) in TABLE_SUFFIXES and tables[file.parent] <= _MOST_TABLES:
            columns = _joined(table["image"], root, file, options, problems)
            given = given if columns is None else given.combine_first(columns)
        elif suffix in _UNREAD_TABLES:
            problems.add_unusable("Tables in a format that is not read", [file], "save them as .xlsx or CSV")
        elif _UNREAD_IMAGES.fullmatch(suffix) and text_key(str(file.with_suffix(""))) not in used:
            unread.append(file)
        elif not _PAPERS.fullmatch(file.name) or suffix == ".nii.gz":
            unused.append(file)
    problems.add_unusable("Images in a format that is not read", unread, "convert them to TIFF, PNG or NIfTI")
    problems.notes.add_all("Files that are no part of the folder's layout, and are left out", unused, str)

    chosen = {role: name for role, name in options.columns.items() if role not in _FROM_FOLDERS}
    if given.columns.empty and (asked := [(role, name) for role, name in chosen.items() if name]):
        role, name = asked[0]
        raise InputError(f"A folder has no column {name!r}. To give each image a {role}, write a manifest.")
    settled = {role: "" for role in (*_FROM_FOLDERS, *table.columns) if role in ROLES}
    roles = assign_roles(list(given), settled | chosen)
    for role in {"group", "source_image"} & roles.keys():
        bare = table["image"][given[roles[role]].isna()]
        kind = f"Images without a row in the table that gives their {roles[role]} (add them, or pass --column {role}=)"
        problems.add_all(kind, bare, str)
    filled = {role: with_unit(name, given[name].fillna("")) for role, name in roles.items()}
    return table.join(given.drop(columns=[*ROLES, *table.columns], errors="ignore").fillna("")).assign(**filled)


def with_images_found(listing: Listing) -> Listing:
    """If a manifest gives only the names of its images, with the paths at which they lie under its folder."""
    names = listing.table["image"]
    if any(os.path.exists(listing.path(name)) for name in names.head(100) if name):  # noqa: PTH110 (it cannot raise)
        return listing
    paths: dict[str, str | None] = {}
    for path in relative_names(find_images(listing.root), listing.root):
        paths |= {key: None if key in paths else path for key in _keys(path)}
    found = per_value(names, lambda name: next((paths[key] for key in tails(name) if key in paths), None) or name)
    return replace(listing, table=listing.table.assign(image=found))


def _keys(name: str) -> list[str]:
    """The ways in which a table may name an image, the fullest first."""
    return [*tails(name), *(tail.removesuffix(suffix_of(name)) for tail in tails(name))]


def _joined(
    images: pd.Series, root: Path, file: PurePosixPath, options: DataOptions, problems: Problems
) -> pd.DataFrame | None:
    """A table's row for each image, by whichever column names the most of them. NaN where it has none."""
    try:
        with naming(file):
            if not (root / file).stat().st_size:
                return None
            rows = read_table(root / file, header_score(options), Problems("")).reset_index(drop=True)
    except InputError as error:
        problems.add_unusable("Tables that cannot be read", [error])
        return None
    keys, best = [_keys(name) for name in images], ((0, False, False), "", list[int]())
    for column in rows:
        cells = rows[column].str.replace("\\", "/").str.removeprefix("./").map(text_key)
        # A cell may also give more of the path than the folder does. One that fits several rows says nothing.
        named = pd.concat([cells.str.replace(r".*/", "", regex=True).drop_duplicates(keep=False), cells])
        known = {cell: row for row, cell in named[~cells.duplicated(keep=False)[named.index].to_numpy()].items()}
        found = [next((known[key] for key in each if key in known), -1) for each in keys]
        # Row numbers can fit numbered files by chance.
        fit = len(set(found) - {-1}), bool(candidates("image", [column])), not cells.str.isdecimal().all()
        best = max(best, (fit, column, found), key=lambda each: each[0])
    if best[0][0] > len(images) / 2:
        problems.notes.add("Tables that add their columns to the folder's", f"{file}, by its column {best[1]!r}")
        return rows.reindex(best[2]).set_axis(images.index)
    groups = candidates("group", rows.columns)
    if groups and not options.group_pattern and options.columns.get("group") != "":
        problems.add(
            "Tables that name patients or slides, but not the images, so that splits could divide them (add a "
            "column of file names, set `group_pattern`, or pass --column group= to do without)",
            f"{file} has the column {groups[0]!r}",
        )
    else:
        problems.notes.add("Tables that do not name the images, and are left out", str(file))
    return None
