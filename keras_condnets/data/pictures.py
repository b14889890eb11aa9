"""Reading every image of a listing once, to learn its size, content and place before any training starts."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_condnets.data.dataset import Pictures, digest
from keras_condnets.data.images.geo import Footprint, Georeference
from keras_condnets.data.images.intensity import adapt_channels, check_channels
from keras_condnets.data.images.picture import read_located
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.errors import InputError, naming
from keras_condnets.types import Array


class _Facts(NamedTuple):
    shape: tuple[int, ...]
    digest: int
    blank: bool
    place: Georeference | None
    footprint: Footprint | None


def _reader(listing: Listing, options: DataOptions) -> Callable[[int], tuple[Array, Georeference | None]]:
    names, rows = listing.table["image"].tolist(), listing.table.index.to_numpy()

    def read(position: int) -> tuple[Array, Georeference | None]:
        if "image" in listing.arrays:
            pixels, place = listing.arrays["image"][rows[position]], None
        else:
            path = listing.path(names[position])
            pixels, place = read_located(path, bands=options.bands, value_range=options.value_range)
        if not (side := options.crop):
            return pixels, place
        height, width = pixels.shape[:2]
        if side > min(height, width):
            raise InputError(f"{names[position]}: At {width} x {height}, it is too small for crop = {side}.")
        top, left = (height - side) // 2, (width - side) // 2
        return pixels[top : top + side, left : left + side], place and place.from_corner(left, top)

    if not options.appearance:
        return read
    change = options.appearance.change()

    def read_changed(position: int) -> tuple[Array, Georeference | None]:
        pixels, place = read(position)
        # Seeded by content: an image looks the same in every selection, and copies can still be told to be copies.
        return change(pixels, digest(pixels)), place

    return read_changed


def survey_pictures(listing: Listing, options: DataOptions, channels: int | None) -> Pictures:
    """Decode each image, since a header does not show that a file was cut short, and settle the number of channels."""
    read, names = _reader(listing, options), listing.table["image"]

    def inspect(position: int) -> _Facts:
        pixels, place = read(position)
        blank = (pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all()
        footprint = None
        if place:
            with naming(names.iloc[position]):
                footprint = place.footprint(*pixels.shape[:2])
        return _Facts(pixels.shape, digest(pixels), bool(blank), place, footprint)

    shapes, digests, blank = np.zeros((len(names), 3), int), np.zeros(len(names), np.uint64), np.ones(len(names), bool)
    footprints, located = np.full((len(names), len(Footprint._fields)), np.nan), {}
    first = listing.first_alike("image")
    for position, facts in listing.read_each("image", inspect, listing.existing("image", np.unique(first))):
        shapes[position], digests[position], blank[position] = facts[:3]
        if facts.place:
            located[position], footprints[position] = facts.place, facts.footprint
    shapes, digests, blank, footprints = shapes[first], digests[first], blank[first], footprints[first]
    places = {int(i): located[first[i]] for i in np.flatnonzero(~np.isnan(footprints[:, 0]))}

    found = shapes[:, 2]
    counts = Counter(found[found > 0].tolist())
    wanted = channels or (3 if counts.keys() == {1, 3} else max(counts, key=counts.__getitem__, default=3))
    for count in counts:
        try:
            check_channels(count, wanted)
        except InputError as error:
            listing.problems.add_rows(str(error).rstrip("."), names.index[found == count], names.get)

    def read_adapted(position: int) -> Array:
        return adapt_channels(read(position)[0], wanted)

    return Pictures(read_adapted, wanted, shapes[:, :2], digests, blank, places, footprints)


def with_picture_columns(table: pd.DataFrame, pictures: Pictures) -> pd.DataFrame:
    """The table with each image's name and size, and what its georeference says where the user said nothing."""
    table = table.assign(name=table["image"], height=pictures.sizes[:, 0], width=pictures.sizes[:, 1])
    if pictures.places:
        for role, values in zip(Footprint._fields[:3], pictures.footprints.T, strict=False):
            table[role] = np.where(table[role].isna(), values, table[role]) if role in table else values
    first = ["name", "domain", "split", "group", "pixel_size", "height", "width"]
    return table[first + [column for column in table if column not in first]]
