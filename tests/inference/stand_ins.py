"""Networks in NumPy whose right answer is plain to see, and the files to run them on."""

from dataclasses import dataclass, field

import numpy as np
import rasterio
from PIL import Image
from scipy import ndimage

from keras_condnets.layers import Description

UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}


@dataclass
class Brightness:
    """The probability is the first band's mean: within `radius` for a dense task, and all over for a classifier."""

    description: Description
    radius: int = 3
    gain: float = 1
    channels: int = 3
    batches: list = field(default_factory=list)

    def __call__(self, images):
        assert images.dtype == np.float32
        self.batches.append(images.shape)
        level = images[..., 0].astype(float) * self.gain / 255
        if self.description.task == "classification":
            level = level.mean(axis=(1, 2))
        else:
            level = ndimage.uniform_filter(level, 2 * self.radius + 1, mode="nearest", axes=(1, 2))
        channels = [level] if self.description.task == "detection" else [1 - level, level]
        return np.stack(channels, axis=-1).astype(np.float32)


def segmenter(radius=3, gain=1, **description):
    settings = {"grid": 4, "halo": 4, **description}
    return Brightness(Description("segmentation", ("ground", "roof"), **settings), radius, gain)


def detector(**description):
    return Brightness(Description("detection", ("cell",), grid=4, halo=4, **description), radius=1)


def classifier(gain=1, names=("dark", "bright"), **description):
    return Brightness(Description("classification", names, **{"input_size": 16, **description}), gain=gain)


def blobs(height, width, seed=0):
    """Smooth RGB noise, about half of it bright, with no pure black."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(height, width, 3)), (3, 3, 0))
    return np.clip(128 + 60 * noise / noise.std(), 1, 255).astype(np.uint8)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def save_raster(path, pixels, **profile):
    height, width, count = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **(UTM | profile)) as raster:
        raster.write(np.moveaxis(pixels, -1, 0))
    return path


def visible(folder):
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith("."))
