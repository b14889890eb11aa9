"""What prediction needs of a model, and a Keras model in that form."""

import hashlib
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from keras_condnets import zoo
from keras_condnets.errors import InputError
from keras_condnets.layers import Description, PadToGrid
from keras_condnets.models import describe
from keras_condnets.models.description import all_layers
from keras_condnets.models.reach import reaches
from keras_condnets.models.rewriting import graph_of
from keras_condnets.tasks.task import Array

TYPICAL_BYTES_PER_PIXEL = 512
LIVE_MAPS = 3
"""How many feature maps of the largest size a forward pass holds at its peak."""


@runtime_checkable
class Network(Protocol):
    """Whatever turns pixels into probabilities, such as a model on a server. It stands in for a Keras model."""

    @property
    def description(self) -> Description: ...

    @property
    def channels(self) -> int: ...

    def __call__(self, images: Array, /) -> Array:
        """Probabilities for a float32 `(batch, height, width, channels)` array in 0..255, at working scale."""


class KerasNetwork:
    """Traces the model once and reads its current weights on every call, so it can follow a model in training."""

    def __init__(self, model: keras.Model) -> None:
        self.model, self.description = model, describe(model)
        _, self._side, width, self.channels = model.inputs[0].shape
        if self._side != width:
            raise InputError(f"Expected a model whose input is square or of any size. Received: {self._side} x {width}")
        self._dense = len(model.outputs[0].shape) == 4
        pads_itself = any(isinstance(layer, PadToGrid) for layer in all_layers(model))
        self._multiple = self._side or (1 if pads_itself else self.description.grid)
        side = None if self._dense else self.description.input_size
        signature = tf.TensorSpec((None, side, side, self.channels), "float32")
        forward = tf.function(lambda images: tf.cast(model(images, training=False), "float32"))
        self._forward = forward.get_concrete_function(signature)

    def __call__(self, images: Array) -> Array:
        if not self._dense:
            return np.asarray(self._forward(tf.constant(images)))
        _, height, width, _ = images.shape
        below, beside = -height % self._multiple, -width % self._multiple
        if below or beside:
            images = np.pad(images, [(0, 0), (0, below), (0, beside), (0, 0)], mode="edge")
        return np.asarray(self._forward(tf.constant(images)))[:, :height, :width]


def as_network(model: zoo.ModelLike | Network) -> Network:
    if isinstance(model, Network) and not isinstance(model, keras.Model):
        return model
    return KerasNetwork(zoo.as_model(model))


def bytes_per_pixel(network: Network) -> float:
    """An estimate of the memory that a dense model's forward pass takes."""
    if not isinstance(network, KerasNetwork):
        return TYPICAL_BYTES_PER_PIXEL
    reach = reaches(network.model)
    maps = keras.tree.flatten([operation.output for operation in graph_of(network.model).operations])
    known = (x.shape[-1] / reach[id(x)].stride ** 2 for x in maps if len(x.shape) == 4 and id(x) in reach)
    return float(4 * LIVE_MAPS * max(known))


def fingerprint(network: Network) -> str:
    """A digest that changes with the model: of its description, its answer to a fixed image and any weights at hand.

    The answer stands for what cannot be read: a graph apart from the names in it, or a model on a server.
    """
    side = network.description.input_size or 64
    probe = np.random.default_rng(0).uniform(0, 255, (1, side, side, network.channels)).astype(np.float32)
    weights: Iterable[Array] = network.model.get_weights() if isinstance(network, KerasNetwork) else []
    state = hashlib.sha256(repr(network.description).encode())
    for array in (network(probe), *weights):
        state.update(np.asarray(array).tobytes())
    return state.hexdigest()
