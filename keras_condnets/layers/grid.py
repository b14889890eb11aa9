"""The layers that put images and feature maps onto a grid, and take them off it."""

from collections.abc import Sequence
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


@keras.saving.register_keras_serializable(package="keras_condnets")
class PackMaps(keras.layers.Layer):
    """Joins feature maps into one on the coarsest grid. Each block of `factor` x `factor` values becomes channels."""

    def __init__(self, factors: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.factors = [whole("factor", factor) for factor in factors]

    def call(self, maps: list[Tensor]) -> Tensor:
        batch, rows, columns, _ = ops.shape(maps[-1])
        packed = []
        for x, factor in zip(maps, self.factors, strict=True):
            lines = ops.reshape(x, (batch * rows, factor, columns, factor * x.shape[-1]))
            packed.append(ops.reshape(ops.swapaxes(lines, 1, 2), (batch, rows, columns, factor**2 * x.shape[-1])))
        return ops.concatenate(packed, axis=-1)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return (*input_shape[-1][:3], sum(f**2 * shape[-1] for f, shape in zip(self.factors, input_shape, strict=True)))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "factors": list(self.factors)}


@keras.saving.register_keras_serializable(package="keras_condnets")
class UnpackMap(keras.layers.Layer):
    """Takes the map of `channels` channels that `PackMaps` put at channel `start` with this `factor` back out."""

    def __init__(self, start: int, channels: int, factor: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start, self.channels, self.factor = start, channels, factor

    def call(self, packed: Tensor) -> Tensor:
        (batch, rows, columns, _), factor = ops.shape(packed), self.factor
        own = packed[:, :, :, self.start : self.start + factor**2 * self.channels]
        blocks = ops.reshape(own, (batch * rows, columns, factor, factor * self.channels))
        return ops.reshape(ops.swapaxes(blocks, 1, 2), (batch, rows * factor, columns * factor, self.channels))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *(side and side * self.factor for side in input_shape[1:3]), self.channels)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "start": self.start, "channels": self.channels, "factor": self.factor}
