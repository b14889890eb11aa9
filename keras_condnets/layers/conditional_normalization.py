"""Batch, group or layer normalisation whose scale and shift depend on a condition."""

import math
from typing import Any, Literal, cast

import keras
from keras import ops

from keras_condnets.errors import InputError, unknown
from keras_condnets.layers.arguments import MAP_RANKS, MAP_SHAPES, flag, number, positive, whole_or_none
from keras_condnets.ops.cells import Grid
from keras_condnets.ops.normalization import Moments, batch_moments, group_moments, normalize
from keras_condnets.types import Shape, Tensor

KINDS = ("batch", "group", "layer", "none")


@keras.saving.register_keras_serializable(package="keras_condnets")
class ConditionalNormalization(keras.layers.Layer):
    """Normalise features, then scale and shift them by amounts that a condition `z` chooses for each image.

        output = normalized * (gamma + z @ scale_kernel) + (beta + z @ shift_kernel)

    Both kernels start at zero, so a fresh layer computes what Keras's `BatchNormalization`, `GroupNormalization` or
    `LayerNormalization` does. Called on the features alone, it has no kernels and stays a plain normalisation.

    Args:
        kind: `"group"` for statistics of each image over groups of channels, `"layer"` for those of each pixel or
            token over its channels, or `"batch"` for those of each channel over the batch, with moving averages for
            inference and for a frozen layer. `"none"` only scales and shifts, to condition features that another
            layer has normalised.
        groups: The number of groups. By default the most, up to 32, that leave four or more channels in each.
        window: Take group statistics over the square or cube of `window` cells (an odd number) around each cell, so
            that a tile gives what the whole image gives. By default they are image-wide.
        cell: The side of a cell in pixels. Cells start at the top-left corner, and the last ones may be ragged.
            Without it, `window` counts pixels.
        epsilon: Added to the variance.
        momentum: Of the moving averages.
        center: Whether to learn `beta`. The condition shifts the features either way.
        scale: Whether to learn `gamma`. The condition scales the features either way.
        synchronized: Take batch statistics over all replicas of a `tf.distribute` strategy.

    Call arguments:
        inputs: `[features, condition]`, or `features`. Features are maps (B, H, W, C) or (B, D, H, W, C), tokens
            (B, N, C) or vectors (B, C). The condition is a vector (B, Z) or, for maps, a map (B, h, w, Z) or
            (B, d, h, w, Z). With `cell`, it has one entry for each cell. Without it, its sides divide the features',
            and each entry governs the block under it.
        training: Whether batch statistics come from this batch.

    Example:
        >>> features, z = keras.Input((None, None, 32)), keras.Input((8,))
        >>> ConditionalNormalization(kind="group", window=3, cell=16)([features, z]).shape
        (None, None, None, 32)
    """

    def __init__(
        self,
        kind: Literal["batch", "group", "layer", "none"] = "group",
        *,
        groups: int | None = None,
        window: int | None = None,
        cell: int | None = None,
        epsilon: float = 1e-3,
        momentum: float = 0.99,
        center: bool = True,
        scale: bool = True,
        synchronized: bool = False,
        **kwargs: Any,
    ) -> None:
        # Features go straight to the precision of the statistics: a detour through float16 could overflow.
        super().__init__(**{**kwargs, "autocast": False})
        if kind not in KINDS:
            raise unknown("kind of normalization", kind, KINDS)
        groups, window = whole_or_none("groups", groups), whole_or_none("window", window, high=1023)
        if window is not None and window % 2 == 0:
            raise InputError(f"`window` must be odd, so that it has a centre. Received: window={window}")
        if kind != "group" and (groups or window):
            raise InputError(
                f"`groups` and `window` need kind='group'. Received: kind={kind!r}, groups={groups}, window={window}"
            )
        if synchronized and keras.backend.backend() != "tensorflow":
            raise InputError(f"`synchronized=True` needs the TensorFlow backend, not {keras.backend.backend()}.")
        self.kind = kind
        self.groups = groups
        self.window = window
        self.cell = whole_or_none("cell", cell)
        self.epsilon = positive("epsilon", epsilon)
        self.momentum = number("momentum", momentum, 0, 1)
        self.center = flag("center", center)
        self.scale = flag("scale", scale)
        self.synchronized = flag("synchronized", synchronized)

    def build(self, input_shape: Any) -> None:
        features, condition = _split_shapes(input_shape)
        self._check_shapes(features, condition)
        channels = cast(int, features[-1])
        if self.groups and channels % self.groups:
            raise InputError(f"`groups` must divide the {channels} channels. Received: groups={self.groups}")
        self._groups = self.groups or default_groups(channels)

        def weight(name: str, initializer: str, *rows: int | None, trainable: bool = True) -> keras.Variable:
            return self.add_weight((*rows, channels), initializer, name=name, trainable=trainable, autocast=False)

        self.gamma = weight("gamma", "ones") if self.scale else None
        self.beta = weight("beta", "zeros") if self.center else None
        if self.kind == "batch":
            self.moving_mean = weight("moving_mean", "zeros", trainable=False)
            self.moving_variance = weight("moving_variance", "ones", trainable=False)
        self.scale_kernel = weight("scale_kernel", "zeros", condition[-1]) if condition else None
        self.shift_kernel = weight("shift_kernel", "zeros", condition[-1]) if condition else None
        self.input_spec = [
            keras.InputSpec(min_ndim=2, axes={-1: shape[-1]}) for shape in (features, condition) if shape is not None
        ]

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        features, condition = inputs if isinstance(inputs, list | tuple) else (inputs, None)
        self._check_shapes(tuple(features.shape), None if condition is None else tuple(condition.shape))
        x = _as_map(ops.cast(features, "float64" if self.compute_dtype == "float64" else "float32"))

        has_map = condition is not None and len(condition.shape) > 2
        grid, z = self._align(x, condition) if has_map else (Grid(x), condition)
        scale = _modulate(self.gamma, 1.0, z, self.scale_kernel, grid, x.dtype)
        shift = _modulate(self.beta, 0.0, z, self.shift_kernel, grid, x.dtype)

        if self.window is not None:
            if has_map and self.cell is None:
                scale, shift = grid.spread(scale), grid.spread(shift)
            grid = Grid(x, [self.cell or 1] * len(grid.axes))

        if self.kind == "none":
            outputs = grid.affine(x, scale, shift)
        elif self.kind == "layer":
            centred = x - ops.mean(x, axis=-1, keepdims=True)
            variance = ops.mean(ops.square(centred), axis=-1, keepdims=True)
            outputs = grid.affine(centred * ops.rsqrt(variance + self.epsilon), scale, shift)
        elif self.kind == "batch":
            outputs = normalize(self._batch_moments(x, training), scale, shift, grid, self.epsilon)
        else:
            moments = group_moments(x, self._groups, grid if self.window else Grid(x), self.window)
            outputs = normalize(moments, scale, shift, grid, self.epsilon)
        return ops.cast(ops.reshape(outputs, ops.shape(features)), self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return _split_shapes(input_shape)[0]

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        mask = previous_mask[0] if isinstance(previous_mask, list | tuple) else previous_mask
        return mask if self.kind in ("layer", "none") else None

    def get_config(self) -> dict[str, Any]:
        names = ("kind", "groups", "window", "cell", "epsilon", "momentum", "center", "scale", "synchronized")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _batch_moments(self, x: Tensor, training: bool | None) -> Moments:
        moving = (self.moving_mean, self.moving_variance)
        if not (training and self.trainable):  # `fit` passes training=True to frozen layers too.
            shape = (*[1] * (len(x.shape) - 1), -1)
            mean, variance = (ops.reshape(ops.cast(average, x.dtype), shape) for average in moving)
            return Moments(residual=x, pivot=0.0, offset=mean, variance=variance)
        moments = batch_moments(x, self.synchronized)
        for average, value in zip(moving, (moments.pivot + moments.offset, moments.variance), strict=True):
            average.assign(
                ops.cast(average, x.dtype) * self.momentum + ops.reshape(value, (-1,)) * (1.0 - self.momentum)
            )
        return moments

    def _align(self, x: Tensor, z: Tensor) -> tuple[Grid, Tensor]:
        """The grid that a condition map lies on, and its entries as rows. Fails at run time if the two do not fit."""
        batch, *counts, depth = ops.shape(z)
        grid = Grid(x, [self.cell or side // count for side, count in zip(ops.shape(x)[1:-1], counts, strict=True)])
        # Assertions vanish under XLA and in converted models, so ordinary ops do the checking: only a map of the
        # grid's shape can be broadcast to it and still fit its own. The scope's name explains their error.
        with keras.name_scope("condition_map_must_have_one_entry_per_cell"):
            on_grid = ops.broadcast_to(z, (batch, *grid.counts, depth))
            return grid, ops.reshape(on_grid, (math.prod(counts, start=batch), depth))

    def _check_shapes(self, features: Shape, condition: Shape | None) -> None:
        for name, shape, ranks in (("features", features, (2, 3)), ("condition", condition, (2,))):
            if shape is not None and (len(shape) not in (*ranks, *MAP_RANKS) or shape[-1] is None):
                tokens = ", (batch, tokens, channels)" if 3 in ranks else ""
                raise InputError(
                    f"The {name} must be (batch, channels){tokens}, {MAP_SHAPES}, with a known number of channels. "
                    f"Received shape {shape}"
                )
        has_map = condition is not None and len(condition) > 2
        if len(features) < 4 and (self.window or has_map):
            raise InputError(f"A window or a condition map needs features with height and width. Received {features}")
        if condition is None or not has_map:
            return
        received = f"Received {condition} for features {features}"
        if len(condition) != len(features):
            raise InputError(f"The condition map must have as many axes as the features. {received}")
        for length, count in zip(features[1:-1], condition[1:-1], strict=True):
            if length and count and (count != -(-length // self.cell) if self.cell else length % count):
                sides = "depth, height and width" if len(features) == 5 else "height and width"
                expected = (
                    f"have one entry for each cell of {' x '.join([str(self.cell)] * len(features[1:-1]))} pixels"
                    if self.cell
                    else f"divide the features' {sides} evenly, unless `cell` says how large its cells are"
                )
                raise InputError(f"The condition map must {expected}. {received}")


def default_groups(channels: int) -> int:
    """The usual 32 where it fits. Smaller groups than four say little, and after a Dense layer erase the features."""
    return max((n for n in range(2, 33) if channels % n == 0 and channels // n >= 4), default=1)


def _split_shapes(input_shape: Any) -> tuple[Shape, Shape | None]:
    if isinstance(input_shape[0], int | None):
        return tuple(input_shape), None
    if len(input_shape) != 2 or input_shape[1] is None:
        raise InputError(f"Expected `features` or `[features, condition]`. Received shapes {input_shape}")
    return tuple(input_shape[0]), tuple(input_shape[1])


def _as_map(x: Tensor) -> Tensor:
    """Vectors are maps of one pixel, and tokens are maps of one row."""
    while len(x.shape) < 4:
        x = ops.expand_dims(x, 1)
    return x


def _modulate(base: Tensor | None, default: float, z: Tensor | None, kernel: Tensor, grid: Grid, dtype: str) -> Tensor:
    """`base + z @ kernel`, as (B, *counts, C), for a `z` that has one row for each cell of the batch."""
    base = default if base is None else ops.cast(base, dtype)
    if z is None:
        return base
    modulated = ops.matmul(ops.cast(z, dtype), ops.cast(kernel, dtype)) + base
    return ops.reshape(modulated, (-1, *grid.counts, grid.channels))
