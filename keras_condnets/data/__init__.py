"""Image files and the user's datasets: reading them, checking them, and splitting them without leaks."""

from keras_condnets.data.appearance import Appearance, mnist_m, mnist_p, mnist_s, mnist_v
from keras_condnets.data.dataset import Dataset
from keras_condnets.data.images.geo import Georeference, ground_pixel_size, parse_pixel_size
from keras_condnets.data.images.raster import alpha_band
from keras_condnets.data.images.source import (
    ImageSource,
    RasterPixels,
    ReadOptions,
    as_pixels,
    find_images,
    full_scale,
    is_raster,
    open_image,
    read_image,
    read_volume,
)
from keras_condnets.data.images.tiff import count_pages, open_raster
from keras_condnets.data.listing import DataWarning, Listing, Problems
from keras_condnets.data.loading import from_arrays, load, load_unlabelled
from keras_condnets.data.memory import as_dataset
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.manifest import spreadsheet_text
from keras_condnets.data.splits import Splits, split
from keras_condnets.layers.described import TaskName
from keras_condnets.tasks.task import IGNORE

__all__ = [
    "IGNORE",
    "Appearance",
    "DataOptions",
    "DataWarning",
    "Dataset",
    "Georeference",
    "ImageSource",
    "Listing",
    "Problems",
    "RasterPixels",
    "ReadOptions",
    "Splits",
    "TaskName",
    "alpha_band",
    "as_dataset",
    "as_pixels",
    "count_pages",
    "find_images",
    "from_arrays",
    "full_scale",
    "ground_pixel_size",
    "is_raster",
    "load",
    "load_unlabelled",
    "mnist_m",
    "mnist_p",
    "mnist_s",
    "mnist_v",
    "open_image",
    "open_raster",
    "parse_pixel_size",
    "read_image",
    "read_volume",
    "split",
    "spreadsheet_text",
]
