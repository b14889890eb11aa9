"""The auxiliary network of a conditional model."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any, Self

import keras
from keras import layers, ops

from keras_condnets.errors import InputError
from keras_condnets.layers.arguments import channel_counts, flag, side_limit, whole, whole_or_none
from keras_condnets.layers.metadata import Column
from keras_condnets.ops.bilinear import resize
from keras_condnets.ops.windows import window_mean
from keras_condnets.types import Shape, Tensor

CONVOLUTIONS = {2: layers.Conv2D, 3: layers.Conv3D}
"""By the dimensions of the grid."""


@keras.saving.register_keras_serializable(package="keras_condnets")
class AuxiliaryNetwork(keras.layers.Layer):
    """Takes the image, and gives `(z, predicted metadata)`. `z` is what modulates the main network.

    It is made frozen and loads frozen, because stock `fit` has no metadata loss to guide it, and the paper found that
    worse than no conditioning. `training.with_metadata` trains it.

    Args:
        columns: The metadata to predict.
        widths: The channels of its convolutions, each of stride 2. The last one's output, before activation, is `z`.
            With none, it takes the features of a pretrained network in place of the image.
        pool: `z` is pooled to `pool` positions along each axis, whatever the image's size. The paper's is 9 x 9 x 54.
        cell: Make `z` a map, with an entry for each cell of this side in pixels, instead of one vector for the image.
        window: How many cells across each entry of that map averages.
        direct: Give the predicted metadata as `z`: the paper's ablation.
        dimensions: 2 for images, and 3 for volumes.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        widths: Sequence[int] = (16, 32, 32, 54),
        pool: int = 1,
        cell: int | None = None,
        window: int = 5,
        direct: bool = False,
        dimensions: int = 2,
        **kwargs: Any,
    ) -> None:
        # Keras passes a change of `trainable` on to sublayers only if it is a change, so it must start out true.
        super().__init__(**kwargs | {"trainable": True})
        self.columns, self.widths = tuple(columns), channel_counts("widths", widths, 0)
        self.dimensions = whole("dimensions", dimensions, min(CONVOLUTIONS), max(CONVOLUTIONS))
        self.pool, self.cell = whole("pool", pool, 1, side_limit(64, dimensions)), whole_or_none("cell", cell)
        self.window, self.direct = whole("window", window, 1, 1023), flag("direct", direct)
        if cell and (cell % 2 ** len(widths) or pool != 1):
            raise InputError(
                f"A map of conditions needs pool=1, and a `cell` that {len(widths)} halvings divide. "
                f"Received: cell={cell}, pool={pool}"
            )
        convolution = CONVOLUTIONS[dimensions]
        self.convolutions = [
            convolution(width, 3, 2, "same", kernel_initializer="he_normal", dtype=self.dtype_policy, name=f"conv{i}")
            for i, width in enumerate(self.widths, start=1)
        ]
        self.metadata_head = layers.Dense(sum(c.width for c in columns), dtype=self.variable_dtype, name="metadata")
        self.trainable = False

    @property
    def reach(self) -> int | None:
        """How far an entry's receptive field extends beyond its cell, in pixels. None if `z` is image-wide."""
        return self.cell * (self.window // 2 + 1) if self.cell else None

    def build(self, input_shape: Shape) -> None:
        for convolution, channels in zip(self.convolutions, (input_shape[-1], *self.widths), strict=False):
            convolution.build((None, *[None] * self.dimensions, channels))
        self.features = (self.widths[-1] if self.widths else input_shape[-1] or 0) * self.pool**self.dimensions
        self.metadata_head.build((None, self.features))

    def call(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # A converted model's input may span 1 or 255. The logarithm tames the second and hardly bends the first.
        x = self.convolutions[0](ops.sign(images) * ops.log(1 + ops.abs(images))) if self.widths else images
        for convolution in self.convolutions[1:]:
            x = convolution(ops.relu(x))
        z = self._pooled(ops.cast(x, self.variable_dtype))
        # At unit scale, `z` cannot push the modulation far on an image unlike any in training.
        z = z - ops.mean(z, axis=-1, keepdims=True)
        z = z * ops.rsqrt(ops.mean(ops.square(z), axis=-1, keepdims=True) + 1e-6)
        predicted = self.metadata_head(ops.relu(z))
        if self.direct:
            parts = self.by_column(predicted).items()
            z = ops.concatenate([ops.softmax(part) if column.categories else part for column, part in parts], axis=-1)
        return z, predicted

    def by_column(self, predicted: Tensor) -> dict[Column, Tensor]:
        """Split the predicted metadata: logits for a column of categories, and one scaled number for any other."""
        ends = accumulate(column.width for column in self.columns)
        return {
            column: predicted[..., end - column.width : end] for column, end in zip(self.columns, ends, strict=True)
        }

    def compute_output_spec(self, images: Tensor) -> tuple[Tensor, Tensor]:
        cells = [side and -(-side // self.cell) for side in images.shape[1:-1]] if self.cell else []
        outputs = self.metadata_head.units
        z = outputs if self.direct else self.features
        return tuple(keras.KerasTensor((images.shape[0], *cells, n), self.variable_dtype) for n in (z, outputs))

    def get_config(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("pool", "cell", "window", "direct")}
        if self.dimensions != 2:  # Without it, a 2-D model also loads in the releases that lack this argument.
            plain["dimensions"] = self.dimensions
        return {
            **super().get_config(),
            "columns": list(map(asdict, self.columns)),
            "widths": list(self.widths),
            **plain,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        return cls([Column(**column) for column in config.pop("columns")], **config)

    def _pooled(self, x: Tensor) -> Tensor:
        if self.cell:
            extra = self.cell // 2 ** len(self.widths)
            return window_mean(ops.average_pool(x, extra, padding="same") if extra > 1 else x, self.window)
        if self.pool == 1:
            return ops.mean(x, axis=tuple(range(1, self.dimensions + 1)))
        return ops.reshape(resize(x, *[self.pool] * self.dimensions), (-1, self.features))
