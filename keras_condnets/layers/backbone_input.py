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
        layer_names: Its layers.
        pretrained: Whether those started from published weights.
        fine_tuning: `"frozen"`, `"low_rank"` or `"full"`. Only with the last do those layers learn.
    """

    def __init__(
        self,
        backbone: str,
        layer_names: Sequence[str] = (),
        pretrained: bool = False,
        fine_tuning: str = "full",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.backbone, self.layer_names, self.pretrained = backbone, tuple(layer_names), pretrained
        self.fine_tuning = fine_tuning

    def call(self, pixels: Tensor) -> Tensor:
        return pixels

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"backbone": self.backbone, "layer_names": list(self.layer_names), "pretrained": self.pretrained}
        return {**super().get_config(), **own, "fine_tuning": self.fine_tuning}
