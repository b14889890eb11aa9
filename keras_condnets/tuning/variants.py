"""What searches and studies share: the variants of a recipe that they set side by side, and their identity."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import keras
import pandas as pd
from rich.console import Console

from keras_condnets import zoo
from keras_condnets.data import Dataset
from keras_condnets.errors import InputError
from keras_condnets.layers import AuxiliaryNetwork, ConditionalNormalization, NeighborhoodSimilarity
from keras_condnets.models import ARCHITECTURES
from keras_condnets.models.graph import all_layers
from keras_condnets.storage import OutputFolder, sha256
from keras_condnets.training import Recipe
from keras_condnets.training.build import build_model
from keras_condnets.training.plan import Plan, starting_model
from keras_condnets.training.recipe import RecipeLike, expand
from keras_condnets.training.run import check_arguments
from keras_condnets.zoo.cards import MODEL

Changes: TypeAlias = dict[str, Any]
"""Values that replace a recipe's, by dotted key."""
Conditioning: TypeAlias = Literal["none", "cbn", "cgn", "bn", "gn"]

PLAIN: Changes = {"model.neighborhood": None, "model.parallel": None, "model.conditional": False}
CONDITIONINGS: dict[Conditioning, Changes] = {
    "none": {},
    "cbn": {"model.conditional": True, "model.normalization": "batch"},
    "cgn": {"model.conditional": True, "model.normalization": "group"},
    "bn": {"model.normalization": "batch"},
    "gn": {"model.normalization": "group"},
}
CONDITIONAL: tuple[Conditioning, ...] = ("cbn", "cgn")
UNCONDITIONAL_TWIN: Mapping[Conditioning, Conditioning] = {"cbn": "bn", "cgn": "gn"}
_STATISTICS = {keras.layers.BatchNormalization: "batch", keras.layers.GroupNormalization: "group"}


@dataclass(frozen=True)
class Obstacles:
    """For each method, why the plain model cannot be given it. Empty text means that it can."""

    similarity: str
    conditioning: str
    trained: bool
    statistics: frozenset[str]
    """The kinds of normalisation that the plain model has."""

    @classmethod
    def of(cls, plain: Sequence[Plan]) -> Self:
        """`plain` has a plan for each way in which the data will be divided."""
        recipe, start = plain[0].recipe, plain[0].recipe.model.start
        layers = list(all_layers(starting_model(recipe) or build_model(plain[0])))
        statistics = {_STATISTICS[type(layer)] for layer in layers if type(layer) in _STATISTICS}
        statistics |= {layer.kind for layer in layers if isinstance(layer, ConditionalNormalization)}
        constant = [
            name
            for plan in plain
            for name, values in plan.splits.train.metadata(recipe.data.metadata).items()
            if pd.Series(values).nunique() < 2
        ]
        trained, similarity, conditioning = start not in ARCHITECTURES, "", ""
        if any(isinstance(layer, NeighborhoodSimilarity) for layer in layers):
            similarity = f"{start} has a neighborhood similarity layer already"
        if any(isinstance(layer, AuxiliaryNetwork) for layer in layers):
            conditioning = f"{start} is conditional already"
        elif not recipe.data.metadata:
            conditioning = "no metadata is named (--metadata COLUMN)"
        elif constant:
            conditioning = f"the training data has only one value of {constant[0]}"
        elif trained and not statistics:
            conditioning = f"{start} has no normalisation layers"
        return cls(similarity, conditioning, trained, frozenset(statistics))

    def is_plain(self, conditioning: Conditioning) -> bool:
        """Whether this is just another name for the plain model, as "bn" is for one with batch normalisation."""
        return conditioning not in CONDITIONAL and self.statistics == set(CONDITIONINGS[conditioning].values())


class Experiment(Recipe):
    """A recipe with one more table."""

    @classmethod
    def of(cls, source: RecipeLike, changes: Mapping[str, Any] | None = None) -> Self:
        check_arguments(source, changes)
        return super().of(source, changes)

    @property
    def recipe(self) -> Recipe:
        return Recipe.parse(self.model_dump(include=set(Recipe.model_fields), by_alias=True, exclude_none=True))


def is_watched(console: Console) -> bool:
    """Whether to show each model's progress. In a log, a line for each model is enough."""
    return console.is_terminal and not console.quiet


def source_domains(dataset: Dataset, plan: Plan) -> list[str]:
    """The domains that `plan` trains on, in the order of `dataset`."""
    trained = set(plan.splits.train.table["domain"])
    return [domain for domain in dataset.table["domain"].unique() if domain in trained]


def identity_of(recipe: Recipe, labelled: Sequence[Dataset], unlabelled: Dataset | None) -> dict[str, Any]:
    """All that decides the results of `recipe` on this data, by dotted key. Where the files lie makes no difference."""
    state = hashlib.sha256(b"" if unlabelled is None else unlabelled.fingerprint().encode())
    for part in labelled:
        metadata = pd.DataFrame(part.metadata(recipe.data.metadata))
        table = pd.concat([part.table[["domain", "split", "group", "pixel_size"]], metadata], axis=1)
        state.update((part.fingerprint() + table.to_csv(lineterminator="\n")).encode())
    found = recipe.choices(exclude={"about": True, "test": True, "data": {"source", "unlabelled"}})
    if start := _starting_file(recipe):
        found["model.from"] = sha256(start)
    return {"the data": state.hexdigest(), **found}


def refuse_to_discard(recipes: Iterable[Recipe], folder: OutputFolder) -> None:
    """`overwrite` must not delete the weights that the new results would start from."""
    starts = {_starting_file(recipe) for recipe in recipes}
    for path in folder.results(folder.path):
        if path.resolve() in starts:
            raise InputError(f"--overwrite would delete {path}, which training starts from. Choose another folder.")


def _starting_file(recipe: Recipe) -> Path | None:
    if recipe.model.start is None or recipe.model.start in ARCHITECTURES:
        return None
    path = zoo.locate(expand(recipe.model.start))
    return (path / MODEL if path.is_dir() else path).resolve()
