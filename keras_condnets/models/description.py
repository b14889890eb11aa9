"""Reading and changing what a model says about itself."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_condnets.errors import InputError, require_type, unknown
from keras_condnets.layers.described import OUTPUT_RANKS, Described, Description, TaskName, numbered
from keras_condnets.layers.input_statistics import SMALL, InputStatistics
from keras_condnets.layers.sensor import Sensor, ValueRange, nominal_range
from keras_condnets.models.graph import all_layers, tap
from keras_condnets.models.receptive_field import tiling
from keras_condnets.types import Array

PIXELS = (0.0, 255.0)
OVERSHOOT = 0.25
"""The share of 0..1 or 0..255 by which noise and other augmentation may exceed it."""
HOT = 8
"""Stray pixels that are this many times further from zero than all the rest do not count towards the range."""
NEAR = 1.25
"""Images within this factor of a model's `image_size` are taken for whole ones at its working scale."""
AMENDED = frozenset({"input_range", "value_range", "sensors", "image_size", "input_size", "crop"})
"""The fields that stock `fit` may change, unless the user has set them."""


def describe(model: keras.Model) -> Description:
    """The task, class names, threshold, working scale and input range of a model.

    It is what the model carries, amended by the size and range of the images that stock `fit` has given it.
    """
    description = carried(model)
    for carrier in carriers(model)[:1]:
        if fitted := InputStatistics.of(carrier.note):
            changes = _range_changes(_at_input(fitted, model, carrier)) | _size_changes(fitted, description)
            if model.inputs[0].shape[1]:
                changes.pop("input_size", None)
            return replace(description, **{key: changes[key] for key in changes.keys() - carrier.fixed})
    return description


def carried(model: keras.Model) -> Description:
    """The description as it was set. If there is none that fits the output, one is made from the shapes."""
    guess = _from_shapes(model)
    output = len(model.outputs[0].shape), len(guess.class_names)
    for carrier in carriers(model):
        if (OUTPUT_RANKS[carrier.description.task], len(carrier.description.class_names)) == output:
            return carrier.description
    frozen = any(carrier.description.frozen_statistics for carrier in carriers(model))
    return replace(guess, **tiling(model), frozen_statistics=frozen)


def redescribe(model: keras.Model, **changes: Any) -> None:
    """Change fields of a model's `Description` in place: `redescribe(model, class_names=["benign", "tumour"])`.

    A size or range that is set here holds, whatever the model is fitted on afterwards.
    """
    carry(model, **changes)
    for carrier in carriers(model):
        carrier.fixed |= AMENDED.intersection(changes)


def carry(model: keras.Model, **changes: Any) -> None:
    """Like `redescribe`, for values that later fitting may amend."""
    before = carried(model)
    for key in changes.keys() - vars(before):
        raise unknown("field of a description", key, vars(before))
    after = replace(before, **changes)
    if len(after.class_names) != len(before.class_names):
        raise InputError(f"The model has {len(before.class_names)} classes. Received: {list(after.class_names)}")
    if OUTPUT_RANKS[after.task] != OUTPUT_RANKS[before.task]:
        raise InputError(f"An output of shape {model.outputs[0].shape} does not fit the task {after.task!r}.")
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
    for carrier in carriers(model):
        carrier.description = replace(carrier.description, **tiling(model))
    return model


def _at_input(fitted: InputStatistics, model: keras.Model, carrier: Described) -> InputStatistics:
    """The statistics in the units of the model's input, where the user has put some rescaling before the carrier."""
    if carrier.input is model.inputs[0]:
        return fitted
    _, height, width, channels = model.inputs[0].shape
    side, probe = int(fitted.longest), tap(model, carrier)
    probe = keras.Model(probe.input, probe.outputs[0])
    images = (np.full((1, height or side, width or side, channels), value, np.float32) for value in PIXELS)
    black, white = (float(keras.ops.mean(keras.ops.cast(probe(x, training=False), "float32"))) for x in images)
    if np.allclose((black, white), PIXELS):
        return fitted
    if not white > black:  # It normalises each image by itself, or inverts it: the input's own range is not known.
        return fitted._replace(low=0, high=0)
    levels = (round(255 * (value - black) / (white - black), 3) for value in fitted[:5])
    return fitted._replace(**dict(zip(fitted._fields[:5], levels, strict=True)), fraction=0.5)


def _range_changes(fitted: InputStatistics) -> dict[str, Any]:
    """Readers give pixels in 0..255. `sensors` maps arrays like the fitted ones there, and `input_range` maps back."""
    if fitted.low >= fitted.high:
        return {}
    black, white = _black_and_white(fitted)
    if (black, white) == PIXELS and (fitted.high >= SMALL or not fitted.fraction):
        return {"input_range": None}
    darkest, kinds = min(1, white - black), [True]
    if white - black > 255:  # Values that fit in 8 bits are read as 8 bits, unless a fitted image was that dark too.
        darkest, kinds = 255 if fitted.dimmest <= 255 else 256, [False, True]
    sensors = tuple(Sensor(black, white, floating, darkest) for floating in kinds)
    return {
        "input_range": None if (black, white) == PIXELS else (black, white),
        "sensors": sensors,
        "value_range": None,
    }


def _black_and_white(fitted: InputStatistics) -> ValueRange:
    """The usual range that the values came from or, for standardised and other signed ones, their extremes."""
    bound = HOT * max(-fitted.solid_low, fitted.solid_high)
    low = fitted.solid_low if -fitted.low > bound > 0 else fitted.low
    high = fitted.solid_high if fitted.high > bound > 0 else fitted.high
    for white in (1.0, 255.0):
        slack = OVERSHOOT * white if fitted.fraction and high > white / 2 else 0
        if -slack <= low and high <= white + slack:
            return 0.0, white
    if low >= 0:
        return nominal_range(low, high, floating=False)
    return next(((-end, end) for end in (0.5, 1.0) if -end <= low and high <= end), (low, high))


def _size_changes(fitted: InputStatistics, description: Description) -> dict[str, Any]:
    """Whatever would resize or cut images like the fitted ones gives way. `pixel_size` does not: arrays have none."""
    shortest, longest = int(fitted.shortest), int(fitted.longest)
    if OUTPUT_RANKS[description.task] == 2:
        return {} if shortest == longest == description.crop else {"crop": None}
    changes: dict[str, Any] = {"input_size": longest} if description.halo is None else {}  # The side of blended tiles.
    if size := description.image_size:
        if shortest < size / NEAR or longest > size * NEAR:
            changes["image_size"] = None
        elif shortest == longest:
            changes["image_size"] = longest
    return changes


def _from_shapes(model: keras.Model) -> Description:
    require_type("model", model, keras.Model, "a Keras model, such as `zoo.load` gives")
    inputs, outputs = getattr(model, "inputs", None) or [], getattr(model, "outputs", None) or []
    if inputs and len(inputs[0].shape) == 5:
        raise InputError(
            f"{model.name} is a 3-D model: its input is {inputs[0].shape}. Only 2-D models can be trained, run, scored "
            "and exported here, on volumes slice by slice. Use Keras's own `fit`, `predict` and `export` for this one."
        )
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
