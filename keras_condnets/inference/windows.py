"""Rectangles of an image, as pairs of slices that index it."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import TypeAlias

from keras_condnets.tasks.scale import Size
from keras_condnets.tasks.task import Array

Window: TypeAlias = tuple[slice, slice]
"""Rows and columns."""
Reader: TypeAlias = Callable[[Window], Array]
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
