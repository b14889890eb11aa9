"""Reading and changing what a model says about itself."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_condnets.errors import InputError
from keras_condnets.layers.described import Described, Description, TaskName, numbered
from keras_condnets.models.graph import all_layers
from keras_condnets.models.receptive_field import tiling
from keras_condnets.types import Array


def describe(model: keras.Model) -> Description:
    """The task, class names, threshold and working scale of a model.

    A model that carries none, or that was given another head by hand, is described from its shapes.
    """
    guess = _from_shapes(model)
    for layer in all_layers(model):
        if isinstance(layer, Described):
            carried = layer.description
            if (carried.task, len(carried.class_names)) == (guess.task, len(guess.class_names)):
                return carried
    return replace(guess, **tiling(model))


def redescribe(model: keras.Model, **changes: Any) -> None:
    """Change fields of a model's `Description` in place: `redescribe(model, class_names=["benign", "tumour"])`."""
    before = describe(model)
    after = replace(before, **changes)
    if len(after.class_names) != len(before.class_names):
        raise InputError(f"The model has {len(before.class_names)} classes. Received: {list(after.class_names)}")
    for carrier in carriers(model, required=True):
        carrier.description = after


def seen_images(model: keras.Model) -> Array:
    """The sorted uint64 digests of the images that any part of `model` is known to have been trained on."""
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *(carrier.seen for carrier in carriers(model))]))


def add_seen_images(model: keras.Model, digests: ArrayLike) -> None:
    """Record that `model` was trained on the images with these digests. They are saved and copied with it."""
    for carrier in carriers(model, required=True):
        carrier.seen = np.union1d(carrier.seen, np.asarray(digests, np.uint64))


def carriers(model: keras.Model, required: bool = False) -> list[Described]:
    """The layers that hold a model's description. There are several if it was put together from several models."""
    found = [layer for layer in all_layers(model) if isinstance(layer, Described)]
    if required and not found:
        raise InputError(f"{model.name} has nowhere to keep a description. Pass it through `models.adapt` first.")
    return found


def measured(model: keras.Model) -> keras.Model:
    """`model`, with the grid and halo that it carries brought up to date with its layers."""
    for layer in all_layers(model):
        if isinstance(layer, Described):
            layer.description = replace(layer.description, **tiling(model))
    return model


def _from_shapes(model: keras.Model) -> Description:
    inputs, outputs = getattr(model, "inputs", None) or [], getattr(model, "outputs", None) or []
    if len(inputs) != 1 or len(outputs) != 1 or len(inputs[0].shape) != 4 or len(outputs[0].shape) not in (2, 4):
        raise InputError(
            "Expected a built functional or Sequential model with one input (batch, height, width, channels) and one "
            f"output (batch, classes) or (batch, height, width, classes). {model.name} has inputs "
            f"{[x.shape for x in inputs]} and outputs {[y.shape for y in outputs]}."
        )
    *axes, classes = outputs[0].shape
    if classes is None:
        raise InputError(f"{model.name} does not say how many classes it has: its output is {outputs[0].shape}.")
    task: TaskName = "classification" if len(axes) == 1 else "segmentation" if classes > 1 else "detection"
    return Description(task, numbered(classes), input_size=inputs[0].shape[1])
