"""Refusing a request from inside the graph, with a message that the server passes on to its client."""

import tensorflow as tf

from keras_condnets.types import Tensor

MAX_SIDE = 2**16 - 1
"""Padding and resizing cost far more than its pixels for an image that is one long line."""


def only_if(condition: Tensor, value: Tensor, message: str, *numbers: Tensor) -> Tensor:
    """`value`, held back until `condition` is known to be true. `numbers` fill the `{}`s in `message`.

    Whatever uses the result waits for the check, which a bare assertion does not ensure.
    """
    with tf.control_dependencies([tf.Assert(condition, [tf.strings.format(message, numbers)])]):
        return tf.identity(value)


def within_limit(value: Tensor, height: Tensor, width: Tensor, max_pixels: int) -> Tensor:
    """`value`, if an image of this size has at least one pixel and at most `max_pixels`."""
    sides = tf.stack([tf.cast(side, "float64") for side in (height, width)])
    message = (
        f"The image has {{}} x {{}} pixels. This model takes 1 to {max_pixels:,}, and {MAX_SIDE:,} along a side. "
        "Send it in tiles, as keras-condnets predict does, or export with a higher max_pixels."
    )
    fits = tf.reduce_all((sides > 0) & (sides <= MAX_SIDE)) & (tf.reduce_prod(sides) <= max_pixels)
    return only_if(fits, value, message, width, height)
