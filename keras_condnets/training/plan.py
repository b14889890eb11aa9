"""From a recipe to a plan: the data read, checked and split, and every open choice made."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import keras
import numpy as np

from keras_condnets import data, zoo
from keras_condnets.data import Dataset, Splits
from keras_condnets.data.dataset import sensors_of
from keras_condnets.errors import InputError, unknown
from keras_condnets.evaluation.provenance import with_metadata_domains
from keras_condnets.layers import Description
from keras_condnets.layers.sensor import Sensor
from keras_condnets.models import ARCHITECTURES, describe
from keras_condnets.models.description import NEAR
from keras_condnets.tasks import TASKS, Task
from keras_condnets.training.exposure import without_leaks
from keras_condnets.training.recipe import Augment, Recipe, Source, TestData, expand
from keras_condnets.types import Array, Size

FEWEST_EPOCHS, MOST_EPOCHS, ENOUGH_STEPS = 10, 200, 1500
MAX_BATCH_PIXELS = 2**28
T = TypeVar("T")
_TESTS: WeakKeyDictionary[Dataset, dict[str, Dataset]] = WeakKeyDictionary()
"""The `[[test]]` tables that have been read for each dataset that someone still holds."""


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """With nothing left open, so that it means the same whatever the defaults become."""
    description: Description
    splits: Splits
    fingerprint: str
    unlabelled: Dataset | None
    tests: tuple[Dataset, ...]
    """The `[[test]]` tables of the recipe."""

    @property
    def augment(self) -> Augment:
        return _settled(self.recipe.augment)

    @property
    def input_size(self) -> int:
        return _settled(self.recipe.model.input_size)

    @property
    def batch_size(self) -> int:
        return _settled(self.recipe.training.batch_size)

    @property
    def epochs(self) -> int:
        return _settled(self.recipe.training.epochs)

    @property
    def steps_per_epoch(self) -> int:
        return _settled(self.recipe.training.steps_per_epoch)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def starts_from_imagenet(self) -> bool:
        model = self.recipe.model
        preset = getattr(ARCHITECTURES.get(str(model.start)), "keywords", {})
        return bool((preset | model.options).get("weights"))

    @property
    def metric(self) -> str:
        return _settled(self.recipe.training.metric)


def read_data(recipe: Recipe) -> Dataset:
    """The recipe's `[data]`, with classes in the starting model's order if that model knows them all."""
    dataset = _load(recipe.data, channels=recipe.model.channels)
    if start := starting_model(recipe):
        known, channels = describe(start), start.inputs[0].shape[-1]
        if known.task != dataset.task:
            raise InputError(
                f"{recipe.model.start} is a {known.task} model, and the data is for {dataset.task}. A classifier or "
                "segmenter ends in a softmax over two or more classes, and a detector in one heat map."
            )
        for key in ("bands", "value_range"):
            if (value := getattr(known, key)) and not getattr(recipe.data, key):
                raise InputError(
                    f"{recipe.model.start} read its files with {key} {list(value)}. Say how to read these: "
                    f'--set "data.{key}={list(value)}" if they are of the same kind.'
                )
        shared = tuple(name for name in known.class_names if name in dataset.class_names)
        names = shared if len(shared) == len(dataset.class_names) else dataset.class_names
        grey_as_rgb = (dataset.channels, channels) == (1, 3) and not recipe.model.channels
        if names != dataset.class_names or grey_as_rgb:
            dataset = _load(recipe.data, class_names=names, channels=3 if grey_as_rgb else dataset.channels)
    dataset.metadata(recipe.data.metadata)  # A misspelt column shows here.
    return with_metadata_domains(dataset, recipe.data.metadata)


def make_plan(recipe: Recipe, dataset: Dataset | None = None) -> Plan:
    """Everything that can be wrong with a recipe or its data shows here, before training starts.

    Pass the result of `read_data` as `dataset` to check its files, and those of the tests, once for many runs.
    """
    dataset = read_data(recipe) if dataset is None else dataset
    wanted = recipe.data
    alike = _pixel_options(wanted)
    recipe = recipe.updated({"test": [alike | test.model_dump(exclude_none=True) for test in recipe.test]})
    read = _TESTS.setdefault(dataset, {})
    for test in recipe.test:
        if repr(test) not in read:
            read[repr(test)] = read_test(test, dataset.class_names, dataset.channels)
    tests = tuple(read[repr(test)] for test in recipe.test)
    splits = data.split(dataset, hold_out=wanted.hold_out, validation=wanted.validation, seed=wanted.split_seed)
    splits = without_leaks(recipe, splits, tests)
    recipe, description = _settle_model(recipe, splits)
    recipe = _settle_training(recipe, TASKS[dataset.task](description), splits.train)
    unlabelled = None
    if wanted.unlabelled:
        options = Source.model_validate(alike | wanted.unlabelled.model_dump(exclude_none=True))
        unlabelled = data.load_unlabelled(expand(options.source), options, channels=dataset.channels)
    return Plan(recipe, description, splits, dataset.fingerprint(), unlabelled, tests)


def starting_model(recipe: Recipe) -> keras.Model | None:
    """The trained model that a recipe starts from. `None` if it starts from an architecture."""
    start = recipe.model.start
    if start is None or start in ARCHITECTURES:
        return None
    names = [*ARCHITECTURES, *zoo.list_models()]
    if start not in names and start.replace("-", "_").isidentifier() and not Path(start).exists():
        raise unknown("architecture or model", start, names)
    return zoo.load(expand(start))


def working_sizes(dataset: Dataset, task: Task) -> list[Size]:
    rows = dataset.table[["height", "width", "pixel_size"]].itertuples(index=False)
    return [task.working_size((height, width), pixel_size) for height, width, pixel_size in rows]


def crops_per_example(sizes: list[Size], task: Task) -> Array:
    """How many crops cover each example once, given their working sizes. For a classifier that is one."""
    areas: Array = np.prod(sizes, axis=1)
    return np.clip(areas / (task.description.input_size or 1) ** 2, 1, None)


def _pixel_options(source: Source) -> dict[str, Any]:
    """How the training images become pixels. Any others that the model sees must be read the same way."""
    keys = {"bands", "value_range"} | (
        {"appearance"} if source.appearance and source.appearance.is_preprocessing else set()
    )
    return source.model_dump(include=keys, exclude_none=True)


def _load(source: Source, **like: Any) -> Dataset:
    return data.load(expand(source.source), source, **like)


def read_test(test: TestData, class_names: tuple[str, ...], channels: int) -> Dataset:
    """The rows of a `[[test]]` table that are marked as test or, if none is, all of them."""
    dataset = _load(test, class_names=class_names, channels=channels)
    marked = np.flatnonzero(dataset.table["split"] == "test")
    part = dataset.select(marked) if len(marked) else dataset
    return part if test.name is None else part.as_one_domain(test.name)


def _settle_model(recipe: Recipe, splits: Splits) -> tuple[Recipe, Description]:
    train = splits.train
    sensors: tuple[Sensor, ...] = ()
    dense, table, wanted = TASKS[train.task].dense, train.table, recipe.model
    side = float(np.median(np.sqrt(table["height"] * table["width"])))
    defaults: dict[str, Any] = {"channels": train.channels, "conditional": bool(recipe.data.metadata)}
    if start := starting_model(recipe):
        known = describe(start)
        kept = ["input_size", "point_radius"] if dense else ["input_size"]
        if set(train.class_names) <= set(known.class_names):
            # Images far below the model's size are patches of such images, and enlarging them would change their scale.
            are_whole = table[["height", "width"]].max(axis=1).median() >= (known.image_size or 0) / NEAR
            kept += ["pixel_size", "image_size"] if are_whole else ["pixel_size"]
        sensors = known.sensors
        defaults |= {key: value for key in kept if (value := getattr(known, key)) is not None}
        if not dense and known.input_size and wanted.input_size not in (None, known.input_size):
            raise InputError(f"{wanted.start} resizes to {known.input_size} px, which model.input_size cannot change.")
    else:
        defaults["from"] = "unet" if dense else "resnet_small"
    defaults.setdefault("input_size", min(128, 16 * math.ceil(side / 16)) if dense else int(np.clip(side, 28, 224)))
    if wanted.image_size or wanted.pixel_size:
        defaults = {key: value for key, value in defaults.items() if key not in ("image_size", "pixel_size")}
    elif table["pixel_size"].notna().all() and "image_size" not in defaults:
        zoom = 1 if dense else side / (wanted.input_size or defaults["input_size"])
        defaults.setdefault("pixel_size", float(f"{table['pixel_size'].median() * zoom:.3g}"))

    recipe = _with_defaults(recipe, "model", defaults)
    # Weights that were trained on frozen statistics fail within a few steps on those of a batch.
    if start and describe(start).frozen_statistics and not wanted.freeze:
        recipe = _with_defaults(recipe, "training", {"freeze_statistics": 1})
    elif not recipe.training.freeze_statistics:
        recipe = recipe.updated({"training.freeze_statistics": None})
    if recipe.model.conditional and not recipe.data.metadata:
        raise InputError("A conditional model learns from metadata. Name a column with --metadata or data.metadata.")
    scale = recipe.model.model_dump(
        include={"input_size", "image_size", "pixel_size", "point_radius"}, exclude_none=True
    )
    reading = recipe.data.model_dump(include={"bands", "value_range", "crop"})
    reading["sensors"] = sensors_of([train, splits.validation], sensors)
    appearance = recipe.data.appearance
    preprocessing = appearance.kind if appearance and appearance.is_preprocessing else None
    return recipe, Description(train.task, train.class_names, **scale, **reading, preprocessing=preprocessing)


def _settle_training(recipe: Recipe, task: Task, train: Dataset) -> Recipe:
    wanted, start = recipe.training, _settled(recipe.model.start)
    if wanted.loss not in (None, *task.losses):
        raise unknown(f"{task.name} loss", wanted.loss, task.losses)
    if wanted.metric not in (None, *task.rankings):
        raise unknown(f"{task.name} metric", wanted.metric, task.rankings)
    batch_size = wanted.batch_size or (8 if task.dense else 32)
    if (pixels := batch_size * _settled(task.description.input_size) ** 2) > MAX_BATCH_PIXELS:
        raise InputError(
            f"A batch would have {pixels:,} pixels, and the limit is {MAX_BATCH_PIXELS:,}. "
            "Lower training.batch_size or model.input_size."
        )
    steps = wanted.steps_per_epoch or math.ceil(crops_per_example(working_sizes(train, task), task).sum() / batch_size)
    fine_tuning = start not in ARCHITECTURES and not recipe.model.freeze
    defaults = {
        "batch_size": batch_size,
        "steps_per_epoch": steps,
        "epochs": int(np.clip(math.ceil(ENOUGH_STEPS / steps), FEWEST_EPOCHS, MOST_EPOCHS)),
        "learning_rate": {"adamw": 3e-3, "sgd": 1e-2}[wanted.optimizer] / (10 if fine_tuning else 1),
        "loss": task.losses[0],
        "metric": task.metric,
        "balance_classes": 0 if task.dense else 0.5,
    }
    recipe = _with_defaults(recipe, "training", defaults)
    # A flip can change a class (6 and 9, left and right lung), and seldom changes what a pixel is.
    augment = {"flip": "all", "color": 0.3} if task.dense else {"shift": 0.06, "zoom": 0.15, "color": 0.3}
    return recipe if recipe.augment else recipe.updated({"augment": augment})


def _with_defaults(recipe: Recipe, table: str, defaults: dict[str, Any]) -> Recipe:
    given = getattr(recipe, table).model_dump(by_alias=True, exclude_none=True)
    return recipe.updated({table: defaults | given})


def _settled(value: T | None) -> T:
    assert value is not None, "make_plan fills in every default"
    return value
