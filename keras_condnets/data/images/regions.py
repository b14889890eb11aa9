"""Images that need not fit in memory: windows, resampling window by window, and filling nodata."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.sparse import csr_array

from keras_condnets.types import Array, Size

type Window = tuple[slice, slice]
"""Rows and columns."""
type Reader = Callable[[Window], Array]
"""An image that need not fit in memory: it gives the `(height, width, channels)` values of any window."""


def window_of(spans: Iterable[tuple[int, int]]) -> Window:
    rows, columns = (slice(start, stop) for start, stop in spans)
    return rows, columns


def spans_of(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    rows, columns = window
    return (rows.start, rows.stop), (columns.start, columns.stop)


def whole(size: Size) -> Window:
    return slice(0, size[0]), slice(0, size[1])


def size_of(window: Window) -> Size:
    rows, columns = window
    return rows.stop - rows.start, columns.stop - columns.start


def area(window: Window) -> int:
    height, width = size_of(window)
    return height * width


def overlap(first: Window, second: Window) -> Window:
    return window_of((max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def hull(windows: Iterable[Window]) -> Window:
    axes = zip(*windows, strict=True)
    return window_of((min(span.start for span in axis), max(span.stop for span in axis)) for axis in axes)


def grown(window: Window, margin: int, size: Size) -> Window:
    """`window` with a margin, as far as an image of `size` has room for it."""
    return overlap(window_of((span.start - margin, span.stop + margin) for span in window), whole(size))


def within(window: Window, outer: Window) -> Window:
    """Where `window` lies in an array that holds `outer`."""
    return window_of((a.start - b.start, a.stop - b.start) for a, b in zip(window, outer, strict=True))


def blocks(window: Window, size: Size) -> list[Window]:
    """`window`, cut row by row into blocks of at most `size`."""
    spans = (
        [(start, min(start + side, span.stop)) for start in range(span.start, span.stop, side)]
        for span, side in zip(window, size, strict=True)
    )
    return [window_of(pair) for pair in product(*spans)]


READ_SIDE = 2048
"""About the most of the original that is held at once, along each axis."""


def resampled(read: Reader, size: Size, new_size: Size) -> Reader:
    """The image of `size` behind `read`, at `new_size`. NaN is nodata: it adds nothing to its neighbours."""
    if size == new_size:
        return read
    rows, columns = (max(1, READ_SIDE * new // old) for old, new in zip(size, new_size, strict=True))

    def read_block(block: Window) -> Array:
        filters = [_triangle(old, new, *span) for old, new, span in zip(size, new_size, spans_of(block), strict=True)]
        values = read(support(block, size, new_size))
        if not has_nodata(values):
            return _filtered(values, *filters)
        missing = np.isnan(values[..., :1])
        total, weight = (_filtered(x, *filters) for x in (np.where(missing, 0, values), ~missing))
        return np.divide(total, weight, out=np.full_like(total, np.nan), where=weight > 0)

    def read_window(window: Window) -> Array:
        first, *others = blocks(window, (rows, columns))
        corner = read_block(first)
        if not others:
            return corner
        values = np.empty((*size_of(window), corner.shape[-1]), np.float32)
        values[within(first, window)] = corner
        for block in others:
            values[within(block, window)] = read_block(block)
        return values

    return read_window


def at_size(image: Array, size: Size) -> Array:
    """A whole HWC image at `size`. For small images this is several times quicker than a call into the backend."""
    return resampled(image.__getitem__, image.shape[:2], size)(whole(size))


def has_nodata(values: Array) -> bool:
    return values.dtype.kind == "f" and bool(np.isnan(values.min()))


def support(window: Window, size: Size, new_size: Size) -> Window:
    """The part of an image of `size` from which `window` of its resampled copy is made."""
    return window_of(_support(old, new, *span) for old, new, span in zip(size, new_size, spans_of(window), strict=True))


def _support(old: int, new: int, start: int, stop: int) -> tuple[int, int]:
    step = old / new
    radius = max(step, 1)
    first, last = (start + 0.5) * step - 0.5 - radius, (stop - 0.5) * step - 0.5 + radius
    return max(0, math.floor(first) + 1), min(old, math.ceil(last))


@lru_cache(maxsize=256)
def _triangle(old: int, new: int, start: int, stop: int) -> Any:
    """Sparse weights from the support of `start:stop` to it. The triangle widens when shrinking."""
    step, (first, last) = old / new, _support(old, new, start, stop)
    radius = max(step, 1)
    centres = (np.arange(start, stop)[:, None] + 0.5) * step - 0.5
    taps = np.floor(centres - radius).astype(np.intp) + np.arange(1, math.ceil(2 * radius) + 1)
    weights = np.maximum(1 - np.abs(taps - centres) / radius, 0) * ((taps >= first) & (taps < last))
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    row_starts = np.arange(len(taps) + 1) * taps.shape[1]
    columns = taps.clip(first, last - 1).ravel() - first
    return csr_array((weights.ravel(), columns, row_starts), shape=(stop - start, last - first))


def _filtered(values: Array, rows: Any, columns: Any) -> Array:
    for weights in (rows, columns):
        flat = np.ascontiguousarray(values, np.float32).reshape(len(values), -1)
        values = (weights @ flat).reshape(-1, *values.shape[1:]).swapaxes(0, 1)
    return np.ascontiguousarray(values)


DEPTH = 64
"""How many pixels into the nodata the image is continued. Beyond that it is grey."""
FILL_MARGIN = 2 * DEPTH
"""The margin with which a window is filled as the whole image would be."""
GREY = 128


def fill_nodata(pixels: Array) -> Array:
    """`pixels`, with the image mirrored into its NaN areas, so that colour and texture carry on across their border."""
    if not has_nodata(pixels):
        return pixels
    missing = np.isnan(pixels[..., 0])
    result = np.where(missing[..., None], np.float32(GREY), pixels)
    if missing.all():
        return result
    nearest = ndimage.distance_transform_edt(missing, return_distances=False, return_indices=True)[:, missing]
    holes = np.array(np.nonzero(missing))
    shallow = np.hypot(*(nearest - holes)) <= DEPTH
    holes, nearest = holes[:, shallow], nearest[:, shallow]
    mirrored = np.clip(2 * nearest - holes, 0, np.subtract(missing.shape, 1)[:, None])
    result[*holes] = pixels[*np.where(missing[*mirrored], nearest, mirrored)]
    return result
