"""Reading every image of a listing once, to learn its size, content and place before any training starts."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_condnets.data.dataset import Pictures, digest
from keras_condnets.data.geography import Georeference
from keras_condnets.data.images import read_located
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.data.pixels import Array, adapt_channels, as_pixels, band_indices, check_channels
from keras_condnets.errors import InputError


class _Facts(NamedTuple):
    shape: tuple[int, ...]
    digest: int
    blank: bool
    place: Georeference | None


def _reader(listing: Listing, options: DataOptions) -> Callable[[int], tuple[Array, Georeference | None]]:
    names, rows = listing.table["image"].tolist(), listing.table.index.to_numpy()

    def read(position: int) -> tuple[Array, Georeference | None]:
        if "image" in listing.arrays:
            samples = np.atleast_3d(listing.arrays["image"][rows[position]])
            if options.bands:
                samples = samples[..., band_indices(options.bands, samples.shape[-1])]
            pixels, place = as_pixels(samples, value_range=options.value_range), None
        elif names[position]:
            path = listing.path(names[position])
            pixels, place = read_located(path, bands=options.bands, value_range=options.value_range)
        else:
            raise InputError("No image is named.")
        if not (side := options.crop):
            return pixels, place
        height, width = pixels.shape[:2]
        if side > min(height, width):
            raise InputError(f"{names[position]}: At {width} x {height}, it is too small for crop = {side}.")
        top, left = (height - side) // 2, (width - side) // 2
        return pixels[top : top + side, left : left + side], place and place.from_corner(left, top)

    return read


def survey_pictures(listing: Listing, options: DataOptions, channels: int | None) -> Pictures:
    """Decode each image, since a header does not show that a file was cut short, and settle the number of channels."""
    read = _reader(listing, options)

    def inspect(position: int) -> _Facts:
        pixels, place = read(position)
        blank = (pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all()
        return _Facts(pixels.shape, digest(pixels), bool(blank), place)

    names = listing.table["image"]
    shapes, digests, blank = np.zeros((len(names), 3), int), np.zeros(len(names), np.uint64), np.ones(len(names), bool)
    places = {}
    for position, facts in listing.read_each("image", inspect, range(len(names))):
        shapes[position], digests[position], blank[position] = facts[:3]
        if facts.place:
            places[position] = facts.place

    found = shapes[:, 2]
    counts = Counter(found[found > 0].tolist())
    wanted = channels or (3 if counts.keys() == {1, 3} else max(counts, key=counts.__getitem__, default=3))
    for count in counts:
        try:
            check_channels(count, wanted)
        except InputError as error:
            listing.problems.add_rows(str(error).rstrip("."), names.index[found == count], names.get)
    return Pictures(lambda i: adapt_channels(read(i)[0], wanted), wanted, shapes[:, :2], digests, blank, places)


def with_picture_columns(table: pd.DataFrame, pictures: Pictures) -> pd.DataFrame:
    """The table with each image's name and size, and what its georeference says where the user said nothing."""
    table = table.assign(name=table["image"], height=pictures.sizes[:, 0], width=pictures.sizes[:, 1])
    if pictures.places:
        measured = np.full((len(table), 3), np.nan)
        for position, place in pictures.places.items():
            y, x = (pictures.sizes[position] - 1) / 2
            measured[position] = *place.locate(x, y), place.pixel_size(x, y)
        for role, values in zip(("latitude", "longitude", "pixel_size"), measured.T, strict=True):
            table[role] = np.where(table[role].isna(), values, table[role]) if role in table else values
    first = ["name", "domain", "split", "group", "pixel_size", "height", "width"]
    return table[first + [column for column in table if column not in first]]
