"""Made-up images: a real one as another camera might show it, and pictures of nothing in particular.

All are square float32 HWC arrays of whole numbers in 0..255, with any number of channels.
"""

import functools

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw
from scipy import fft, ndimage

from keras_condnets.data.images.regions import at_size
from keras_condnets.types import Array

PHOTOGRAPHS = (
    "astronaut",
    "camera",
    "chelsea",
    "coffee",
    "coins",
    "rocket",
    "brick",
    "grass",
    "gravel",
    "page",
    "text",
)
"""Those that ship with scikit-image, apart from any that is medical or taken from the air."""


def other_camera(image: Array, random: Generator) -> Array:
    """With another gamma, white balance, saturation, contrast, exposure, sharpness and noise."""
    channels = image.shape[-1]

    def within(limit: float, *shape: int) -> Array:
        return random.uniform(-limit, limit, shape).astype(np.float32)

    x = np.maximum(image / np.float32(255), 1e-4) ** np.exp(within(0.5) + within(0.15, channels))
    identity, saturation = np.eye(channels, dtype=np.float32), np.exp(within(0.6))
    crosstalk = identity + within(0.3 / channels, channels, channels)
    x = x @ ((saturation * identity + (1 - saturation) / channels) @ crosstalk)
    mean = _mean(x)
    x = (mean + (x - mean) * np.exp(within(0.6))) * np.exp(within(0.4) + within(0.15, channels))
    if (draw := random.random()) < 0.4:
        x = _blurred(x, random.uniform(0.4, 1.6))
    elif draw < 0.6:
        x += random.uniform(0, 1.5) * (x - _blurred(x, 1))
    if random.random() < 0.4:
        x += random.uniform(0, 0.03) * random.standard_normal((*x.shape[:2], random.choice([1, channels])), np.float32)
    return _pixels(255 * x)


def other_appearance(image: Array, random: Generator) -> Array:
    """From another camera, and also faded, tinted, perhaps inverted or unevenly lit, and mostly over clutter."""
    x, channels = other_camera(image, random), image.shape[-1]
    mean, gain = _mean(x), random.choice([-1, 1]) * _log_uniform(0.25, 1, random) * random.uniform(0.5, 1, channels)
    x = (x - mean) * gain.astype(np.float32)
    if random.random() < 0.5:
        x *= np.exp(_fractal(len(x), 1, random, roughest=1.5) * random.uniform(0, 0.6))
    if random.random() < 0.3:
        x = _blurred(x, random.uniform(0.5, 1.5))
    if random.random() < 0.7:
        clutter = 255 * _scene(len(x), channels, random)
        clutter -= _mean(clutter)
        x += clutter * min(1, random.uniform(0, 1) * x.std() / (clutter.std() + 1e-3))
    return _pixels(x + mean + (255 * _palette(1, channels, random)[0] - mean) * random.uniform(0.3, 1))


def other_kind(side: int, channels: int, random: Generator) -> Array:
    """Clouds, shapes or part of a photograph. Half are enlarged and pass through a camera, so crispness is no clue."""
    draw = _photograph if random.random() < 0.4 else _scene
    if random.random() < 0.5:
        return _pixels(255 * draw(side, channels, random))
    small = draw(max(12, int(side / max(1, _log_uniform(0.4, 7, random)))), channels, random)
    x = other_camera(at_size(_pixels(255 * small), (side, side)), random)
    return x if np.ptp(small, axis=-1).any() else x[..., :1].repeat(channels, -1)


def has_plain_ground(image: Array) -> bool:
    """Whether most of it is black or white, as around writing or glowing cells."""
    grey = image[::2, ::2].mean(axis=-1)
    return bool(max(np.mean(grey < 40), np.mean(grey > 235)) > 0.5)


def _photograph(side: int, channels: int, random: Generator) -> Array:
    picture = _photographs()[random.integers(len(PHOTOGRAPHS))]
    length = int(min(picture.shape[:2]) * _log_uniform(0.15, 1, random))
    top, left = (random.integers(whole - length + 1) for whole in picture.shape[:2])
    part = np.rot90(picture[top : top + length, left : left + length], random.integers(4))
    return at_size(part[..., np.arange(channels) % part.shape[-1]] / np.float32(255), (side, side))


@functools.cache
def _photographs() -> list[Array]:
    from skimage import data

    return [np.atleast_3d(getattr(data, name)()) for name in PHOTOGRAPHS]


