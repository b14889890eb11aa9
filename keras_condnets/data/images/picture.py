"""Finding and decoding image files. Pillow reads pictures; GDAL reads TIFFs and colour of more than 8 bits."""

import gzip
import io
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from keras_condnets.data.images.geo import Georeference
from keras_condnets.data.images.intensity import ValueRange, as_pixels, band_indices
from keras_condnets.data.images.raster import Raster, RasterPixels, count_pages, open_raster, palette, raster_driver
from keras_condnets.errors import InputError, naming
from keras_condnets.types import Array, PathLike

MAX_PIXELS = 175_000_000  # For an image read whole. Pillow's own refusal starts just above.
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".webp"}
)
MIRRORED, TRANSPOSED = ((3, 4, 6, 7), (2, 3, 7, 8)), (5, 6, 7, 8)
"""The EXIF orientations that reverse rows, that reverse columns, and that then swap the two."""
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_JUNK = re.compile(r"\..*|__MACOSX|@eaDir|\$RECYCLE\.BIN|~\$.*")
_TOO_LARGE = f"The limit for an image read whole is {MAX_PIXELS:,} pixels. Cut it into tiles."


def is_litter(name: str) -> bool:
    """Whether a file or folder of this name is hidden, or is one that operating systems leave behind."""
    return bool(_JUNK.fullmatch(name))


def find_files(folder: PathLike, suffixes: Collection[str]) -> list[Path]:
    """The files under `folder` with one of the lower-case `suffixes`, sorted, without hidden files and folders."""
    if not Path(folder).is_dir():
        raise InputError(f"{folder} is not a folder.")

    def walk(parent: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        if (real := parent.resolve()) in ancestors:  # A link that leads back up.
            return
        with naming(parent):
            entries = sorted(os.scandir(parent), key=lambda entry: entry.name)
        for entry in entries:
            path = parent / entry.name
            if is_litter(entry.name):
                continue
            if entry.is_dir():
                yield from walk(path, ancestors | {real})
            elif path.suffix.lower() in suffixes:
                yield path

    return list(walk(Path(folder), frozenset()))


def relative_names(files: Iterable[Path], root: Path) -> list[str]:
    """The paths of `files` from `root`, as text for a table."""
    names = [file.relative_to(root).as_posix() for file in files]
    if garbled := [name for name in names if re.search("[\ud800-\udfff]", name)]:
        raise InputError(f"{len(garbled)} file name(s) in {root} are not UTF-8, such as {garbled[0]!a}. Rename them.")
    return names


def find_images(folder: PathLike) -> list[Path]:
    """Every image file under `folder`, sorted, whatever the case of its extension, without the system's litter."""
    return find_files(folder, IMAGE_SUFFIXES)


def is_raster(path: PathLike) -> bool:
    """Whether `read_image` reads this file through `RasterPixels`, so that it can also be read window by window."""
    driver = raster_driver(path)
    if driver == "GTiff":
        return _tiff_orientation(path) == 1
    if driver is None:
        return False
    with Image.open(path, formats=_FORMATS) as picture:
        # Pillow would keep only the top 8 of 16 bits of colour.
        layout = picture.tile[0].args if picture.mode in ("RGB", "RGBA") and picture.tile else ""
        if isinstance(layout, tuple):
            return int(layout[-1]) > 255
        return ";16" in str(layout)


def _tiff_orientation(path: PathLike) -> int:
    """The tag that cameras and scanners write, and GDAL ignores. 1 is upright, and stands for any other file."""
    with Path(path).open("rb") as file:
        if file.read(4) not in (b"II*\0", b"MM\0*") or len(file.read(4)) < 4:
            return 1
        file.seek(0)
        tags = Image.Exif()
        tags.load_from_fp(file)
        return int(found) if (found := tags.get(ExifTags.Base.Orientation, 1)) in range(2, 9) else 1


def _upright(pixels: Array, orientation: int) -> Array:
    mirrored = np.flip(pixels, tuple(axis for axis in (0, 1) if orientation in MIRRORED[axis]))
    return np.ascontiguousarray(mirrored.swapaxes(0, 1) if orientation in TRANSPOSED else mirrored)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"It has {width:,} x {height:,} pixels. {_TOO_LARGE}")


@contextmanager
def _whole_raster(path: PathLike, page: int | None = None) -> Iterator[Raster]:
    with open_raster(path, page or 0) as raster:
        _check_size(raster.width, raster.height)
        if page is None and (pages := count_pages(raster)) > 1:
            raise InputError(f"Expected one image, got a stack of {pages} pages. Save each page as a file.")
        yield raster


