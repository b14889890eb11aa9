"""What a model's run says about new data: how to read it, and which of its rows can be scored."""

import os
import tomllib
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import keras
import numpy as np

from keras_condnets import data, zoo
from keras_condnets.config import Settings
from keras_condnets.data import IGNORE, DataOptions, Dataset
from keras_condnets.data.columns import SPLITS, column_key, text_key
from keras_condnets.data.leakage import HAS_VALIDATION, Tiles, earlier_uses, tagged
from keras_condnets.data.memory import KINDS, SCHEME, Columns, is_in_memory
from keras_condnets.data.readers.manifest import MANIFEST_SUFFIXES, find_header
from keras_condnets.errors import InputError, naming, require_type, unknown
from keras_condnets.evaluation.report import USES, counted, listed_uses
from keras_condnets.layers.described import SEEN
from keras_condnets.layers.input_statistics import InputStatistics
from keras_condnets.models import describe
from keras_condnets.models.description import carriers, seen_images
from keras_condnets.types import Array, PathLike
from keras_condnets.zoo.cards import RECIPE, Card

MASK_OPTIONS = ("mask_values", "mask_threshold", "ignore")
PORTABLE = ("bands", "value_range", "appearance", "classes", "class_field", "regions", "outside", *MASK_OPTIONS)
"""What a sensor's or a labeller's values mean. The other options describe one particular set of files."""


@dataclass(frozen=True)
class Origin:
    """What a run folder or zoo entry tells of a model: its card, and its recipe's `[data]` and `[[test]]` tables."""

    card: Card
    trained_on: dict[str, Any]
    tested_on: list[dict[str, Any]]

    @classmethod
    def of(cls, model: zoo.ModelLike) -> Origin | None:
        if isinstance(model, keras.Model) or not (folder := zoo.locate(model)).is_dir():
            return None
        card = zoo.card(folder)
        with naming(folder / RECIPE):
            recipe = tomllib.loads((folder / RECIPE).read_text(encoding="utf-8"))
            if not isinstance(recipe.get("data"), dict) or "source" not in recipe["data"]:
                raise InputError("Expected a [data] table with a `source`.")
        return cls(card, recipe["data"], recipe.get("test", []))

    def table_for(self, source: PathLike | Columns) -> dict[str, Any] | None:
        """The table of the recipe that reads this very source."""
        tables = (self.trained_on, *(table for table in self.tested_on if not _is_shifted(table)))
        return next((table for table in tables if _place(table["source"]) == _place(source)), None)

    def options_for(self, source: PathLike | Columns) -> dict[str, Any]:
        """All of the recipe's options for one of its own sources, and for other data those that carry over."""
        if table := self.table_for(source):
            return options_in(table)
        options = options_in(self.trained_on)
        if _is_shifted(options):
            del options["appearance"]
        roles = {role: name for role, name in options.get("columns", {}).items() if name}
        present = _found_in(source, set(map(_squeezed, roles.values()))) if roles else set()
        columns = {role: name for role, name in roles.items() if _squeezed(name) in present}
        return {key: options[key] for key in PORTABLE if key in options} | ({"columns": columns} if columns else {})


def require_model_and_data(model: object, source: object) -> None:
    require_type("model", model, keras.Model | str | os.PathLike, "a Keras model, a zoo name, a run or a .keras file")
    if not is_in_memory(source):
        require_type("data", source, str | os.PathLike, f"a manifest, folder, .npz file or TFDS name, or {KINDS}")


def options_in(table: Mapping[str, Any]) -> dict[str, Any]:
    """The `DataOptions` that a table of a recipe sets."""
    defaults = {key: field.default for key, field in DataOptions.model_fields.items()}
    defaults |= {key: [] for key, default in defaults.items() if default == ()}  # As TOML has it.
    return {key: value for key, value in table.items() if key in defaults and value != defaults[key]}


def inherited_options(model: keras.Model, origin: Origin | None, source: PathLike | Columns) -> dict[str, Any]:
    """What carries over from the recipe. A model without one still knows how its files were read."""
    if origin:
        return origin.options_for(source)
    known = describe(model)
    options = {key: list(value) for key in ("bands", "value_range") if (value := getattr(known, key))}
    return options | ({"appearance": {"kind": known.preprocessing}} if known.preprocessing else {})


def read_for(
    model: keras.Model, origin: Origin | None, source: PathLike | Columns, changes: Mapping[str, Any]
) -> tuple[Dataset, dict[str, Any]]:
    """The checked data, with the model's classes and channels, and the options that came from its recipe."""
    inherited = inherited_options(model, origin, source)
    options = _changed(inherited, changes)
    touched = {key.removeprefix("data.").partition(".")[0] for key in changes}
    carried = {key: value for key, value in inherited.items() if key not in {*touched, "drop_leaks"}}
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


