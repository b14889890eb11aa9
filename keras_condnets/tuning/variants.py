"""What searches and studies share: the variants of a recipe that they set side by side, and their identity."""

import hashlib
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import keras
import pandas as pd
from rich.console import Console

from keras_condnets import zoo
from keras_condnets.data import Dataset
from keras_condnets.errors import InputError
from keras_condnets.layers import AuxiliaryNetwork, ConditionalNormalization, NeighborhoodSimilarity
from keras_condnets.models import ARCHITECTURES
from keras_condnets.models.graph import all_layers
from keras_condnets.storage import IDENTITY, Identity, OutputFolder, read_record, sha256
from keras_condnets.training import Recipe
from keras_condnets.training.build import build_model
from keras_condnets.training.plan import Plan, make_plan, starting_model
from keras_condnets.training.recipe import expand
from keras_condnets.training.sources import is_held
from keras_condnets.zoo.cards import MODEL

type Changes = dict[str, Any]
"""Values that replace a recipe's, by dotted key."""
Conditioning = Literal["none", "cbn", "cgn", "bn", "gn"]

PLAIN: Changes = {"model.neighborhood": None, "model.parallel": None, "model.conditional": False}
CONDITIONINGS: dict[Conditioning, Changes] = {
    "none": {},
    "cbn": {"model.conditional": True, "model.normalization": "batch"},
    "cgn": {"model.conditional": True, "model.normalization": "group"},
    "bn": {"model.normalization": "batch"},
    "gn": {"model.normalization": "group"},
}
CONDITIONAL: tuple[Conditioning, ...] = ("cbn", "cgn")
BEST = "best.toml"
UNCONDITIONAL_TWIN: Mapping[Conditioning, Conditioning] = {"cbn": "bn", "cgn": "gn"}
_STATISTICS = {keras.layers.BatchNormalization: "batch", keras.layers.GroupNormalization: "group"}


@dataclass(frozen=True)
class Obstacles:
    """What the plain model has, and what it cannot be given."""

    neighborhood: int
    """The size of its NSL, or 0."""
    is_conditional: bool
    conditioning: str
    """Why it cannot learn from metadata. Empty text means that it can."""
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
        trained, conditioning = start not in ARCHITECTURES, ""
        size = next((layer.size for layer in layers if isinstance(layer, NeighborhoodSimilarity)), 0)
        if not recipe.data.metadata:
            conditioning = "no metadata is named (--metadata COLUMN)"
        elif constant:
            conditioning = f"the training data has only one value of {constant[0]}"
        elif trained and not statistics - {"none"}:
            conditioning = f"{start} has no normalisation layers"
        is_conditional = any(isinstance(layer, AuxiliaryNetwork) for layer in layers)
        return cls(size, is_conditional, conditioning, trained, frozenset(statistics))

    def notes(self) -> list[str]:
        has = [f"NSL of size {self.neighborhood}"] * bool(self.neighborhood) + ["conditioning"] * self.is_conditional
        return [f'"plain" is the starting model as it is, with its {" and ".join(has)}.'] * bool(has)

    def is_plain(self, conditioning: Conditioning) -> bool:
        """Whether this is just another name for the plain model, as "bn" is for one with batch normalisation."""
        return conditioning not in CONDITIONAL and self.statistics == set(CONDITIONINGS[conditioning].values())


class Experiment(Recipe):
    """A recipe with one more table."""

    @property
    def recipe(self) -> Recipe:
        return Recipe.parse(self.model_dump(include=set(Recipe.model_fields), by_alias=True, exclude_none=True))


class SharedStart(NamedTuple):
    recipe: Recipe
    """With the start that all its variants share."""
    final: Changes
    """What puts the best variant on the start that `train` would take."""
    notes: list[str]


def with_start(recipe: Recipe, dataset: Dataset, carries_over: bool) -> SharedStart:
    """An open start becomes the small network, since half an hour is too short for many runs of a pretrained backbone.

    That also does not depend on what can be downloaded. Only options of the backbone ask for it. But the backbone is
    worth more than either method, so the recipe that is recommended has it, if what is varied `carries_over`.
    """
    if recipe.model.start is not None:
        return SharedStart(recipe, {}, [])
    plain = recipe.updated(PLAIN)
    start = make_plan(plain, dataset, pretrained=bool(recipe.model.options)).recipe.model.start
    default = make_plan(plain, dataset).recipe
    shared, better = recipe.updated({"model.from": start}), default.model.start
    if better == start:
        return SharedStart(shared, {}, [f"Every run starts from {start}."])
    note = f"Every run trains {start} from scratch, which is quick. `train` alone starts from {better}, which usually "
    if not carries_over:
        return SharedStart(shared, {}, [f"{note}generalises better: --from {better} does so here."])
    note += f"generalises better, so {BEST} does too. A gain may be smaller there: --from {better} measures it."
    return SharedStart(shared, {"model.from": better, "data.positive": default.data.positive}, [note])


def recorded_in(folder: Path, overwrite: bool, newest: int = 1) -> Identity:
    """The identity of the search or study that is to be carried on, if there is one."""
    return read_record(folder / IDENTITY, dict, newest) if (folder / IDENTITY).is_file() and not overwrite else {}


def training_command(path: Path, recipe: Recipe) -> str:
    """How to train `recipe`, which is stored at `path`."""
    places = {'"data.source": data': recipe.data.source, '"model.from": model': recipe.model.start}
    if held := ", ".join(change for change, place in places.items() if is_held(place)):
        return f'kc.train({str(path)!r}, "runs/best", changes={{{held}}})'
    return f"keras-condnets train {shlex.quote(str(path))} --out runs/best"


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
    if not recipe.training.freeze_statistics:  # Release 0.1.0 wrote its default, 0, into recipes.
        found.pop("training.freeze_statistics", None)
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
    if recipe.model.start is None or recipe.model.start in ARCHITECTURES or is_held(recipe.model.start):
        return None
    path = zoo.locate(expand(recipe.model.start))
    return (path / MODEL if path.is_dir() else path).resolve()
