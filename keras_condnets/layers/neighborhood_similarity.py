"""The neighborhood similarity layer."""

from typing import Any

import keras
from keras import ops

from keras_condnets.errors import InputError
from keras_condnets.layers.arguments import (
    MAP_RANKS,
    MAP_SHAPES,
    MAX_NEIGHBORHOOD,
    flag,
    positive,
    side_limit,
    whole,
    whole_or_none,
)
from keras_condnets.ops.similarity import neighborhood_similarity
from keras_condnets.types import Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_condnets")
class NeighborhoodSimilarity(keras.layers.Layer):
    """Replaces each pixel's features by their cosine similarity to the pixels around it.

    That keeps shape and discards appearance: the output stays the same when the features are shifted, scaled, negated
    or rotated. The layer has no weights, and usually follows a network's first convolution.

    Args:
        size: The side of the square neighborhood, odd and from 3 to 101. In a volume it is a cube, of up to 21.
        include_center: Whether to keep the channel that compares a pixel with itself.
        centering_window: Centre each pixel on the mean of the square or cube of this side around it, in place of the
            whole image's. Set it for a model that trains on crops or predicts in tiles.
        epsilon: Added to each squared norm, so that a flat image gives 0.

    Input shape:
        `(batch, height, width, channels)` or `(batch, depth, height, width, channels)`. Only `channels` must be known
        in advance.

    Output shape:
        The input's, with `size**2 - 1` channels for images and `size**3 - 1` for volumes, or one more with the centre.
        Offsets are in row-major order, and a neighbour outside the image gives 0.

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
        self.size = whole("size", size, 3, MAX_NEIGHBORHOOD)
        if self.size % 2 == 0:
            raise InputError(f"`size` must be odd, so that the neighborhood has a centre. Received: size={size}")
        self.include_center = flag("include_center", include_center)
        self.centering_window = whole_or_none("centering_window", centering_window, 2)
        self.epsilon = positive("epsilon", epsilon)

    @property
    def reach(self) -> int | None:
        """The radius of its receptive field in pixels, or None when the mean is image-wide."""
        return None if self.centering_window is None else self.size // 2 + self.centering_window // 2

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) not in MAP_RANKS or not input_shape[-1]:
            raise InputError(
                f"Layer {self.name!r} needs an input of shape {MAP_SHAPES} with a known number of channels. "
                f"Received: shape={input_shape}"
            )
        whole("size", self.size, 3, side_limit(MAX_NEIGHBORHOOD, len(input_shape) - 2))
        self.input_spec = keras.InputSpec(ndim=len(input_shape))

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, "float64" if self.compute_dtype == "float64" else "float32")
        y = neighborhood_similarity(x, self.size, self.include_center, self.centering_window, self.epsilon)
        return ops.cast(y, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.size ** (len(input_shape) - 2) - (not self.include_center))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "size": self.size,
            "include_center": self.include_center,
            "centering_window": self.centering_window,
            "epsilon": self.epsilon,
        }
