"""Image files and the user's datasets: reading them, checking them, and splitting them without leaks."""

from keras_condnets.data.appearance import Appearance, mnist_m, mnist_p, mnist_s, mnist_v
from keras_condnets.data.dataset import Dataset
from keras_condnets.data.images.geo import Georeference, ground_pixel_size
from keras_condnets.data.images.intensity import as_pixels, full_scale
from keras_condnets.data.images.picture import find_images, is_raster, read_image
from keras_condnets.data.images.raster import RasterPixels, alpha_band, count_pages, open_raster
from keras_condnets.data.listing import Listing
from keras_condnets.data.loading import from_arrays, load, load_unlabelled
from keras_condnets.data.options import DataOptions, parse_pixel_size
from keras_condnets.data.readers.manifest import spreadsheet_text
from keras_condnets.data.splits import Splits, split
from keras_condnets.layers.described import TaskName
from keras_condnets.tasks.task import IGNORE

__all__ = [
    "IGNORE",
    "Appearance",
    "DataOptions",
    "Dataset",
    "Georeference",
    "Listing",
    "RasterPixels",
    "Splits",
    "TaskName",
    "alpha_band",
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
    "open_raster",
    "parse_pixel_size",
    "read_image",
    "split",
    "spreadsheet_text",
]
