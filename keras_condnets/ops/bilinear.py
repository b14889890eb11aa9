"""Resizing as a matrix product for each axis.

TensorFlow's own antialiased bilinear kernel gives the same pixels, but XLA, ONNX and LiteRT cannot run it.
"""

from string import ascii_lowercase

import numpy as np
from keras import ops

from keras_condnets.types import Tensor


def resize(images: Tensor, *sides: Tensor) -> Tensor:
    """Resize float32 `(batch, *sides, channels)` maps. A side that is known to be right already costs nothing."""
    axes = ascii_lowercase[: len(images.shape)]
    for axis, side in enumerate(sides, start=1):
        if not isinstance(side, int) or images.shape[axis] != side:
            equation = f"z{axes[axis]},{axes}->{axes.replace(axes[axis], 'z')}"
            images = ops.einsum(equation, _triangle_filter(ops.shape(images)[axis], side), images)
    return images


def _triangle_filter(source: Tensor, target: Tensor) -> Tensor:
    """`(target, source)` weights. The triangle widens when shrinking, so that every source pixel counts."""
    step = ops.cast(source, "float32") / ops.cast(target, "float32")
    centres = _centres(target)[:, None] * step
    pixels = _centres(source)[None, :]
    weights = ops.relu(1 - ops.abs(pixels - centres) / ops.maximum(step, 1.0))
    return weights / ops.sum(weights, axis=1, keepdims=True)


def resize_bicubic(square: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Resize one float32 `(side, side, channels)` map as PyTorch's bicubic mode does, without antialiasing."""
    side, _, channels = square.shape
    rows = ops.matmul(_cubic_filter(side, height), ops.reshape(square, (side, side * channels)))
    return ops.einsum("xw,ywc->yxc", _cubic_filter(side, width), ops.reshape(rows, (-1, side, channels)))


def _cubic_filter(source: int, target: Tensor) -> Tensor:
    """`(target, source)` weights of Keys's kernel with a = -0.75. The edge pixels repeat beyond the edges."""
    taps = np.arange(-2, source + 2)
    d = ops.abs(_centres(target)[:, None] * (source / ops.cast(target, "float32")) - (taps + 0.5).astype("float32"))
    near, far = ops.minimum(d, 1.0), ops.clip(d, 1.0, 2.0)  # Each piece of the kernel is 0 at the ends of the other.
    weights = (1.25 * near - 2.25) * near * near + 1.0 - 0.75 * (far - 1.0) * (far - 2.0) * (far - 2.0)
    return ops.matmul(weights, np.eye(source, dtype="float32")[taps.clip(0, source - 1)])


def _centres(count: Tensor) -> Tensor:
    return ops.cast(ops.arange(count, dtype="int32"), "float32") + 0.5
