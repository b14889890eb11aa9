"""The layers through which classifiers and transformers take images of any size."""

from typing import Any

import keras

from keras_condnets.layers.arguments import number, whole
from keras_condnets.ops.bilinear import resize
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


@keras.saving.register_keras_serializable(package="keras_condnets")
class ResizeToPatches(keras.layers.Layer):
    """Enlarges images by about `factor`, to the nearest whole number of patches, so that none is spent on padding."""

    def __init__(self, patch: int, factor: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.patch, self.factor = whole("patch", patch), number("factor", factor, 1 / 16, 16)

    def call(self, images: Tensor) -> Tensor:
        return _resized(images, *map(self._side, keras.ops.shape(images)[1:3]))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *(side and self._side(side) for side in input_shape[1:3]), input_shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "patch": self.patch, "factor": self.factor}

    def _side(self, side: Tensor) -> Tensor:
        """In integers, so that every runtime rounds alike."""
        count = (side * round(1000 * self.factor) + 500 * self.patch) // (1000 * self.patch)
        return self.patch * (max(count, 1) if isinstance(count, int) else keras.ops.maximum(count, 1))


@keras.saving.register_keras_serializable(package="keras_condnets")
class ResizeLike(keras.layers.Layer):
    """Resizes the first of `[maps, images]` to one entry for each `stride` x `stride` pixels of the second."""

    def __init__(self, stride: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stride = whole("stride", stride)

    def call(self, inputs: list[Tensor]) -> Tensor:
        maps, images = inputs
        return _resized(maps, *(side // self.stride for side in keras.ops.shape(images)[1:3]))

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        maps, images = input_shape
        return (maps[0], *(side and side // self.stride for side in images[1:3]), maps[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "stride": self.stride}


def _resized(maps: Tensor, height: Tensor, width: Tensor) -> Tensor:
    return keras.ops.cast(resize(keras.ops.cast(maps, "float32"), height, width), maps.dtype)
