"""What prediction needs of a model, and a Keras model in that form."""

import math
import operator
from collections.abc import Iterable
from functools import cached_property
from typing import Protocol, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from keras_condnets import zoo
from keras_condnets.errors import InputError
from keras_condnets.layers import CropLike, Described, Description, PadToGrid
from keras_condnets.models import describe
from keras_condnets.models.graph import all_layers, graph_of
from keras_condnets.models.receptive_field import receptive_fields
from keras_condnets.runtime import stalls_on_one_image
from keras_condnets.storage import model_fingerprint
from keras_condnets.types import Array, Tensor

TYPICAL_BYTES_PER_PIXEL = 720
LIVE_MAPS = 4.5
"""How many feature maps of the largest size a forward pass holds at its peak, as measured on a conditional U-Net."""
KEPT = "_condnets_network"
"""The attribute in which a model keeps its trace, so that both are freed together."""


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
    """Traces the model once and reads its current weights on every call, so it can follow a model in training.

    Attributes:
        spec: What `forward` takes.
        forward: The traced model, for pixels in 0..255 whatever range it was fitted on. A dense one from elsewhere
            gets images padded to the size or grid that it needs.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model, self.description = model, describe(model)
        _, height, width, self.channels = model.inputs[0].shape
        if height != width:
            raise InputError(f"Expected a model whose input is square or of any size. Received: {height} x {width}")
        dense = len(model.outputs[0].shape) == 4
        pads = dense and not any(isinstance(layer, PadToGrid) for layer in all_layers(model))
        pad, crop = PadToGrid(height or self.description.grid, dtype="float32"), CropLike(dtype="float32")
        if pads:  # Cropping would hide an output of another size.
            size = (pad.grid * math.ceil((height or 256) / pad.grid),) * 2
            found = tuple(model.compute_output_spec(keras.KerasTensor((None, *size, self.channels))).shape[1:3])
            if None not in found and found != size:
                raise InputError(f"Expected a model whose output has its input's size. For {size} it gives {found}.")

        def forward(images: Tensor) -> Tensor:
            if ends := self.description.input_range:
                images = images * ((ends[1] - ends[0]) / 255) + ends[0]
            outputs = tf.cast(model(pad(images) if pads else images, training=False), "float32")
            return crop([outputs, images]) if pads else outputs

        side = None if dense else self.description.input_size
        self.spec = tf.TensorSpec((None, side, side, self.channels), "float32")
        self.forward = tf.function(forward).get_concrete_function(self.spec)
        self._attributes = _attributes(model)

    def is_current(self) -> bool:
        """Whether tracing again would give the same graph.

        A trace reads weights afresh, but not an activation, a dtype policy or what a `Normalization` was adapted to.
        """
        now = _attributes(self.model)
        unchanged = len(now) == len(self._attributes) and all(map(operator.is_, now, self._attributes))
        return unchanged and describe(self.model) == self.description

    @cached_property
    def bytes_per_pixel(self) -> float:
        """An estimate of the memory that a dense model's forward pass takes."""
        fields = receptive_fields(self.model)
        maps = keras.tree.flatten([operation.output for operation in graph_of(self.model).operations])
        known = (x.shape[-1] / fields[id(x)].stride ** 2 for x in maps if len(x.shape) == 4 and id(x) in fields)
        return float(4 * LIVE_MAPS * max(known))

    def __call__(self, images: Array) -> Array:
        copies = 2 if len(images) == 1 and stalls_on_one_image() else 1
        try:
            return np.asarray(self.forward(tf.concat([images] * copies, axis=0)))[: len(images)]
        except tf.errors.InvalidArgumentError as error:
            height, width = images.shape[1:3]
            raise InputError(f"{self.model.name} cannot take an image of {width} x {height} pixels.") from error


def _attributes(model: keras.Model) -> list[object]:
    return [value for layer in (model, *all_layers(model)) for name, value in vars(layer).items() if name != KEPT]


def as_network(model: zoo.ModelLike | Network) -> Network:
    """`model` as a `Network`. A Keras model is traced again only once it has changed."""
    if isinstance(model, Network) and not isinstance(model, keras.Model):
        return model
    attributes = vars(model := zoo.as_model(model))
    if KEPT not in attributes or not attributes[KEPT].is_current():
        attributes[KEPT] = KerasNetwork(model)
    network: Network = attributes[KEPT]
    return network


def assumptions(network: Network) -> list[str]:
    """What had to be guessed about a model from elsewhere, and would spoil its predictions if it were wrong."""
    layers = list(all_layers(network.model)) if isinstance(network, KerasNetwork) else []
    if not layers or any(isinstance(layer, Described) for layer in layers):
        return []
    notes = []
    if not any(isinstance(layer, keras.layers.Rescaling | keras.layers.Normalization) for layer in layers):
        notes.append(
            "The model gets pixels in 0..255, and has no Rescaling layer. If it was trained on another scale, its "
            "predictions are wrong until that scaling is inside the model."
        )
    if network.description.task == "detection":
        notes.append("The model's one channel is read as a heat map of points. A mask needs a softmax over two.")
    return notes


def fingerprint(network: Network) -> str:
    """A digest that changes with the model: of its description, its weights and its output for a fixed image.

    The output identifies the graph, whatever its layers are called. A `Network` may add its own `fingerprint`.
    """
    side = network.description.input_size or 64
    probe = np.random.default_rng(0).uniform(0, 255, (1, side, side, network.channels)).astype(np.float32)
    weights: Iterable[Array] = network.model.get_weights() if isinstance(network, KerasNetwork) else []
    return model_fingerprint(network.description, [network(probe), *weights], getattr(network, "fingerprint", None))