def _scene(side: int, channels: int, random: Generator) -> Array:
    """In about 0..1."""
    if random.random() < 0.25:
        x = _clouds(side, channels, random)
    else:
        colours = _palette(1 + int(_log_uniform(1.6, 200, random)), channels, random)
        if random.random() < 0.4:
            colours[0] = random.integers(2)
        x = colours[_shapes(2 * side, len(colours) - 1, random)]
        x = (x[::2, ::2] + x[::2, 1::2] + x[1::2, ::2] + x[1::2, 1::2]) / 4
        x *= 1 + _fractal(side, 1, random) * random.uniform(0, 0.25)
        if random.random() < 0.3:
            x += (_clouds(side, channels, random) - x) * random.uniform(0.2, 0.6)
    if random.random() < 0.2:  # A round field of view.
        across = np.linspace(-1, 1, side, dtype=np.float32)
        inside = random.uniform(0.7, 1.3) - np.hypot(across[:, None] * random.uniform(0.8, 1.2), across)
        x *= np.clip(inside * _log_uniform(1.6, 55, random), 0, 1)[..., None]
    return np.clip(_blurred(x, _log_uniform(0.4, 3.3, random)) if random.random() < 0.4 else x, 0, 1)


def _clouds(side: int, channels: int, random: Generator) -> Array:
    noise, colours = np.tanh(_fractal(side, 3, random) * random.uniform(0.3, 2)), _palette(4, channels, random)
    return np.asarray(colours[0] + noise @ ((colours[1:] - colours[0]) * np.array([[1], [0.3], [0.1]], np.float32)))


def _fractal(side: int, channels: int, random: Generator, roughest: float = 0.2) -> Array:
    """Noise of unit variance, from white to very smooth."""
    frequency = np.hypot(fft.fftfreq(side)[:, None] * _log_uniform(0.6, 1.6, random), fft.rfftfreq(side))
    frequency[0, 0] = np.inf
    spectrum = fft.rfft2(random.standard_normal((channels, side, side), np.float32))
    noise = fft.irfft2(spectrum * frequency.astype(np.float32) ** -random.uniform(roughest, 2.5), (side, side))
    return np.asarray(noise / (noise.std() + 1e-9)).transpose(1, 2, 0)


def _shapes(side: int, count: int, random: Generator) -> Array:
    """An image that numbers overlapping ellipses, polygons, rectangles or strokes: all of one sort, or mixed."""
    draw = ImageDraw.Draw(image := Image.new("L", (side, side)))
    sorts = random.integers(4, size=count if random.random() < 0.2 else 1)
    largest, width = side * min(1, _log_uniform(0.55, 4, random) / count**0.5), int(_log_uniform(1, 9, random))
    centres = side / 2 * (1 + random.uniform(-1, 1, (count, 1, 2)) * (random.uniform(0.3, 1.2) if count < 12 else 1))
    sizes = largest * random.uniform(0.27, 1, (count, 1, 1))
    boxes = centres + sizes * random.uniform(0.15, 0.6, (count, 1, 2)) * [[-1], [1]]
    corners = centres + sizes * random.uniform(-1, 1, (count, 4, 2))
    paths = centres + sizes / 6 * random.normal(size=(count, 5, 2)).cumsum(1).cumsum(1)
    for i, sort in enumerate(np.resize(sorts, count)):
        points = (boxes, boxes, corners, paths)[sort][i].ravel().tolist()
        if sort == 3:
            draw.line(points, i + 1, width)
        else:
            (draw.ellipse, draw.rectangle, draw.polygon)[sort](points, i + 1)
    return np.asarray(image)


def _palette(count: int, channels: int, random: Generator) -> Array:
    """`(count, channels)` related colours in 0..1. A third of palettes are grey."""
    colourful = random.random() > 0.35
    base = random.uniform(0.1, 0.9) + colourful * random.normal(0, random.uniform(0, 0.25), channels)
    shades = base * np.exp(random.normal(0, random.uniform(0, 0.5), (count, 1)))
    shades += random.normal(0, random.uniform(0.02, 0.25), (count, 1))
    shades += colourful * random.normal(0, random.uniform(0, 0.15), shades.shape)
    return np.asarray(np.clip(shades, 0, 1), np.float32)


def _log_uniform(low: float, high: float, random: Generator) -> float:
    return float(low * (high / low) ** random.random())


def _mean(x: Array) -> Array:
    """Of each channel. Rows go first, because they are long enough to vectorise."""
    return np.asarray(x.mean(axis=0).mean(axis=0))


def _blurred(x: Array, sigma: float) -> Array:
    return np.asarray(ndimage.gaussian_filter(x, sigma, axes=(0, 1), truncate=3))


def _pixels(x: Array) -> Array:
    return np.asarray(np.clip(x, 0, 255), np.float32).round()
