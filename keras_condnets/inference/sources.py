"""Arrays, pictures and rasters behind one interface, read window by window."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from keras_condnets import data
from keras_condnets.data.images.intensity import ValueRange, band_indices
from keras_condnets.data.images.raster import Raster
from keras_condnets.data.images.windows import READ_SIDE, Reader, Window, resampled, size_of, spans_of
from keras_condnets.errors import InputError, import_extra, naming
from keras_condnets.inference.inputs import SLIDE_SUFFIXES, Item
from keras_condnets.inference.reading import Reading
from keras_condnets.tasks.task import SAME_SCALE
from keras_condnets.types import Array, Size

MAX_PIXELS = 10**11
MICROSCOPIC = 20e-6
"""Metres per pixel below which a TIFF's resolution is a measurement. Above, it is a print size, such as 72 dpi."""
LEAST_CACHE, MOST_CACHE = 64 * 2**20, 4 * 2**30
"""Bytes of decoded blocks that GDAL may keep."""
_CACHE = "GDAL_CACHEMAX"
_RESOLUTION_UNITS = {"2": 0.0254, "3": 0.01}


class Source(ABC):
    """An open image. It serves the thread that opened it."""

    size: Size
    pixel_size: float | None = None
    """In metres."""
    place: data.Georeference | None = None
    anchors: dict[str, Any] | None = None
    """What a GeoTIFF must be written with to lie on this image, if that is geo-referenced in any way."""

    @abstractmethod
    def read(self, window: Window) -> Array:
        """HWC pixels in 0..255."""

    def valid(self, window: Window) -> Array | None:
        """An HW array that is false at nodata, or None if the window has none."""
        return None

    def at(self, size: Size) -> Reader:
        """The image resampled to `size`, with NaN for nodata."""

        def read(window: Window) -> Array:
            pixels, valid = self.read(window), self.valid(window)
            return pixels if valid is None else np.where(valid[..., None], pixels, np.float32(np.nan))

        return resampled(read, self.size, size)


class ArraySource(Source):
    def __init__(self, pixels: Array, valid: Array | None) -> None:
        self.size, self._pixels, self._valid = pixels.shape[:2], pixels, valid

    def read(self, window: Window) -> Array:
        return self._pixels[window]

    def valid(self, window: Window) -> Array | None:
        return None if self._valid is None or self._valid[window].all() else self._valid[window]


