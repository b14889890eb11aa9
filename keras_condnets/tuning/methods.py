"""The variants of a recipe that searches and studies set side by side, and which of them a recipe allows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import keras
import pandas as pd

from keras_condnets.layers import AuxiliaryNetwork, ConditionalNormalization, NeighborhoodSimilarity
from keras_condnets.models import ARCHITECTURES
from keras_condnets.models.graph import all_layers
from keras_condnets.training.build import build_model
from keras_condnets.training.plan import Plan, starting_model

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
