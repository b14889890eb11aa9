"""Adding NSL to a model that is trained already, and changing its size there."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_condnets.errors import InputError, unknown
from keras_condnets.layers import NeighborhoodSimilarity
from keras_condnets.layers.arguments import MAP_RANKS, MAP_SHAPES
from keras_condnets.layers.auxiliary_network import CONVOLUTIONS
from keras_condnets.models.blocks import CENTERING_WINDOW
from keras_condnets.models.description import measured
from keras_condnets.models.graph import Rewriter, all_layers, copy_of, graph_of
from keras_condnets.ops.similarity import neighbor_offsets
from keras_condnets.types import Array, Tensor

KERNELS = (*CONVOLUTIONS.values(), layers.Conv2DTranspose, layers.Conv3DTranspose, layers.Dense)
CHANNELWISE = (
    *(layers.ReLU, layers.Activation, layers.Identity, layers.Dropout, layers.BatchNormalization, layers.ZeroPadding2D),
    *(layers.MaxPooling2D, layers.AveragePooling2D, layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D),
    *(layers.MaxPooling3D, layers.AveragePooling3D, layers.GlobalAveragePooling3D, layers.GlobalMaxPooling3D),
    layers.ZeroPadding3D,
)


def insert_similarity(
    model: keras.Model, after: str | None = None, size: int = 5, centering_window: int | str | None = "auto"
) -> keras.Model:
    """A copy of `model` in which NSL's maps of a layer's output are projected and added to that output.

    The projection starts at zero, so the copy starts out computing what `model` does.

    ```python
    model = kc.models.insert_similarity(keras.applications.ResNet50(), after="conv1_relu", size=5)
    ```

    Args:
        model: A functional or Sequential model, 2-D or 3-D.
        after: The name of a layer that gives a feature map, in a nested model or not. By default, the first
            convolution's activation.
        size: The side of the neighborhood.
        centering_window: As in `layers.NeighborhoodSimilarity`. By default a window for a dense model, so that its
            prediction does not depend on how an image is cut, and the whole image for a classifier.
    """
    graph = graph_of(model)
    maps = [layer for layer in all_layers(graph) if _gives_a_map(layer)]
    named = [layer for layer in all_layers(graph) if layer.name == after] if after else _first_activation(maps)
    if not named:
        raise unknown("layer", after, [layer.name for layer in maps])
    if len(named) > 1:
        raise InputError(f"{len(named)} layers in {model.name} and its nested models are named {after!r}. Rename one.")
    if named[0] not in maps:
        raise InputError(f"NSL needs a feature map {MAP_SHAPES}, which {after!r} does not compute.")
    if any(layer.name == f"{named[0].name}_similarity" for layer in maps):
        raise InputError(f"{model.name} has NSL after {named[0].name!r} already.")
    if centering_window == "auto":
        centering_window = CENTERING_WINDOW if len(graph.outputs[0].shape) in MAP_RANKS else None
    return measured(_Inserter(named[0], size, centering_window).rewrite(graph))


def resize_similarity(model: keras.Model, size: int) -> keras.Model:
    """A copy of `model` whose NSL has another size. The layer that reads it keeps its weights for the shared offsets.

    Those of new offsets start at zero, so a copy with a larger neighborhood starts out computing what `model` does.
    """
    if not any(isinstance(layer, NeighborhoodSimilarity) for layer in all_layers(graph_of(model))):
        raise InputError(f"{model.name} has no NSL to resize. Add one with `models.insert_similarity`.")
    return measured(_Resizer(size).rewrite(model))


def _gives_a_map(layer: keras.Layer) -> bool:
    if isinstance(layer, layers.InputLayer) or getattr(layer, "data_format", None) == "channels_first":
        return False
    return len(getattr(layer.output, "shape", ())) in MAP_RANKS


def _first_activation(maps: list[keras.Layer]) -> list[keras.Layer]:
    convolutions = [i for i, layer in enumerate(maps) if isinstance(layer, tuple(CONVOLUTIONS.values()))]
    if not convolutions:
        raise InputError("The model has no channels-last convolution. Say where NSL goes with `after=`.")
    stem = maps[convolutions[0] : convolutions[1] if len(convolutions) > 1 else None]
    return [layer for layer in stem if isinstance(layer, layers.ReLU | layers.Activation)][:1] or stem[:1]


class _Inserter(Rewriter):
    def __init__(self, after: keras.Layer, size: int, centering_window: Any) -> None:
        super().__init__()
        self.after, name = after, f"{after.name}_similarity"
        self.similarity = NeighborhoodSimilarity(size, centering_window=centering_window, name=name)
        _, *sides, channels = after.output.shape
        self.projection = CONVOLUTIONS[len(sides)](
            channels, 1, use_bias=False, kernel_initializer="zeros", name=f"{name}_projection"
        )
        self.add = layers.Add(name=f"{name}_add")

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        x = super().apply(layer, *args, **kwargs)
        return self.add([x, self.projection(self.similarity(x))]) if layer is self.after else x


class _Resizer(Rewriter):
    """Follows NSL's channels as far as the kernels that read them."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.origins: dict[int, tuple[Tensor, Array, int]] = {}
        """For a tensor, by `id`: itself, the earlier index of each channel or -1, and their earlier number."""
        self.reading: Array | None = None

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, NeighborhoodSimilarity):
            twin, dimensions = copy_of(layer, size=self.size), len(args[0].shape) - 2
            output = self.call_copy(layer, args, kwargs, lambda: twin)
            old, new = (neighbor_offsets(size, dimensions, layer.include_center) for size in (layer.size, self.size))
            before = {offset: i for i, offset in enumerate(old)}
            self.origins[id(output)] = output, np.array([before.get(offset, -1) for offset in new]), len(old)
            return output
        inputs, self.reading = keras.tree.flatten(args[0]), None
        if not any(id(x) in self.origins for x in inputs):
            return super().apply(layer, *args, **kwargs)
        is_joined = isinstance(layer, layers.Concatenate) and layer.axis in (-1, len(inputs[0].shape) - 1)
        reads = isinstance(layer, KERNELS) and getattr(layer, "groups", 1) == 1
        if not (is_joined or reads or isinstance(layer, (*CHANNELWISE, layers.Flatten))):
            raise InputError(
                f"NSL cannot be resized, since its maps go through {layer.name!r} ({type(layer).__name__})."
            )
        parts, count = [], 0
        if isinstance(layer, layers.Flatten):  # It sets the channels of its pixels side by side.
            inputs *= math.prod(inputs[0].shape[1:-1])
        for x in inputs:
            _, indices, width = self.origins.get(id(x), (x, np.arange(x.shape[-1]), x.shape[-1]))
            parts.append(np.where(indices < 0, -1, indices + count))
            count += width
        self.reading = np.concatenate(parts)
        output = super().apply(layer, *args, **kwargs)
        if not reads:
            self.origins[id(output)] = output, self.reading, count
        return output

    def fit_weight(self, value: Array, variable: keras.Variable) -> Array:
        if value.shape == variable.shape:
            return value
        if self.reading is None:
            raise InputError(f"NSL cannot be resized, since {variable.path} reads its maps from another nested model.")
        axis = int(np.argmax(np.not_equal(value.shape, variable.shape)))
        fresh = variable.numpy() if value.ndim == 1 else 0
        return np.moveaxis(np.where(self.reading < 0, fresh, np.moveaxis(value, axis, -1)[..., self.reading]), -1, axis)
