"""How far a model looks, which decides where tiles may start and how much they must overlap."""

import math
from dataclasses import astuple, dataclass
from typing import Any

import keras
from keras import layers

from keras_condnets import layers as ours
from keras_condnets.models.graph import graph_of

POINTWISE = (
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU, layers.Softmax, layers.Identity, layers.Dense),
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Concatenate),
    *(layers.BatchNormalization, layers.Normalization, layers.Rescaling, layers.Dropout, layers.SpatialDropout2D),
    *(layers.ZeroPadding2D, ours.Described, ours.CropLike),
)
SLIDING = (layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D, layers.MaxPooling2D, layers.AveragePooling2D)


@dataclass(frozen=True)
class Reach:
    """Of a feature map, in pixels of the image."""

    stride: float = 1
    grid: int = 1
    """Moving the image by a multiple of this moves the map, and changes nothing else."""
    halo: float = 0
    """How far beyond its own pixels a value sees. Infinite if it sees the whole image, or if that is not known."""
    relayed: float = 0
    """How much further it sees through windowed group statistics, each layer's resting on the one's before."""


UNKNOWN = Reach(halo=math.inf)
MOST_RELAYS = 6
"""Each relay weakens a pixel's effect several times over. Past this many cells, it is lost in float32's rounding."""


def tiling(model: keras.Model) -> dict[str, Any]:
    """The `grid` and `halo` of a model's `Description`."""
    whole = reaches(model).get(id(model.outputs[0]), UNKNOWN)
    if len(model.outputs[0].shape) != 4 or any(model.inputs[0].shape[1:3]):
        return {"grid": 1, "halo": None}
    halo = whole.halo + min(whole.relayed, MOST_RELAYS * whole.grid)
    return {"grid": whole.grid, "halo": None if math.isinf(halo) else math.ceil(halo / whole.grid) * whole.grid}


def reaches(model: keras.Model) -> dict[int, Reach]:
    """The reach of a model's tensors, by `id`. Whatever follows a nested model or a shared layer is unknown."""
    graph = graph_of(model)
    found = dict.fromkeys(map(id, graph.inputs), Reach())
    for operation in graph.operations:
        if not isinstance(operation, layers.InputLayer | keras.Model):
            before = _merged([found.get(id(x), UNKNOWN) for x in keras.tree.flatten(operation.input)])
            found |= dict.fromkeys(map(id, keras.tree.flatten(operation.output)), _after(operation, before))
    return found


def _merged(inputs: list[Reach]) -> Reach:
    strides, grids, halos, relayed = zip(*map(astuple, inputs), strict=True)
    return Reach(min(strides), math.lcm(*grids), max(halos), max(relayed))


def _after(layer: Any, before: Reach) -> Reach:
    zoom, cell, reach, relay = 1.0, 1, math.inf, 0
    if isinstance(layer, POINTWISE) or type(layer).__name__ in ("Add", "Multiply", "Concatenate", "Relu"):
        reach = 0
    elif isinstance(layer, ours.PadToGrid):
        cell, reach = layer.grid, 0
    elif isinstance(layer, SLIDING) and len(set(layer.strides)) == 1:
        size = max(getattr(layer, "kernel_size", None) or layer.pool_size)
        span, zoom = (size - 1) * max(getattr(layer, "dilation_rate", [1])), layer.strides[0]
        reach = 0 if span < zoom else span if layer.padding == "valid" else math.ceil(span / 2)
    elif isinstance(layer, layers.Conv2DTranspose):
        zoom, reach = 1 / min(layer.strides), math.ceil(max(layer.kernel_size) / min(layer.strides))
    elif isinstance(layer, layers.UpSampling2D) and layer.interpolation in ("nearest", "bilinear"):
        zoom, reach = 1 / min(layer.size), 1 if layer.interpolation == "nearest" else 2
    elif isinstance(layer, ours.ConditionalNormalization) and (layer.kind != "group" or layer.window):
        cell = layer.cell or 1
        reach, relay = 0, (layer.window or 1) // 2 * cell
    elif isinstance(layer, ours.AuxiliaryNetwork) and layer.reach and layer.cell:
        zoom, reach = layer.cell, layer.reach
    elif isinstance(layer, ours.NeighborhoodSimilarity | ours.LocalContextNormalization) and layer.reach is not None:
        reach = layer.reach
    grid = math.lcm(before.grid, math.ceil(before.stride * max(zoom, cell)))
    return Reach(
        before.stride * zoom, grid, before.halo + reach * before.stride, before.relayed + relay * before.stride
    )
