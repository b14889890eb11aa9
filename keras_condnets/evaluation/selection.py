"""Which rows to score, and which of them the model has met before."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

import keras
import numpy as np

from keras_condnets import data
from keras_condnets.data import Dataset
from keras_condnets.data.columns import SPLITS, text_key
from keras_condnets.errors import InputError, unknown
from keras_condnets.evaluation.reading import Origin, load_like, options_in, with_metadata_domains
from keras_condnets.evaluation.wording import counted
from keras_condnets.files import PathLike
from keras_condnets.tasks.task import Array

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
