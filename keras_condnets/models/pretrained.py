"""Putting a backbone's weights into a model, and asking a model about its backbone."""

import re
from collections.abc import Mapping

import keras

from keras_condnets.layers import BackboneInput
from keras_condnets.models.adapt import adapt
from keras_condnets.models.backbones import backbone_named
from keras_condnets.models.graph import all_layers
from keras_condnets.types import Array, PathLike, Tensor


class Start:
    """The backbone that a factory builds on, and its weights. They are read first, so that a failure comes quickly."""

    def __init__(self, backbone: str, weights: PathLike | None) -> None:
        from safetensors.numpy import load_file

        self.name, self.backbone = backbone, backbone_named(backbone)
        self.tensors: Mapping[str, Array] = {} if weights is None else load_file(self.backbone.fetch(weights))
        self.marker = BackboneInput(backbone, pretrained=bool(self.tensors), name="backbone_input")

    def channels(self, wanted: int) -> int:
        """Published weights are for three channels. `finish` fits them to others."""
        return 3 if self.tensors else wanted

    def enter(self, pixels: Tensor) -> Tensor:
        return self.marker(pixels)

    def finish(self, model: keras.Model, channels: int) -> keras.Model:
        """Fill in every layer of the backbone, and fit the model to `channels`. A missing weight fails."""
        own = [layer for layer in model.layers if layer.weights and re.fullmatch(self.backbone.layers, layer.name)]
        self.marker.layer_names = tuple(layer.name for layer in own)
        for layer in own if self.tensors else ():
            for variable in layer.weights:
                variable.assign(self.backbone.read(self.tensors, layer.name, variable.name))
        return model if channels == model.inputs[0].shape[-1] else adapt(model, channels=channels)


def pretrained_variables(model: keras.Model) -> list[keras.Variable]:
    """Those of the layers that started from published weights, with the modulation of any that are conditional."""
    markers = [layer for layer in all_layers(model) if isinstance(layer, BackboneInput) and layer.pretrained]
    names = {name for marker in markers for name in marker.layer_names}
    return [variable for layer in all_layers(model) if layer.name in names for variable in layer.weights]
