"""The files that hold masks, probabilities, tables and outlines: how each is written, and read back."""

import csv
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_condnets import data
from keras_condnets.data.images.regions import Window, spans_of
from keras_condnets.inference.overlays import palette
from keras_condnets.inference.tiling import BLOCK
from keras_condnets.tasks import IGNORE
from keras_condnets.types import Array, Size


class TiffCanvas:
    """A tiled, compressed TIFF that is filled like an array: `canvas[window] = values`."""

    def __init__(self, raster: Any) -> None:
        self.raster = raster
        self.checksums: dict[Any, int] = {}

    def __setitem__(self, window: Window, values: Array) -> None:
        """Windows must not overlap."""
        bands, spans = np.moveaxis(np.atleast_3d(values), -1, 0), tuple(spans_of(window))
        bands = np.ascontiguousarray(bands, self.raster.dtypes[0])
        with _checked_write():
            self.raster.write(bands, window=spans)
        self.checksums[spans] = _checksum(bands)


def _checksum(bands: Array) -> int:
    """All NaNs count as one value: GDAL fills an empty block with a NaN whose bits may differ from ours."""
    return zlib.crc32((np.where(np.isnan(bands), -1, bands) if bands.dtype.kind == "f" else bands).data)


@contextmanager
def _checked_write() -> Iterator[None]:
    from rasterio.errors import RasterioError

    try:
        yield
    except (RasterioError, OSError) as error:
        raise OSError("A TIFF file came out incomplete. The disk may be full.") from error


@contextmanager
def _tiff(path: Path, size: Size, location: dict[str, Any] | None, **profile: Any) -> Iterator[TiffCanvas]:
    """GDAL reports a failed write on closing only as a log line, so the file is read back and compared."""
    import rasterio

    layout: dict[str, Any] = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "bigtiff": "if_safer"}
    layout |= {"compress": "deflate", "zlevel": 2}
    height, width = size
    with rasterio.open(path, "w", "GTiff", width, height, **layout, **(location or {}), **profile) as raster:
        yield (canvas := TiffCanvas(raster))
    with _checked_write(), rasterio.open(path, driver="GTiff") as raster:
        if any(_checksum(raster.read(window=spans)) != checksum for spans, checksum in canvas.checksums.items()):
            raise OSError


@contextmanager
def mask_tiff(
    path: Path, size: Size, class_names: Sequence[str], location: dict[str, Any] | None = None
) -> Iterator[TiffCanvas]:
    """Class indices with a colour table, and 255 for nodata."""
    with _tiff(path, size, location, count=1, dtype="uint8", nodata=IGNORE) as canvas:
        canvas.raster.write_colormap(1, dict(enumerate(map(tuple, palette().tolist()))))
        canvas.raster.update_tags(1, **{f"CLASS_{index}": name for index, name in enumerate(class_names)})
        yield canvas


@contextmanager
def probability_tiff(
    path: Path, size: Size, class_names: Sequence[str], location: dict[str, Any] | None = None
) -> Iterator[TiffCanvas]:
    """A float32 band for each class, and NaN for nodata."""
    with _tiff(path, size, location, count=len(class_names), dtype="float32", nodata=np.nan, predictor=3) as canvas:
        canvas.raster.descriptions = tuple(class_names)
        yield canvas


@contextmanager
def numbers_tiff(path: Path, size: Size, most: int, location: dict[str, Any] | None = None) -> Iterator[TiffCanvas]:
    """Object numbers up to `most`, with 0 for none. More programs open 16 bits than 32."""
    with _tiff(path, size, location, count=1, dtype="uint16" if most < 2**16 else "uint32") as canvas:
        yield canvas


def read_numbers(path: Path) -> Array:
    return read_bands(path)[..., 0].astype(np.int32)


def write_mask_png(path: Path, mask: Array, classes: int) -> None:
    """Two classes as 0 and 255, and more as indices behind a palette. Nodata is transparent."""
    missing = mask == IGNORE
    picture = Image.fromarray((mask == 1) * np.uint8(255) if classes == 2 else mask)
    if classes > 2:
        picture.putpalette(palette().tobytes())
        if missing.any():
            picture.info["transparency"] = IGNORE
    elif missing.any():
        picture.putalpha(Image.fromarray(~missing))
    picture.save(path, "PNG")


def read_mask(path: Path) -> Array:
    if path.suffix != ".png":
        return read_bands(path)[..., 0]
    with Image.open(path) as picture:
        values = np.array(picture)
        if picture.mode == "P":
            return values
    shades = np.atleast_3d(values)
    return np.where(shades[..., 1:].all(axis=-1), shades[..., 0] // 255, IGNORE).astype(np.uint8)


def read_bands(path: Path) -> Array:
    with data.open_raster(path) as raster:
        return np.moveaxis(np.asarray(raster.read()), 0, -1)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # A file name that is not UTF-8 keeps its bytes.
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)
        writer.writerow(map(data.spreadsheet_text, header))
        writer.writerows(map(data.spreadsheet_text, row) for row in rows)


def write_points(path: Path, points: Array) -> None:
    np.savetxt(path, points, ["%.2f", "%.2f", "%.6f"], delimiter=",", header="x,y,score", comments="")


def read_points(path: Path) -> Array:
    return np.array([line.split(",") for line in path.read_text().splitlines()[1:]], float).reshape(-1, 3)
