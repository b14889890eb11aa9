"""Bringing an image's objects to the size that the model knows, and estimating their own size."""

import math
from typing import Literal

import numpy as np
from scipy import ndimage

from keras_condnets.data import ImageSource
from keras_condnets.data.images.regions import whole, window_of
from keras_condnets.errors import InputError
from keras_condnets.inference.predictor import Predictor
from keras_condnets.tasks import Task
from keras_condnets.tasks.detection import contrast
from keras_condnets.tasks.task import COARSEST, FINEST, SAME_SCALE
from keras_condnets.types import Array, Size

type Diameter = float | Literal["auto"] | None

ZOOMS = 2 ** np.arange(-5, 2.1, 0.5)
WINDOW = 12
"""The side of what the model sees at each zoom, in its own diameters."""
AGREEMENT = 0.3
"""Sizes agree if they are within this many octaves."""
THUMBNAIL = 256


def as_diameter(given: object, task: Task) -> Diameter:
    """Check what the user gave: a number of pixels, also as text, or "auto"."""
    if given is None:
        return None
    if not task.diameter:
        raise InputError(
            "`diameter` needs a model for instances or detection that knows the size of its own objects: "
            f"kc.models.redescribe(model, diameter=...). This one is for {task.name}."
        )
    if (text := str(given).strip().lower()) == "auto":
        return "auto"
    try:
        pixels = float(text.removesuffix("px"))
    except ValueError:
        pixels = math.nan
    least, most = task.diameter / COARSEST, task.diameter * FINEST
    if not least <= pixels <= most:
        raise InputError(
            f'Expected `diameter` as "auto", or from {least:.3g} to {most:.0f} pixels. Received: {given!r}'
        )
    return pixels


def rescaled(predictor: Predictor, source: ImageSource, diameter: Diameter) -> tuple[float, Size]:
    """The diameter of the image's objects in its own pixels, and the size at which they have the model's."""
    found = estimate(predictor, source) if diameter == "auto" else float(diameter or 0)
    return round(found, 1), _zoomed(source.size, (predictor.task.diameter or found) / found)


def _zoomed(size: Size, zoom: float) -> Size:
    return size if abs(zoom - 1) <= SAME_SCALE else (max(1, round(size[0] * zoom)), max(1, round(size[1] * zoom)))


def estimate(predictor: Predictor, source: ImageSource) -> float:
    """Run the model on one place at many zooms, and take the size on which they agree.

    Where the zoom is about right, it finds the same objects. Elsewhere it finds parts or clumps, whose size follows the
    zoom. If it finds nothing, the image keeps its working scale.
    """
    task, own, centre = predictor.task, predictor.task.diameter or 1, _busiest(source)
    # A model that looks at the whole image is for crops of its training size.
    side, votes = (task.description.halo is None and task.description.input_size) or round(WINDOW * own), []
    for zoom in ZOOMS[min(source.size) * ZOOMS >= 2 * own]:
        size = _zoomed(source.size, zoom)
        starts = np.clip(centre * size - side / 2, 0, np.maximum(np.subtract(size, side), 0)).astype(int).tolist()
        window = window_of((start, min(start + side, end)) for start, end in zip(starts, size, strict=True))
        pixels = source.at(size, nodata=False)(window)
        diameter, points = task.measure(predictor.network(pixels[None].astype(np.float32))[0], pixels)
        if len(points) and own / 3 <= diameter <= own * 3:
            # Enlarged noise passes for many small objects, but they are faint, and each has few pixels to show for it.
            weight = (
                np.sqrt(len(points)) * points[:, 2].mean() ** 2 * (contrast(pixels, points, diameter) + 1e-6) / zoom
            )
            votes.append((np.log2(diameter / zoom), weight))
    if not votes:
        return own * source.size[0] / task.working_size(source.size, source.pixel_size)[0]
    logs, weights = np.transpose(votes)
    support = weights * (np.abs(logs - logs[:, None]) <= AGREEMENT)
    return float(2 ** np.average(logs, weights=support[support.sum(axis=1).argmax()]))


def _busiest(source: ImageSource) -> Array:
    """The row and column, as fractions, around which the image varies most. The middle of a slide may be glass."""
    size = _zoomed(source.size, min(1, THUMBNAIL / max(source.size)))
    grey = source.at(size, nodata=False)(whole(size)).mean(axis=-1)
    detail = ndimage.gaussian_filter(ndimage.gaussian_gradient_magnitude(grey, 1), max(size) / 16)
    return np.asarray(np.add(np.unravel_index(detail.argmax(), size), 0.5) / size)
