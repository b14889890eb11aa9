"""The model with which a run begins."""

import inspect
from typing import Any

import keras
import numpy as np

from keras_condnets import models
from keras_condnets.errors import InputError, unknown
from keras_condnets.layers import AuxiliaryNetwork, NeighborhoodSimilarity
from keras_condnets.layers.input_statistics import NOTHING
from keras_condnets.models.adapt import taking_pixels, with_both_classes
from keras_condnets.models.conditioning import with_statistics
from keras_condnets.models.description import carriers, carry
from keras_condnets.models.graph import all_layers
from keras_condnets.tasks import TASKS, task_of
from keras_condnets.training.defaults import working_sizes
from keras_condnets.training.plan import Plan, starting_model


def build_model(plan: Plan) -> keras.Model:
    """The plan's architecture with seeded weights, or its trained model with the plan's classes and methods."""
    keras.utils.set_random_seed(plan.recipe.seed)
    start = starting_model(plan.recipe)
    model = _from_architecture(plan) if start is None else _from_trained(start, plan)
    built, wanted = models.describe(model), plan.recipe.model
    if wanted.freeze and _methods(model) - (_methods(start) if start else set()):
        raise InputError("model.freeze trains the head alone, so new NSL or conditioning would never learn. Drop one.")
    (models.freeze if wanted.freeze else models.unfreeze)(model)
    frozen = models.describe(start).frozen_statistics if start and wanted.freeze else False
    frozen = frozen or bool(plan.recipe.training.freeze_statistics)
    own = {"grid": built.grid, "halo": built.halo, "input_range": None, "frozen_statistics": frozen}
    carry(model, **vars(plan.description) | own)
    for carrier in carriers(model):  # The plan knows the scale and range. Its augmented crops would only mislead.
        carrier.note, carrier.fixed, carrier.watching = NOTHING, frozenset(), False
    task, train = task_of(model), plan.splits.train
    sizes, order = working_sizes(train, task), np.random.default_rng(0).permutation(len(train))
    return task.prepared(model, ((train.target(row), sizes[row]) for row in order))


def _methods(model: keras.Model) -> set[tuple[type, int | None]]:
    found = (layer for layer in all_layers(model) if isinstance(layer, NeighborhoodSimilarity | AuxiliaryNetwork))
    return {(type(layer), getattr(layer, "size", None)) for layer in found}


def _from_architecture(plan: Plan) -> keras.Model:
    wanted = plan.recipe.model
    factory = models.ARCHITECTURES[str(wanted.start)]
    accepted = inspect.signature(factory).parameters
    for key in wanted.options.keys() & {"num_classes", "metadata", *type(wanted).model_fields}:
        raise InputError(f"model.options cannot set {key}. It comes from the data, or from a key of [model].")
    for key in wanted.options.keys() - accepted:
        raise unknown(f"option of {wanted.start}", key, accepted)
    shared = {"channels", "input_size", "parallel", "normalization", "groups", "modulate", "direct"}
    arguments = wanted.model_dump(include=shared, exclude_none=True) | wanted.options
    task, names = TASKS[plan.description.task], plan.description.class_names
    classes = len(names) if task.dense else max(2, len(names))
    model = factory(classes, neighborhood=wanted.neighborhood or None, metadata=_metadata(plan), **arguments)
    if TASKS[built := models.describe(model).task].output == task.output:
        return model
    if built not in task.starts_from:
        raise InputError(f"{wanted.start} is for {built}, and the data is for {task.name}.")
    return models.adapt(model, task=task.name, class_names=names)


def _from_trained(start: keras.Model, plan: Plan) -> keras.Model:
    wanted, metadata = plan.recipe.model, _metadata(plan)
    is_conditional = metadata or any(isinstance(layer, AuxiliaryNetwork) for layer in all_layers(start))
    changes_kind = wanted.normalization and not (is_conditional and wanted.normalization in ("batch", "group"))
    if wanted.options or wanted.groups or wanted.parallel is not None or changes_kind:
        raise InputError(
            f"{wanted.start} is built already, so model.options, groups and parallel cannot apply, and normalization "
            "only as the batch or group statistics of a conditional model."
        )
    start, side = taking_pixels(start), plan.input_size
    grey = np.full((1, side, side, start.inputs[0].shape[-1]), 128, np.float32)
    task_of(both := with_both_classes(start)).check(np.asarray(both(grey))[0], str(wanted.start))
    # Here it is for training.freeze_statistics to say when batch normalisation is frozen.
    model = models.adapt(
        start,
        task=plan.description.task,
        class_names=plan.description.class_names,
        channels=wanted.channels,
        frozen_statistics=False,
    )
    models.unfreeze(model)
    sizes = [layer.size for layer in all_layers(model) if isinstance(layer, NeighborhoodSimilarity)]
    if sizes and wanted.neighborhood == 0:
        raise InputError(f"{wanted.start} has a neighborhood of {sizes[0]}, which can be resized but not removed.")
    if wanted.neighborhood and not sizes:
        model = models.insert_similarity(model, size=wanted.neighborhood)
    elif wanted.neighborhood and set(sizes) != {wanted.neighborhood}:
        model = models.resize_similarity(model, wanted.neighborhood)
    kind: Any = wanted.normalization
    if metadata:
        options = wanted.model_dump(include={"modulate", "direct"}, exclude_none=True)
        model = models.conditionalize(model, metadata, kind=kind, **options)
    elif kind:
        model = with_statistics(model, kind)
    return model


def _metadata(plan: Plan) -> dict[str, Any] | None:
    """Each column's categories or range, from the training data alone."""
    if not plan.recipe.model.conditional:
        return None
    columns = plan.splits.train.metadata(plan.recipe.data.metadata)
    return {
        name: values if values.dtype == object else (np.fmin.reduce(values), np.fmax.reduce(values))
        for name, values in columns.items()
    }
