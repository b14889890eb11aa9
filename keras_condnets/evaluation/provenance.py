"""What a model's run says about new data: how to read it, and which of it the model has seen."""

import os
import tomllib
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import keras
import numpy as np
import pydantic

from keras_condnets import data, zoo
from keras_condnets.data import IGNORE, DataOptions, Dataset
from keras_condnets.data.columns import SPLITS, column_key, text_key
from keras_condnets.data.readers.manifest import MANIFEST_SUFFIXES, find_header
from keras_condnets.errors import InputError, unknown
from keras_condnets.evaluation.report import counted
from keras_condnets.models import describe
from keras_condnets.types import Array, PathLike
from keras_condnets.zoo.cards import RECIPE, Card

MASK_OPTIONS = ("mask_values", "mask_threshold", "ignore")
PORTABLE = ("bands", "value_range", "appearance", "classes", *MASK_OPTIONS)
"""What a sensor's or a labeller's values mean. The other options describe one particular set of files."""


@dataclass(frozen=True)
class Origin:
    """What a run folder or zoo entry tells of a model: its card, and its recipe's `[data]` and `[[test]]` tables."""

    card: Card
    trained_on: dict[str, Any]
    tested_on: list[dict[str, Any]]

    @classmethod
    def of(cls, model: zoo.ModelLike) -> "Origin | None":
        if isinstance(model, keras.Model) or not (folder := zoo.locate(model)).is_dir():
            return None
        card = zoo.card(folder)
        try:
            recipe = tomllib.loads((folder / RECIPE).read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {folder / RECIPE}: {error}") from error
        return cls(card, recipe["data"], recipe.get("test", []))

    def table_for(self, source: PathLike) -> dict[str, Any] | None:
        """The table of the recipe that reads this very source."""
        tables = (self.trained_on, *(table for table in self.tested_on if not _is_shifted(table)))
        return next((table for table in tables if _place(table["source"]) == _place(source)), None)

    def options_for(self, source: PathLike) -> dict[str, Any]:
        """All of the recipe's options for one of its own sources, and for other data those that carry over."""
        if table := self.table_for(source):
            return options_in(table)
        options = options_in(self.trained_on)
        if _is_shifted(options):
            del options["appearance"]
        roles = {role: name for role, name in options.get("columns", {}).items() if name}
        present = _found_in(Path(source), set(map(_squeezed, roles.values()))) if roles else set()
        columns = {role: name for role, name in roles.items() if _squeezed(name) in present}
        return {key: options[key] for key in PORTABLE if key in options} | ({"columns": columns} if columns else {})


def options_in(table: Mapping[str, Any]) -> dict[str, Any]:
    """The `DataOptions` that a table of a recipe sets."""
    fields = DataOptions.model_fields
    return {key: value for key, value in table.items() if key in fields and value != fields[key].default}


def inherited_options(model: keras.Model, origin: Origin | None, source: PathLike) -> dict[str, Any]:
    """What carries over from the recipe. A model without one still knows how its files were read."""
    if origin:
        return origin.options_for(source)
    known = describe(model)
    options = {key: list(value) for key in ("bands", "value_range") if (value := getattr(known, key))}
    return options | ({"appearance": {"kind": known.preprocessing}} if known.preprocessing else {})


def read_for(
    model: keras.Model, origin: Origin | None, source: PathLike, changes: Mapping[str, Any]
) -> tuple[Dataset, dict[str, Any]]:
    """The checked data, with the model's classes and channels, and the options that came from its recipe."""
    inherited = inherited_options(model, origin, source)
    options = _changed(inherited, changes)
    carried = {key: value for key, value in inherited.items() if options.get(key) == value and key != "drop_leaks"}
    table = origin and origin.table_for(source)
    try:
        dataset = load_like(model, source, options)
        if not table:
            _check_fit(dataset, carried)
    except InputError as error:
        if not carried:
            raise
        listed = ", ".join(f"{key} = {value}" for key, value in carried.items())
        advice = f"To leave one out: --set data.{next(iter(carried))}="
        raise InputError(f"{error}\nThese options came from the model's recipe: {listed}. {advice}") from error
    if table and table.get("name"):
        return dataset.as_one_domain(table["name"]), carried
    return with_metadata_domains(dataset, origin.trained_on.get("metadata", ()) if origin else ()), carried


def load_like(model: keras.Model, source: PathLike, options: Mapping[str, Any]) -> Dataset:
    description = describe(model)
    try:
        # Nothing is trained here, so a group in two splits is no reason to stop.
        checked = DataOptions.model_validate({**options, "task": description.task, "drop_leaks": True})
    except pydantic.ValidationError as error:
        problems = (
            f"data.{'.'.join(map(str, p['loc']))}: {p['msg']}. Received: {p['input']!r}" for p in error.errors()
        )
        raise InputError("\n".join(problems)) from None
    return data.load(source, checked, class_names=description.class_names, channels=model.inputs[0].shape[-1])


def with_metadata_domains(dataset: Dataset, metadata: Any) -> Dataset:
    """As in training: where no column names the domains, the first metadata column of categories does."""
    if set(dataset.table["domain"]) == {dataset.name}:
        present = set(map(_squeezed, dataset.table.columns))
        for name, values in dataset.metadata(name for name in metadata if _squeezed(name) in present).items():
            if values.dtype == object:
                return dataset.with_domain(name)
    return dataset


def _changed(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with other values at dotted keys. An empty value removes an option."""
    changed = dict(options)
    for dotted, value in changes.items():
        key, _, part = dotted.removeprefix("data.").partition(".")
        if key not in DataOptions.model_fields:
            raise unknown("data option", dotted, (f"data.{name}" for name in DataOptions.model_fields))
        if part:
            changed[key] = {**changed.get(key, {}), part: value}
        elif value is None or value == "":
            changed.pop(key, None)
        else:
            changed[key] = value
    return changed


def _check_fit(dataset: Dataset, carried: Mapping[str, Any]) -> None:
    """Refuse options from a recipe that read this data without an error, and wipe out what is in it."""
    rows = range(len(dataset))
    if dataset.task == "segmentation" and carried.keys() & MASK_OPTIONS:
        masks = map(dataset.target, rows)
        if not any(((mask != 0) & (mask != IGNORE)).any() for mask in masks):
            raise InputError(f"The masks of {dataset.name} come out with nothing but their first class.")
    black, white = carried.get("value_range", (0, 255))
    if white > 255:
        values = (dataset.image(i) * ((white - black) / 255) + black for i in rows)
        if all(x.min() > -0.5 and x.max() < max(black, 255) + 0.5 for x in values):
            raise InputError(f"The images of {dataset.name} hold nothing above 255, and white is at {white:g}.")


def _is_shifted(table: Mapping[str, Any]) -> bool:
    """Whether a table makes up a new domain from its source. Preprocessing, by contrast, belongs to the model."""
    return "appearance" in table and not data.Appearance.model_validate(table["appearance"]).is_preprocessing


def _place(source: PathLike) -> Path:
    return Path(os.path.expandvars(source)).expanduser().resolve()


def _squeezed(name: str) -> str:
    return column_key(name).replace("_", "")


def _found_in(source: Path, wanted: set[str]) -> set[str]:
    """Which of the `wanted` names are a manifest's columns, an archive's arrays or a folder's subfolders."""
    names: list[str] = []
    for path in [*source.iterdir(), *source.glob("*/*/")] if source.is_dir() else [source]:
        if path.is_dir():
            names.append(path.name)
        elif path.suffix.lower() in MANIFEST_SUFFIXES:
            with suppress(OSError, ValueError):  # What cannot be read is for `data.load` to report.
                names += find_header(path, lambda cells: len(wanted.intersection(map(_squeezed, cells))))[2]
        elif path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
            with np.load(path) as archive:
                names += archive.files
    return wanted.intersection(map(_squeezed, names))


Split: TypeAlias = Literal["test", "validation", "train", "all"]
_POSITION = "position in the run"


@dataclass(frozen=True)
class Selection:
    """The rows to score, a sentence that says which they are, and what makes their scores flatter the model."""

    dataset: Dataset
    split: str
    rule: str
    seen_domains: set[str] | None
    """As `text_key` spells them. `None` if that is not known."""
    warnings: list[str]


def select_rows(
    model: keras.Model, origin: Origin | None, source: PathLike | None, dataset: Dataset, split: str | None
) -> Selection:
    """The rows of `split`. By default they are the test rows, or else the validation rows, or else all.

    Where this is the run's own data, the parts are those that the run made, with its held-out domains as test rows.
    """
    if split is not None and (split := SPLITS.get(text_key(split), text_key(split))) not in get_args(Split):
        raise unknown("split", split, get_args(Split))
    own, warnings = _parts_of_run(model, origin, source, dataset) if origin else (None, [])
    parts = dataset.table["split"].to_numpy(str) if own is None else own
    sizes = {name: int((parts == name).sum()) for name in ("test", "validation", "train")}
    split = split or next((name for name in ("test", "validation") if sizes[name]), "all")
    chosen = np.full(len(parts), True) if split == "all" else parts == split
    if not chosen.any():
        others = ", ".join([name for name, size in sizes.items() if size] + ["all"])
        raise InputError(f"{dataset.name} has no {split} rows. Choose a split from: {others}.")

    rule = f"All {counted(len(parts), 'image')} were scored."
    if not chosen.all():
        which = f"the rows marked {split}" if own is None else f"that run's {split} rows"
        rule = f"Scored {chosen.sum():,} of {len(parts):,} images: {which}. The option --split chooses others."
    seen = origin.card["data"]["seen_domains"] if origin else None
    if warnings and not set(seen or ()) & set(dataset.table["domain"]):
        seen = None  # The model has met this data, so its domains must have had other names then.
    if own is not None:
        rule = f"The model's run used this data. {rule}"
        seen = [*(seen or ()), *dataset.table["domain"][own == "train"].unique()]
        uses = {"train": "was trained on", "validation": "was validated on"}
        met = [f"{use} {count:,}" for part, use in uses.items() if (count := (own[chosen] == part).sum())]
        if met:
            warnings.append(
                f"Of these {chosen.sum():,} images, the model {' and '.join(met)}, which flatters its scores."
            )
    return Selection(dataset.select(chosen), split, rule, None if seen is None else set(map(text_key, seen)), warnings)


def _parts_of_run(
    model: keras.Model, origin: Origin, source: PathLike | None, dataset: Dataset
) -> tuple[Array | None, list[str]]:
    """For the run's own data, the part in which the run had each row ("" if in none). Otherwise perhaps a warning."""
    recipe, record = origin.trained_on, origin.card["data"]
    same_place = source is not None and origin.table_for(source) is recipe
    if not same_place and dataset.fingerprint() != record["fingerprint"]:
        return None, []
    try:
        then = _as_the_run_read_it(model, origin, source, dataset)
        splits = data.split(
            then, hold_out=recipe["hold_out"], validation=recipe["validation"], seed=recipe["split_seed"]
        )
    except InputError:
        splits = None
    # A run adds to its rule whatever it finds about its starting weights and further tests.
    if (
        splits is None
        or then.fingerprint() != record["fingerprint"]
        or not record["split_rule"].startswith(splits.rule)
    ):
        return None, [
            "The model was trained on this data, but the run's split cannot be found again in it. "
            "Scores may include images that it was trained on."
        ]
    parts = np.full(len(then), "", object)
    for part in ("train", "validation", "test"):
        parts[getattr(splits, part).table[_POSITION]] = part
    if dataset.fingerprint() == record["fingerprint"]:
        return parts, []
    by_name = dict(zip(then.table["name"], parts, strict=True))
    return np.array([by_name.get(name, "") for name in dataset.table["name"]]), []


def _as_the_run_read_it(model: keras.Model, origin: Origin, source: PathLike | None, dataset: Dataset) -> Dataset:
    """Other columns or filters would draw another validation set, so any change means reading the data again."""
    options = options_in(origin.trained_on)
    wanted = data.DataOptions.model_validate(options)
    if source is not None and dataset.options != wanted.model_copy(update={"task": dataset.task, "drop_leaks": True}):
        dataset = with_metadata_domains(load_like(model, source, options), origin.trained_on["metadata"])
    return replace(dataset, options=wanted, table=dataset.table.assign(**{_POSITION: range(len(dataset))}))
