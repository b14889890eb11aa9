"""Adding NSL to a model that is trained already."""

from typing import Any

import keras
from keras import layers

from keras_condnets.errors import InputError, unknown
from keras_condnets.layers import NeighborhoodSimilarity
from keras_condnets.models.blocks import CENTERING_WINDOW
from keras_condnets.models.description import measured
from keras_condnets.models.graph import Rewriter, all_layers, graph_of


def insert_similarity(
    model: keras.Model, after: str | None = None, size: int = 5, centering_window: int | str | None = "auto"
) -> keras.Model:
    """A copy of `model` in which NSL's maps of a layer's output are projected and added to that output.

    The projection starts at zero, so the copy starts out computing what `model` does.

    ```python
    model = kc.models.insert_similarity(keras.applications.ResNet50(), after="conv1_relu", size=5)
    ```

    Args:
        model: A functional or Sequential model.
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
        raise InputError(f"NSL needs a feature map (batch, height, width, channels), which {after!r} does not compute.")
    if any(layer.name == f"{named[0].name}_similarity" for layer in maps):
        raise InputError(f"{model.name} has NSL after {named[0].name!r} already.")
    if centering_window == "auto":
        centering_window = CENTERING_WINDOW if len(graph.outputs[0].shape) == 4 else None
    return measured(_Inserter(named[0], size, centering_window).rewrite(graph))


def _gives_a_map(layer: keras.Layer) -> bool:
    return not isinstance(layer, layers.InputLayer) and len(getattr(layer.output, "shape", ())) == 4


def _first_activation(maps: list[keras.Layer]) -> list[keras.Layer]:
    convolutions = [i for i, layer in enumerate(maps) if isinstance(layer, layers.Conv2D)]
    if not convolutions:
        raise InputError("The model has no convolution. Say where NSL goes with `after=`.")
    stem = maps[convolutions[0] : convolutions[1] if len(convolutions) > 1 else None]
    return [layer for layer in stem if isinstance(layer, layers.ReLU | layers.Activation)][:1] or stem[:1]


class _Inserter(Rewriter):
    def __init__(self, after: keras.Layer, size: int, centering_window: Any) -> None:
        super().__init__()
        self.after, name = after, f"{after.name}_similarity"
        self.similarity = NeighborhoodSimilarity(size, centering_window=centering_window, name=name)
        self.projection = layers.Conv2D(
            after.output.shape[-1], 1, use_bias=False, kernel_initializer="zeros", name=f"{name}_projection"
        )
        self.add = layers.Add(name=f"{name}_add")

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        x = super().apply(layer, *args, **kwargs)
        return self.add([x, self.projection(self.similarity(x))]) if layer is self.after else x
