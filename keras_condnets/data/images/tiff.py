"""TIFF files. tifffile says which pages are channels, planes and pyramid levels, and GDAL reads their pixels."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from keras_condnets.data.images.geo import Raster, parse_pixel_size
from keras_condnets.data.images.intensity import MAX_CHANNELS
from keras_condnets.data.images.raster import RasterImage, open_gdal
from keras_condnets.data.images.slide import open_slide
from keras_condnets.data.images.stored import (
    MAX_PAGES,
    MAX_WHOLE_PIXELS,
    MICROSCOPIC,
    TOO_LARGE,
    ArrayImage,
    Format,
    StoredImage,
    best_level,
    upright,
    version_of,
)
from keras_condnets.errors import InputError
from keras_condnets.types import Array, PathLike, Size

_PAGES = "PAGES"
_ASSOCIATED = re.compile("label|macro|thumbnail|overview|preview", re.IGNORECASE)
_RESOLUTION_UNITS = {2: 0.0254, 3: 0.01, "inch": 0.0254, "cm": 0.01}

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # It logs what is then raised as an error.


@dataclass(frozen=True)
class _Series:
    """Images of one size and type in a TIFF file, and what the file says about them.

    Attributes:
        number: Among tifffile's series.
        first_directory: The position of the page that GDAL opens under the file's own name.
        levels: For each level of the pyramid, `(images, channels)` positions in the file of the pages' directories.
        axes: If the pages are not the planes of the images, the axes of the array that tifffile reads.
        is_measurement: Whether it is from microscopy software, where a colour table only says how to display values.
    """

    number: int
    first_directory: int
    levels: list[Array]
    widths: list[int]
    axes: str
    pixel_size: float | None
    white: int | None
    orientation: int
    is_measurement: bool
    is_vendor_slide: bool


def _images(path: Path) -> list[tuple[_Series, int]]:
    """For each image in the file, its series and its position in that."""
    try:
        return _read_images(*version_of(path))
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot be read: its TIFF tags are damaged ({error}).") from error


@lru_cache(maxsize=16)  # Every page of a stack asks for it.
def _read_images(path: Path, *version: int) -> list[tuple[_Series, int]]:
    with tifffile.TiffFile(path, _multifile=False) as file:
        ome: list[dict[str, str]] = []
        with suppress(ElementTree.ParseError):
            ome = [x.attrib for x in ElementTree.fromstring(file.ome_metadata or "").iterfind(".//{*}Pixels")]
        if not any(page is None for series in file.series if series.kind == "ome" for page in series.pages):
            return _list_images(file, ome)
    with tifffile.TiffFile(path, is_ome=False) as file:  # It is a part of what its description lists.
        return _list_images(file, ome[:1])


def _list_images(file: tifffile.TiffFile, ome: list[dict[str, str]]) -> list[tuple[_Series, int]]:
    """OME's series are all images. Elsewhere, one of another size or type is a thumbnail or a mask."""
    listed = file.series[:1] if file.is_qpi else file.series  # Its overview of the glass can be larger than the scan.
    found = list(zip(listed, chain(ome, repeat(ome[0] if ome else {})), strict=False))
    main = max(
        (series for series, _ in found), key=lambda series: (not series.keyframe.is_reduced, series.keyframe.size)
    )
    images: list[tuple[_Series, int]] = []
    for number, (series, described) in enumerate(found):
        is_scene = series.kind == "ome" and not _ASSOCIATED.search(series.name or "")
        if is_scene or (series.keyframe.shape, series.dtype) == (main.keyframe.shape, main.dtype):
            if len(images) + series.size // series.keyframe.size > MAX_PAGES:
                raise InputError(f"It declares the shape {series.shape}. The limit is {MAX_PAGES:,} pages.")
            one = _describe(file, number, described)
            images += [(one, i) for i in range(len(one.levels[0]))]
    return images


def _describe(file: tifffile.TiffFile, number: int, ome: dict[str, str]) -> _Series:
    page = (series := file.series[number]).keyframe
    if axes := _array_axes(series):
        levels = [np.zeros((math.prod(n for n, axis in zip(series.shape, axes, strict=True) if axis == "Q"), 1))]
    else:
        levels = [_directories(level) for level in series.levels]
    white = 2 ** min(int(ome.get("SignificantBits", 0)), 64) - 1 or np.max(page.tags.valueof(281, 0))
    is_depth = 0 < white < 2**page.bitspersample - 1 and not white & (white + 1) and series.dtype.kind == "u"
    return _Series(
        number,
        file.pages.first.offset,
        levels,
        [level.keyframe.imagewidth for level in series.levels[: len(levels)]],
        axes,
        _pixel_size(page, ome, (file.imagej_metadata or {}).get("unit")),
        int(white) if is_depth else None,
        int(page.tags.valueof("Orientation", 1)),
        file.is_imagej or bool(ome),
        not ome and any((page.is_svs, page.is_ndpi, page.is_scn, page.is_bif, page.is_philips)),
    )


def _array_axes(series: Any) -> str:
    """Q for each axis along which images follow each other, and Y, X and C. Empty if GDAL can read the pages."""
    axes = "".join(axis if axis in "YX" else "C" if axis in "CS" else "Q" for axis in series.axes)
    # Given a (height, width, channels) array that is not RGB, tifffile writes a page for each row.
    if series.kind == "shaped" and series.axes == "QYX" and series.shape[2] <= MAX_CHANNELS < min(series.shape[:2]):
        return "YXC"
    sizes = dict(zip(series.axes, series.shape, strict=True))
    is_paged = (sizes.get("Y"), sizes.get("X")) == (series.keyframe.imagelength, series.keyframe.imagewidth)
    # Above 4 GB, ImageJ writes a directory for the first page alone.
    return "" if is_paged and not series.is_truncated and series.axes.rstrip("S")[-2:] == "YX" else axes


