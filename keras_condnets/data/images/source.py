"""The one way from a file or an array to pixels. Training, evaluation and prediction all read through it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from keras_condnets.data.files import find_files, is_hidden
from keras_condnets.data.images.dicom import DICOM
from keras_condnets.data.images.geo import Raster
from keras_condnets.data.images.intensity import SOLID, Extent, adapt_channels, check_channels, rescale
from keras_condnets.data.images.nifti import NIFTI_SUFFIXES, is_nifti, read_nifti
from keras_condnets.data.images.picture import DEEP_PICTURE, PICTURE
from keras_condnets.data.images.raster import JPEG_2000, RasterImage
from keras_condnets.data.images.regions import Reader, Window, overlap, resampled, size_of, whole, window_of
from keras_condnets.data.images.series import is_dicom, read_series
from keras_condnets.data.images.slide import SLIDE
from keras_condnets.data.images.stored import ArrayImage, Format, StoredImage, version_of
from keras_condnets.data.images.tiff import TIFF
from keras_condnets.data.images.volume import Slice, Slices, Volume
from keras_condnets.data.images.vrt import VRT
from keras_condnets.errors import InputError, as_path, naming, require_count, require_type
from keras_condnets.layers import Description
from keras_condnets.layers.described import MOST_CHANNELS
from keras_condnets.layers.sensor import Sensor, ValueRange
from keras_condnets.layers.slicing import Modality, Slicing, as_slicing
from keras_condnets.types import Array, PathLike, Size

FORMATS = (VRT, DICOM, SLIDE, TIFF, JPEG_2000, DEEP_PICTURE, PICTURE)
"""The first that recognises a file reads it."""
IMAGE_SUFFIXES = frozenset(suffix for kind in FORMATS for suffix in kind.suffixes) | {*NIFTI_SUFFIXES}
MAX_PIXELS = 10**11
SURVEYED_PIXELS = 2**22
"""The range of a larger image is found from evenly spaced strips with this many pixels in all."""


@dataclass(frozen=True)
class ReadOptions:
    """How stored values become pixels.

    Attributes:
        channels: 1 or 3 turns RGB into grey or grey into RGB. Any other mismatch is an error.
        bands: The bands to keep, counted from 1. By default all but alpha, with red, green and blue first.
        value_range: The values that stand for black and white. It overrides all else.
        pixel_size: In metres. It overrides the file's.
        trained_range: The `value_range` that a model was trained with. It refuses images that are scaled already.
        sensors: The ranges of a model's or a dataset's images. An image takes the first that it fits, or else its own.
        raw_values: Whether the model was fitted on stored values, so that its sensors come before a declared depth.
        slicing: How a model's training volumes were cut.
        modality: Of a volume, "ct" or "mri". It overrides the model's, and what the values tell.
    """

    channels: int | None = None
    bands: Sequence[int] | None = None
    value_range: ValueRange | None = None
    pixel_size: float | None = None
    trained_range: ValueRange | None = None
    sensors: tuple[Sensor, ...] = ()
    raw_values: bool = False
    slicing: Slicing | None = None
    modality: Modality | None = None

    def __post_init__(self) -> None:
        if self.modality is not None and (checked := as_slicing({"modality": self.modality})):
            object.__setattr__(self, "modality", checked.modality)
        if self.channels is not None:
            require_count("channels", self.channels, MOST_CHANNELS)
        bands, given = self.bands, self.value_range
        if bands is not None and not (_holds(bands, Integral) and len(bands)):
            raise InputError(f"Expected `bands` as whole numbers, such as [4, 3, 2]. Received: {bands!r:.100}")
        if given is not None and not (_holds(given, Real) and len(given) == 2 and -1e300 < given[0] < given[1] < 1e300):
            raise InputError(
                f"Expected `value_range` as (black, white) with black below white. Received: {given!r:.100}"
            )
        object.__setattr__(self, "bands", None if bands is None else tuple(map(int, bands)))
        object.__setattr__(self, "value_range", None if given is None else tuple(map(float, given)))

    @classmethod
    def for_model(cls, description: Description, channels: int, **given: Any) -> Self:
        """As the model's training images were read, apart from what is `given` and not None."""
        trained: dict[str, Any] = {
            "bands": description.bands,
            "trained_range": description.value_range,
            "sensors": description.sensors,
            "slicing": description.slicing,
        }
        trained["raw_values"] = description.input_range is not None
        return cls(channels, **trained | {key: value for key, value in given.items() if value is not None})

    def cut(self, volume: Volume) -> Slices:
        slicing = self.slicing or Slicing()
        slicing = replace(slicing, modality=self.modality or slicing.modality)
        return Slices(volume, slicing, self.bands, self.value_range or self.trained_range)


