"""Augmentation that moves pixels, and so moves dense targets with them."""

import math

import tensorflow as tf

from keras_condnets.ops.types import Tensor
from keras_condnets.training.draws import Draws
from keras_condnets.training.recipe import Augment


def window_side(augment: Augment, side: int) -> int:
    """How large a piece of an image must be for a crop of `side` to be turned and zoomed inside it."""
    angle = math.radians(min(augment.rotate, 45))
    spread = (math.cos(angle) + math.sin(angle)) * (1 + augment.zoom) * (1 + augment.shear)
    return side + 2 * math.ceil(side * (spread - 1) / 2)


def warp(images: Tensor, maps: Tensor | None, side: int, augment: Augment, draw: Draws) -> tuple[Tensor, Tensor | None]:
    """Flip, turn, zoom, shear and shift each square image and its map alike, and keep the central `side` pixels."""
    if augment.flip == "none" and not any((augment.rotate, augment.zoom, augment.shear, augment.shift)):
        return images, maps
    angle = draw.around_zero(math.radians(augment.rotate))
    mirror = 1.0 if augment.flip == "none" else tf.where(draw.chance(0.5), -1.0, 1.0)
    if augment.flip == "all":
        angle += tf.floor(draw.between(0, 4)) * (math.pi / 2)
    zoom, shear = tf.exp(draw.around_zero(math.log1p(augment.zoom))), draw.around_zero(augment.shear)
    cos, sin = zoom * tf.cos(angle), zoom * tf.sin(angle)

    # Each row says where in the input to look for an output pixel: a * x + b * y + offset.
    centre, source_centre = (side - 1) / 2, (images.shape[1] - 1) / 2
    rows = []
    for a, b in ((mirror * cos, shear * cos - sin), (mirror * sin, shear * sin + cos)):
        rows += [a, b, source_centre - (a + b) * centre + draw.around_zero(augment.shift * side)]
    # A mirrored margin is as true as the rest of a map. Around a classified object it would be a second object.
    mirrored = maps is not None
    images = _look_up(images, rows, side, mirrored)
    return images, _look_up(maps, rows, side, mirrored, nearest=True) if mirrored else None


@tf.function(jit_compile=True, autograph=False)  # Fused, this takes a tenth of the time of TensorFlow's own transform.
def _look_up(images: Tensor, rows: list[Tensor], side: int, mirrored: bool, nearest: bool = False) -> Tensor:
    """Bilinear or nearest samples. Beyond the edge lies the image's mirror image, or else its last pixel."""
    batch, size, _, channels = images.shape
    columns = tf.range(side, dtype="float32")[:, None]

    def between(a: Tensor, b: Tensor, offset: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        at = a * columns + b * columns[:, None] + offset
        if mirrored:
            at = size - 0.5 - tf.abs((at + 0.5) % (2 * size) - size)
        at = tf.clip_by_value(tf.round(at) if nearest else at, 0, size - 1)
        return tf.cast(tf.floor(at), "int32"), tf.cast(tf.math.ceil(at), "int32"), at - tf.floor(at)

    (left, right, across), (top, bottom, down) = between(*rows[:3]), between(*rows[3:])
    pixels, first = tf.reshape(images, (-1, channels)), tf.range(batch)[:, None, None, None] * size

    def along(y: Tensor) -> Tensor:
        start, end = (tf.gather(pixels, ((first + y) * size + x)[..., 0]) for x in (left, right))
        return start if nearest else start + (end - start) * across

    upper = along(top)
    return upper if nearest else upper + (along(bottom) - upper) * down


def thicken(images: Tensor, probability: float, draw: Draws) -> Tensor:
    """Widen bright strokes by up to a pixel on each side."""
    amount = draw.between(0, 1) * tf.cast(draw.chance(probability), "float32")
    return images + amount * (tf.nn.max_pool2d(images, 3, 1, "SAME") - images)


def add_neighbors(images: Tensor, probability: float, draw: Draws) -> Tensor:
    """Let other bright objects of the batch reach in from the left and right, as characters in a line of text do."""
    width, alone = images.shape[2], images
    for direction in (-1, 1):
        offset = direction * tf.cast(draw.between(0.42, 0.7)[:, 0, 0] * width, "int32")
        columns = tf.range(width) + offset
        inside = tf.cast((columns >= 0) & (columns < width), "float32")[:, None, :, None]
        others = tf.gather(tf.roll(alone, direction, 0), tf.clip_by_value(columns, 0, width - 1), axis=2, batch_dims=1)
        images = tf.maximum(images, others * inside * tf.cast(draw.chance(probability), "float32"))
    return images
