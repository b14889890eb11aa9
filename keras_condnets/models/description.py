"""Reading and changing what a model says about itself."""

from dataclasses import replace
from typing import Any

import keras

from keras_condnets.errors import InputError
from keras_condnets.layers.described import Described, Description, TaskName, numbered
from keras_condnets.models.graph import all_layers
from keras_condnets.models.receptive_field import tiling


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
    carriers = [layer for layer in all_layers(model) if isinstance(layer, Described)]
    if not carriers:
        raise InputError(f"{model.name} has nowhere to keep a description. Pass it through `models.adapt` first.")
    for carrier in carriers:
        carrier.description = after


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
