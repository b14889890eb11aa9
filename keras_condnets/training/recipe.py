"""The recipe: everything that decides a run. docs/recipes.md describes each key."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from keras_condnets.config import Settings
from keras_condnets.data import DataOptions
from keras_condnets.data.images.intensity import MAX_CHANNELS
from keras_condnets.errors import InputError
from keras_condnets.models import ARCHITECTURES
from keras_condnets.types import PathLike
from keras_condnets.zoo import list_models
from keras_condnets.zoo.cards import About


def _anchored(text: str, info: pydantic.ValidationInfo) -> str:
    """A path becomes absolute. A name, or a path that starts with a variable, stays as it was written."""
    path = Path((info.context or {}).get("folder", ""), Path(text).expanduser())
    is_name = text.startswith("$") or "://" in text or not (path.exists() or path.suffix[1:2].isalpha())
    return text if is_name or text in (*ARCHITECTURES, *list_models()) else str(path.resolve())


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_table(value: object) -> object:
    """A location stands for a table that has it as its source."""
    return {"source": value} if isinstance(value, str | os.PathLike) else value


def _as_names(value: object) -> object:
    """One name stands for a list of one, and a number for its digits."""
    values = value if isinstance(value, list | tuple) else [value]
    return [str(item) if isinstance(item, int) else item for item in values]


Location = Annotated[str, pydantic.BeforeValidator(_as_text), pydantic.AfterValidator(_anchored)]
Names = Annotated[tuple[str, ...], pydantic.BeforeValidator(_as_names)]
Side = Annotated[int, Field(gt=0, le=16_384)]
Count = Annotated[int, Field(gt=0, le=1_000_000)]
Share = Annotated[float, Field(ge=0, le=1)]


def expand(location: str) -> str:
    """Fill in `$VARIABLES`, which let a recipe move between machines."""
    expanded = os.path.expandvars(location)
    if expanded.startswith("$"):
        raise InputError(f"The recipe reads {location}, and that environment variable is not set.")
    return expanded


class Source(DataOptions):
    source: Location


class Data(Source):
    hold_out: Names = ()
    validation: float = Field(0.15, gt=0, lt=1)
    split_seed: NonNegativeInt = 0
    metadata: Names = ()
    unlabelled: Annotated[Source, pydantic.BeforeValidator(_as_table)] | None = None


class TestData(Source):
    name: str | None = None


class Model(Settings):
    start: Location | None = Field(None, alias="from")
    neighborhood: int | None = Field(None, ge=0, le=63)
    parallel: bool | None = None
    normalization: Literal["batch", "group", "local", "none"] | None = None
    groups: PositiveInt | None = None
    conditional: bool | None = None
    modulate: Literal["all", "encoder", "decoder"] | None = None
    direct: bool | None = None
    channels: int | None = Field(None, gt=0, le=MAX_CHANNELS)
    input_size: Side | None = None
    image_size: Side | None = None
    pixel_size: PositiveFloat | None = None
    point_radius: int | None = Field(None, gt=0, le=256)
    freeze: bool = False
    options: dict[str, Any] = Field(default_factory=dict)


class Training(Settings):
    epochs: Count | None = None
    steps_per_epoch: Count | None = None
    batch_size: Side | None = None
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: PositiveFloat | None = None
    pretrained_rate: Share = 0.1
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["cosine", "exponential", "step", "constant"] = "cosine"
    loss: str | None = None
    balance_classes: Share | None = None
    balance_domains: Share = 0
    alpha: NonNegativeFloat = 0.8
    adversarial: NonNegativeFloat = 0.1
    consistency: NonNegativeFloat = 0
    freeze_statistics: Share | None = None
    average: Share = 0
    metric: str | None = None
    select: Literal["validation", "worst_domain", "last"] = "validation"
    precision: Literal["float32", "bfloat16"] | None = None
    xla: bool | None = None
    probe: NonNegativeInt | None = None
    layer_decay: float | None = Field(None, gt=0, le=1)
    oversample: Share | None = None
    reuse: int | None = Field(None, ge=1, le=100)
    validation_crops: NonNegativeInt | None = None
    sensitivity: float | None = Field(None, gt=0, le=1)


class Augment(Settings):
    flip: Literal["none", "horizontal", "all"] = "none"
    rotate: float = Field(0, ge=0, le=180)
    zoom: float = Field(0, ge=0, le=3)
    shear: Share = 0
    shift: Share = 0
    thicken: Share = 0
    neighbors: Share = 0
    color: Share = 0
    invert: Share = 0
    random_convolution: Share = 0
    blur: Share = 0
    speckle: Share = 0
    noise: Share = 0
    fade: Share = 0
    blank: Share = 0


class Recipe(Settings):
    """A key that is left out is chosen from the data and the task. A run's own `recipe.toml` has them all filled in."""

    format: Literal[1, 2] = 2
    seed: int = Field(0, ge=0, lt=2**32)
    about: About = Field(default_factory=lambda: About())
    data: Data
    model: Model = Field(default_factory=lambda: Model.parse({}))
    training: Training = Field(default_factory=lambda: Training.parse({}))
    augment: Augment | None = None
    test: tuple[TestData, ...] = ()

    def choices(self, **options: Any) -> dict[str, Any]:
        """Without the format, which says how open keys are filled in. It also differs between releases."""
        found = super().choices(**options)
        if self.training.precision == "float32":  # No stored identity has it, since it was the only default.
            found.pop("training.precision", None)
        return {key: value for key, value in found.items() if key != "format"}

    @classmethod
    def of(cls, source: RecipeLike, changes: Mapping[str, Any] | None = None) -> Self:
        """From a TOML file, a dict or a `Recipe`, or from data alone, with `changes` by dotted key."""
        if isinstance(source, cls):
            found = source
        elif isinstance(source, Recipe):
            found = cls.parse(source.model_dump(by_alias=True, exclude_none=True))
        elif isinstance(source, Mapping):
            found = cls.parse(source)
        elif Path(source).suffix.lower() == ".toml":
            found = cls.read(source)
        else:
            found = cls.parse({"data": {"source": source}})
        return found.updated(changes or {})


type RecipeLike = Recipe | PathLike | Mapping[str, Any]