def fitted_to(model: keras.Model, origin: Origin | None, dataset: Dataset, changes: Mapping[str, Any]) -> Dataset:
    """A `Dataset` with the model's classes and channels. It was read with options of its own, so none carries over."""
    if dataset.task != (task := describe(model).task):
        raise InputError(f"The model is for {task}, and the dataset for {dataset.task}.")
    for key in ("bands", "value_range"):
        if (value := getattr(describe(model), key)) and not getattr(dataset.options, key):
            raise InputError(f"The model reads images with {key} {list(value)}. Load the dataset with that option too.")
    dataset = load_like(model, dataset, _changed({}, changes))
    return with_metadata_domains(dataset, origin.trained_on.get("metadata", ()) if origin else ())


def load_like(model: keras.Model, source: PathLike | Columns | Dataset, options: DataOptions) -> Dataset:
    description = describe(model)
    # Nothing is trained here, so a group in two splits is no reason to stop.
    options = options.model_copy(update={"task": description.task, "drop_leaks": True})
    dataset = data.as_dataset(source, options, class_names=description.class_names, channels=model.inputs[0].shape[-1])
    return dataset.read_as(description) if dataset.slicing else dataset


def with_metadata_domains(dataset: Dataset, metadata: Any) -> Dataset:
    """As in training: where no column names the domains, the first metadata column of categories does."""
    if set(dataset.table["domain"]) == {dataset.name}:
        present = set(map(_squeezed, dataset.table.columns))
        for name, values in dataset.metadata(name for name in metadata if _squeezed(name) in present).items():
            if values.dtype == object:
                return dataset.with_domain(name)
    return dataset


class _DataTable(Settings):
    data: DataOptions


def _changed(options: Mapping[str, Any], changes: Mapping[str, Any]) -> DataOptions:
    """`options` with other values at dotted keys. An empty value restores an option's default."""
    defaults, wanted = DataOptions().model_dump(), {}
    for dotted, value in changes.items():
        key = dotted.removeprefix("data.")
        if key.partition(".")[0] not in defaults:
            raise unknown("data option", dotted, (f"data.{name}" for name in defaults))
        is_empty = value is None or (isinstance(value, str) and not value)
        wanted[f"data.{key}"] = defaults[key] if is_empty and key in defaults else value
    return _DataTable.parse({"data": options}, "the model's recipe").updated(wanted).data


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


def _place(source: PathLike | Columns) -> Path:
    source = SCHEME + source.name if isinstance(source, Columns) else source
    return Path(os.path.expandvars(source)).expanduser().resolve()


def _squeezed(name: str) -> str:
    return column_key(name).replace("_", "")


def _found_in(source: PathLike | Columns, wanted: set[str]) -> set[str]:
    """Which of the `wanted` names are a manifest's columns, an archive's arrays or a folder's subfolders."""
    if isinstance(source, Columns):
        return wanted.intersection(map(_squeezed, source.arrays))
    source, names = Path(source), list[str]()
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


Split = Literal["test", "validation", "train", "all"]


@dataclass(frozen=True)
class Selection:
    """The rows to score, and what the model had seen of the data.

    Attributes:
        rule: Which rows these are, in words.
        left_out: How many rows are not scored, by the model's earlier use of them (see `earlier_uses`).
        included: The same for the rows that are scored.
        seen: For each domain, whether the model has seen it. `None` if that is not known.
        warnings: Reasons why the scores may be too high.
    """

    dataset: Dataset
    split: str
    rule: str
    left_out: dict[str, int]
    included: dict[str, int]
    seen: dict[str, bool | None]
    warnings: list[str]


