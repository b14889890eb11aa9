"""A model's receptive field, which decides where tiles may start and how much they must overlap."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import keras
from keras import layers

from keras_condnets import layers as ours
from keras_condnets.layers.grid import PackMaps, UnpackMap
from keras_condnets.layers.resize import ResizeLike, ResizeToPatches
from keras_condnets.layers.transformer import ScaledResidual
from keras_condnets.models.graph import all_layers, graph_of, is_graph
from keras_condnets.types import Tensor

POINTWISE = (
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU, layers.Softmax, layers.Identity, layers.Dense),
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Concatenate),
    *(layers.BatchNormalization, layers.Normalization, layers.Rescaling, layers.Dropout, layers.SpatialDropout2D),
    *(layers.ZeroPadding2D, ours.Described, ours.CropLike, ours.BackboneInput, ScaledResidual),
)
SLIDING = (layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D, layers.MaxPooling2D, layers.AveragePooling2D)


@dataclass(frozen=True)
class ReceptiveField:
    """Of a feature map, in pixels of the image."""

    stride: float = 1
    grid: int = 1
    """Moving the image by a multiple of this moves the map, and changes nothing else."""
    halo: float = 0
    """How far beyond its own pixels a value depends on the image. Infinite for all of it, or if that is not known."""
    indirect: float = 0
    """How much further it depends on the image through the statistics of stacked windowed normalisations."""


class Call(NamedTuple):
    """An output of one use of a layer. A shared layer has several uses."""

    layer: Any
    output: Tensor
    field: ReceptiveField


INDIRECT_CELLS = 6
"""Influence decays several-fold with each stacked windowed normalisation. Past this many cells, rounding hides it."""


def tiling(model: keras.Model) -> dict[str, Any]:
    """The `grid` and `halo` of a model's `Description`."""
    if len(model.outputs[0].shape) != 4 or any(model.inputs[0].shape[1:3]):
        return {"grid": 1, "halo": None}
    whole = receptive_fields(model)[id(model.outputs[0])]
    if math.isinf(whole.halo) and any(isinstance(layer, ResizeLike) for layer in all_layers(model)):
        return {"grid": 1, "halo": None}  # Features that are resized to fit the image lie on no grid.
    halo = whole.halo + min(whole.indirect, INDIRECT_CELLS * whole.grid)
    return {"grid": whole.grid, "halo": None if math.isinf(halo) else math.ceil(halo / whole.grid) * whole.grid}


def receptive_fields(model: keras.Model) -> dict[int, ReceptiveField]:
    """The receptive field of every tensor in a model and in the models nested in it, by `id`."""
    inputs = dict.fromkeys(map(id, graph_of(model).inputs), ReceptiveField())
    return inputs | {id(call.output): call.field for call in calls(model)}


def calls(model: keras.Model, inputs: list[ReceptiveField] | None = None) -> Iterator[Call]:
    """Every use of a layer from input to output, also inside nested models. `inputs` are the fields of the model's."""
    graph = graph_of(model)
    found = dict(zip(map(id, graph.inputs), inputs or [ReceptiveField()] * len(graph.inputs), strict=False))
    # Keras's public `layer.input` and `layer.output` tell only of a layer's first use.
    for _, nodes in sorted(graph._nodes_by_depth.items(), reverse=True):
        for node in (node for node in nodes if node.input_tensors):
            layer, before = node.operation, [found[id(x)] for x in node.input_tensors]
            if is_graph(layer):
                inner = list(calls(layer, before))
                yield from inner
                fields = dict(zip(map(id, layer.inputs), before, strict=False))
                fields |= {id(call.output): call.field for call in inner}
                after = [fields[id(x)] for x in layer.outputs]
            else:
                after = [_after(layer, _merged(before))] * len(node.outputs)
            for x, field in zip(node.outputs, after, strict=True):
                found[id(x)] = field
                yield Call(layer, x, field)


def _merged(inputs: list[ReceptiveField]) -> ReceptiveField:
    strides, grids, halos, indirect = zip(*map(astuple, inputs), strict=True)
    return ReceptiveField(min(strides), math.lcm(*grids), max(halos), max(indirect))


def _after(layer: Any, before: ReceptiveField) -> ReceptiveField:
    zoom, cell, radius, indirect = 1.0, 1, math.inf, 0
    if (
        isinstance(layer, POINTWISE)
        or type(layer).__name__ in ("Add", "Multiply", "Concatenate", "Relu")
        or (isinstance(layer, layers.LayerNormalization) and keras.tree.flatten(layer.axis) in ([-1], [3]))
    ):
        radius = 0
    elif isinstance(layer, PackMaps | UnpackMap):
        zoom, radius = max(layer.factors) if isinstance(layer, PackMaps) else 1 / layer.factor, 0
    elif isinstance(layer, ResizeToPatches):
        zoom = 1 / layer.factor
    elif isinstance(layer, ours.PadToGrid):
        cell, radius = layer.grid, 0
    elif isinstance(layer, SLIDING) and len(set(layer.strides)) == 1:
        size = max(getattr(layer, "kernel_size", None) or layer.pool_size)
        span, zoom = (size - 1) * max(getattr(layer, "dilation_rate", [1])), layer.strides[0]
        radius = 0 if span < zoom else span if layer.padding == "valid" else math.ceil(span / 2)
    elif isinstance(layer, layers.Conv2DTranspose):
        zoom, radius = 1 / min(layer.strides), math.ceil(max(layer.kernel_size) / min(layer.strides))
    elif isinstance(layer, layers.UpSampling2D) and layer.interpolation in ("nearest", "bilinear"):
        zoom, radius = 1 / min(layer.size), 1 if layer.interpolation == "nearest" else 2
    elif isinstance(layer, ours.ConditionalNormalization) and (layer.kind != "group" or layer.window):
        cell = layer.cell or 1
        radius, indirect = 0, (layer.window or 1) // 2 * cell
    elif isinstance(layer, ours.AuxiliaryNetwork) and layer.reach and layer.cell:
        zoom, radius = layer.cell, layer.reach
    elif isinstance(layer, ours.NeighborhoodSimilarity | ours.LocalContextNormalization) and layer.reach is not None:
        radius = layer.reach
    grid = math.lcm(before.grid, math.ceil(before.stride * max(zoom, cell)))
    return ReceptiveField(
        before.stride * zoom, grid, before.halo + radius * before.stride, before.indirect + indirect * before.stride
    )
