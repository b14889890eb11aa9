"""`tasks.scale.resample`, one window at a time.

Each pixel's weights come from its place in the whole image, so the values do not depend on the window asked for.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from keras_condnets.inference.windows import Reader, Window, blocks, size_of, spans_of, whole, window_of, within
from keras_condnets.tasks.scale import Size
from keras_condnets.tasks.task import Array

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
