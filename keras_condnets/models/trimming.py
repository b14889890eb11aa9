"""Computing each map of a tile only as far into the halo as the layers after it need.

The first layers need all of the halo, and a U-Net's decoder, which does half of the work, hardly any.
"""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_condnets.layers import CropLike, PadToGrid
from keras_condnets.models.graph import is_graph, is_stock
from keras_condnets.models.receptive_field import calls, extents
from keras_condnets.ops.cells import Grid
from keras_condnets.types import Shape, Tensor

ALL = 2**20
"""More cells than any halo has."""


class _Extent(NamedTuple):
    cells: int
    """Of the grid, by which a map extends beyond the tile at most."""
    values: int
    """Of the map, along one cell."""


def trimmed(model: keras.Model, cell: int = 1, window: int = 1) -> keras.Model | None:
    """A model over the same weights that takes `[images, margins]`, and is right only inside those margins.

    `margins` is `[[top, bottom], [left, right]]`, in cells of the model's grid. The first output keeps its size.

    Args:
        cell: Other outputs are features. Where they can, they come as their means over cells of so many pixels.
        window: So many of those cells around each one inside the margins are right too.

    Returns:
        `None` unless the model is one flat graph between `PadToGrid` and `CropLike`, with a bounded receptive field.
    """
    if not is_stock(model) or not any(isinstance(layer, CropLike) for layer in model.layers):
        return None
    uses = list(calls(model))
    fields, by_tensor = {use.layer: use.field for use in uses}, {id(use.output): use.field for use in uses}
    first, *others = (by_tensor[id(output)] for output in model.outputs)
    needed = extents(dict.fromkeys(others, cell * (window // 2 + 1)) | {first: 0})
    is_flat = not any(is_graph(use.layer) or fields[use.layer] is not use.field for use in uses)
    if not is_flat or math.isinf(max(needed.values())):
        return None

    image, margins = keras.Input(batch_shape=model.inputs[0].shape), keras.Input(batch_shape=(2, 2), dtype="int32")
    on_grid: dict[int, tuple[_Extent, Tensor]] = {}  # Holding each tensor keeps its `id` its own.
    is_mixed = False

    def within(cells: int, x: Tensor) -> Tensor:
        extent = on_grid[id(x)][0] if id(x) in on_grid else None
        return _Trim(extent, cells)([x, margins]) if extent and extent.cells != cells else x

    def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_mixed
        field, tensors = (
            fields[operation],
            [x for x in keras.tree.flatten([args, kwargs]) if isinstance(x, keras.KerasTensor)],
        )
        present = [on_grid[id(x)][0].cells for x in tensors if id(x) in on_grid]
        ends = isinstance(operation, CropLike | PadToGrid)
        is_mixed |= not ends and 0 < len(present) < len(tensors)
        cells = ALL if ends or not present else min(present)
        if not ends and (len(tensors) > 1 or any(field.reach) or field.statistics):  # Others are better left to fuse.
            cells = min(cells, math.ceil(needed[field] / first.grid))
        args, kwargs = keras.tree.map_structure(lambda x: within(cells, x), (args, kwargs))
        outputs = operation(*args, **kwargs)
        if isinstance(operation, PadToGrid) or (present and not ends):
            on_grid.update(
                {id(x): (_Extent(cells, round(first.grid / field.stride)), x) for x in keras.tree.flatten(outputs)}
            )
        return outputs

    def restored(x: Tensor) -> Tensor:
        """Filling up a map costs as much as a convolution, and filling up its means nothing."""
        if id(x) not in on_grid:
            return x
        (cells, values), _ = on_grid[id(x)]
        if x is clone.outputs[0] or first.grid % cell or (side := values * cell // first.grid) < 2:
            return within(ALL, x)
        return _Trim(_Extent(cells, values // side), ALL)([_Means(side)(x), margins])

    # Keras wants every input used, so the margins ride along as an output while the graph is cloned.
    spare = keras.Input(batch_shape=(2, 2), dtype="int32")
    carrier = keras.Model([model.inputs[0], spare], [model.output, spare])
    clone = keras.models.clone_model(carrier, [image, margins], clone_function=lambda same: same, call_function=call)
    outputs = keras.tree.map_structure(restored, clone.output[0])
    return None if is_mixed else keras.Model([image, margins], [outputs, keras.layers.Identity()(margins)])


class _Trim(keras.Layer):
    """Cuts the first of `[map, margins]` down to `cells` around the tile, or fills it up to that with zeros."""

    def __init__(self, extent: _Extent, cells: int) -> None:
        super().__init__(autocast=False)
        (self.present, self.values), self.cells = extent, cells

    def call(self, inputs: list[Tensor]) -> Tensor:
        x, margins = inputs
        change = ops.abs(ops.minimum(margins, self.present) - ops.minimum(margins, self.cells)) * self.values
        (top, bottom), (left, right) = (ops.unstack(pair) for pair in ops.unstack(change))
        if self.cells > self.present:
            return ops.pad(x, [[0, 0], [top, bottom], [left, right], [0, 0]])
        _, height, width, _ = ops.shape(x)
        return x[:, top : height - bottom, left : width - right]

    def compute_output_spec(self, inputs: list[Tensor]) -> Tensor:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)


class _Means(keras.Layer):
    """Of the squares of `side` values that a map divides into. Quicker than average pooling."""

    def __init__(self, side: int) -> None:
        super().__init__(dtype="float32")
        self.side = side

    def call(self, x: Tensor) -> Tensor:
        return Grid(x, [self.side] * 2).sum(x) / self.side**2

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], None, None, input_shape[3])