def _holds(values: Any, kind: type) -> bool:
    return isinstance(values, Sequence | np.ndarray) and all(isinstance(value, kind) for value in values)


class ImageSource:
    """The pixels of an open image, window by window. Bands and range are settled once, so windows match the whole.

    >>> with open_image("scene.tif", ReadOptions(channels=3)) as image:
    ...     corner = slice(0, 512), slice(0, 512)
    ...     pixels, valid = image.read(corner), image.valid(corner)
    """

    def __init__(self, stored: StoredImage, options: ReadOptions | None = None) -> None:
        options = options or ReadOptions()
        if isinstance(stored, Slice):
            options = replace(options, bands=None, value_range=(0, 255))
        elif options.slicing and options.slicing.context:
            raise InputError("The model looks at neighbouring slices, so it needs a NIfTI file or a DICOM series.")
        self.stored, self.options = stored, options
        self.size, self.georeference, self.profile = stored.size, stored.georeference, stored.profile
        if self.size[0] * self.size[1] > MAX_PIXELS:
            raise InputError(f"It has {self.size[1]:,} x {self.size[0]:,} pixels, and the limit is {MAX_PIXELS:,}.")
        if stored.dtype.kind not in "buif":
            raise InputError(f"Expected pixels that are real numbers. Received: {stored.dtype}")
        self._bands = [*stored.order, *(i for i in range(stored.count) if i not in (stored.alpha, *stored.order))]
        self._palette = palette = stored.palette
        if palette is not None and (palette == palette[:, :1]).all():
            self._palette = palette[:, :1]
        count = stored.count if self._palette is None else self._palette.shape[1]
        if chosen := [band - 1 for band in options.bands or ()]:
            if not all(0 <= band < count for band in chosen):
                raise InputError(f"Expected bands from 1 to {count}. Received: {list(options.bands or ())}")
            if self._palette is None:
                self._bands = chosen
            else:
                self._palette = self._palette[:, chosen]
        self._alpha = None if stored.alpha in self._bands else stored.alpha
        found = len(self._bands) if self._palette is None else self._palette.shape[1]
        check_channels(found, options.channels)
        self.channels = options.channels or found
        self._last: tuple[Window, Array, Array | None] | None = None

    @cached_property
    def pixel_size(self) -> float | None:
        """In metres, if it is known."""
        if self.options.pixel_size or not self.georeference:
            return self.options.pixel_size or self.stored.pixel_size
        return self.georeference.footprint(*self.size).pixel_size

    @cached_property
    def extent(self) -> Extent | None:
        """Of its values, if they have more than 8 bits and are not indices into a palette."""
        if self.stored.dtype in (np.uint8, bool) or self._palette is not None:
            return None
        if self.stored.part_of:
            image, memo = self.stored.part_of
            if (key := tuple(self._bands)) not in memo:
                memo[key] = ImageSource(image, self.options).extent
            extent: Extent | None = memo[key]
            return extent
        if batch := self.stored.batch:
            if (key := tuple(self._bands)) not in batch.memo:
                tall, images = ImageSource(batch, self.options), batch.size[0] // self.size[0]
                highs = np.fmax.reduce(batch.samples(whole(batch.size), self._bands).reshape(images, -1), axis=1)
                batch.memo[key] = tall.extent and tall.extent._replace(
                    dimmest=float(highs[highs > 0].min(initial=highs.max()))
                )
            pooled: Extent = batch.memo[key]
            return pooled
        parts = [self._samples(window) for window in surveyed_strips(self.size)]
        masks = [np.broadcast_to(True if measured is None else measured, x.shape) for x, measured in parts]
        return Extent.of(np.concatenate([samples for samples, _ in parts]), np.concatenate(masks))

    @cached_property
    def stated_range(self) -> ValueRange | None:
        """The black and white that the user, the model or the file states, in that order."""
        options, declared = self.options, self.stored.declared_range
        if options.value_range:
            return options.value_range
        if options.trained_range:
            # A float array may hold the pixels that `read_image` has scaled already.
            is_array = isinstance(self.stored, ArrayImage) and self.stored.dtype.kind == "f"
            if options.trained_range[1] > 255 and (not (extent := self.extent) or (is_array and extent.high <= 255)):
                raise InputError(
                    f"Its values fit in 8 bits, and the model was trained with white at {options.trained_range[1]:g}. "
                    "Say what black and white are here, as in --value-range 0,255."
                )
            return options.trained_range
        if declared and options.raw_values and self.extent and self.extent.sensor_among(options.sensors):
            return None
        # Some cameras shift their 12 significant bits to the top of 16.
        return None if declared and self.extent and self.extent.high > declared[1] else declared

    @cached_property
    def sensor(self) -> Sensor | None:
        """The first of the options' sensors that the image fits, if it needs one."""
        extent = None if self.stated_range else self.extent
        return extent.sensor_among(self.options.sensors) if extent else None

    @cached_property
    def value_range(self) -> ValueRange | None:
        """The values that become black and white. None if they have 8 bits, and stay as they are."""
        if self.sensor:
            return self.sensor.black, self.sensor.white
        return self.stated_range or (self.extent.range if self.extent else None)

    def read(self, window: Window | None = None) -> Array:
        """HWC pixels in 0..255: uint8, or float32 if they were scaled. Nodata is black in the latter."""
        return self.scaled(window or self.stored.require_whole(), self.value_range)

    def scaled(self, window: Window, value_range: ValueRange | None) -> Array:
        """`read`, with this black and white."""
        samples, measured = self._samples(window)
        pixels = rescale(samples if self._palette is None else self._palette[samples[..., 0]], value_range)
        if self.stored.inverted:
            pixels = 255 - pixels
        if measured is not None and pixels.dtype != np.uint8:
            pixels = np.where(measured, pixels, np.float32(0))
        return np.ascontiguousarray(adapt_channels(pixels, self.channels))

    def valid(self, window: Window | None = None) -> Array | None:
        """An HW array that is false where a pixel is transparent, masked, or nodata in every band. None if none is."""
        _, measured = self._samples(window or self.stored.require_whole())
        return None if measured is None or (valid := measured.any(axis=-1)).all() else np.asarray(valid)

    def lossless_range(self) -> ValueRange | None:
        """A black and white that clip nothing, and that depend on no other file."""
        if self.stated_range or not self.extent:
            return self.stated_range
        source, key = ImageSource(self.stored.batch, self.options) if self.stored.batch else self, (None, *self._bands)
        memo = self.stored.batch.memo if self.stored.batch else {}
        if key not in memo:
            samples, measured = source._samples(whole(source.size))
            memo[key] = Extent.exact(samples if measured is None else samples[measured]).range
        (black, white), (low, high) = memo[key], self.extent.range
        # Beside a fill value near the end of float32, all other values would round to one.
        return (black, white) if white - black < 1e6 * (high - low) else (low, high)

    def at(self, size: Size, nodata: bool = True) -> Reader:
        """The image resampled to `size`. With `nodata`, that is NaN."""
        level = self
        if (stored := self.stored.level(size)) is not self.stored:
            level = copy(self)
            level.stored, level.value_range, level._last = stored, self.value_range, None

        def read(window: Window) -> Array:
            pixels, valid = level.read(window), level.valid(window) if nodata else None
            return pixels if valid is None else np.where(valid[..., None], pixels, np.float32(np.nan))

        def read_resampled(window: Window) -> Array:
            if size_of(window)[1] < size[1]:
                level.stored.keep_rows(size_of(window)[0] * level.stored.size[0] // size[0])
            return resampled(read, level.stored.size, size)(window)

        return read_resampled

    def cropped(self, side: int | None) -> ImageSource:
        """Its central square, at the range of the whole image."""
        if not side or self.size == (side, side):
            return self
        if side > min(self.size):
            raise InputError(f"At {self.size[1]} x {self.size[0]}, it is too small for crop = {side}.")
        top, left = ((length - side) // 2 for length in self.size)
        return self.part(window_of([(top, top + side), (left, left + side)]))

    def part(self, window: Window) -> ImageSource:
        """A window of it, at the range of the whole image."""
        part = from_pixels(self.read(window), self.pixel_size, self.valid(window))
        part.georeference = self.georeference and self.georeference.from_corner(window[1].start, window[0].start)
        return part

    def _samples(self, window: Window) -> tuple[Array, Array | None]:
        """Stored values, and an array of their shape that is false at nodata, unless there can be none."""
        if not self._last or self._last[0] != window:
            stored = self.stored
            samples, masks = stored.samples(window, self._bands), []
            if stored.dtype.kind == "f":
                masks.append(np.isfinite(samples))
            if stored.nodata is not None:
                masks.append(samples != stored.nodata)
            if self._alpha is not None:
                masks.append(stored.samples(window, [self._alpha]) > 0)
            if (unmasked := stored.unmasked(window)) is not None:
                masks.append(unmasked[..., None] if unmasked.ndim == 2 else unmasked[..., self._bands])
            masks = [np.broadcast_to(mask, samples.shape) for mask in masks if not mask.all()]
            self._last = window, samples, np.logical_and.reduce(masks) if masks else None
        return self._last[1:]


def surveyed_strips(size: Size) -> list[Window]:
    """The parts of an image from which its range is found."""
    height, width = size
    if height * width <= SURVEYED_PIXELS:
        return [whole(size)]
    step = SOLID * -(-height * width // SURVEYED_PIXELS)
    return [overlap(window_of([(top, top + SOLID), (0, width)]), whole(size)) for top in range(0, height, step)]


def from_pixels(pixels: Array, pixel_size: float | None = None, valid: Array | None = None) -> ImageSource:
    """A source for HWC pixels that are in 0..255 already. NaN is nodata, and so is where `valid` is false."""
    array = pixels if valid is None else np.ma.array(pixels, mask=np.broadcast_to(~valid[..., None], pixels.shape))
    value_range = None if pixels.dtype == np.uint8 else (0, 255)
    return ImageSource(
        ArrayImage(array),
        ReadOptions(value_range=value_range, pixel_size=pixel_size if pixel_size and pixel_size > 0 else None),
    )


def format_of(path: Path) -> Format:
    with path.open("rb") as file:
        start = file.read(1024)
    return next(kind for kind in FORMATS if kind.recognises(path, start))


@contextmanager
def open_stored(path: PathLike, page: int | None = None) -> Iterator[StoredImage]:
    """A file's image, or one zero-based `page` of a stack. The caller adds the file's name to errors."""
    if is_nifti(location := as_path("path", path)):
        raise InputError("Expected an image. Received a volume, which goes only with other volumes.")
    kind = format_of(location)
    pages = kind.pages(location)
    if page is None and pages > 1:
        raise InputError(f"Expected one image. Received a stack of {pages} pages. Save each page as a file.")
    with kind.open(location, _one_of(pages, page or 0)) as stored:
        yield stored


def _one_of(pages: int, page: int) -> int:
    if not (isinstance(page, Integral) and 0 <= page < pages):
        raise InputError(f"Expected a page from 0 to {pages - 1}. Received: {page!r}")
    return page


def read_volume(path: PathLike) -> Volume:
    """A NIfTI file, a folder with one DICOM series, or a multi-frame DICOM file.

    >>> volume = read_volume("liver.nii.gz")
    >>> volume.stored.shape, volume.modality
    ((512, 512, 75, 1), 'ct')
    """
    with naming(path):
        if not (location := as_path("path", path)).is_dir():
            return read_volume_files([location])
        if not (files := sorted(file for file in location.iterdir() if not is_hidden(file.name) and is_dicom(file))):
            raise InputError("Expected an image, or a folder with the files of a DICOM series. This folder has none.")
        return read_volume_files(files)


def read_volume_files(files: Sequence[Path]) -> Volume:
    """`read_volume` for one NIfTI file, or the files of a series. The caller adds their name to errors."""
    return _decoded(*map(version_of, files))


@lru_cache(maxsize=2)  # A volume and its mask, so that reading slice by slice decodes them once.
def _decoded(*versions: tuple[Path, int, int]) -> Volume:
    files = [version[0] for version in versions]
    if not (is_nifti(files[0]) or is_dicom(files[0])):
        raise InputError("Expected a volume: a NIfTI file or a DICOM series. Keep images in a dataset of their own.")
    volume = read_nifti(files[0]) if is_nifti(files[0]) else read_series(files)
    volume.stored.flags.writeable = False
    return volume


@contextmanager
def open_image(path: PathLike, options: ReadOptions | None = None, page: int | None = None) -> Iterator[ImageSource]:
    """Open an image file of any size. Inside, a failure to read it is an `InputError` that starts with its name."""
    require_type("options", options, ReadOptions | None, "`ReadOptions`")
    if is_nifti(location := as_path("path", path)) or location.is_dir():
        volume = read_volume(path)
        with naming(path):
            slices = (options or ReadOptions()).cut(volume)
            if page is None and len(slices) > 1:
                raise InputError(f"Expected one image. Received a volume of {len(slices)} slices. `page` picks one.")
            yield ImageSource(slices[_one_of(len(slices), page or 0)], options)
        return
    with naming(path), open_stored(path, page) as stored:
        yield ImageSource(stored, options)


def read_image(
    path: PathLike,
    *,
    channels: int | None = None,
    bands: Sequence[int] | None = None,
    value_range: ValueRange | None = None,
    page: int | None = None,
) -> Array:
    """An image file as upright HWC pixels in 0..255, without alpha: uint8, or float32 if it has more than 8 bits.

    `page` picks an image of a stack or a slice of a volume, counted from 0. See `ReadOptions` for the others.

    >>> read_image("scene.tif", bands=[4, 3, 2]).shape
    (650, 650, 3)
    """
    with open_image(path, ReadOptions(channels, bands, value_range), page) as image:
        return np.require(image.read(), requirements="W")


def as_pixels(array: ArrayLike, *, channels: int | None = None, value_range: ValueRange | None = None) -> Array:
    """An HW or HWC array as HWC pixels in 0..255, by the rules that `read_image` applies to a file.

    >>> as_pixels(np.full((2, 2), 0.5), channels=3)[0, 0]
    array([127.5, 127.5, 127.5], dtype=float32)
    """
    with naming("The image"):
        samples = np.asanyarray(array)
    image = ImageSource(ArrayImage(samples), ReadOptions(channels, value_range=value_range))
    return image.read(whole(image.size))


def full_scale(samples: Array) -> ValueRange:
    """The values that stand for black and white in an image, or a batch of images, that is read by itself.

    >>> full_scale(np.array([96, 3900], np.uint16))
    (0.0, 4095.0)
    """
    image = np.atleast_3d(samples)
    return ImageSource(ArrayImage(image.reshape(-1, *image.shape[-2:]))).value_range or (0.0, 255.0)


def find_images(folder: PathLike) -> list[Path]:
    """Every image file under `folder`, sorted, whatever the case of its extension, without hidden files."""
    return find_files(folder, IMAGE_SUFFIXES)


def is_raster(path: PathLike) -> bool:
    """Whether this file is read window by window, and not decoded whole."""
    with open_stored(path, 0) as stored:
        return isinstance(stored, RasterImage)


class RasterPixels:
    """An `ImageSource` for an open rasterio dataset, with its `((top, bottom), (left, right))` windows."""

    def __init__(self, raster: Raster, **options: Any) -> None:
        self._source = ImageSource(RasterImage(raster), ReadOptions(**options))

    def read(self, window: Sequence[tuple[int, int]] | None = None) -> Array:
        return self._source.read(self._window(window))

    def valid(self, window: Sequence[tuple[int, int]] | None = None) -> Array:
        valid = self._source.valid(self._window(window))
        return np.ones(self.read(window).shape[:2], bool) if valid is None else valid

    def _window(self, spans: Sequence[tuple[int, int]] | None) -> Window:
        return overlap(window_of(spans), whole(self._source.size)) if spans else whole(self._source.size)
