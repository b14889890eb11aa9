"""Rasters read through GDAL: which bands are picture, how they scale, and windows that match the whole image."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from keras_condnets.data.images.intensity import (
    ValueRange,
    adapt_channels,
    band_indices,
    check_channels,
    deciding_samples,
    full_scale,
    rescale,
)
from keras_condnets.errors import InputError
from keras_condnets.types import Array, PathLike

_PAGES = "JOINED_PAGES"


class Channels(NamedTuple):
    number: int
    stride: int
    """How many pages lie between one channel of an image and its next."""

    def pages_of(self, image: int) -> range:
        block, offset = divmod(image, self.stride)
        first = block * self.number * self.stride + offset
        return range(first, first + self.number * self.stride, self.stride)


def page_name(path: Path, page: int) -> str:
    """What GDAL calls a TIFF's zero-based `page`."""
    return f"GTIFF_DIR:{page + 1}:{path}"


def count_pages(raster: Any) -> int:
    """How many images a TIFF stack has. A page of another size, such as a thumbnail, ends the stack."""
    size = f"({raster.width}P x {raster.height}L x "
    pages = raster.tags(ns="SUBDATASETS")
    count = int(raster.tags().get(_PAGES, 1)) if raster.driver == "VRT" else 1
    while size in pages.get(f"SUBDATASET_{count + 1}_DESC", ""):
        count += 1
    return count


def paged_channels(raster: Any) -> Channels | None:
    """How the file's description says that its pages hold channels, if it does and they are all in this file."""
    description = raster.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
    if found := re.match(r"ImageJ=.*^channels=(\d+)", description, re.DOTALL | re.MULTILINE):
        channels, pages = Channels(int(found[1]), 1), int(found[1])
    elif found := re.search(r"""<(?:\w+:)?Pixels\s[^>]*DimensionOrder=["']XY([ZT]*)C[^>]*""", description):
        sizes = {axis: int(size) for axis, size in re.findall(r"""\sSize([CZT])=["'](\d+)""", found[0])}
        channels = Channels(sizes.get("C", 1), math.prod(sizes.get(axis, 1) for axis in found[1]))
        pages = math.prod(sizes.values())
    else:
        return None
    return channels if raster.count == 1 and pages >= channels.number > 1 and count_pages(raster) % pages == 0 else None


