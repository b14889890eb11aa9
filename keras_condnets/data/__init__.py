"""Image files and the user's datasets: reading them, checking them, and splitting them without leaks."""

from keras_condnets.data.appearance import Appearance
from keras_condnets.data.dataset import Dataset
from keras_condnets.data.digits import mnist_m, mnist_p, mnist_s, mnist_v
from keras_condnets.data.geography import Georeference, ground_pixel_size
from keras_condnets.data.images import find_images, is_raster, read_image
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.data.pixel_size import parse_pixel_size
from keras_condnets.data.pixels import as_pixels, full_scale
from keras_condnets.data.rasters import RasterPixels, alpha_band, open_raster
from keras_condnets.data.sources import from_arrays, load, load_unlabelled
from keras_condnets.data.splits import Splits, split
from keras_condnets.data.spreadsheets import spreadsheet_text
from keras_condnets.data.stacks import count_pages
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
