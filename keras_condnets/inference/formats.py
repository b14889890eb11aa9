"""The files that hold masks, probabilities, tables and outlines: how each is written, and read back."""

import csv
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from keras_condnets import data
from keras_condnets.data import Georeference
from keras_condnets.data.images.geo import WGS84
from keras_condnets.data.images.regions import Window, spans_of
from keras_condnets.inference.overlays import palette
from keras_condnets.inference.tiling import BLOCK
from keras_condnets.tasks import IGNORE
from keras_condnets.types import Array, Size

_FEATURES_AT_ONCE = 1000
"""A coordinate transform is slow to set up, so each handles this many features."""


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


class Feature(NamedTuple):
    kind: str
    rings: list[Array]
    """`(n, 2)` x and y: one point, or a polygon's outline and then its holes."""
    properties: dict[str, Any]


def point_features(points: Array) -> Iterator[Feature]:
    return (Feature("Point", [row[None, :2]], {"score": round(float(row[2]), 6)}) for row in points)


def outlines(
    classes: Any, names: Sequence[str], pixel_size: float | None, cell: tuple[float, float] = (1, 1)
) -> Iterator[Feature]:
    """A polygon, in pixel corners, for each connected area of an array or rasterio band that is not 0.

    Args:
        names: The class of each value from 1 on.
        pixel_size: In metres, to give areas in square metres too.
        cell: How many of the image's pixels a value spans, in x and y.
    """
    from rasterio.features import shapes

    for geometry, value in shapes(classes, mask=classes > 0 if isinstance(classes, np.ndarray) else classes):
        rings = [np.multiply(ring, cell) for ring in geometry["coordinates"]]
        outer, *holes = (abs(_signed_area(ring)) for ring in rings)
        area = outer - sum(holes)
        properties = {"class": names[int(value) - 1], "area_px": round(area)}
        if pixel_size:
            properties["area_m2"] = float(f"{area * pixel_size**2:.6g}")
        yield Feature("Polygon", rings, properties)


def write_features(path: Path, features: Iterable[Feature], georeference: Georeference | None) -> None:
    """Stream features to GeoJSON: in WGS 84 for a geo-referenced image, and in pixels for any other."""
    remaining, separator = iter(features), "\n"
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        while batch := list(islice(remaining, _FEATURES_AT_ONCE)):
            for kind, rings, properties in _in_degrees(batch, georeference) if georeference else batch:
                geometry = {"type": kind, "coordinates": _coordinates(kind, rings, digits=9 if georeference else 2)}
                file.write(separator + json.dumps({"type": "Feature", "geometry": geometry, "properties": properties}))
                separator = ",\n"
        file.write("\n]}\n")


def _in_degrees(features: list[Feature], georeference: Georeference) -> Iterator[Feature]:
    from rasterio.warp import transform

    # A point counts from the centre of the first pixel, as `georeference` does, and an outline from its corner.
    pixels = [ring - (0 if feature.kind == "Point" else 0.5) for feature in features for ring in feature.rings]
    degrees = np.transpose(transform(georeference.crs, WGS84, *georeference.to_map(np.concatenate(pixels)).T))
    rings = iter(np.split(degrees, np.cumsum(list(map(len, pixels)))))
    return (feature._replace(rings=[next(rings) for _ in feature.rings]) for feature in features)


def _coordinates(kind: str, rings: list[Array], digits: int) -> Any:
    if kind == "Point":
        return rings[0][0].round(digits).tolist()
    # RFC 7946: outlines run anticlockwise, and holes clockwise.
    turned = (ring if (_signed_area(ring) > 0) == (i == 0) else ring[::-1] for i, ring in enumerate(rings))
    return [ring.round(digits).tolist() for ring in turned]


def _signed_area(ring: Array) -> float:
    x, y = (ring - ring[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2
