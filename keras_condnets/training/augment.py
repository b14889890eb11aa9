"""Geometric augmentation, which moves dense targets with the pixels, and appearance augmentation, which does not."""

import itertools
import math
from collections.abc import Sequence

import tensorflow as tf

from keras_condnets.training.recipe import Augment
from keras_condnets.types import Tensor


class Draws:
    """Each call gives new numbers: one per image, or per image and channel, shaped to broadcast over a batch.

    With `places`, they are the numbers that the images at those places of the whole batch would get.
    """

    def __init__(self, seed: int, step: Tensor, batch_size: int, places: Sequence[int] | None = None) -> None:
        self.batch_size, self._places = batch_size, places
        self._seeds = (tf.stack([tf.constant(seed * 1000 + call, "int64"), step]) for call in itertools.count())

    def own(self, x: Tensor, axis: int = 0) -> Tensor:
        """The part of something that was drawn for the whole batch along `axis`."""
        return x if self._places is None else tf.gather(x, self._places, axis=axis)

    def between(self, low: float, high: float, channels: int = 1) -> Tensor:
        fractions = tf.random.stateless_uniform((self.batch_size, 1, 1, channels), next(self._seeds))
        return low + (high - low) * self.own(fractions)

    def around_zero(self, limit: float, channels: int = 1) -> Tensor:
        return self.between(-limit, limit, channels)

    def chance(self, probability: float) -> Tensor:
        return self.between(0, 1) < probability

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        return tf.random.stateless_normal(shape, next(self._seeds))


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


DEEPEST_STACK = 4
FAINTEST = 1 / 20
FEWEST_PHOTONS, MOST_PHOTONS = 5, 500


def change_appearance(images: Tensor, augment: Augment, draw: Draws) -> Tensor:
    """Apply each kind of change that `augment` asks for to `(batch, side, side, channels)` pixels in 0..255."""
    x = images / 255
    for change, amount in (
        (_random_convolution, augment.random_convolution),
        (_invert, augment.invert),
        (_color, augment.color),
        (_blur, augment.blur),
        (_speckle, augment.speckle),
        (_noise, augment.noise),
        (_fade, augment.fade),
    ):
        if amount:
            x = change(x, amount, draw)
    return tf.clip_by_value(x * 255, 0, 255)


def blank_like(images: Tensor, draw: Draws) -> Tensor:
    """Empty fields, from black to white, slightly tinted, with none to a little sensor noise."""
    level = draw.between(-20, 275) + draw.around_zero(1, images.shape[-1]) * draw.between(0, 40)
    grain = tf.nn.relu(draw.between(-1, 4)) * draw.normal(images.shape[1:])
    return tf.round(tf.clip_by_value(tf.clip_by_value(level, 0, 255) + grain, 0, 255))


def _color(x: Tensor, strength: float, draw: Draws) -> Tensor:
    """Gamma, saturation, contrast, exposure and white balance."""
    gamma, saturation, contrast = (draw.around_zero(strength) for _ in range(3))
    gain = draw.around_zero(strength / 2) + draw.around_zero(strength / 3, x.shape[-1])
    x = tf.exp(tf.math.log(tf.maximum(x, 1e-4)) * tf.exp(gamma))
    mix = _fused_mix if tf.inside_function() else _mix  # Outside a graph, shapes vary, and each would be compiled.
    return mix(x, _mean(x), 1 + saturation, tf.exp(contrast), tf.exp(gain))


def _mix(x: Tensor, mean: Tensor, saturation: Tensor, contrast: Tensor, gain: Tensor) -> Tensor:
    grey = _grey(x)
    return (mean + (grey + (x - grey) * saturation - mean) * contrast) * gain


_fused_mix = tf.function(_mix, jit_compile=True, autograph=False)
"""Unfused, each step is a slow broadcast over a few channels."""


def _grey(x: Tensor) -> Tensor:
    return tf.add_n(tf.split(x, x.shape[-1], axis=-1)) / x.shape[-1]


def _mean(x: Tensor) -> Tensor:
    """Of each image and channel. Rows go first, because they are long enough to vectorise."""
    return tf.reduce_mean(tf.reduce_mean(x, 1, keepdims=True), 2, keepdims=True)


