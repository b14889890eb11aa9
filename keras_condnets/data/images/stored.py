"""An image as its file or array stores it: its values, and what it declares about them. Each format gives one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from keras_condnets.data.images.geo import Georeference
from keras_condnets.data.images.regions import Window, whole
from keras_condnets.errors import InputError
from keras_condnets.layers.sensor import ValueRange
from keras_condnets.tasks.task import SAME_SCALE
from keras_condnets.types import Array, Size

MAX_WHOLE_PIXELS = 175_000_000
"""Of an image that is read whole. Pillow's own refusal starts just above."""
TOO_LARGE = f"The limit for an image read whole is {MAX_WHOLE_PIXELS:,} pixels. Cut it into tiles."
MAX_PAGES = 1_000_000
MICROSCOPIC = 20e-6
"""Metres per pixel below which a file's resolution is a measurement. Above, it is a print size, such as 72 dpi."""
MIRRORED, TRANSPOSED = ((3, 4, 6, 7), (2, 3, 7, 8)), (5, 6, 7, 8)
"""The EXIF orientations that reverse rows, that reverse columns, and that then swap the two."""


class StoredImage(ABC):
    """`ImageSource` turns one of these into pixels. It serves the thread that opened it."""

    size: Size
    dtype: np.dtype[Any]
    count: int
    """Of its bands, alpha included."""
    alpha: int | None = None
    """The band that holds transparency. Bands are counted from 0 here."""
    order: Sequence[int] = ()
    """The bands that are red, green and blue, if it names them."""
    palette: Array | None = None
    """The `(entries, 3)` colours that its values are indices into."""
    inverted: bool = False
    """Whether its lowest value is shown as white."""
    nodata: float | None = None
    declared_range: ValueRange | None = None
    pixel_size: float | None = None
    """In metres. A georeference takes precedence."""
    georeference: Georeference | None = None
    profile: dict[str, Any] | None = None
    """What a GeoTIFF must be written with to lie on this image, if that is georeferenced in any way."""
    groups: tuple[str, ...] = ()
    """What it says that it belongs to, from the widest unit to the narrowest: a patient, a study."""
    is_slide: bool = False
    origin: Size = (0, 0)
    """The row and column at which QuPath begins a slide: the corner of the area that was scanned."""
    batch: ArrayImage | None = None
    """The images with which it was saved in one array, one above the other. They share a range."""
    part_of: tuple[StoredImage, dict[object, Any]] | None = None
    """For a window: the image whose range it takes, and a memo that all windows of that file share."""

    @abstractmethod
    def samples(self, window: Window, bands: Sequence[int]) -> Array:
        """HWC values as they are stored."""

    def unmasked(self, window: Window) -> Array | None:
        """An HW or HWC array that is false where a mask other than the alpha band hides the image."""
        return None

    def level(self, size: Size) -> StoredImage:
        """What to read for a copy of the image at `size`: of a pyramid, the smallest level with that much detail."""
        return self

    def keep_rows(self, rows: int) -> None:  # noqa: B027
        """A hint that windows of this many rows will be read side by side."""

    def require_whole(self) -> Window:
        """The window of the whole image, if that may be read at once."""
        if self.size[0] * self.size[1] > MAX_WHOLE_PIXELS:
            raise InputError(f"It has {self.size[1]:,} x {self.size[0]:,} pixels. {TOO_LARGE}")
        return whole(self.size)


class ArrayImage(StoredImage):
    """An HW or HWC array, perhaps a masked one. `declared` sets attributes of `StoredImage`."""

    def __init__(self, array: Array, **declared: Any) -> None:
        if array.ndim not in (2, 3) or not array.size:
            raise InputError(f"Expected an image of shape (height, width[, channels]). Received: {array.shape}")
        self.array = array if array.ndim == 3 else array[..., None]
        self.size, self.count, self.dtype = array.shape[:2], self.array.shape[2], array.dtype
        vars(self).update(declared)

    @classmethod
    def split(cls, images: Array) -> list[ArrayImage]:
        """The images of an NHWC array. It was saved in one go, so a dark image in it is only dark."""
        batch = cls(images.reshape(-1, *images.shape[2:])) if images.itemsize > 1 else None
        return [cls(image, batch=batch) for image in images]

    @cached_property
    def memo(self) -> dict[object, Any]:
        """What has been computed of a batch, so that its images do not each compute it again."""
        return {}

    def samples(self, window: Window, bands: Sequence[int]) -> Array:
        return self._pick(np.asarray(self.array), window, bands)

    def unmasked(self, window: Window) -> Array | None:
        return ~np.ma.getmaskarray(self.array[window]) if np.ma.is_masked(self.array[window]) else None

    def _pick(self, array: Array, window: Window, bands: Sequence[int]) -> Array:
        return array[window] if list(bands) == list(range(self.count)) else array[window][..., list(bands)]


def version_of(path: Path) -> tuple[Path, int, int]:
    """A key under which to cache what was read from a file."""
    status = path.stat()
    return path.absolute(), max(status.st_mtime_ns, status.st_ctime_ns), status.st_size


def best_level(widths: Sequence[int], size: Size) -> int:
    """Of a pyramid's levels, the smallest that has the detail of an image at `size`."""
    return max((i for i, width in enumerate(widths) if width * (1 + SAME_SCALE) >= size[1]), default=0)


def upright(image: StoredImage, orientation: int) -> StoredImage:
    """`image`, turned as its EXIF orientation says."""
    if orientation not in range(2, 9):
        return image
    samples = image.samples(image.require_whole(), range(image.count))
    samples = np.flip(samples, tuple(axis for axis in (0, 1) if orientation in MIRRORED[axis]))
    kept = ("alpha", "order", "palette", "inverted", "nodata", "declared_range", "pixel_size")
    turned = samples.swapaxes(0, 1) if orientation in TRANSPOSED else samples
    return ArrayImage(turned, **{name: getattr(image, name) for name in kept})


@dataclass(frozen=True)
class Format:
    """A kind of image file. `FORMATS` in `source.py` lists them.

    Attributes:
        suffixes: By which its files are found in a folder.
        recognises: Whether a file is of this kind, given its path and its first bytes.
        open: Opens one of a file's images, counted from 0.
        pages: How many images a file holds.
    """

    suffixes: Collection[str]
    recognises: Callable[[Path, bytes], bool]
    open: Callable[[Path, int], AbstractContextManager[StoredImage]]
    pages: Callable[[Path], int] = lambda path: 1
