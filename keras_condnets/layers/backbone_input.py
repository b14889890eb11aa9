"""The layer through which a model remembers its backbone."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_condnets.types import Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_condnets")
class BackboneInput(keras.layers.Layer):
    """Passes pixels on to a backbone unchanged, and carries what training must know about it through saving.

    Args:
        backbone: Its name.
        layer_names: Its layers that have weights.
        pretrained: Whether those started from published weights.
    """

    def __init__(self, backbone: str, layer_names: Sequence[str] = (), pretrained: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backbone, self.layer_names, self.pretrained = backbone, tuple(layer_names), pretrained

    def call(self, pixels: Tensor) -> Tensor:
        return pixels

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"backbone": self.backbone, "layer_names": list(self.layer_names), "pretrained": self.pretrained}
        return {**super().get_config(), **own}
