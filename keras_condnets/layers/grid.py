"""The pair of layers through which a dense model takes images of any size."""

from typing import Any

import keras
from keras import ops

from keras_condnets.layers.arguments import whole
from keras_condnets.types import Shape, Tensor


@keras.saving.register_keras_serializable(package="keras_condnets")
class PadToGrid(keras.layers.Layer):
    """Mirrors the last rows and columns until both sides are multiples of `grid`.

    Repeating the very last one instead would draw its noise out into lines, which a model takes for thin structures.

    With a `frame`, the padding is black and, except in training, that many more pixels wide on every side. A detector
    can then tell an object that the image's edge cuts, whose point is the centre of what is left of it, from one that
    a training crop cuts, whose point stays where it was.
    """

    def __init__(self, grid: int, frame: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.grid, self.frame = whole("grid", grid), whole("frame", frame, 0)

    def call(self, images: Tensor, training: bool | None = None) -> Tensor:
        if self.frame:
            frame = 0 if training else self.frame
            sides = [(frame, frame + (self.grid - side % self.grid) % self.grid) for side in ops.shape(images)[1:3]]
            framed = ops.pad(images, [(0, 0), *sides, (0, 0)])
            return ops.reshape(framed, (*ops.shape(framed)[:3], images.shape[3]))  # LiteRT forgets the channels.
        for axis in (1, 2):
            side = ops.shape(images)[axis]
            if not isinstance(side, int) or side % self.grid:
                index = ops.arange((side + self.grid - 1) // self.grid * self.grid, dtype="int32")
                images = ops.take(images, ops.maximum(ops.minimum(index, 2 * side - 1 - index), 0), axis=axis)
        return images

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        sides = (None if self.frame else side and -(-side // self.grid) * self.grid for side in input_shape[1:3])
        return (input_shape[0], *sides, input_shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "grid": self.grid, "frame": self.frame}


@keras.saving.register_keras_serializable(package="keras_condnets")
class CropLike(keras.layers.Layer):
    """Cuts the first of `[maps, images]` down to the height and width of the second. `frame` is `PadToGrid`'s."""

    def __init__(self, frame: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.frame = whole("frame", frame, 0)

    def call(self, inputs: list[Tensor], training: bool | None = None) -> Tensor:
        maps, images = inputs
        _, height, width, _ = ops.shape(images)
        start = 0 if training else self.frame
        return maps[:, start : start + height, start : start + width]

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        maps, images = input_shape
        return (*images[:3], maps[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "frame": self.frame}
