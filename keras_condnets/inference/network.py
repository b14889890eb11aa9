"""What prediction needs of a model, and a Keras model in that form."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from keras_condnets import zoo
from keras_condnets.inference.novelty import levels
from keras_condnets.inference.tiling import NO_MARGINS, Margins
from keras_condnets.inference.tracing import Tracer
from keras_condnets.layers import Described, Description
from keras_condnets.layers.feature_summary import FeatureSummary
from keras_condnets.models import describe
from keras_condnets.models.adapt import FIRST_CLASS, with_both_classes
from keras_condnets.models.description import carriers
from keras_condnets.models.features import current_summary, weights_checksum
from keras_condnets.models.graph import all_layers, graph_of
from keras_condnets.models.receptive_field import receptive_fields, tiling
from keras_condnets.runtime import stalls_on_one_image
from keras_condnets.storage import model_fingerprint
from keras_condnets.types import Array, Tensor

TYPICAL_BYTES_PER_PIXEL = 720
LIVE_MAPS = 4.5
"""How many feature maps of the largest size a forward pass holds at its peak, as measured on a conditional U-Net."""
PROBE_TOLERANCE = 0.03
"""The relative change in features that rounding can explain, even in half precision."""
KEPT = "_condnets_network"
"""The attribute in which a model keeps its trace, so that both are freed together."""


@runtime_checkable
class Network(Protocol):
    """Whatever turns pixels into probabilities, such as a model on a server. It stands in for a Keras model.

    One that knows its training data also has a `summary_digest` and `with_novelty`, as `KerasNetwork` does. One
    whose `trims` is true takes a tile's margins too.
    """

    @property
    def description(self) -> Description: ...

    @property
    def channels(self) -> int: ...

    def __call__(self, images: Array, /) -> Array:
        """Probabilities for a float32 `(batch, height, width, channels)` array in 0..255, at working scale."""


class KerasNetwork(Tracer):
    """Traces the model once and reads its current weights on every call, so it can follow a model in training.

    Attributes:
        scored: If the model has a summary in force, the graph of its probabilities, novelty levels and mean features.
    """

    def __init__(self, model: keras.Model, trims: bool = False) -> None:
        super().__init__(model, trims)
        self._summary = current_summary(model)
        self.scored = self._scored(self._summary) if self._summary else None
        _ = self.scored or self.forward  # Tracing may set attributes.
        self._attributes = _attributes(model)

    @cached_property
    def forward(self) -> Any:
        """The graph of the probabilities alone."""
        return self.trace(lambda probabilities, _: probabilities)

    @property
    def summary_digest(self) -> str | None:
        """Of the summary that `with_novelty` goes by. `None` if there is none, or the weights have changed since."""
        summary = self._summary
        return summary.digest if self.scored and summary and summary.weights == weights_checksum(self.model) else None

    def _scored(self, summary: FeatureSummary) -> Any:
        """`None` if the weights are those of the summary, and the graph is not."""

        def give(probabilities: Tensor, features: Tensor) -> tuple[Tensor, ...]:
            if features.shape[-1] != len(summary.probe):
                raise KeyError(summary.layers)
            return probabilities, levels(summary, features), tf.reduce_mean(features, [1, 2] if self.dense else [])

        with suppress(KeyError):
            graph = self.trace(give, summary.layers)
            change = np.linalg.norm(self.run(graph, self.probe())[2][0] - summary.probe)
            if change <= PROBE_TOLERANCE * np.linalg.norm(summary.probe):
                return graph
        return None

    def is_current(self) -> bool:
        """Whether tracing again would give the same graph.

        A trace reads weights afresh, but not an activation, a dtype policy or what a `Normalization` was adapted to.
        """
        now = _attributes(self.model)
        unchanged = len(now) == len(self._attributes) and all(map(operator.is_, now, self._attributes, strict=True))
        regained = not self._summary and current_summary(self.model)  # As when earlier weights are put back.
        return unchanged and not regained and describe(self.model) == self.description

    @cached_property
    def halo(self) -> int | None:
        """What its layers need. The description of a model from release 0.1.0 asks for more."""
        halo: int | None = tiling(self.model)["halo"]
        return halo

    @cached_property
    def bytes_per_pixel(self) -> float:
        """An estimate of the memory that a dense model's forward pass takes."""
        fields = receptive_fields(self.model)
        maps = keras.tree.flatten([operation.output for operation in graph_of(self.model).operations])
        known = (x.shape[-1] / fields[id(x)].stride ** 2 for x in maps if len(x.shape) == 4 and id(x) in fields)
        return float(4 * LIVE_MAPS * max(known) * (1 + stalls_on_one_image()))

    def __call__(self, images: Array, margins: Margins | Array = NO_MARGINS) -> Array:
        return (
            self.with_novelty(images, margins)[0]
            if self.scored
            else np.asarray(self.run(self.forward, images, margins))
        )

    def with_novelty(self, images: Array, margins: Margins | Array = NO_MARGINS) -> tuple[Array, Array]:
        """The probabilities, and the `novelty.levels` of each image or of each of its cells."""
        probabilities, found, _ = self.run(self.scored, images, margins)
        return probabilities, found


def _attributes(model: keras.Model) -> list[object]:
    return [value for layer in (model, *all_layers(model)) for name, value in vars(layer).items() if name != KEPT]


def as_network(model: zoo.ModelLike | Network) -> Network:
    """`model` as a `Network`. A Keras model is traced again only once it has changed."""
    if isinstance(model, Network) and not isinstance(model, keras.Model):
        return model
    attributes = vars(model := with_both_classes(zoo.as_model(model)))
    if KEPT not in attributes or not attributes[KEPT].is_current():
        attributes[KEPT] = KerasNetwork(model, trims=True)
    network: Network = attributes[KEPT]
    return network


def assumptions(network: Network) -> list[str]:
    """What had to be guessed about a model from elsewhere, and would spoil its predictions if it were wrong."""
    layers = list(all_layers(network.model)) if isinstance(network, KerasNetwork) else []
    if not layers or any(isinstance(layer, Described) for layer in layers):
        return []
    notes = []
    scaling = keras.layers.Rescaling | keras.layers.Normalization
    if not any(isinstance(layer, scaling) and layer.name != FIRST_CLASS for layer in layers):
        notes.append(
            "The model gets pixels in 0..255, and has no Rescaling layer. If it was trained on another scale, its "
            "predictions are wrong until that scaling is inside the model."
        )
    if network.description.task == "detection":
        notes.append("The model's one channel is read as a heat map of points. A mask needs a softmax over two.")
    return notes


def has_stale_summary(network: Network) -> bool:
    """Whether the model carries a summary of training features that its weights or layers have left behind."""
    if not isinstance(network, KerasNetwork):
        return False
    return any(carrier.summary for carrier in carriers(network.model)) and not network.summary_digest


def fingerprint(network: Network) -> str:
    """A digest that changes with the model: of its description, its weights and its output for a fixed image.

    The output identifies the graph, whatever its layers are called. A `Network` may add its own `fingerprint`.
    """
    side = network.description.input_size or 64
    probe = np.random.default_rng(0).uniform(0, 255, (1, side, side, network.channels)).astype(np.float32)
    weights: Iterable[Array] = network.model.get_weights() if isinstance(network, KerasNetwork) else []
    return model_fingerprint(network.description, [network(probe), *weights], getattr(network, "fingerprint", None))
