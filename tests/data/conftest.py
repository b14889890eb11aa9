import numpy as np
import pytest
import rasterio
from PIL import Image


@pytest.fixture
def noise():
    """Makes a different random 8-bit picture on each call."""
    random = np.random.default_rng(0)
    return lambda shape=(12, 16, 3): random.integers(0, 256, shape, dtype=np.uint8)


@pytest.fixture
def save(tmp_path):
    """Writes text, an array or a Pillow image under the test's folder."""

    def write(name, content, **settings):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content, encoding="utf-8", newline="")
        else:
            (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **settings)
        return path

    return write


@pytest.fixture
def save_raster(tmp_path):
    """Writes an HWC array through GDAL. With `corner`, it is a map with pixels of `step` units."""

    def write(name, samples, corner=None, step=1.0, crs="EPSG:32633", driver="GTiff", **profile):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        height, width, count = samples.shape
        if corner:
            profile |= {"crs": crs, "transform": rasterio.Affine(step, 0, corner[0], 0, -step, corner[1])}
        with rasterio.open(path, "w", driver, width, height, count, dtype=samples.dtype, **profile) as raster:
            raster.write(np.moveaxis(samples, -1, 0))
        return path

    return write
