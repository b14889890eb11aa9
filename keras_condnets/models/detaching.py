"""Taking a backbone's published weights out of a model, so that its file is small, and putting them back."""

import json
from typing import Any

import keras
import numpy as np

from keras_condnets.errors import InputError
from keras_condnets.layers import BackboneInput
from keras_condnets.models.graph import Rewriter, all_layers
from keras_condnets.models.pretrained import Start, pretrained_layers
from keras_condnets.types import PathLike, Tensor


def detach_backbone(model: keras.Model) -> tuple[keras.Model, str]:
    """A copy without the layers whose weights are still as they were published, and the name of their backbone."""
    markers = [layer for layer in all_layers(model) if isinstance(layer, BackboneInput) and layer.pretrained]
    if len(markers) != 1 or markers[0].fine_tuning == "full":
        raise InputError(f"Only a frozen or low-rank pretrained backbone can be left out, and {model.name} has none.")
    start = Start(name := markers[0].backbone)
    unchanged = {
        layer
        for layer, _ in pretrained_layers(model)
        if layer.weights and all(map(np.array_equal, layer.get_weights(), start.published(layer), strict=True))
    }
    return _Detacher(name, unchanged).rewrite(model), name


def attach_backbone(model: keras.Model, weights: PathLike = "pretrained") -> keras.Model:
    """`model` itself, unless it came from `detach_backbone`."""
    absent = next((layer for layer in all_layers(model) if isinstance(layer, AbsentLayer)), None)
    if absent is None:
        return model
    return _Attacher(Start(absent.backbone, weights)).rewrite(model)


@keras.saving.register_keras_serializable(package="keras_condnets")
class AbsentLayer(keras.Layer):
    """Keeps the place of a layer of `backbone`. `original` is that layer as JSON, and `shape` that of its output."""

    def __init__(self, backbone: str, original: str, shape: list[int | None], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backbone, self.original, self.shape = backbone, original, tuple(shape)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        raise InputError(f"This file lacks the weights of {self.backbone}. `kc.zoo.load` fetches them.")

    def compute_output_spec(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return keras.KerasTensor(self.shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "backbone": self.backbone, "original": self.original, "shape": self.shape}


class _Detacher(Rewriter):
    def __init__(self, backbone: str, chosen: set[keras.Layer]) -> None:
        super().__init__()
        self.backbone, self.chosen = backbone, chosen

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if layer not in self.chosen:
            return super().apply(layer, *args, **kwargs)
        original = keras.saving.serialize_keras_object(layer)
        original.pop("build_config", None)  # Its first call builds it.
        absent = AbsentLayer(self.backbone, json.dumps(original), layer.output.shape, name=layer.name)
        return self.call_copy(layer, args, kwargs, lambda: absent)


class _Attacher(Rewriter):
    def __init__(self, start: Start) -> None:
        super().__init__()
        self.start, self.restored = start, dict[keras.Layer, keras.Layer]()

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(layer, AbsentLayer):
            return super().apply(layer, *args, **kwargs)
        if layer in self.restored:
            return self.restored[layer](*args, **kwargs)
        real = self.restored[layer] = keras.saving.deserialize_keras_object(json.loads(layer.original), safe_mode=True)
        outputs = real(*args, **kwargs)
        real.set_weights(self.start.published(real))
        return outputs
