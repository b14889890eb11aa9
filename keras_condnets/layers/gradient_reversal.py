"""The layer behind domain-adversarial training."""

from typing import Any

import keras
from keras import ops

from keras_condnets.layers.arguments import number
from keras_condnets.types import Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_condnets")
class GradientReversal(keras.layers.Layer):
    """Passes its input on, and multiplies the gradient coming back by `-strength` (Ganin et al. 2016).

    Before a classifier of domains, it teaches the layers below to make the domains look alike. To follow a schedule,
    pass `strength` when calling it.
    """

    def __init__(self, strength: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.strength = number("strength", strength)

    def call(self, inputs: Tensor, strength: Tensor | None = None) -> Tensor:
        held = ops.stop_gradient(inputs)
        return held - ops.cast(self.strength if strength is None else strength, inputs.dtype) * (inputs - held)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "strength": self.strength}