def _upright_picture(path: PathLike) -> Image.Image:
    # STARE comes as .ppm.gz. Given an archive on disk, Pillow would stop reading at its packed size.
    is_packed = Path(path).suffix.lower() == ".gz"
    with gzip.open(io.BytesIO(Path(path).read_bytes())) if is_packed else Path(path).open("rb") as file:
        try:
            picture = Image.open(cast(IO[bytes], file), formats=_FORMATS)
        except UnidentifiedImageError as error:
            raise InputError(f"Not an image in a known format ({', '.join(_FORMATS)}).") from error
        except Image.DecompressionBombError as error:
            raise InputError(_TOO_LARGE) from error
        _check_size(*picture.size)
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _picture_samples(picture: Image.Image) -> tuple[Array, Array | None]:
    """HWC samples without alpha, and the (256, 3) palette if they are indices into one."""
    if picture.mode in ("P", "PA"):
        colours = np.zeros((256, 3), np.uint8)
        listed = np.reshape(picture.getpalette("RGB") or [], (-1, 3))
        colours[: len(listed)] = listed
        return np.atleast_3d(np.array(picture.getchannel(0))), colours
    plain = {"1": "L", "LA": "L", "RGBA": "RGB", "RGBX": "RGB", "CMYK": "RGB", "YCbCr": "RGB"}.get(picture.mode)
    return np.atleast_3d(np.array(picture.convert(plain) if plain else picture)), None


def _mask_samples(picture: Image.Image) -> tuple[Array, Array | None]:
    """A drawing program may store a layer as one colour all over, with the drawing in its transparency."""
    samples, colours = _picture_samples(picture)
    if picture.mode in ("LA", "RGBA") and (samples == samples[0, 0]).all():
        drawn = np.array(picture.getchannel("A"))[..., None] > 0
        if not samples.any() and drawn.any() and not drawn.all():
            raise InputError("It is black on transparency, which could be a drawing or an empty mask. Draw in white.")
        samples = samples * drawn
    return samples, colours


def _picture_pixels(
    picture: Image.Image, channels: int | None, bands: Sequence[int] | None, value_range: ValueRange | None
) -> Array:
    if bands and picture.mode == "RGBA":
        samples, colours = np.asarray(picture), None
    else:
        samples, colours = _picture_samples(picture)
    if colours is not None:
        samples = (colours[:, :1] if (colours == colours[:, :1]).all() else colours)[samples[..., 0]]
    if bands:
        samples = samples[..., band_indices(tuple(bands), samples.shape[-1])]
    return as_pixels(samples, channels=channels, value_range=value_range)


def decode_image(encoded: bytes, *, bands: Sequence[int] | None = None, value_range: ValueRange | None = None) -> Array:
    """The pixels of a PNG or JPEG in memory, as it is stored: TensorFlow's decoders do not turn it either."""
    return _picture_pixels(Image.open(io.BytesIO(encoded), formats=_FORMATS), None, bands, value_range)


def read_samples(path: PathLike) -> tuple[Array, Array | None]:
    """A file's HWC values as they are stored, without alpha, and its palette if it has one. Masks need these."""
    with naming(path):
        if not is_raster(path):
            return _mask_samples(_upright_picture(path))
        with _whole_raster(path) as raster:
            if raster.driver == "VRT":
                raise InputError(f"Expected a mask on one page, got {raster.count} channels. Merge them into labels.")
            return np.moveaxis(raster.read([1, 2, 3] if raster.count >= 3 else [1]), 0, -1), palette(raster)


def read_located(
    path: PathLike,
    *,
    channels: int | None = None,
    bands: Sequence[int] | None = None,
    value_range: ValueRange | None = None,
    page: int | None = None,
) -> tuple[Array, Georeference | None]:
    """`read_image`, and the file's georeference if it has one."""
    with naming(path):
        if (orientation := _tiff_orientation(path)) != 1 or is_raster(path):
            with _whole_raster(path, page) as raster:
                source = RasterPixels(raster, channels=channels, bands=bands, value_range=value_range)
                return _upright(source.read(), orientation), Georeference.of(raster) if orientation == 1 else None
        return _picture_pixels(_upright_picture(path), channels, bands, value_range), None


def read_image(
    path: PathLike,
    *,
    channels: int | None = None,
    bands: Sequence[int] | None = None,
    value_range: ValueRange | None = None,
    page: int | None = None,
) -> Array:
    """An image file as upright HWC pixels in 0..255, without alpha: uint8, or float32 if it has more than 8 bits.

    Args:
        path: A PNG, JPEG, TIFF, BMP, GIF, PPM or WebP file.
        channels: 1 or 3 turns RGB into grey or grey into RGB. Any other mismatch is an error.
        bands: The bands to keep, counted from 1.
        value_range: The values that stand for black and white. By default, `full_scale` finds them.
        page: Which page of a TIFF stack, counted from 0. Without it, a stack is an error.

    >>> read_image("scene.tif", bands=[4, 3, 2]).shape
    (650, 650, 3)
    """
    return read_located(path, channels=channels, bands=bands, value_range=value_range, page=page)[0]
