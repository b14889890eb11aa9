"""Local context normalisation."""

from typing import Any

import keras
from keras import ops

from keras_condnets.errors import InputError
from keras_condnets.layers.arguments import positive, whole
from keras_condnets.ops.windows import full_window_mean
from keras_condnets.types import Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_condnets")
class LocalContextNormalization(keras.layers.Layer):
    """Normalises each value over the window around it and the channels of its group (Ortiz et al. 2020).

    A pixel near the border takes the nearest window that lies wholly inside the map, so a window larger than the map
    gives group normalisation. The time does not depend on the window.

    Args:
        window: The side of the window in pixels.
        channels_per_group: How many neighbouring channels share their statistics. It must divide the channels.
        epsilon: Added to the variance.
    """

    def __init__(self, window: int = 227, channels_per_group: int = 2, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.window, self.epsilon = whole("window", window, high=2**31 - 1), positive("epsilon", epsilon)
        self.channels_per_group = whole("channels_per_group", channels_per_group)

    @property
    def reach(self) -> int:
        """The radius of its receptive field, in pixels."""
        return self.window - 1

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 4 or not input_shape[-1] or input_shape[-1] % self.channels_per_group:
            raise InputError(
                f"Expected (batch, height, width, channels), with channels a multiple of `channels_per_group`, "
                f"{self.channels_per_group}. Received shape {input_shape}"
            )
        self.gamma = self.add_weight(input_shape[-1:], "ones", name="gamma", autocast=False)
        self.beta = self.add_weight(input_shape[-1:], "zeros", name="beta", autocast=False)

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, self.variable_dtype)
        # (channels, groups): products with it pool and spread faster than a fifth axis of length two does.
        members = ops.repeat(ops.eye(x.shape[-1] // self.channels_per_group, dtype=x.dtype), self.channels_per_group, 0)

        def pool(values: Tensor) -> Tensor:
            return ops.matmul(values, members / self.channels_per_group)

        def spread(values: Tensor) -> Tensor:
            return ops.matmul(values, ops.transpose(members))

        # Centred first, or the variance would be the small difference of two large numbers.
        x = x - ops.stop_gradient(spread(pool(ops.mean(x, axis=(1, 2), keepdims=True))))
        mean, square = (full_window_mean(pool(power), self.window) for power in (x, ops.square(x)))
        gain = ops.rsqrt(ops.relu(square - ops.square(mean)) + self.epsilon)
        return ops.cast((x - spread(mean)) * spread(gain) * self.gamma + self.beta, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = ("window", "channels_per_group", "epsilon")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