def select_rows(
    model: keras.Model, origin: Origin | None, source: PathLike | Columns | None, dataset: Dataset, split: str | None
) -> Selection:
    """The rows of `split`. By default they are the test rows, or else the validation rows, or else all.

    The images' content comes before the `split` column: an image that the model was trained or validated on is a
    training or validation row wherever it is listed. Only the splits "train" and "all" score training rows.
    """
    if split is not None and (split := SPLITS.get(text_key(split), text_key(split))) not in get_args(Split):
        raise unknown("split", split, get_args(Split))
    seen, adapted_domains = _exposure(model, origin)
    warnings = ["The model was adapted to images that it did not record. These may be among them."] * (
        adapted_domains is None
    )
    marks, domains = dataset.table["split"].to_numpy(str), dataset.table["domain"]
    uses = earlier_uses(dataset, seen)
    is_own = origin is not None and dataset.fingerprint() == origin.card["data"]["fingerprint"]
    in_place = origin is not None and source is not None and origin.table_for(source) is origin.trained_on
    parts = _parts(dataset, uses, origin, is_own, in_place, HAS_VALIDATION in seen)
    if HAS_VALIDATION not in seen and (is_own or "trained" in uses):
        uses = np.where((parts == "validation") & (uses == ""), "validated", uses)
        if "validated" in uses and "validation" not in marks:
            warnings.append(
                "This run did not record its validation images. Every other image from its training domains that is "
                "not marked test is counted as one."
            )
    leaked = ~np.isin(uses, ("", "adapted"))

    wanted = split or next((x for x in ("test", "validation") if x in parts or x in marks), "all")
    chosen = parts == wanted if wanted != "all" else ~leaked | (split == "all")
    named = set(map(text_key, [*origin.card["data"]["seen_domains"], *(adapted_domains or ())] if origin else ()))
    has_named = bool(named & set(map(text_key, set(domains))))
    if is_own and not len(seen) and not split and wanted == "all":
        raise InputError(
            f"The model was trained on {dataset.name}, and has no image digests that tell on which rows. Score "
            "other data or the run itself, or pass --split all to score the training images too."
        )
    if not len(seen) and (is_own or in_place or has_named) and wanted != "test":
        warnings.append("The model was trained on data from here, so these scores may include its training images.")
    if not chosen.any():
        raise _nothing_to_score(dataset, wanted, parts, uses[(marks == wanted) | (wanted == "all")])

    left_out, included = _count_uses(uses[leaked & ~chosen]), _count_uses(uses[chosen])
    rule = f"All {counted(len(parts), 'image')} were scored."
    if not chosen.all():
        which = "those that the model has not seen" if wanted == "all" else f"the {wanted} rows"
        rule = f"Scored {chosen.sum():,} of {len(parts):,} images: {which}. The option --split chooses others."
    if any(left_out.values()):
        rule += f" Left out {listed_uses(left_out)}."
    if not len(seen):
        rule += " The model has no image digests, so any images that it was trained on could not be left out."
    if any(InputStatistics.of(carrier.note) for carrier in carriers(model)):
        warnings.append("The model was fitted in stock Keras, so the images that it saw there cannot be left out.")
    if wanted == "test" and (moved := (marks == "test") & leaked).any():
        warnings.append(f"The rows marked test include {listed_uses(_count_uses(uses[moved]))}. They are not scored.")
    if any(included.values()):
        warnings.append(f"These scores include {listed_uses(included)}, so they are not scores on unseen data.")

    met = set(domains[uses != ""])
    # Without digests, the run's own data under other domain names would pass for unseen.
    renamed = not len(seen) and (is_own or in_place) and not has_named
    unknowable = origin is None or adapted_domains is None or renamed
    flags = {name: name in met or text_key(name) in named or (None if unknowable else False) for name in set(domains)}
    return Selection(dataset.select(chosen), wanted, rule, left_out, included, flags, warnings)


def _parts(
    dataset: Dataset, uses: Array, origin: Origin | None, is_own: bool, in_place: bool, has_validation: bool
) -> Array:
    """For each row "train", "validation", "test" or "": its mark, unless the model's use of it says otherwise."""
    marks, domains = dataset.table["split"].to_numpy(str), dataset.table["domain"]
    trained, validated, new = uses == "trained", uses == "validated", np.isin(uses, ("", "adapted"))
    if not (is_own or in_place or not new.all()):
        return np.asarray(marks)
    hold_out = set(map(text_key, origin.trained_on.get("hold_out", ()))) if origin else set()
    test = new & ((marks == "test") | domains.map(text_key).isin(hold_out).to_numpy())
    # Of the rest, a blank image may have been trained on, and a map tile beside a used one overlaps it or nearly does.
    others = new & ~test & (dataset.copies() >= 0) & ~Tiles(dataset.footprints()).beside(trained | validated)
    if not has_validation and "validation" not in marks:
        validated = validated | (others & domains.isin(domains[trained]).to_numpy())
    # Unmarked rows that were added since the run are test rows. If none was added, the run's test rows are complete.
    if not new.all() and "test" not in marks and not (is_own and (test.any() or not hold_out)):
        test |= others & (marks == "")
    return np.select([trained, validated, test, ~new], ["train", "validation", "test", ""], marks)


def _exposure(model: keras.Model, origin: Origin | None) -> tuple[Array, list[str] | None]:
    """The digests of what the model has seen, and any domains of adaptation that its card omits (`None` if unknown).

    The runs of format 1 recorded neither a zoo entry's images nor unlabelled ones, so those are looked up here.
    """
    seen = seen_images(model)
    if not origin or "split" in origin.card["data"]:
        return seen, []
    if len(seen) and (start := origin.card["run"]["started_from"]) in zoo.list_models():
        seen = np.union1d(seen, np.setdiff1d(np.load(zoo.entries.ROOT / start / SEEN), HAS_VALIDATION))
    if not (table := origin.trained_on.get("unlabelled")):
        return seen, []
    if not (place := _place(table["source"])).exists():
        return seen, None
    options = _changed(inherited_options(model, origin, place) | options_in(table), {})
    images = data.load_unlabelled(place, options, channels=model.inputs[0].shape[-1])
    return np.union1d(seen, tagged(images.digests(), "adapted")), list(images.table["domain"].unique())


def _count_uses(uses: Array) -> dict[str, int]:
    return {use: int((uses == use).sum()) for use in USES}


def _nothing_to_score(dataset: Dataset, split: str, parts: Array, uses: Array) -> InputError:
    choices = ", ".join([name for name in ("test", "validation", "train") if name in parts] + ["all"])
    if not any((counts := _count_uses(uses)).values()):
        return InputError(f"{dataset.name} has no {split} rows. Choose a split from: {choices}.")
    rows = dataset.name if split == "all" else f"the {split} split of {dataset.name}"
    return InputError(
        f"Nothing is left to score: {rows} holds only {listed_uses(counts)}. Score other data, or choose a --split "
        f"from: {choices}."
    )
