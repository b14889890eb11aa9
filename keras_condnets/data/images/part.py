"""A window of a large image, as an image of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_condnets.data.images.regions import Window, size_of, window_of
from keras_condnets.data.images.stored import StoredImage
from keras_condnets.types import Array, Size

_SHARED = "dtype count alpha order palette inverted nodata declared_range pixel_size groups is_slide"


class Part(NamedTuple):
    """Where an example lies in an image of `size`. All the parts of one file share a `memo`."""

    window: Window
    size: Size
    memo: dict[object, Any]
    origin: Size = (0, 0)
    """That of the image, as in `StoredImage`."""

    @property
    def corner(self) -> tuple[int, int]:
        """Its x and y."""
        return self.window[1].start, self.window[0].start


class PartImage(StoredImage):
    """It reads nothing until it is asked to, and has the brightness range of the whole."""

    def __init__(self, image: StoredImage, window: Window, memo: dict[object, Any]) -> None:
        vars(self).update({name: getattr(image, name) for name in _SHARED.split()})
        self._image, self._window, self._memo = image, window, memo
        self.size, self.part_of = size_of(window), (image, memo)
        self.georeference = image.georeference and image.georeference.from_corner(window[1].start, window[0].start)

    def _in_whole(self, window: Window) -> Window:
        return window_of((a.start + b.start, a.stop + b.start) for a, b in zip(window, self._window, strict=True))

    def samples(self, window: Window, bands: Sequence[int]) -> Array:
        return self._image.samples(self._in_whole(window), bands)

    def unmasked(self, window: Window) -> Array | None:
        return self._image.unmasked(self._in_whole(window))

    def level(self, size: Size) -> StoredImage:
        height, width = (round(n * new / old) for n, new, old in zip(self._image.size, size, self.size, strict=True))
        if (level := self._image.level((height, width))).size == self._image.size:
            return self
        zooms = (new / old for new, old in zip(level.size, self._image.size, strict=True))
        spans = ((round(s.start * zoom), round(s.stop * zoom)) for s, zoom in zip(self._window, zooms, strict=True))
        return PartImage(level, window, self._memo) if min(size_of(window := window_of(spans))) else self
