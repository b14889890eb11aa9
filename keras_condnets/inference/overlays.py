"""Pictures of a prediction on its image."""

import colorsys
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from keras_condnets.data.images.intensity import adapt_channels
from keras_condnets.data.images.regions import at_size
from keras_condnets.tasks import IGNORE, Task, watershed
from keras_condnets.tasks.detection import move_points
from keras_condnets.tasks.task import fit_side
from keras_condnets.types import Array, Size

SIDE = 2048
"""The longer side of the overlays that `predict` writes, at most."""
OPACITY = 0.4
_COLORS = [(0, 0, 0), (0, 230, 255), (255, 200, 0), (255, 60, 200), (90, 255, 70), (255, 110, 40), (130, 120, 255)]
_HEAT = [(20, 60, 220), (250, 240, 130), (220, 0, 20)]


def class_color(index: int) -> tuple[int, int, int]:
    """A class's colour. The first class is the background: black, and not drawn on overlays."""
    if index < len(_COLORS):
        return _COLORS[index]
    red, green, blue = (round(255 * x) for x in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.8, 1 - index % 3 / 5))
    return red, green, blue


def palette() -> Array:
    """`(256, 3)`: the colour of every value of a mask."""
    return np.array([*map(class_color, range(IGNORE)), (0, 0, 0)], np.uint8)


def fitted(size: Size, side: int) -> Size:
    """`size`, scaled so that its longer side is `side`."""
    return fit_side(size[0], max(size), side), fit_side(size[1], max(size), side)


def overlay(image: Array, prediction: Any, task: Task, side: int | None = None) -> Image.Image:
    """An RGB picture of `image` with a mask, points or objects drawn on it.

    Args:
        image: HWC pixels in 0..255. Of more than three bands, the first three are shown.
        prediction: What `task.decode` gives, or a dataset's target. A class index or `None` leaves the image plain.
        task: The task that the prediction belongs to.
        side: The picture's longer side. By default it has the image's size.
    """
    size = image.shape[:2]
    shown = fitted(size, side) if side else size
    pixels = at_size(image, shown)
    if prediction is None or not task.dense:
        return picture(pixels)
    if task.output == "points":
        return with_points(pixels, prediction, size)
    if task.output == "instances":
        return with_objects(pixels, watershed.resized(prediction, shown))
    return with_mask(pixels, task.encode(prediction, size, shown)[..., 0])


def picture(pixels: Array) -> Image.Image:
    """Any bands as RGB. Nodata is black."""
    bands = pixels[..., : 3 if pixels.shape[-1] >= 3 else 1]
    return Image.fromarray(adapt_channels(np.rint(np.nan_to_num(bands)).clip(0, 255).astype(np.uint8), 3))


def with_mask(pixels: Array, mask: Array) -> Image.Image:
    """Each class but the first as a tint with a solid outline."""
    opacity = np.where(watershed.outlines(mask), 0.9, OPACITY) * ((mask > 0) & (mask != IGNORE))
    return _tinted(pixels, palette()[mask], opacity)


def with_objects(pixels: Array, numbers: Array) -> Image.Image:
    """Each object as a light tint with a solid outline. The five brightest colours take turns."""
    opacity = np.where(watershed.outlines(numbers), 0.9, OPACITY / 2) * (numbers > 0)
    return _tinted(pixels, palette()[numbers % 5 + 1], opacity)


def with_points(pixels: Array, points: Array, size: Size) -> Image.Image:
    """A dot for each of `points`, which are given in an image of `size`."""
    shown = picture(pixels)
    draw, radius = ImageDraw.Draw(shown), 3 if max(shown.size) > 400 else 2
    for x, y in move_points(points[:, :2], size, pixels.shape[:2]):
        draw.circle((round(x), round(y)), radius, fill=class_color(2), outline=class_color(0))
    return shown


def with_patches(pixels: Array, last: Array, classes: Array, count: int) -> Image.Image:
    """Of two classes, the `last` one's probability from blue through yellow to red. Of more, each in its colour.

    `last` and `classes` have a value for each pixel. A negative class is left clear.
    """
    if count == 2:
        bands = [np.interp(np.nan_to_num(last), [0, 0.5, 1], band) for band in zip(*_HEAT, strict=True)]
        colors = np.stack(bands, axis=-1)
    else:
        colors = palette()[classes % (IGNORE - 1) + 1]
    return _tinted(pixels, colors, (classes >= 0) * 0.55)


def _tinted(pixels: Array, colors: Array, opacity: Array) -> Image.Image:
    tint, alpha = (Image.fromarray(np.rint(x).astype(np.uint8)) for x in (colors, 255.0 * opacity))
    return Image.composite(tint, picture(pixels), alpha)