def _directories(series: Any) -> Array:
    offsets = np.array([page.offset for page in series.pages])
    is_grey = series.keyframe.samplesperpixel == 1
    if "C" not in series.axes or not is_grey:
        return offsets[:, None]
    planes = np.moveaxis(offsets.reshape(series.shape[:-2]), series.axes.index("C"), -1)
    return planes.reshape(-1, planes.shape[-1])


def _pixel_size(page: Any, ome: dict[str, str], imagej_unit: str | None) -> float | None:
    """In metres. Of pixels that are not square, the side of a square as large."""
    with suppress(InputError, ZeroDivisionError):  # A unit such as "pixel" is no length.
        if "PhysicalSizeX" in ome:
            axes = [axis for axis in "XY" if f"PhysicalSize{axis}" in ome]
            sides = [ome[f"PhysicalSize{axis}"] + ome.get(f"PhysicalSize{axis}Unit", "um") for axis in axes]
            return float(f"{math.prod(map(parse_pixel_size, sides)) ** (1 / len(sides)):.9g}")
        side = math.prod(page.get_resolution()) ** -0.5 if "XResolution" in page.tags else math.inf
        if imagej_unit and imagej_unit not in ("inch", "cm"):  # ImageJ gives those two to any scan's print size.
            unit = str(imagej_unit).replace(r"\u00B5", "u")
            return parse_pixel_size(f"{side:.9g}{unit}")
        metres = side * _RESOLUTION_UNITS.get(imagej_unit or page.resolutionunit, math.inf)
        return float(f"{metres:.9g}") if metres < MICROSCOPIC else None
    return None


@contextmanager
def open_raster(path: PathLike, page: int = 0, level: int = 0) -> Iterator[Raster]:
    """Open a TIFF with rasterio: one zero-based `page` of a stack, with channels that are stored as pages as bands."""
    from rasterio.dtypes import dtype_rev, typename_fwd

    location = Path(path).absolute()
    images = _images(location)
    series, position = images[page]
    offsets = series.levels[level][position]
    names = [f"GTIFF_DIR:off:{offset:.0f}:{location}" for offset in offsets]
    # Only under the file's own name does GDAL find the sidecar files that georeference it.
    with open_gdal(location if offsets[0] in (0, series.first_directory) else names[0], "GTiff") as raster:
        if len(names) == 1:
            yield raster
            return
        root = ElementTree.Element("VRTDataset", rasterXSize=str(raster.width), rasterYSize=str(raster.height))
        add = ElementTree.SubElement
        add(add(root, "Metadata"), "MDI", key=_PAGES).text = str(len(images))
        for name in names:
            band = add(root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[raster.dtypes[0]]])
            add(add(band, "SimpleSource"), "SourceFilename").text = name
        with open_gdal(ElementTree.tostring(root, "unicode"), "VRT") as joined:
            yield joined


def count_pages(raster: Raster) -> int:
    """How many images the stack has whose first page `open_raster` has opened."""
    return int(raster.tags().get(_PAGES, 0)) or TIFF.pages(Path(raster.name))


class _TiffImage(RasterImage):
    def __init__(self, path: Path, page: int, opened: ExitStack, level: int = 0) -> None:
        super().__init__(opened.enter_context(open_raster(path, page, level)))
        self._arguments, self._series = (path, page, opened), _images(path)[page][0]
        is_colour = self.dtype == np.uint8 and self.count == 3 and self.raster.driver == "GTiff"
        self.is_slide = is_colour and self.is_tiled and len(self._series.levels) > 1 and not self.profile

    def level(self, size: Size) -> StoredImage:
        # A map's overviews are often of nearest neighbours, and too coarse to predict from.
        level = 0 if self.profile else best_level(self._series.widths, size)
        return _TiffImage(*self._arguments, level) if level else self


def _read_array(path: Path, number: int, page: int, axes: str) -> ArrayImage:
    with tifffile.TiffFile(path) as file:
        series = file.series[number]
        if series.dataoffset is None and series.size > 4 * MAX_WHOLE_PIXELS:
            raise InputError(TOO_LARGE)
        try:
            array = series.asarray(out=None if series.dataoffset is None else "memmap")
        except (NotImplementedError, KeyError) as error:
            raise InputError(f"Cannot be read: {error}.") from error
    order = [i for kind in "QYXC" for i, axis in enumerate(axes) if axis == kind]
    stack = array.transpose(order)
    image = stack[np.unravel_index(page, stack.shape[: axes.count("Q")])]
    return ArrayImage(image.reshape(*image.shape[:2], -1))


@contextmanager
def _open(path: Path, page: int) -> Iterator[StoredImage]:
    series, position = _images(path)[page]
    with ExitStack() as opened:
        image: StoredImage
        if series.is_vendor_slide and len(series.levels) > 1:
            image = opened.enter_context(open_slide(path, page))
        else:
            image = (
                _read_array(path, series.number, position, series.axes)
                if series.axes
                else _TiffImage(path, page, opened)
            )
        image.pixel_size = image.pixel_size or series.pixel_size
        image.declared_range = image.declared_range or ((0.0, float(series.white)) if series.white else None)
        if series.is_measurement:
            image.palette, image.inverted = None, False
        yield upright(image, series.orientation)


def _is_tiff(path: Path, start: bytes) -> bool:
    return start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


TIFF = Format((".tif", ".tiff", ".qptiff"), _is_tiff, _open, lambda path: len(_images(path)))
