"""The neighborhood similarity layer."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_condnets.errors import InputError
from keras_condnets.ops.similarity import neighborhood_similarity
from keras_condnets.types import Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_condnets")
class NeighborhoodSimilarity(keras.layers.Layer):
    """Replaces each pixel's features by their cosine similarity to the pixels around it.

    That keeps shape and discards appearance: the output stays the same when the features are shifted, scaled, negated
    or rotated. The layer has no weights, and usually follows a network's first convolution.

    Args:
        size: The side of the square neighborhood, odd and at least 3.
        include_center: Whether to keep the channel that compares a pixel with itself.
        centering_window: Centre each pixel on the mean of the N x N pixels around it, in place of the whole image's.
            Set it for a model that trains on crops or predicts in tiles.
        epsilon: Added to each squared norm, so that a flat image gives 0.

    Input shape:
        `(batch, height, width, channels)`. Only `channels` must be known in advance.

    Output shape:
        `(batch, height, width, size * size - 1)`, or `size * size` with the centre. Offsets are in row-major order,
        and a neighbour outside the image gives 0.

    Example:
        >>> NeighborhoodSimilarity(size=5)(keras.random.normal((2, 32, 32, 16))).shape
        TensorShape([2, 32, 32, 24])

    Reference:
        Tasdizen, Sajjadi, Javanmardi and Ramesh, "Appearance invariance in convolutional networks with neighborhood
        similarity".
    """

    def __init__(
        self,
        size: int,
        include_center: bool = False,
        centering_window: int | None = None,
        epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        # Without autocast, float32 features are not rounded to half precision on their way to a float32 mean.
        super().__init__(**{"autocast": False, **kwargs})
        if not (isinstance(size, int | np.integer) and size >= 3 and size % 2):
            raise InputError(f"`size` must be an odd whole number of at least 3. Received: size={size!r}")
        if not (centering_window is None or (isinstance(centering_window, int | np.integer) and centering_window >= 2)):
            raise InputError(
                "`centering_window` must be None or a whole number of at least 2. "
                f"Received: centering_window={centering_window!r}"
            )
        if not (isinstance(epsilon, int | float | np.floating) and 0 < epsilon < math.inf):
            raise InputError(f"`epsilon` must be a positive number. Received: epsilon={epsilon!r}")
        self.size = int(size)
        self.include_center = bool(include_center)
        self.centering_window = None if centering_window is None else int(centering_window)
        self.epsilon = float(epsilon)

    @property
    def reach(self) -> int | None:
        """How many pixels away an input can affect an output, or None when the mean is image-wide."""
        return None if self.centering_window is None else self.size // 2 + self.centering_window // 2

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 4 or not input_shape[-1]:
            raise InputError(
                f"Layer {self.name!r} needs an input of shape (batch, height, width, channels) with a known number of "
                f"channels. Received: shape={input_shape}"
            )
        self.input_spec = keras.InputSpec(ndim=4)

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, "float64" if self.compute_dtype == "float64" else "float32")
        y = neighborhood_similarity(x, self.size, self.include_center, self.centering_window, self.epsilon)
        return ops.cast(y, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:3], self.size**2 - (not self.include_center))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "size": self.size,
            "include_center": self.include_center,
            "centering_window": self.centering_window,
            "epsilon": self.epsilon,
        }
