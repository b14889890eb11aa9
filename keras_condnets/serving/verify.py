"""Comparing an export with Keras, and finding the layer that makes it fail."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_condnets.errors import InputError
from keras_condnets.models.description import describe
from keras_condnets.models.graph import all_layers
from keras_condnets.tasks import task_of
from keras_condnets.types import Array, Tensor

SIDE = 64
TOLERANCE = 2e-3
"""The largest difference in a probability. It leaves room for a GPU's TF32 arithmetic."""

type Trial = Callable[[keras.Model, Array], None]
"""Exports a model, runs it on a batch, and raises `Fault` if something is wrong."""


class Fault(Exception):
    """Why an export is of no use, as a phrase that follows the name of a layer or model."""


def sample_images(model: keras.Model, count: int = 1, larger: bool = False) -> Array:
    """Seeded noise in whole numbers, of the size that the model was trained at or, if it allows, a `larger` oblong."""
    description, (_, own_height, own_width, channels) = describe(model), model.inputs[0].shape
    side = math.ceil((description.input_size or SIDE) / description.grid) * description.grid
    height, width = (2 * side, 3 * side) if larger else (side, side)
    shape = (count, own_height or height, own_width or width, channels)
    return np.random.default_rng(0).integers(0, 256, shape).astype(np.float32)


def keras_output(model: keras.Model, images: Any) -> Array:
    return np.asarray(model(images, training=False), np.float32)


def compare(found: Array, expected: Array) -> None:
    if not np.isfinite(expected).all():
        raise Fault("gives NaN or infinity, also in Keras")
    if found.shape != expected.shape:
        raise Fault(f"gives the shape {found.shape} once exported, and {expected.shape} in Keras")
    if not (gap := np.abs(found - expected).max()) <= TOLERANCE * max(1, np.abs(expected).max()):
        raise Fault(f"differs from Keras by {gap:.2g} once exported")


def sample_requests(model: keras.Model, count: int = 1, larger: bool = False) -> Array:
    """`sample_images`, with a border wherever they are smaller than the model's crop."""
    images, crop = sample_images(model, count, larger), describe(model).crop or 0
    rows, columns = (max(0, crop - side) + (3 if crop and larger else 0) for side in images.shape[1:3])
    return np.pad(images, [(0, 0), (0, rows), (0, columns), (0, 0)], "symmetric")


def compare_traced(model: keras.Model, inputs: Array) -> None:
    """An export is compared with the traced model that `predict` runs. This compares a trace with eager Keras."""
    compare(tf.function(lambda x: model(x, training=False))(inputs).numpy(), keras_output(model, inputs))


def check_last_layer(model: keras.Model, output: Array) -> None:
    task_of(model).check(output[0], f"Cannot export {model.name}: its last layer, {model.layers[-1].name!r},")


@contextmanager
def naming_the_layer(model: keras.Model, trial: Trial) -> Iterator[None]:
    """Turn a `Fault` into an error that names the first layer to fail `trial` by itself, on its real input."""
    try:
        yield
    except Fault as fault:
        for layer, args, kwargs in _record_calls(model, sample_images(model)):
            try:
                trial(_Alone(layer, args, kwargs), np.asarray(keras.tree.flatten(args)[0]))
            except Fault as own:
                culprit = f"layer {layer.name!r} ({type(layer).__name__}) {own}"
                break
        else:
            culprit = f"it {fault}"
        raise InputError(f"Cannot export {model.name}: {culprit}. Nothing was written.") from fault


def _record_calls(model: keras.Model, images: Array) -> list[tuple[keras.Layer, Any, Any]]:
    """Each layer, with the arguments that reached it when `model` ran on `images`."""
    calls = []

    def record(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls.append((layer, args, kwargs))
        return call(*args, **kwargs)

    originals = {layer: layer.call for layer in all_layers(model)}
    try:
        for layer, call in originals.items():
            layer.call = partial(record, layer, call)
        model(images, training=False)
    finally:
        for layer, call in originals.items():
            layer.call = call
    return calls


class _Alone(keras.Model):
    """One recorded call of a layer, from its first tensor to its first output. Other arguments are constants."""

    def __init__(self, layer: keras.Layer, args: Any, kwargs: Any) -> None:
        super().__init__(name="alone")
        self.layer, self.built = layer, True
        others = keras.tree.flatten(args)[1:]
        self.replay: Callable[[Tensor], Any] = lambda x: layer(
            *keras.tree.pack_sequence_as(args, [x, *others]), **kwargs
        )

    def call(self, x: Tensor) -> Tensor:
        return keras.tree.flatten(self.replay(x))[0]
