"""Between numbered objects and maps of their interiors, which keep apart the objects that touch."""

import numpy as np
from scipy import ndimage

from keras_condnets.types import Array, Size

UNKNOWN = -1
"""In an image of object numbers, the value of pixels that count for nothing."""
LEVELS = (0.5, 0.5, 0.35, 0.35, 0.2, 0.2, 0.1, 0.1, 0, 0, 0, 0)
"""The watershed advances one pixel at each, onto pixels that are at least so likely to be interior."""
RING = 2
REACH = len(LEVELS) + RING
"""How far a pixel may be from the interior whose number it gets."""


def nearest(size: int, new_size: int, span: slice = slice(None)) -> Array:
    """Along one axis, the pixel that lies under each one in `span` of a resized copy."""
    return (2 * np.arange(*span.indices(new_size)) + 1) * size // (2 * new_size)


def covering(span: tuple[int, int], size: int, new_size: int) -> tuple[int, int]:
    """Along an axis of `size`, the pixels whose centres lie in `span` of a resized copy."""
    start, stop = ((2 * end * size + new_size - 1) // (2 * new_size) for end in span)
    return start, stop


def resized(numbers: Array, size: Size) -> Array:
    if numbers.shape == size:
        return numbers
    return numbers.take(nearest(numbers.shape[0], size[0]), axis=0).take(nearest(numbers.shape[1], size[1]), axis=1)


def outlines(numbers: Array) -> Array:
    """Whether each pixel has a side in common with another number. `UNKNOWN` and the image's edge are none."""
    padded = np.pad(numbers, 1, mode="edge")
    sides = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    return np.asarray(np.any([(side != numbers) & (side != UNKNOWN) for side in sides], axis=0))


def depths(numbers: Array) -> tuple[Array, Array]:
    """How deep each pixel lies in its object, from 1 on the outline, and the greatest depth of that object."""
    inside, owners = numbers > 0, np.maximum(numbers, 0)
    depth = (ndimage.distance_transform_edt(inside & ~outlines(numbers)) + 1).astype(np.float32)
    deepest = np.ones(owners.max() + 1, np.float32)
    np.maximum.at(deepest, owners[inside], depth[inside])
    return depth, deepest[owners]


def flood(interior: Array, foreground: Array, threshold: float) -> Array:
    """Number each connected interior, and let the numbers spread over the foreground and a `RING` around it.

    Unlike a watershed with a queue, this looks no further than `REACH`, so a tile gives what the whole image does.

    Args:
        interior: The probability that each pixel is interior.
        foreground: Whether it belongs to any object.
        threshold: The probability from which an interior begins.
    """
    numbers = np.pad(ndimage.label(foreground & (interior >= threshold))[0], 1)
    flat, height, width = numbers.ravel(), np.pad(interior, 1).ravel(), numbers.shape[1]

    def spread(onto: Array, levels: tuple[float, ...]) -> None:
        waiting = np.flatnonzero(np.pad(onto, 1) & (numbers == 0))
        for level in levels:
            ready = waiting[height[waiting] >= level]
            found = flat[ready - width]
            for step in (-1, 1, width):
                found = np.where(found, found, flat[ready + step])
            flat[ready] = found
            waiting = waiting[flat[waiting] == 0]

    spread(foreground, LEVELS)
    # Where the image is finer than the maps, an outline runs between their pixels.
    spread(ndimage.binary_dilation(foreground, iterations=RING) & ~foreground, (0,) * RING)
    return numbers[1:-1, 1:-1]
