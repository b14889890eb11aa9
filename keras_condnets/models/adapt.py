"""Fitting a trained model to other classes and channels, and freezing it for fine-tuning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from keras_condnets.errors import InputError, require_count, unknown
from keras_condnets.layers import AuxiliaryNetwork, CropLike, Described, Description, PadToGrid
from keras_condnets.layers.described import MOST_CHANNELS, TaskName, as_class_names, numbered
from keras_condnets.layers.input_statistics import NOTHING
from keras_condnets.models.description import AMENDED, carried, carriers, carry, describe, measured
from keras_condnets.models.graph import Rewriter, all_layers, copy_of

RESET_BY_A_NEW_HEAD = {"threshold": 0.5, "image_size": None, "pixel_size": None, "crop": None}
ENDINGS = (keras.layers.Activation, keras.layers.Softmax, keras.layers.Rescaling)
"""The layers after a head that give its scores their meaning."""
FIRST_CLASS = "first_class"
BOTH = "_condnets_both_classes"
"""The attribute in which a model keeps the view that `with_both_classes` gives, and so that view's trace."""


class Head(NamedTuple):
    """What a task asks of a model's output."""

    activation: str
    least: int
    """The fewest channels."""
    most: float = np.inf


HEADS: dict[TaskName, Head] = {}
"""Every subclass of `tasks.Task` enters its own."""


def adapt(
    model: keras.Model,
    *,
    num_classes: int | None = None,
    channels: int | None = None,
    class_names: Sequence[str] | None = None,
    **description: Any,
) -> keras.Model:
    """A copy of `model` for other classes or input channels, with every weight that still fits.

    The head starts afresh if the number of classes changes, and that resets the threshold, working scale and crop; pass
    `threshold`, `image_size`, `pixel_size` or `crop` to set them anew. A head that is kept keeps them. Names that the
    model knows keep their part of the head. Another `task` gets a fresh head too, unless this one fits it.
    A grey image stands for equal channels. Bands past a colour model's own start with no effect.
    """
    old = carried(model)
    for key in description.keys() - vars(old):
        raise unknown("argument", key, ["num_classes", "channels", "freeze", *vars(old)])
    task = replace(old, task=description.get("task", old.task)).task
    names = _class_names(old, task, num_classes, class_names)
    is_lone = has_lone_sigmoid(model) and task == old.task and len(names) > 1
    ending = HEADS[task].activation if is_lone or task != old.task else None
    ending = None if ending == last_activation(model) else ending
    known = class_names is not None and set(names) <= set(old.class_names) and not ending
    changed = names != old.class_names if known else bool(ending) or len(names) != len(old.class_names)
    splits_sigmoid = is_lone and len(names) == 2
    resets: dict[str, Any] = {}
    if changed and known:  # Of two classes that change places, the other one is now the positive one.
        resets["threshold"] = 1 - old.threshold if len(old.class_names) == 2 else 0.5
    elif changed and not splits_sigmoid:
        resets |= RESET_BY_A_NEW_HEAD
    if channels is not None:
        require_count("channels", channels, MOST_CHANNELS)
        if (channels := int(channels)) != (before := model.inputs[0].shape[-1]):
            # Grey and colour images can come from one sensor. Other bands come from another.
            resets |= {"bands": None} if {channels, before} == {1, 3} else {"bands": None, "sensors": ()}
    new = replace(replace(old, class_names=names), **resets | description)

    adapted = _Adapter(model, new, head(model) if changed else None, ending).rewrite(model, channels)
    if known and changed:
        columns = [old.class_names.index(name) for name in names]
        head(adapted).set_weights([weight[..., columns] for weight in head(model).get_weights()])
    elif splits_sigmoid:  # A softmax over minus and plus a half of the log-odds gives the same probability.
        head(adapted).set_weights([weight * [-0.5, 0.5] for weight in head(model).get_weights()])
    carry(adapted, **vars(new))
    for carrier in carriers(adapted):
        carrier.fixed = carrier.fixed.difference(resets) | AMENDED.intersection(description)
    return measured(adapted) if ending else adapted


def _class_names(old: Description, task: TaskName, count: int | None, given: Sequence[str] | None) -> tuple[str, ...]:
    if count is None and given is None and task == old.task:
        return old.class_names
    counted = old.class_names if count is None or len(numbered(count)) == len(old.class_names) else numbered(count)
    names = counted if given is None else as_class_names(given)
    _, least, most = HEADS[task]
    if count not in (None, len(names)) or not least <= len(names) <= most:
        raise InputError(
            f"Expected {least}{' or more' * (most > least)} classes for {task}, with as many `class_names` if both are "
            f"given. Received: num_classes={count}, class_names={given}"
        )
    return names


def _from_head(model: keras.Model) -> list[keras.Layer]:
    """The last layer with weights, and the `ENDINGS` that follow it."""
    layers = list(all_layers(model))
    last = max((i for i, layer in enumerate(layers) if layer.weights), default=0)
    return [layers[last], *(layer for layer in layers[last + 1 :] if isinstance(layer, ENDINGS))]


def last_activation(model: keras.Model) -> str:
    """The name of the function that turns the head's scores into the output."""
    found = (
        "softmax" if isinstance(layer, keras.layers.Softmax) else getattr(layer, "activation", None)
        for layer in reversed(_from_head(model))
    )
    names = (getattr(function, "__name__", str(function)) for function in found if function)
    return next((name for name in names if name != "linear"), "linear")


def has_lone_sigmoid(model: keras.Model) -> bool:
    """Whether this is a classifier whose one output is the probability of the second of two classes."""
    is_lone = [output.shape[1:] for output in getattr(model, "outputs", None) or ()] == [(1,)]
    return is_lone and last_activation(model) == "sigmoid" and HEADS[carried(model).task].least > 1


