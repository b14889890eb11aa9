"""A model's receptive field, which decides where tiles may start and how much they must overlap."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from keras_condnets import layers as ours
from keras_condnets.layers.grid import PackMaps, UnpackMap
from keras_condnets.layers.resize import ResizeLike, ResizeToPatches
from keras_condnets.layers.transformer import ScaledResidual
from keras_condnets.models.graph import all_layers, graph_of, is_graph
from keras_condnets.types import Array, Tensor

POINTWISE = (
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU, layers.Softmax, layers.Identity, layers.Dense),
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Concatenate),
    *(layers.BatchNormalization, layers.Normalization, layers.Rescaling, layers.Dropout, layers.SpatialDropout2D),
    *(ours.Described, ours.CropLike, ours.BackboneInput, ScaledResidual),
)
SLIDING = (layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D, layers.MaxPooling2D, layers.AveragePooling2D)


@dataclass(frozen=True, eq=False, repr=False)
class ReceptiveField:
    """Of a feature map, in pixels of the image. The defaults are the image's own.

    Attributes:
        stride: From one of its values to the next.
        grid: Moving the image by a multiple of this moves the map, and changes nothing else.
        sources: The fields of the maps that it is computed from.
        depth: The number of layers on the longest path from the image.
        reach: How far a value reads its sources before and after its own pixels. Infinite if that is not known.
        statistics: The cell of a windowed normalisation, and how far the window extends beyond that cell.
    """

    stride: float = 1
    grid: int = 1
    sources: tuple[ReceptiveField, ...] = ()
    depth: int = 0
    reach: tuple[float, float] = (0, 0)
    statistics: tuple[float, float] | None = None

    def halo(self, with_statistics: bool = True) -> float:
        """How far beyond a tile that lies on the grid the map's values inside it depend on the image."""
        return max(extent for field, extent in extents({self: 0}, with_statistics).items() if not field.sources)


def extents(wanted: Mapping[ReceptiveField, float], with_statistics: bool = True) -> dict[ReceptiveField, float]:
    """How far beyond a tile each map must read its sources, for some maps to be right within so many pixels of it.

    The margin that each layer needs is passed back to its sources, in whole values of each. That is tighter than a
    sum of radii, which must allow for a tile that begins in the middle of every coarse value.
    """
    margins, found = {field: np.full(2, float(margin)) for field, margin in wanted.items()}, {}
    while margins:
        field = max(margins, key=lambda field: field.depth)
        margin = margins.pop(field)
        if with_statistics and field.statistics:
            margin = _round_up(margin, field.statistics[0]) + field.statistics[1]
        found[field] = float(max(*margin, *(margin + field.reach)))
        for source in field.sources:
            margins[source] = np.maximum(margins.get(source, 0), _round_up(margin + field.reach, source.stride))
    return found


class Call(NamedTuple):
    """An output of one use of a layer. A shared layer has several uses."""

    layer: Any
    output: Tensor
    field: ReceptiveField


INDIRECT_CELLS = 7
"""Influence decays several-fold with each stacked windowed normalisation. Past this many cells, rounding hides it."""


def tiling(model: keras.Model) -> dict[str, Any]:
    """The `grid` and `halo` of a model's `Description`."""
    if len(model.outputs[0].shape) != 4 or any(model.inputs[0].shape[1:3]):
        return {"grid": 1, "halo": None}
    whole = receptive_fields(model)[id(model.outputs[0])]
    halo = min(whole.halo(), whole.halo(with_statistics=False) + INDIRECT_CELLS * whole.grid)
    if math.isinf(halo) and any(isinstance(layer, ResizeLike) for layer in all_layers(model)):
        return {"grid": 1, "halo": None}  # Features that are resized to fit the image lie on no grid.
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
                after = [_after(layer, before)] * len(node.outputs)
            for x, field in zip(node.outputs, after, strict=True):
                found[id(x)] = field
                yield Call(layer, x, field)


def _after(layer: Any, sources: list[ReceptiveField]) -> ReceptiveField:
    stride = min(source.stride for source in sources)
    zoom, cell, statistics = 1.0, 1, None
    before = after = math.inf  # In values of the finest source.
    if (
        isinstance(layer, POINTWISE)
        or type(layer).__name__ in ("Add", "Multiply", "Concatenate", "Relu")
        or (isinstance(layer, layers.LayerNormalization) and keras.tree.flatten(layer.axis) in ([-1], [3]))
    ):
        before = after = 0
    elif isinstance(layer, PackMaps | UnpackMap):
        zoom, before, after = max(layer.factors) if isinstance(layer, PackMaps) else 1 / layer.factor, 0, 0
    elif isinstance(layer, ResizeToPatches):
        zoom = 1 / layer.factor
    elif isinstance(layer, ours.PadToGrid):
        cell, before, after = layer.grid, 0, 0
    elif isinstance(layer, layers.ZeroPadding2D):  # It moves the map.
        (top, _), (left, _) = layer.padding
        before, after = max(top, left), -min(top, left)
    elif isinstance(layer, SLIDING) and len(set(layer.strides)) == 1:
        zoom, span = layer.strides[0], _span(layer)
        overlap = max(span + 1 - zoom, 0)
        # With a stride, "same" pads more or less before the map, depending on its size.
        before, after = (0, overlap) if layer.padding == "valid" else (span // 2, overlap - overlap // 2)
    elif isinstance(layer, layers.Conv2DTranspose):
        step = min(layer.strides)
        overlap = _span(layer) if layer.output_padding else max(_span(layer) + 1 - step, 0)
        zoom, before, after = 1 / step, overlap / step, overlap / step
    elif isinstance(layer, layers.UpSampling2D) and layer.interpolation in ("nearest", "bilinear"):
        zoom = 1 / min(layer.size)
        before = after = 0 if layer.interpolation == "nearest" else 1 / 2
    elif isinstance(layer, ours.ConditionalNormalization) and (layer.kind != "group" or layer.window):
        cell, before, after = layer.cell or 1, 0, 0
        statistics = (cell * stride, layer.window // 2 * cell * stride) if layer.window else None
    elif isinstance(layer, ours.AuxiliaryNetwork) and layer.reach and layer.cell:
        # Its convolutions pad a whole number of cells only at the end.
        zoom, before, after = layer.cell, layer.reach - layer.cell, layer.reach
    elif isinstance(layer, ours.NeighborhoodSimilarity | ours.LocalContextNormalization) and layer.reach is not None:
        before = after = layer.reach
    grid = math.lcm(*(source.grid for source in sources), math.ceil(stride * max(zoom, cell)))
    depth = 1 + max(source.depth for source in sources)
    return ReceptiveField(stride * zoom, grid, tuple(sources), depth, (before * stride, after * stride), statistics)


def _span(layer: Any) -> int:
    """From the first value that a kernel or pool reads to the last."""
    size = max(getattr(layer, "kernel_size", None) or layer.pool_size)
    return int((size - 1) * max(getattr(layer, "dilation_rate", [1])))


def _round_up(margin: Array, multiple: float) -> Array:
    return np.asarray(np.ceil(margin / multiple) * multiple)
