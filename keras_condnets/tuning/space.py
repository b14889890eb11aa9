"""The settings that a search chooses among. docs/tuning.md describes each key of `[search]`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import keras_tuner
import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from keras_condnets.config import Settings
from keras_condnets.errors import InputError
from keras_condnets.training.recipe import Augment, Names
from keras_condnets.tuning.variants import (
    CONDITIONAL,
    CONDITIONINGS,
    PLAIN,
    Changes,
    Conditioning,
    Experiment,
    Obstacles,
)

type Several[T] = Annotated[
    tuple[T, ...],
    pydantic.BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    pydantic.AfterValidator(lambda values: tuple(dict.fromkeys(values))),
]
type Values = dict[str, Any]
"""One trial's settings by name. Those that would have no effect are absent."""

NEIGHBORHOODS = (3, 5, 7, 11)
MOST_TRIALS, MOST_SEEDS = 100_000, 1000
KEYS = {
    "backbone": "model.from",
    "neighborhood": "model.neighborhood",
    "parallel": "model.parallel",
    "alpha": "training.alpha",
    "groups": "model.groups",
    "learning_rate": "training.learning_rate",
}


class SearchTable(Settings):
    algorithm: Literal["random", "hyperband", "bayesian"] = "random"
    trials: PositiveInt | None = Field(None, le=MOST_TRIALS)
    seeds: PositiveInt = Field(1, le=MOST_SEEDS)
    select: Literal["validation", "worst_domain", "held_out", "restyled"] | None = None
    domains: Names = ()
    styles: dict[str, Augment] = Field(default_factory=dict)
    backbone: Several[str] = ()
    neighborhood: Several[NonNegativeInt] | None = None
    conditioning: Several[Conditioning] | None = None
    alpha: Several[NonNegativeFloat] = (0.0, 0.03, 0.1, 0.3, 1.0, 3.0)
    parallel: Several[bool] = ()
    groups: Several[PositiveInt] = ()
    learning_rate: Several[PositiveFloat] = ()

    @pydantic.field_validator("neighborhood")
    @classmethod
    def _odd(cls, sizes: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if any(size and (size < 3 or size % 2 == 0) for size in sizes or ()):
            raise ValueError("Expected odd sizes of 3 or more, or 0 for none")
        return sizes


class Search(Experiment):
    """A recipe and its `[search]` table."""

    search: SearchTable = Field(default_factory=lambda: SearchTable.parse({}))


@dataclass(frozen=True)
class Dimension:
    name: str
    values: Sequence[Any]
    """In order, the default first."""
    parent: str | None = None
    parent_values: Sequence[Any] = ()
    """The values of `parent` with which this setting has an effect."""

    def applies(self, values: Mapping[str, Any]) -> bool:
        return self.parent is None or values.get(self.parent) in self.parent_values


class Space:
    """The dimensions of `table` that the recipe allows. `notes` says which were left out, and why."""

    def __init__(
        self, table: SearchTable, obstacles: Obstacles, parallel: bool | None, backbones: Sequence[str]
    ) -> None:
        self.notes, self._parallel, self._own_size = obstacles.notes(), parallel, obstacles.neighborhood
        sizes = sorted({*(NEIGHBORHOODS if table.neighborhood is None else table.neighborhood)} - {0, self._own_size})
        kinds = self._kinds(table.conditioning, obstacles.conditioning)
        kinds = [kind for kind in kinds if not obstacles.is_plain(kind)]
        if obstacles.trained and (table.parallel or table.groups or {"bn", "gn"} & set(kinds)):
            raise InputError('A trained model is built already, so parallel, groups, "bn" and "gn" cannot be searched.')
        dimensions = [
            Dimension("backbone", backbones),
            Dimension("neighborhood", [0, *sizes] * bool(sizes)),
            Dimension("parallel", table.parallel, "neighborhood", sizes),
            Dimension("conditioning", ["none", *kinds] * bool(kinds)),
            Dimension("alpha", sorted(table.alpha), "conditioning", [kind for kind in kinds if kind in CONDITIONAL]),
            Dimension("groups", sorted(table.groups), "conditioning", [kind for kind in kinds if kind.endswith("gn")]),
            Dimension("learning_rate", sorted(table.learning_rate)),
        ]
        self.dimensions = [one for one in dimensions if one.values and (one.parent is None or one.parent_values)]
        if not self.dimensions:
            raise InputError(" ".join([*self.notes, "There is nothing to search."]))
        if (size := math.prod(len(one.values) for one in self.dimensions)) > MOST_TRIALS:
            raise InputError(f"Expected at most {MOST_TRIALS:,} combinations of [search] values. Received: {size:,}")

    def draw(self, hp: keras_tuner.HyperParameters) -> Values:
        """Declare every dimension to keras-tuner, each in the scope where it has an effect, and read the values."""
        for one in self.dimensions:
            scope = {"parent_name": one.parent, "parent_values": list(one.parent_values)}
            hp.Choice(one.name, list(one.values), **scope)
        return self.tidy(hp.values)

    def tidy(self, values: Mapping[str, Any]) -> Values:
        """Only those of keras-tuner's `values` that are settings and have an effect."""
        return {
            one.name: one.values[one.values.index(values[one.name])] for one in self.dimensions if one.applies(values)
        }

    def __iter__(self) -> Iterator[Values]:
        """Every combination, starting with the plain model."""
        found: list[Values] = [{}]
        for one in self.dimensions:
            extensions = [{one.name: value} for value in one.values]
            found = [values | more for values in found for more in (extensions if one.applies(values) else [{}])]
        return iter(found)

    def changes(self, values: Mapping[str, Any]) -> Changes:
        """What a trial changes in the recipe."""
        stream = {"model.parallel": self._parallel} if values.get("neighborhood") else {}
        chosen = {KEYS[name]: value for name, value in values.items() if name in KEYS}
        if self._own_size:  # Here 0 stands for the size that the model has.
            chosen[KEYS["neighborhood"]] = values.get("neighborhood") or None
        return PLAIN | stream | CONDITIONINGS[values.get("conditioning", "none")] | chosen

    def _kinds(self, wanted: Sequence[Conditioning] | None, obstacle: str) -> list[Conditioning]:
        """A default gives way to an obstacle. What the user asked for is an error."""
        values: list[Conditioning] = [value for value in (CONDITIONAL if wanted is None else wanted) if value != "none"]
        blocked = [value for value in values if obstacle and value not in ("bn", "gn")]
        if blocked and wanted is not None:
            raise InputError(f"search.conditioning cannot be {blocked[0]!r}: {obstacle}.")
        if blocked:
            self.notes.append(f"The conditioning is not searched: {obstacle}.")
        return [] if blocked else values


def is_plain(values: Mapping[str, Any]) -> bool:
    return not values.get("neighborhood") and values.get("conditioning", "none") == "none"


def in_words(values: Mapping[str, Any]) -> str:
    """A trial's settings as in "neighborhood 5, cgn, alpha 0.3"."""
    words = [
        value if name == "conditioning" else f"{name.replace('_', ' ')} {str(value).lower().removesuffix('.0')}"
        for name, value in values.items()
        if (name, value) not in (("neighborhood", 0), ("conditioning", "none"))
    ]
    return ", ".join(["plain"] * is_plain(values) + words)
