"""Augmentation that changes how an image looks and leaves everything where it is."""

import tensorflow as tf

from keras_condnets.ops.types import Tensor
from keras_condnets.training.draws import Draws
from keras_condnets.training.recipe import Augment

DEEPEST_STACK = 4
FAINTEST = 1 / 20
FEWEST_PHOTONS, MOST_PHOTONS = 5, 500


def restyle(images: Tensor, augment: Augment, draw: Draws) -> Tensor:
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
    kernel = draw.normal((3, 3, batch * channels, channels)) * tf.exp(-distance / (2 * spread**2))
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
