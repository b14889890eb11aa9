"""`inference.tiling.Blended` as a graph, for dense models whose answer depends on how much of the image they see."""

import math
from collections.abc import Callable

import tensorflow as tf

from keras_condnets.types import Tensor


def blended(forward: Callable[[Tensor], Tensor], image: Tensor, side: int) -> Tensor:
    """The output for one image, from cuts of `side` that overlap by half and fade out, one axis at a time."""

    def flip(x: Tensor) -> Tensor:
        return tf.transpose(x, (1, 0, 2))

    def strip(rows: Tensor) -> Tensor:
        return flip(_along_rows(lambda cut: flip(forward(flip(cut)[None])[0]), flip(rows), side))

    return _along_rows(strip, image, side)


def _along_rows(run: Callable[[Tensor], Tensor], image: Tensor, side: Tensor) -> Tensor:
    length = tf.shape(image)[0]
    side = tf.minimum(side, length)
    starts = tf.concat([tf.range(0, length - side, tf.maximum(1, side // 2)), [length - side]], axis=0)
    rows = starts[:, None] + tf.range(side)
    outputs = tf.map_fn(
        lambda cut: run(tf.gather(image, cut)), rows, fn_output_signature="float32", parallel_iterations=1
    )
    fade = tf.sin((tf.cast(tf.range(side), "float32") + 0.5) * math.pi / tf.cast(side, "float32")) ** 2
    weights = tf.broadcast_to(fade, tf.shape(rows))[..., None, None]
    total, weight = (tf.math.unsorted_segment_sum(x, rows, length) for x in (outputs * weights, weights))
    return total / weight
