"""Whole-slide images in their scanners' own formats, through OpenSlide."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_condnets.data.images.geo import parse_pixel_size
from keras_condnets.data.images.regions import Window, size_of
from keras_condnets.data.images.stored import MICROSCOPIC, Format, StoredImage, best_level
from keras_condnets.errors import InputError, import_extra
from keras_condnets.types import Array, Size

_SUFFIXES = (".svs", ".ndpi", ".scn", ".bif")


class SlideImage(StoredImage):
    count, dtype, is_slide = 3, np.dtype(np.uint8), True

    def __init__(self, slide: Any, level: int = 0) -> None:
        self._slide, self._level, self.size = slide, level, slide.level_dimensions[level][::-1]
        self.origin = (
            int(slide.properties.get("openslide.bounds-y", 0)),
            int(slide.properties.get("openslide.bounds-x", 0)),
        )
        microns, power = (slide.properties.get(f"openslide.{key}") for key in ("mpp-x", "objective-power"))
        if microns and 0 < float(microns) * 1e-6 < MICROSCOPIC:
            self.pixel_size = float(microns) * 1e-6
        elif power:
            self.pixel_size = parse_pixel_size(f"{power}x")

    def samples(self, window: Window, bands: Sequence[int]) -> Array:
        corner = (round(span.start * self._slide.level_downsamples[self._level]) for span in reversed(window))
        region = self._slide.read_region(tuple(corner), self._level, size_of(window)[::-1])
        glass = Image.new("RGB", region.size, "white")  # What the scanner skipped is transparent.
        glass.paste(region, mask=region)
        return np.asarray(glass)[..., list(bands)]

    def level(self, size: Size) -> StoredImage:
        return SlideImage(self._slide, best_level([width for width, _ in self._slide.level_dimensions], size))


@contextmanager
def open_slide(path: Path, page: int) -> Iterator[StoredImage]:
    openslide = import_extra("openslide", "slides")
    try:
        with openslide.OpenSlide(path) as slide:
            yield SlideImage(slide)
    except openslide.OpenSlideError as error:
        raise InputError(f"OpenSlide cannot read it: {error}.") from error


SLIDE = Format(_SUFFIXES, lambda path, _: path.suffix.lower() in _SUFFIXES, open_slide)