def with_both_classes(model: keras.Model) -> keras.Model:
    """`model` or, if it `has_lone_sigmoid`, a view that shares its layers and gives `1 - p` beside `p`."""
    if not has_lone_sigmoid(model):
        return model
    if BOTH not in (kept := vars(model)):
        (second,) = model.outputs
        first = keras.layers.Rescaling(-1, 1, dtype="float32", name=FIRST_CLASS)(second)
        both = keras.layers.Concatenate(dtype="float32", name="both_classes")([first, second])
        kept[BOTH] = keras.Model(model.inputs[0], both, name=model.name)
    view: keras.Model = kept[BOTH]
    return view


def taking_pixels(model: keras.Model) -> keras.Model:
    """A model that takes 0..255: `model` itself or, if it has an `input_range`, a copy that first maps onto that."""
    description = describe(model)
    if description.input_range is None:
        return model
    black, white = description.input_range
    copy = _Prefixer(keras.layers.Rescaling((white - black) / 255, black, dtype="float32")).rewrite(model)
    carry(copy, **vars(description) | {"input_range": None})
    for carrier in carriers(copy):
        carrier.note, carrier.fixed = NOTHING, carrier.fixed - {"input_range"}
    return copy


def head(model: keras.Model) -> keras.Layer:
    """The layer that turns features into one score per class."""
    last = [layer for layer in all_layers(model) if layer.weights][-1:]
    if not last or not isinstance(last[0], keras.layers.Dense | keras.layers.Conv2D):
        raise InputError(f"Expected the last layer with weights in {model.name} to be a Dense or Conv2D head.")
    return last[0]


def freeze(model: keras.Model) -> None:
    """Let only the head learn. Normalisation statistics stay as they are too. Compile again afterwards."""
    last = head(model)
    for layer in all_layers(model):
        layer.trainable = layer is last


def unfreeze(model: keras.Model) -> None:
    """Undo `freeze`, which `model.trainable = True` does not: Keras ignores it when the flag is already set.

    An auxiliary network stays frozen: `training.with_metadata` is the way to train it. So does batch normalisation in
    a model with `frozen_statistics`.
    """
    for layer in all_layers(model):
        layer.trainable = not isinstance(layer, AuxiliaryNetwork)
    keep_statistics(model)


def keep_statistics(model: keras.Model) -> None:
    """Freeze batch normalisation if the weights depend on its statistics, which a few steps of `fit` would replace."""
    if any(carrier.description.frozen_statistics for carrier in carriers(model)):
        for layer in all_layers(model):
            if hasattr(layer, "moving_mean"):
                layer.trainable = False


class _Prefixer(Rewriter):
    """Puts a layer between the input and everything that read it."""

    def __init__(self, first: keras.Layer) -> None:
        super().__init__()
        self.first, self.output = first, None

    def _call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if self.output is None:
            self.output = self.first(self.image)
        args = keras.tree.map_structure(lambda x: self.output if x is self.image else x, args)
        return super()._call(operation, *args, **kwargs)


class _Adapter(Rewriter):
    """With an `ending`, that activation takes the place of whatever followed the head's scores."""

    def __init__(
        self, model: keras.Model, description: Description, resized_head: keras.Layer | None, ending: str | None
    ) -> None:
        super().__init__()
        self.description, self.resized_head, self.needs_carrier = description, resized_head, not carriers(model)
        self.ending, self.replaced = ending, _from_head(model) if ending else []

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if self.needs_carrier and isinstance(args[0], keras.KerasTensor):
            self.needs_carrier, args = False, (Described(self.description, name="described")(args[0]), *args[1:])
        if layer is self.resized_head:
            size = "units" if isinstance(layer, keras.layers.Dense) else "filters"
            changes: dict[str, Any] = {size: len(self.description.class_names)}
            if self.ending:
                changes["activation"] = self.ending if layer is self.replaced[-1] else None
            return copy_of(layer, **changes)(*args, **kwargs)
        if layer in self.replaced:
            last = keras.layers.Activation(self.ending, dtype="float32", name=layer.name)
            return last(args[0]) if layer is self.replaced[-1] else args[0]
        if self.ending and isinstance(layer, PadToGrid | CropLike):  # Only a detector is trained with a frame.
            return copy_of(layer, frame=0)(*args, **kwargs)
        if isinstance(layer, keras.layers.Rescaling):
            constants = {key: _fit_constants(layer.get_config()[key], args[0].shape[-1]) for key in ("scale", "offset")}
            return copy_of(layer, **constants)(*args, **kwargs)
        return super().apply(layer, *args, **kwargs)

    def fit_weight(self, value: NDArray[Any], variable: keras.Variable) -> NDArray[Any]:
        """Bring a kernel that reads the image to the new number of channels. Other weights fit as they are."""
        if value.shape == variable.shape:
            return value
        if value.ndim != 4 or value.shape[3] != variable.shape[3]:
            raise InputError(f"The input channels cannot change: {variable.path} is not a plain convolution's kernel.")
        old, new = value.shape[2], variable.shape[2]
        if new < old or old == 1:  # Each channel stands for the grey value.
            return np.repeat(value.sum(axis=2, keepdims=True) / new, new, axis=2)
        return np.pad(value, [(0, 0), (0, 0), (0, new - old), (0, 0)])


def _fit_constants(constants: float | list[float], channels: int) -> float | list[float]:
    """Per-channel preprocessing constants, with their mean for the channels that are new."""
    if not isinstance(constants, Sequence) or len(constants) == channels:
        return constants
    kept = list(constants) if channels > len(constants) else []
    return kept + [float(np.mean(constants))] * (channels - len(kept))
