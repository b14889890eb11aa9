"""From a recipe to a plan: the data read, checked and split, and every open choice made."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from keras_condnets import data, zoo
from keras_condnets.data import Dataset, Splits
from keras_condnets.data.splits import interleaved
from keras_condnets.errors import InputError, unknown
from keras_condnets.evaluation.provenance import with_metadata_domains
from keras_condnets.layers import Description
from keras_condnets.models import ARCHITECTURES, describe
from keras_condnets.tasks import TASKS, Task
from keras_condnets.training.defaults import crops_per_example, positive_class, settle, working_sizes
from keras_condnets.training.exposure import without_leaks
from keras_condnets.training.recipe import Augment, Recipe, Source, TestData, expand
from keras_condnets.training.sources import data_at, model_at
from keras_condnets.training.volumes import slice_volumes, with_fewer_slices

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
    reasons: tuple[str, ...] = ()
    """What was chosen from the data, and why."""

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
    def reuse(self) -> int:
        return self.recipe.training.reuse or 1

    @property
    def fresh_steps(self) -> int:
        """How many steps of an epoch take examples that are new in it."""
        return math.ceil(self.steps_per_epoch / self.reuse)

    @property
    def metric(self) -> str:
        return _settled(self.recipe.training.metric)


def read_data(recipe: Recipe) -> Dataset:
    """The recipe's `[data]`, with classes in the starting model's order if that model knows them all."""
    dataset = _load(recipe.data, channels=recipe.model.channels)
    if start := starting_model(recipe):
        known, channels = describe(start), start.inputs[0].shape[-1]
        if known.task not in (dataset.task, *TASKS[dataset.task].starts_from):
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


def make_plan(recipe: Recipe, dataset: Dataset | None = None, pretrained: bool | None = None) -> Plan:
    """Everything that can be wrong with a recipe or its data shows here, before training starts.

    Pass the result of `read_data` as `dataset` to check its files, and those of the tests, once for many runs.
    `pretrained` says whether the default start is the pretrained one. By default it is, if its weights can be had.
    """
    dataset = read_data(recipe) if dataset is None else dataset
    if positive := recipe.data.positive or positive_class(recipe, dataset):
        recipe = recipe.updated({"data.positive": positive})
    read, wanted = _TESTS.setdefault(dataset, {}), recipe.data
    dataset = dataset.with_positive(positive) if positive else dataset
    alike = _pixel_options(wanted)
    recipe = recipe.updated({"test": [alike | test.model_dump(exclude_none=True) for test in recipe.test]})
    for test in recipe.test:
        if (key := repr((test, dataset.class_names))) not in read:
            read[key] = read_test(test, dataset.class_names, dataset.channels)
    tests = tuple(read[repr((test, dataset.class_names))] for test in recipe.test)
    splits = data.split(dataset, hold_out=wanted.hold_out, validation=wanted.validation, seed=wanted.split_seed)
    splits = without_leaks(recipe, splits, tests)
    start = starting_model(recipe)
    recipe, splits, notes = slice_volumes(recipe, splits, describe(start) if start else None)
    recipe, description, reasons = settle(recipe, splits, start, pretrained)
    if limit := recipe.training.validation_crops:
        splits = _with_less_validation(splits, TASKS[dataset.task](description), limit)
    unlabelled = None
    if wanted.unlabelled:
        options = Source.model_validate(alike | wanted.unlabelled.model_dump(exclude_none=True))
        unlabelled = data.load_unlabelled(expand(options.source), options, channels=dataset.channels)
    return Plan(recipe, description, splits, dataset.fingerprint(), unlabelled, tests, (*notes, *reasons))


def starting_model(recipe: Recipe) -> keras.Model | None:
    """The trained model that a recipe starts from. `None` if it starts from an architecture."""
    start = recipe.model.start
    if start is None or start in ARCHITECTURES:
        return None
    names = [*ARCHITECTURES, *zoo.list_models()]
    if start not in names and start.replace("-", "_").isidentifier() and not Path(start).exists():
        raise unknown("architecture or model", start, names)
    return model_at(start)


def _pixel_options(source: Source) -> dict[str, Any]:
    """How the training images become pixels. Any others that the model sees must be read the same way."""
    keys = {"bands", "value_range"} | (
        {"appearance"} if source.appearance and source.appearance.is_preprocessing else set()
    )
    return source.model_dump(include=keys, exclude_none=True)


def _load(source: Source, **like: Any) -> Dataset:
    return data.as_dataset(data_at(source.source), source, **like)


def read_test(test: TestData, class_names: tuple[str, ...], channels: int) -> Dataset:
    """The rows of a `[[test]]` table that are marked as test or, if none is, all of them."""
    dataset = _load(test, class_names=class_names, channels=channels)
    marked = np.flatnonzero(dataset.table["split"] == "test")
    part = dataset.select(marked) if len(marked) else dataset
    return part if test.name is None else part.as_one_domain(test.name)


def _with_less_validation(splits: Splits, task: Task, limit: int) -> Splits:
    """About `limit` crops of the validation data, evenly from its domains or two classes. Large images are cut."""
    validation, description = splits.validation, task.description
    if task.target in ("mask", "instances") and not description.image_size:
        validation = validation.central(_settled(description.input_size) * max(2, math.isqrt(limit // 8)))
    order = np.random.default_rng(0).permutation(len(validation))
    strata = (
        validation.labels if task.target == "label" and task.classes == 2 else validation.table["domain"].to_numpy()
    )
    order = order[interleaved(strata[order])]
    crops = crops_per_example(working_sizes(validation, task), task)
    validation, limit, note = with_fewer_slices(validation, crops, limit)
    kept = np.sort(order[: np.searchsorted(np.cumsum((crops * validation.depths)[order]), limit) + 1])
    note += f" To bound the time, {len(kept):,} of the validation images are scored." * (len(kept) < len(order))
    return splits._replace(validation=validation.select(kept), rule=splits.rule + note)


def _settled[T](value: T | None) -> T:
    assert value is not None, "make_plan fills in every default"
    return value