class RasterSource(Source):
    def __init__(self, raster: Raster, reading: Reading) -> None:
        self.size = _checked(raster.shape)
        self.place, self.anchors = data.Georeference.of(raster), _anchors(raster)
        self.pixel_size = reading.pixel_size or data.ground_pixel_size(raster) or _scanned_pixel_size(raster)
        value_range = reading.range_for(raster.dtypes[0] == "uint8")
        self._pixels = data.RasterPixels(
            raster, channels=reading.channels, bands=reading.bands, value_range=value_range
        )

    def read(self, window: Window) -> Array:
        return self._pixels.read(spans_of(window))

    def valid(self, window: Window) -> Array | None:
        valid = self._pixels.valid(spans_of(window))
        return None if valid.all() else valid

    def at(self, size: Size) -> Reader:
        from rasterio.env import get_gdal_config, set_gdal_config

        raster, read = self._pixels.raster, super().at(size)
        row_bytes = raster.width * raster.count * np.dtype(raster.dtypes[0]).itemsize

        def read_strips(window: Window) -> Array:
            """A strip is as wide as the file. Unless it stays in the cache, every tile along it decodes it again."""
            height, width = size_of(window)
            rows = min(height * self.size[0] // size[0], self.size[0] if width < size[1] else READ_SIDE)
            needed = min(LEAST_CACHE + rows * row_bytes, MOST_CACHE)
            set_gdal_config(_CACHE, max(needed, get_gdal_config(_CACHE)))
            return read(window)

        return read if _is_tiled(raster) else read_strips


class SlideSource(Source):
    """A whole-slide image, read from the smallest level of its pyramid that has the detail asked for."""

    def __init__(self, slide: Any, reading: Reading, pixel_size: float | None = None) -> None:
        self._slide, self._reading = slide, reading
        self.size = _checked(slide.dimensions[::-1])
        microns, power = (slide.properties.get(f"openslide.{key}") for key in ("mpp-x", "objective-power"))
        if microns and 0 < float(microns) * 1e-6 < MICROSCOPIC:
            pixel_size = float(microns) * 1e-6
        self.pixel_size = pixel_size or (data.parse_pixel_size(f"{power}x") if power else None)

    def read(self, window: Window, level: int = 0) -> Array:
        corner = (round(span.start * self._slide.level_downsamples[level]) for span in reversed(window))
        region = self._slide.read_region(tuple(corner), level, size_of(window)[::-1])
        glass = Image.new("RGB", region.size, "white")  # What the scanner skipped is transparent.
        glass.paste(region, mask=region)
        return _from_samples(np.asarray(glass), self._reading).read((slice(None), slice(None)))

    def at(self, size: Size) -> Reader:
        level = self._slide.get_best_level_for_downsample(self.size[1] / size[1] * (1 + SAME_SCALE))
        return resampled(lambda window: self.read(window, level), self._slide.level_dimensions[level][::-1], size)


@contextmanager
def small_block_cache() -> Iterator[None]:
    """Left alone, GDAL fills 5% of the machine's memory with blocks that are never read again."""
    from rasterio.env import get_gdal_config, set_gdal_config

    before = get_gdal_config(_CACHE)
    set_gdal_config(_CACHE, LEAST_CACHE)
    try:
        yield
    finally:
        set_gdal_config(_CACHE, before)


@contextmanager
def opened(item: Item, reading: Reading) -> Iterator[Source]:
    """The image of `item`. Inside, a failure to read it is an `InputError` that starts with its name."""
    with naming(str(item)), ExitStack() as stack:
        source = _open(item, reading, stack)
        source.pixel_size = reading.pixel_size or source.pixel_size
        yield source


def _open(item: Item, reading: Reading, stack: ExitStack) -> Source:
    if item.path is None:
        return _from_samples(np.asanyarray(item.array), reading, item.batch_range)
    if item.path.suffix.lower() in SLIDE_SUFFIXES:
        return SlideSource(stack.enter_context(_slide(item.path)), reading)
    if item.page is None and not data.is_raster(item.path):
        return _picture(item.path, reading)
    raster = stack.enter_context(data.open_raster(item.path, item.page or 0))
    if item.page is None and _is_pyramid(raster):
        return SlideSource(stack.enter_context(_slide(item.path)), reading, _scanned_pixel_size(raster))
    return RasterSource(raster, reading)


@contextmanager
def _slide(path: Path) -> Iterator[Any]:
    openslide = import_extra("openslide", "slides")
    path.stat()  # OpenSlide does not tell a missing file from a damaged one.
    try:
        with openslide.OpenSlide(path) as slide:
            yield slide
    except openslide.OpenSlideError as error:
        raise InputError(f"OpenSlide cannot read it: {error}.") from error


def _is_tiled(raster: Raster) -> bool:
    return bool(raster.block_shapes[0][1] != raster.width)


def _is_pyramid(raster: Raster) -> bool:
    """Whether this is a tiled RGB TIFF with smaller copies of itself inside, and not a map."""
    levels = (raster.overviews(1) and len(raster.files) == 1) or raster.tags(ns="SUBDATASETS")
    colour = raster.dtypes[0] == "uint8" and raster.count == 3
    return bool(_is_tiled(raster) and levels and colour and not _anchors(raster))


def _anchors(raster: Raster) -> dict[str, Any] | None:
    points, crs = raster.gcps
    if points:
        return {"gcps": points, "crs": crs}
    if not raster.transform.is_identity or raster.crs:
        return {"crs": raster.crs, "transform": raster.transform}
    return {"rpcs": raster.rpcs} if raster.rpcs else None


def _scanned_pixel_size(raster: Raster) -> float | None:
    tags = raster.tags()
    unit = _RESOLUTION_UNITS.get(tags.get("TIFFTAG_RESOLUTIONUNIT", "")[:1], 0)
    per_unit = float(tags.get("TIFFTAG_XRESOLUTION", 0))
    return unit / per_unit if 0 < unit < per_unit * MICROSCOPIC else None


def _checked(size: Size) -> Size:
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(f"It has {size[1]:,} x {size[0]:,} pixels, and the limit is {MAX_PIXELS:,}.")
    return size


def _picture(path: Path, reading: Reading) -> Source:
    def read(value_range: ValueRange | None) -> Array:
        try:
            return data.read_image(path, channels=reading.channels, bands=reading.bands, value_range=value_range)
        except InputError as error:  # `opened` says the name.
            raise InputError(str(error).removeprefix(f"{path}: ")) from error

    pixels, valid = read(reading.value_range), None
    if (value_range := reading.range_for(pixels.dtype == np.uint8)) != reading.value_range:
        pixels = read(value_range)
    with Image.open(path) as picture:
        if picture.has_transparency_data and 4 not in (reading.bands or ()):
            valid = np.asarray(ImageOps.exif_transpose(picture).convert("RGBA").getchannel("A")) > 0
    return ArraySource(pixels, valid)


def _from_samples(samples: Array, reading: Reading, batch_range: ValueRange | None = None) -> Source:
    """NaN, or the mask of a masked array, in every band is nodata."""
    samples, valid = np.atleast_3d(samples), None
    if reading.bands:
        samples = samples[..., band_indices(tuple(reading.bands), samples.shape[-1])]
    # Floats may be the pixels that `read_image` has scaled already.
    scaled = samples.dtype.kind == "f" and not np.any((batch_range[1] if batch_range else samples) > 255)
    value_range = reading.range_for(samples.dtype == np.uint8 or scaled) or batch_range
    if samples.dtype.kind == "f" or np.ma.is_masked(samples):
        valid = np.asarray((~np.ma.getmaskarray(samples) & np.isfinite(np.ma.getdata(samples))).any(axis=-1))
        if samples.dtype != np.uint8:
            value_range = value_range or data.full_scale(np.ma.compressed(samples))
    return ArraySource(data.as_pixels(samples, channels=reading.channels, value_range=value_range), valid)
