"""The pair of layers through which a dense model takes images of any size."""

from typing import Any

import keras
from keras import ops

from keras_condnets.ops.types import Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_condnets")
class PadToGrid(keras.layers.Layer):
    """Mirrors the last rows and columns until both sides are multiples of `grid`.

    Repeating the very last one instead would draw its noise out into lines, which a model takes for thin structures.
    """

    def __init__(self, grid: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.grid = grid

    def call(self, images: Tensor) -> Tensor:
        for axis in (1, 2):
            side = ops.shape(images)[axis]
            if not isinstance(side, int) or side % self.grid:
                index = ops.arange((side + self.grid - 1) // self.grid * self.grid, dtype="int32")
                images = ops.take(images, ops.maximum(ops.minimum(index, 2 * side - 1 - index), 0), axis=axis)
        return images

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        sides = (side and -(-side // self.grid) * self.grid for side in input_shape[1:3])
        return (input_shape[0], *sides, input_shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "grid": self.grid}


@keras.saving.register_keras_serializable(package="keras_condnets")
class CropLike(keras.layers.Layer):
    """Cuts the first of `[maps, images]` down to the height and width of the second."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        maps, images = inputs
        _, height, width, _ = ops.shape(images)
        return maps[:, :height, :width]

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        maps, images = input_shape
        return (*images[:3], maps[3])
