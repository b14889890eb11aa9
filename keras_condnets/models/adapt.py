"""Fitting a trained model to other classes and channels, and freezing it for fine-tuning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from keras_condnets.errors import InputError, unknown
from keras_condnets.layers import AuxiliaryNetwork, Described, Description
from keras_condnets.layers.described import numbered
from keras_condnets.models.description import describe, redescribe
from keras_condnets.models.graph import Rewriter, all_layers, copy_of


def adapt(
    model: keras.Model,
    *,
    num_classes: int | None = None,
    channels: int | None = None,
    class_names: Sequence[str] | None = None,
    **description: Any,
) -> keras.Model:
    """A copy of `model` for other classes or input channels, with every weight that still fits.

    Naming classes resets the threshold and working scale, which belonged to the old ones; pass `threshold`,
    `image_size` or `pixel_size` to set them anew. Names that the model knows keep their part of the head.
    Otherwise the head starts afresh if the number of classes changes.
    A grey image stands for equal channels. Bands past a colour model's own start with no effect.
    """
    old = describe(model)
    for key in description.keys() - vars(old):
        raise unknown("argument", key, ["num_classes", "channels", "freeze", *vars(old)])
    if num_classes is not None or class_names is not None:
        names = numbered(num_classes or 0) if class_names is None else tuple(class_names)
        if num_classes not in (None, len(names)) or (len(names) != 1 if old.task == "detection" else len(names) < 2):
            raise InputError(
                "Expected two or more classes (one for detection), with as many `class_names` if both are given. "
                f"Received for {old.task}: num_classes={num_classes}, class_names={class_names}"
            )
        description = {"class_names": names, "threshold": 0.5, "image_size": None, "pixel_size": None, **description}
    if channels is not None and channels < 1:
        raise InputError(f"`channels` must be 1 or more. Received: {channels}")
    new = replace(
        old, **description if channels in (None, model.inputs[0].shape[-1]) else {"bands": None} | description
    )

    known = class_names is not None and set(new.class_names) <= set(old.class_names)
    changed = new.class_names != old.class_names if known else len(new.class_names) != len(old.class_names)
    bare = not any(isinstance(layer, Described) for layer in all_layers(model))
    adapted = _Adapter(new, head(model) if changed else None, bare).rewrite(model, channels)
    if known and changed:
        columns = [old.class_names.index(name) for name in new.class_names]
        head(adapted).set_weights([weight[..., columns] for weight in head(model).get_weights()])
    redescribe(adapted, **vars(new))
    return adapted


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

    An auxiliary network stays frozen: `training.with_metadata` is the way to train it.
    """
    for layer in all_layers(model):
        layer.trainable = not isinstance(layer, AuxiliaryNetwork)


class _Adapter(Rewriter):
    def __init__(self, description: Description, resized_head: keras.Layer | None, needs_carrier: bool) -> None:
        super().__init__()
        self.description, self.resized_head, self.needs_carrier = description, resized_head, needs_carrier

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if self.needs_carrier and isinstance(args[0], keras.KerasTensor):
            self.needs_carrier, args = False, (Described(self.description, name="described")(args[0]), *args[1:])
        if layer is self.resized_head:
            size = "units" if isinstance(layer, keras.layers.Dense) else "filters"
            return copy_of(layer, **{size: len(self.description.class_names)})(*args, **kwargs)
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
