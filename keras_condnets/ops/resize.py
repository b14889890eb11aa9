"""Antialiased bilinear resizing as two matrix products.

TensorFlow's own antialiased kernel gives the same pixels, but XLA, ONNX and LiteRT cannot run it.
"""

from keras import ops

from keras_condnets.types import Tensor


def resize(images: Tensor, height: int, width: int) -> Tensor:
    """Resize float32 `(batch, ?, ?, channels)` images. A side that is known to be right already costs nothing."""
    if images.shape[1] != height:
        images = ops.einsum("yh,bhwc->bywc", _triangle_filter(ops.shape(images)[1], height), images)
    if images.shape[2] != width:
        images = ops.einsum("xw,bywc->byxc", _triangle_filter(ops.shape(images)[2], width), images)
    return images


def _triangle_filter(source: Tensor, target: int) -> Tensor:
    """`(target, source)` weights. The triangle widens when shrinking, so that every source pixel counts."""
    step = ops.cast(source, "float32") / target
    centres = (ops.arange(target, dtype="float32")[:, None] + 0.5) * step
    pixels = ops.cast(ops.arange(source, dtype="int32"), "float32")[None, :] + 0.5
    weights = ops.relu(1 - ops.abs(pixels - centres) / ops.maximum(step, 1.0))
    return weights / ops.sum(weights, axis=1, keepdims=True)
