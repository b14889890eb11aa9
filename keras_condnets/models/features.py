"""The layers whose outputs say what kind of image a model sees, and the summary of them that it carries."""

import zlib
from collections import Counter
from dataclasses import replace

import keras
import numpy as np
from keras import layers

from keras_condnets.layers.feature_summary import FeatureSummary
from keras_condnets.layers.transformer import ScaledResidual, TokensToMap
from keras_condnets.models.description import carriers
from keras_condnets.models.graph import is_graph
from keras_condnets.models.receptive_field import Call, calls

LAYERS = 8
SAMPLED_WEIGHTS = 256
"""Of each variable. Training moves nearly all of them, and reading them all would slow every call of `predict`."""
ACTIVATIONS = (layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU)
UPSAMPLING = (layers.Conv2DTranspose, layers.UpSampling2D)


def feature_layers(model: keras.Model) -> tuple[str, ...]:
    """The names of a few activations, evenly from the first to the last of the encoder."""
    every = [call for call in calls(model) if not is_graph(call.layer)]
    uses, dense = Counter(call.layer.name for call in every), len(model.outputs[0].shape) == 4
    head = max((i for i, call in enumerate(every) if getattr(call.layer, "weights", None)), default=len(every))
    end = next((i for i, call in enumerate(every[:head]) if isinstance(call.layer, UPSAMPLING)), head)
    usable = [
        call
        for call in every[:end]
        if uses[call.layer.name] == 1 and call.output.shape[-1] and (not dense or len(call.output.shape) == 4)
    ]
    # A dense layer that has maps after it belongs to a condition.
    last_map = max((i for i, call in enumerate(usable) if len(call.output.shape) > 2), default=0)
    usable = [call for i, call in enumerate(usable) if i >= last_map or not isinstance(call.layer, layers.Dense)]
    for kind in (TokensToMap, ScaledResidual):
        if chosen := [call for call in usable if isinstance(call.layer, kind)]:
            break
    else:
        chosen = list(filter(_is_activation, usable)) or usable
    spread = np.linspace(0, len(chosen) - 1, min(LAYERS, len(chosen))).round().astype(int)
    return tuple(chosen[i].layer.name for i in spread)


def _is_activation(call: Call) -> bool:
    built_in = getattr(call.layer, "activation", None) not in (None, keras.activations.linear)
    return built_in or isinstance(call.layer, ACTIVATIONS) or type(call.layer).__name__ in ("Relu", "ReLU")


def weights_checksum(model: keras.Model) -> int:
    """It does not depend on the order of the variables, which freezing can change."""
    values = (np.asarray(keras.ops.stop_gradient(variable.value)).ravel() for variable in model.weights)  # No copies.
    # An odd step, so that the sample does not keep to a few channels.
    return sum(zlib.crc32(flat[:: flat.size // SAMPLED_WEIGHTS | 1].tobytes()) for flat in values)


def current_summary(model: keras.Model) -> FeatureSummary | None:
    """The summary of training features that a model carries, unless its weights have changed since."""
    summaries = [carrier.summary for carrier in carriers(model) if carrier.summary]
    checksum = weights_checksum(model) if summaries else None
    return next((summary for summary in summaries if summary.weights == checksum), None)


def carry_summary(model: keras.Model, summary: FeatureSummary) -> None:
    """Give `model` a summary that holds for its present weights."""
    summary = replace(summary, weights=weights_checksum(model))
    for carrier in carriers(model, required=True):
        carrier.summary = summary
