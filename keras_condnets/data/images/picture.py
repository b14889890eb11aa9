"""PNG, JPEG and the other formats that Pillow decodes whole."""

import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from keras_condnets.data.images.raster import RasterImage, open_gdal
from keras_condnets.data.images.stored import MAX_WHOLE_PIXELS, MICROSCOPIC, TOO_LARGE, ArrayImage, Format, StoredImage
from keras_condnets.errors import InputError

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_PLAIN_MODES = ("L", "LA", "P", "RGB", "RGBA", "I", "I;16", "I;16B", "F")
_PPM_WHITE = re.compile(rb"P[56](?:(?:\s|#.*\n)+(\d+)){3}")


def from_pillow(picture: Image.Image) -> ArrayImage:
    """A Pillow image as it is stored, with its transparency as an alpha band."""
    if picture.mode not in _PLAIN_MODES:
        picture = picture.convert("L" if picture.mode == "1" else "RGBA" if picture.has_transparency_data else "RGB")
    samples, palette = np.atleast_3d(np.asarray(picture)), None
    if picture.mode == "P":
        listed = np.reshape(np.array(picture.getpalette("RGB") or [], np.uint8), (-1, 3))
        palette = np.pad(listed, [(0, 256 - len(listed)), (0, 0)])
    if picture.has_transparency_data and picture.mode in ("L", "P", "RGB"):
        samples = np.dstack([samples, np.asarray(picture.convert("RGBA").getchannel("A"))])
    metres = 0.0254 / (picture.info.get("dpi", (1,))[0] or 1) if picture.format == "PNG" else 1
    return ArrayImage(
        samples,
        palette=palette,
        alpha=samples.shape[-1] - 1 if samples.shape[-1] in (2, 4) else None,
        nodata=picture.info.get("transparency") if picture.mode.startswith("I") else None,
        pixel_size=float(f"{metres:.9g}") if metres < MICROSCOPIC else None,
    )


def decode(file: IO[bytes]) -> Image.Image:
    try:
        picture = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise InputError(f"Not an image in a known format ({', '.join(_FORMATS)}).") from error
    except Image.DecompressionBombError as error:
        raise InputError(TOO_LARGE) from error
    if picture.width * picture.height > MAX_WHOLE_PIXELS:
        raise InputError(TOO_LARGE)
    picture.load()
    return picture


@contextmanager
def _open(path: Path, page: int) -> Iterator[StoredImage]:
    # STARE comes as .ppm.gz. Given an archive on disk, Pillow would stop reading at its packed size.
    with gzip.open(io.BytesIO(path.read_bytes())) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        picture = decode(cast(IO[bytes], file))
        ImageOps.exif_transpose(picture, in_place=True)
    yield from_pillow(picture)


def _ppm_white(start: bytes) -> int:
    return int(found[1]) if (found := _PPM_WHITE.match(start)) else 0


def _is_deep(path: Path, start: bytes) -> bool:
    """Of colour or alpha with 16 bits, Pillow would keep only the top 8, and it rescales a PPM of an odd depth."""
    return (start.startswith(b"\x89PNG") and start[24:26] in (b"\x10\2", b"\x10\4", b"\x10\6")) or _ppm_white(
        start
    ) > 255


@contextmanager
def _open_deep(path: Path, page: int) -> Iterator[StoredImage]:
    with path.open("rb") as file:
        white = _ppm_white(file.read(1024))
    with open_gdal(path.absolute(), "PNM" if white else "PNG") as raster:
        image = RasterImage(raster)
        image.declared_range = (0.0, float(white)) if 0 < white < 65535 else None
        yield image


DEEP_PICTURE = Format((), _is_deep, _open_deep)
PICTURE = Format(
    (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".webp"), lambda *_: True, _open
)
