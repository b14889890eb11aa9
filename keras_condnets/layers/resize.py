"""The layer through which a classifier takes images of any size."""

from typing import Any

import keras

from keras_condnets.layers.arguments import whole
from keras_condnets.ops.resize import resize
from keras_condnets.types import Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_condnets")
class Resize(keras.layers.Layer):
    """Resizes `(batch, height, width, channels)` images to `size` x `size`, bilinearly and antialiased.

    Unlike `keras.layers.Resizing(antialias=True)`, it compiles with XLA and exports to ONNX and LiteRT.
    """

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = whole("size", size)

    def call(self, images: Tensor) -> Tensor:
        resized = resize(keras.ops.cast(images, "float32"), self.size, self.size)
        return keras.ops.cast(resized, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.size, self.size, input_shape[-1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size}