def _invert(x: Tensor, probability: float, draw: Draws) -> Tensor:
    return tf.where(draw.chance(probability), 1 - x, x)


def _noise(x: Tensor, strength: float, draw: Draws) -> Tensor:
    """The images of a batch share one pattern, at different strengths: drawing it is most of the work."""
    return x + draw.normal(x.shape[1:]) * tf.nn.relu(draw.around_zero(strength / 4))


def _speckle(x: Tensor, probability: float, draw: Draws) -> Tensor:
    """Shot noise, whose variance grows with the light. The channels share it, so a grey image stays grey."""
    fine = draw.normal((1, *x.shape[1:3], 1))
    coarse, grain = 3 * tf.nn.avg_pool2d(draw.normal(fine.shape), 3, 1, "SAME"), draw.between(0, 1)
    pattern = fine * tf.sqrt(1 - grain) + coarse * tf.sqrt(grain)
    grey = _grey(x)
    light = grey - tf.reduce_min(grey, (1, 2), keepdims=True)
    photons = FEWEST_PHOTONS * (MOST_PHOTONS / FEWEST_PHOTONS) ** draw.between(0, 1)
    per_photon = tf.reduce_max(light, (1, 2), keepdims=True) / photons
    return x + pattern * tf.sqrt(light * per_photon) * tf.cast(draw.chance(probability), "float32")


def _fade(x: Tensor, probability: float, draw: Draws) -> Tensor:
    """Lower the contrast, and round as a camera does: a faint image has few levels."""
    mean = _mean(x)
    faded = mean + (x - mean) * FAINTEST ** draw.between(0, 1)
    return tf.where(draw.chance(probability), tf.round(faded * 255) / 255, x)


def _blur(x: Tensor, probability: float, draw: Draws) -> Tensor:
    amount = draw.between(0, 3) * tf.cast(draw.chance(probability), "float32")
    for step in range(3):
        x += tf.clip_by_value(amount - step, 0, 1) * (tf.nn.avg_pool2d(x, 3, 1, "SAME") - x)
    return x


def _random_convolution(x: Tensor, probability: float, draw: Draws) -> Tensor:
    """Give each image its own random 3x3 filter, applied one to four times with a squashing step between.

    That scrambles colour and texture and keeps shape (Xu et al. 2021; stacked as by Choi et al. 2023).
    """
    batch, side, _, channels = x.shape
    distance = tf.constant([[2.0, 1, 2], [1, 0, 1], [2, 1, 2]])[..., None, None]
    spread = tf.repeat(tf.reshape(draw.between(0.2, 1.2), (batch, 1)), channels, axis=0)
    taps = draw.own(draw.normal((3, 3, draw.batch_size, channels, channels)), axis=2)
    kernel = tf.reshape(taps, (3, 3, batch * channels, channels)) * tf.exp(-distance / (2 * spread**2))
    gain, bias = draw.between(0.3, 1.2, channels), draw.around_zero(0.7, channels)
    depth = tf.where(draw.chance(probability), draw.between(0, DEEPEST_STACK), -1.0)
    y = 2 * x - 1
    for step in range(DEEPEST_STACK):
        # With the batch folded into the channels, one depthwise convolution applies a filter to each image.
        folded = tf.reshape(tf.transpose(y, (1, 2, 0, 3)), (1, side, side, -1))
        folded = tf.pad(folded, [(0, 0), (1, 1), (1, 1), (0, 0)], "SYMMETRIC")
        terms = tf.nn.depthwise_conv2d(folded, kernel, (1, 1, 1, 1), "VALID")
        mixed = tf.add_n(tf.split(tf.reshape(terms, (-1, channels * channels)), channels, axis=1))
        mixed = tf.transpose(tf.reshape(mixed, (side, side, batch, channels)), (2, 0, 1, 3))
        mean, variance = tf.nn.moments(mixed, (1, 2), keepdims=True)
        y = tf.where(depth >= step, tf.tanh((mixed - mean) * (gain * tf.math.rsqrt(variance + 1e-4)) + bias), y)
    return (y + 1) / 2
