"""Rasters that GDAL reads window by window."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from keras_condnets.data.images.geo import Georeference, Raster, gdal_errors
from keras_condnets.data.images.regions import Window, spans_of
from keras_condnets.data.images.stored import Format, StoredImage
from keras_condnets.errors import InputError
from keras_condnets.types import Array, PathLike

LEAST_CACHE, MOST_CACHE = 64 * 2**20, 4 * 2**30
"""Bytes of decoded blocks that GDAL may keep."""
_CACHE = "GDAL_CACHEMAX"
_COLOURS = ("red", "green", "blue")

# Most TIFFs are not maps. The filter is global because `catch_warnings` is not safe in threads.
warnings.filterwarnings("ignore", message="Dataset has no geotransform")


@contextmanager
def open_gdal(name: PathLike, driver: str) -> Iterator[Raster]:
    """The driver is always named, since GDAL would otherwise open a "TIFF" that points to other files or servers."""
    import rasterio

    with gdal_errors("Cannot be read"), rasterio.open(name, driver=driver) as raster:
        yield raster


class RasterImage(StoredImage):
    def __init__(self, raster: Raster) -> None:
        if "complex" in raster.dtypes[0]:
            raise InputError(f"Expected pixels that are real numbers. Received: {raster.dtypes[0]}")
        self.raster, self.size, self.count, self.dtype = raster, raster.shape, raster.count, np.dtype(raster.dtypes[0])
        self.alpha = (band := alpha_band(raster)) and band - 1
        self.nodata, self.profile = raster.nodata, _profile(raster)
        self.georeference = Georeference.of(raster)
        # GDAL calls any three 8-bit bands red, green and blue, so the names that the writer gave them come first.
        for names in ([str(name).lower() for name in raster.descriptions], [kind.name for kind in raster.colorinterp]):
            if not self.order and all(names.count(colour) == 1 for colour in _COLOURS):
                self.order = [names.index(colour) for colour in _COLOURS]
        structure = raster.tags(ns="IMAGE_STRUCTURE") | raster.tags(1, ns="IMAGE_STRUCTURE")
        self.inverted, bits = structure.get("MINISWHITE") == "YES", int(structure.get("NBITS", 0))
        if raster.colorinterp[0].name == "palette" and not self.inverted:
            self.palette = np.array([colour[:3] for _, colour in sorted(raster.colormap(1).items())], np.uint8)
        elif bits % 8 and self.dtype.kind == "u":
            self.declared_range = 0.0, 2.0**bits - 1
        self._is_masked = {flag.name for flag in raster.mask_flag_enums[0]} == {"per_dataset"}

    def samples(self, window: Window, bands: Sequence[int]) -> Array:
        samples: Array = self.raster.read([band + 1 for band in bands], window=spans_of(window))
        return np.moveaxis(samples, 0, -1)

    def unmasked(self, window: Window) -> Array | None:
        return self.raster.read_masks(1, window=spans_of(window)) > 0 if self._is_masked else None

    @property
    def is_tiled(self) -> bool:
        return bool(self.raster.block_shapes[0][1] != self.raster.width)

    def keep_rows(self, rows: int) -> None:
        """A strip is as wide as the file. Unless it stays in the cache, every tile along it decodes it again."""
        from rasterio.env import get_gdal_config, set_gdal_config

        if not self.is_tiled:
            needed = LEAST_CACHE + rows * self.size[1] * self.count * self.dtype.itemsize
            set_gdal_config(_CACHE, max(min(needed, MOST_CACHE), get_gdal_config(_CACHE)))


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


def alpha_band(raster: Raster) -> int | None:
    """The one-based band that holds transparency, if any.

    A TIFF's tag is not enough: GDAL tags the fourth of any four 8-bit bands as alpha, near infrared included. True
    alpha is mostly one opaque value wherever it is not zero, which measured light never is.
    """
    tagged = [band for band, kind in enumerate(raster.colorinterp, 1) if kind.name == "alpha"]
    if not tagged:
        return None
    sample = raster.read(tagged[0], out_shape=(min(raster.height, 256), min(raster.width, 256)))
    visible = sample[sample > 0]
    is_alpha = raster.driver not in ("GTiff", "VRT") or not visible.size or np.mean(visible == visible.max()) >= 0.5
    return tagged[0] if is_alpha else None


def _profile(raster: Raster) -> dict[str, Any] | None:
    points, crs = raster.gcps
    if points:
        return {"gcps": points, "crs": crs}
    if not raster.transform.is_identity or raster.crs:
        return {"crs": raster.crs, "transform": raster.transform}
    return {"rpcs": raster.rpcs} if raster.rpcs else None


@contextmanager
def _open_jpeg_2000(path: Path, page: int) -> Iterator[StoredImage]:
    with open_gdal(path.absolute(), "JP2OpenJPEG") as raster:
        yield RasterImage(raster)


JPEG_2000 = Format(
    (".jp2", ".j2k"), lambda _, start: start[4:8] == b"jP  " or start[:4] == b"\xffO\xffQ", _open_jpeg_2000
)