def joined(raster: Any, path: Path, channels: Channels, image: int) -> str:
    """A virtual raster, in GDAL's XML, whose bands are the channels of the stack's zero-based `image`."""
    from rasterio.dtypes import dtype_rev, typename_fwd

    root = Element("VRTDataset", rasterXSize=str(raster.width), rasterYSize=str(raster.height))
    metadata = SubElement(root, "Metadata")
    resolution = {key: value for key, value in raster.tags().items() if "RESOLUTION" in key}
    for key, value in (resolution | {_PAGES: count_pages(raster) // channels.number}).items():
        SubElement(metadata, "MDI", key=key).text = str(value)
    for page in channels.pages_of(image):
        band = SubElement(root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[raster.dtypes[0]]])
        SubElement(SubElement(band, "SimpleSource"), "SourceFilename").text = page_name(path, page)
    return tostring(root, "unicode")


Raster: TypeAlias = Any  # An open rasterio dataset.
Window: TypeAlias = tuple[tuple[int, int], tuple[int, int]]  # (top, bottom), (left, right)

# The driver is always named, since GDAL would otherwise open a "TIFF" that is really a pointer to files or servers.
_DRIVERS = {b"II": "GTiff", b"MM": "GTiff", b"\x89P": "PNG", b"P5": "PNM", b"P6": "PNM"}
_SCAN_SIDE = 2048

# Most TIFFs are not maps. The filter is global because `catch_warnings` is not safe in threads.
warnings.filterwarnings("ignore", message="Dataset has no geotransform")


def raster_driver(path: PathLike) -> str | None:
    """The GDAL driver for the file, by its content: "GTiff" for any TIFF."""
    with Path(path).open("rb") as file:
        return _DRIVERS.get(file.read(2))


@contextmanager
def gdal_errors(summary: str) -> Iterator[None]:
    """Turn the errors that rasterio passes on from GDAL unwrapped into an `InputError`."""
    from rasterio._err import CPLE_BaseError

    try:
        yield
    except CPLE_BaseError as error:
        raise InputError(f"{summary}: {error}") from error


@contextmanager
def open_raster(path: PathLike, page: int = 0) -> Iterator[Raster]:
    """Open a TIFF (or one zero-based `page` of a stack), a PNG or a PPM with rasterio."""
    import rasterio

    location = Path(path).absolute()
    with gdal_errors("Cannot be read"), ExitStack() as opened:
        raster = opened.enter_context(rasterio.open(location, driver=raster_driver(location) or "GTiff"))
        if channels := paged_channels(raster):
            raster = opened.enter_context(rasterio.open(joined(raster, location, channels, page), driver="VRT"))
        elif page:
            raster = opened.enter_context(rasterio.open(page_name(location, page), driver="GTiff"))
        yield raster


def looks_like_alpha(samples: Array) -> bool:
    """Whether a band is mostly one opaque value wherever it is not zero, which measured light never is."""
    visible = samples[samples > 0]
    return not visible.size or bool(np.mean(visible == visible.max()) >= 0.5)


def alpha_band(raster: Raster) -> int | None:
    """The one-based band that holds transparency, if any.

    A TIFF's word is not enough: GDAL tags the fourth of any four 8-bit bands as alpha, near infrared included.
    """
    tagged = [band for band, kind in enumerate(raster.colorinterp, 1) if kind.name == "alpha"]
    if not tagged:
        return None
    sample = raster.read(tagged[0], out_shape=(min(raster.height, 256), min(raster.width, 256)))
    return tagged[0] if raster.driver != "GTiff" or looks_like_alpha(sample) else None


def palette(raster: Raster) -> Array | None:
    """The (entries, 3) colours that the values of the raster's only band stand for, if it has such a table."""
    if raster.colorinterp[0].name != "palette":
        return None
    return np.array([colour[:3] for _, colour in sorted(raster.colormap(1).items())], np.uint8)


def _declared_scale(raster: Raster) -> ValueRange | None:
    """Black and white of a file that states an odd depth, such as 4 or 12 bits."""
    bits = raster.tags(1, ns="IMAGE_STRUCTURE").get("NBITS")
    is_odd = bits and int(bits) % 8 and raster.driver == "GTiff" and raster.dtypes[0].startswith("uint")
    return (0.0, 2.0 ** int(bits) - 1) if is_odd else None


class RasterPixels:
    """The pixels of an open raster, window by window. Every window is a slice of what `read_image` gives.

    Bands and scale are settled once, here. For more than 8 bits with no `value_range`, that reads the file through
    in bounded memory. Like the raster under it, this serves one thread at a time.

    >>> with open_raster("scene.tif") as raster:
    ...     source = RasterPixels(raster, channels=3)
    ...     pixels, valid = source.read(((0, 512), (0, 512))), source.valid(((0, 512), (0, 512)))
    """

    def __init__(
        self,
        raster: Raster,
        *,
        channels: int | None = None,
        bands: Sequence[int] | None = None,
        value_range: ValueRange | None = None,
    ) -> None:
        self.raster = raster
        self.alpha = alpha_band(raster)
        self.bands = list(bands or (band for band in raster.indexes if band != self.alpha))
        band_indices(tuple(self.bands), raster.count)
        if self.alpha in self.bands:  # The user knows better.
            self.alpha = None
        self._palette = palette(raster)
        if self._palette is not None and (self._palette == self._palette[:, :1]).all():
            self._palette = self._palette[:, :1]
        found = len(self.bands) if self._palette is None else self._palette.shape[1]
        check_channels(found, channels)
        self.channels = channels or found
        if "complex" in raster.dtypes[0]:
            raise InputError(f"Expected pixels that are real numbers, got {raster.dtypes[0]}.")
        is_8_bit = raster.dtypes[0] == "uint8" or self._palette is not None
        declared = _declared_scale(raster) if self._palette is None else None
        self.value_range = value_range or declared or (None if is_8_bit else self._full_scale())

    def read(self, window: Window | None = None) -> Array:
        """HWC pixels in 0..255. Nodata of a raster with more than 8 bits is black."""
        samples = self._samples(window)
        pixels = rescale(samples if self._palette is None else self._palette[samples[..., 0]], self.value_range)
        if self._palette is None and pixels.dtype != np.uint8:
            pixels[~self._measured(samples)] = 0
        return np.ascontiguousarray(adapt_channels(pixels, self.channels))

    def valid(self, window: Window | None = None) -> Array:
        """An HW array, false where the pixel is transparent, masked, or nodata in every band."""
        (top, bottom), (left, right) = window or ((0, self.raster.height), (0, self.raster.width))
        valid = np.ones((min(bottom, self.raster.height) - top, min(right, self.raster.width) - left), bool)
        if self.raster.nodata is not None or "float" in self.raster.dtypes[0]:
            valid &= self._measured(self._samples(window)).any(axis=-1)
        flags = {flag.name for flag in self.raster.mask_flag_enums[0]}
        if self.alpha:
            valid &= self.raster.read(self.alpha, window=window) > 0
        if flags == {"per_dataset"}:
            valid &= self.raster.read_masks(1, window=window) > 0
        return valid

    def _samples(self, window: Window | None) -> Array:
        samples: Array = self.raster.read(self.bands, window=window)
        return np.moveaxis(samples, 0, -1)

    def _measured(self, samples: Array) -> Array:
        measured: Array = np.isfinite(samples)
        return measured if self.raster.nodata is None else measured & (samples != self.raster.nodata)

    def _full_scale(self) -> ValueRange:
        height, width = self.raster.shape
        # Whole blocks, so that a file stored in strips is decoded once.
        columns = min(width, max(_SCAN_SIDE, self.raster.block_shapes[0][1]))
        rows = max(1, _SCAN_SIDE**2 // columns)
        deciding = []
        for top in range(0, height, rows):
            for left in range(0, width, columns):
                samples = self._samples(((top, min(top + rows, height)), (left, min(left + columns, width))))
                if (measured := samples[self._measured(samples)]).size:
                    deciding += deciding_samples(measured)
        return full_scale(np.array(deciding, self.raster.dtypes[0]))
