"""A Keras model as one TensorFlow graph from pixels in 0..255, with its pooled features if they are wanted."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_condnets.errors import InputError
from keras_condnets.inference.novelty import CELL, WINDOW
from keras_condnets.inference.tiling import NO_MARGINS, Margins
from keras_condnets.layers import CropLike, PadToGrid
from keras_condnets.models import describe
from keras_condnets.models.folding import folded
from keras_condnets.models.graph import all_layers, with_outputs
from keras_condnets.models.trimming import trimmed
from keras_condnets.runtime import stalls_on_one_image
from keras_condnets.types import Array, Tensor

MOST_FEATURES = 768
KNEE = 0.01
"""A dense model's features are compressed from about this size on."""
FLOOR = 1e-3
PROBE_SIDE = 64


class Tracer:
    """Its graphs take pixels in 0..255, whatever range the model was fitted on.

    A dense model from elsewhere gets images padded to the size or grid that it needs.

    Args:
        trims: Whether the graphs also take the margins of a tile, in which they spare what work they can.

    Attributes:
        spec: Of the images that the graphs take.
    """

    def __init__(self, model: keras.Model, trims: bool = False) -> None:
        self.model, self.description = model, describe(model)
        self.trims = trims and self.description.halo is not None
        _, height, width, self.channels = model.inputs[0].shape
        if height != width:
            raise InputError(f"Expected a model whose input is square or of any size. Received: {height} x {width}")
        self.dense = len(model.outputs[0].shape) == 4
        own = next((layer for layer in all_layers(model) if isinstance(layer, PadToGrid)), None)
        self._pads = self.dense and own is None
        self._pad = own or PadToGrid(height or self.description.grid, dtype="float32")
        if self._pads:  # Cropping would hide an output of another size.
            size = (self._pad.grid * math.ceil((height or 256) / self._pad.grid),) * 2
            found = tuple(model.compute_output_spec(keras.KerasTensor((None, *size, self.channels))).shape[1:3])
            if None not in found and found != size:
                raise InputError(f"Expected a model whose output has its input's size. For {size} it gives {found}.")
        side = None if self.dense else self.description.input_size
        self.spec = tf.TensorSpec((None, side, side, self.channels), "float32")

    def trace(self, give: Callable[[Tensor, Tensor], Any], layers: Sequence[str] = ()) -> Any:
        """The graph of `give(probabilities, features)`. Raises `KeyError` if the model lacks one of the `layers`.

        The features are the channel means of these layers: `(batch, features)` over the image or, for a dense model,
        `(batch, rows, columns, features)` over the `WINDOW` around each `CELL`, followed by how much the cells of that
        window differ. Those are compressed like a square root, or a few bright objects would decide every distance.
        """
        model, crop = with_outputs(self.model, layers) if layers else self.model, CropLike(dtype="float32")
        sparing = trimmed(model, CELL, WINDOW) if self.trims else None
        model = folded(sparing or model)

        def run(images: Tensor, margins: Tensor | None) -> Any:
            if ends := self.description.input_range:
                images = images * ((ends[1] - ends[0]) / 255) + ends[0]
            padded = self._pad(images) if self._pads else images
            outputs = model([padded, margins], training=False)[0] if sparing else model(padded, training=False)
            features = self._pooled([outputs[1][name] for name in layers], images) if layers else None
            outputs = tf.cast(outputs[0] if layers else outputs, "float32")
            return give(crop([outputs, images]) if self._pads else outputs, features)

        if self.trims:
            return tf.function(run, autograph=False).get_concrete_function(self.spec, tf.TensorSpec((2, 2), "int32"))
        return tf.function(lambda images: run(images, None), autograph=False).get_concrete_function(self.spec)

    def run(self, graph: Any, images: Array, margins: Margins | Array = NO_MARGINS) -> Any:
        """The arrays that a graph gives for a batch. In the `margins` they may be wrong."""
        copies = 2 if len(images) == 1 and stalls_on_one_image() else 1
        try:
            outputs = graph(tf.concat([images] * copies, axis=0), *[tf.constant(margins, "int32")] * self.trims)
        except tf.errors.InvalidArgumentError as error:
            height, width = images.shape[1:3]
            raise InputError(f"{self.model.name} cannot take an image of {width} x {height} pixels.") from error
        return keras.tree.map_structure(lambda output: np.asarray(output)[: len(images)], outputs)

    def probe(self) -> Array:
        """A batch of one fixed image."""
        side = self.spec.shape[1] or PROBE_SIDE
        return np.random.default_rng(0).uniform(0, 255, (1, side, side, self.channels)).astype(np.float32)

    def _pooled(self, maps: list[Tensor], images: Tensor) -> Tensor:
        parts, channels = [], MOST_FEATURES // len(maps) // (2 if self.dense else 1)
        for x in maps:
            x, step = tf.cast(x, "float32"), -(-x.shape[-1] // channels)
            if self.dense:
                x = self._by_cell(self._by_cell(x, images, 1), images, 2)
            else:
                for _ in x.shape[1:-1]:  # One axis at a time, because whole rows are long enough to vectorise.
                    x = tf.reduce_mean(x, 1)
            parts.append(x[..., ::step])
        features = tf.concat(parts, axis=-1)
        if not self.dense:
            return features
        mean, square = (tf.nn.avg_pool2d(x, WINDOW, 1, "SAME") for x in (features, features**2))
        # The floor keeps rounding errors out of the spread of a flat area.
        features = tf.concat([mean, tf.sqrt(tf.nn.relu(square - (1 - FLOOR) * mean**2))], axis=-1)
        return features * tf.math.rsqrt(tf.abs(features) + KNEE)

    def _by_cell(self, x: Tensor, images: Tensor, axis: int) -> Tensor:
        """The means of a map of any stride for each cell of the images, along one axis."""
        shape, side, grid, frame = tf.unstack(tf.shape(x)), tf.shape(images)[axis], self._pad.grid, self._pad.frame
        padded = (side + grid - 1) // grid * grid + 2 * frame
        block = tf.clip_by_value((CELL * shape[axis] + padded // 2) // padded, 1, shape[axis])
        count = shape[axis] // block
        whole_blocks = x[:, : count * block] if axis == 1 else x[:, :, : count * block]
        blocks = tf.reshape(whole_blocks, (-1, block, math.prod(shape[axis + 1 :])))
        means = tf.reshape(tf.reduce_mean(blocks, 1), [*shape[:axis], count, *shape[axis + 1 : 3], x.shape[3]])
        centres = tf.range(0, side, CELL) + (CELL // 2 + frame)
        return tf.gather(means, tf.minimum(centres * shape[axis] // (padded * block), count - 1), axis=axis)
