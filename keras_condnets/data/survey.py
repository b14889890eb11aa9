"""Reading every image of a listing once, to learn its size, content and georeference before any training starts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_condnets.data.dataset import Images, digest
from keras_condnets.data.images.geo import Footprint, Georeference
from keras_condnets.data.images.intensity import MAX_CHANNELS, Extent, adapt_channels, check_channels
from keras_condnets.data.images.source import ImageSource, ReadOptions, from_pixels, open_stored
from keras_condnets.data.images.stored import ArrayImage, StoredImage
from keras_condnets.data.images.volume import Slice, Volume
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.errors import InputError, naming
from keras_condnets.layers.sensor import Sensor
from keras_condnets.types import Array


class _Facts(NamedTuple):
    shape: tuple[int, ...]
    digest: int
    identity: int
    blank: bool
    has_nodata: bool
    pixel_size: float
    extent: Extent | None
    georeference: Georeference | None
    footprint: Footprint | None
    groups: tuple[str, ...] = ()


class _Opener:
    """Opens the images of a listing by position, with its crop and appearance."""

    def __init__(self, listing: Listing, options: DataOptions) -> None:
        self.listing, self.options = listing, options
        self.channels: int | None = None
        self._names, self._rows = listing.table["image"].tolist(), listing.table.index.to_numpy()
        self._pixel_sizes = listing.table["pixel_size"].fillna(0).tolist()
        self._change = options.appearance.change() if options.appearance else None

    @contextmanager
    def __call__(self, position: int, sensors: tuple[Sensor, ...]) -> Iterator[ImageSource]:
        with self._source(position, sensors, None if self._change else self.channels) as source:
            yield self._prepared(source)

    def inspect(self, position: int) -> _Facts:
        with self._source(position) as source:
            whole = source.stored.require_whole()
            lossless = source.scaled(whole, source.lossless_range())
            part = source.cropped(self.options.crop)
            pixels = self._prepared(from_pixels(lossless)).read() if part is not source or self._change else lossless
            content = _content(source, lossless)
            return _Facts(
                pixels.shape,
                code := digest(pixels),
                code if content is pixels or _is_blank(content) else digest(content),
                _is_blank(pixels),
                part.valid() is not None,
                source.stored.pixel_size or np.nan,
                None if source.stated_range else source.extent,
                part.georeference,
                part.georeference.footprint(*part.size) if part.georeference else None,
                source.stored.groups,
            )

    @contextmanager
    def _source(
        self, position: int, sensors: tuple[Sensor, ...] = (), channels: int | None = None
    ) -> Iterator[ImageSource]:
        listing, name = self.listing, self._names[position]
        opened: AbstractContextManager[StoredImage]
        if "image" in listing.arrays:
            array = listing.arrays["image"][self._rows[position]]
            opened = nullcontext(array if isinstance(array, StoredImage) else ArrayImage(array))
        else:
            opened = open_stored(name := listing.path(name))
        bands, value_range, pixel_size = self.options.bands, self.options.value_range, self._pixel_sizes[position]
        with naming(name), opened as stored:
            stored = listing.part(position, stored)
            yield ImageSource(stored, ReadOptions(channels, bands, value_range, pixel_size, sensors=sensors))

    def _prepared(self, source: ImageSource) -> ImageSource:
        source = source.cropped(self.options.crop)
        if not self._change:
            return source
        # Seeded by content: an image looks the same in every selection, and copies can still be told to be copies.
        changed = self._change(pixels := source.read(), digest(pixels))
        return from_pixels(adapt_channels(changed, self.channels), source.pixel_size, source.valid())


def identity_of(source: ImageSource) -> int:
    """The digest by which a dataset knows this image, whatever options it is read with."""
    if isinstance(source.stored, Slice):
        return volume_identity(source.stored.slices.volume)
    return digest(_content(source, source.scaled(source.stored.require_whole(), source.lossless_range())))


def volume_identity(volume: Volume) -> int:
    """Whether each voxel is brighter than the next does not depend on any type, scale or order in the file."""
    sample = volume.sample
    rising = sample[1:] > sample[:-1], sample[:, 1:] > sample[:, :-1]
    return digest(*rising) if rising[1].any() else digest(volume.voxels)


def _content(source: ImageSource, lossless: Array) -> Array:
    """An image in a form that stays the same under other options, at another bit depth, and as grey or RGB."""
    options, pixels = source.options, lossless
    if (options.bands or options.value_range) and source.stored.count <= MAX_CHANNELS:
        pixels = (source := ImageSource(source.stored)).read()
    if pixels.dtype != np.uint8:
        pixels, (_, white) = source.read(), source.value_range or (0, 255)
        if source.extent and source.extent.widening > 1:
            pixels = pixels * (white / 255 / source.extent.widening)
        if np.abs(pixels - (rounded := np.rint(pixels))).max() < 0.01 and rounded.max() <= 255:  # It had 8 bits once.
            pixels = rounded.astype(np.uint8)
        else:  # Whether each pixel is brighter than the next does not depend on any range.
            pixels = (np.sign(np.diff(pixels, axis=1, append=pixels[:, :1])) + 1).astype(np.uint8)
    middle = pixels[len(pixels) // 2]  # Colour mostly shows in one row, which saves a pass over the rest.
    is_grey = pixels.shape[-1] > 1 and (middle == middle[:, :1]).all() and (pixels == pixels[..., :1]).all()
    return pixels[..., :1] if is_grey else pixels


def _is_blank(pixels: Array) -> bool:
    middle = pixels[len(pixels) // 2]
    return bool((middle == middle[0]).all() and (pixels == middle).all())


def survey_images(listing: Listing, options: DataOptions, channels: int | None) -> Images:
    """Decode each image, since a header does not show that a file was cut short, and settle the number of channels."""
    opener, names, first = _Opener(listing, options), listing.table["image"], listing.first_alike("image")
    found = dict(listing.read_each("image", opener.inspect, listing.existing("image", np.unique(first))))
    facts = [_Facts((0, 0, 0), 0, 0, True, False, np.nan, None, None, None), *found.values()]
    index = np.zeros(len(names), int)
    index[list(found)] = np.arange(1, len(facts))
    index = index[first]

    def column(field: str, dtype: type) -> Array:
        return np.array([getattr(one, field) for one in facts], dtype)[index]

    shapes = column("shape", int)
    counts = Counter(shapes[shapes[:, 2] > 0, 2].tolist())
    wanted = channels or (3 if counts.keys() == {1, 3} else max(counts, key=counts.__getitem__, default=3))
    for count in counts:
        try:
            check_channels(count, wanted)
        except InputError as error:
            listing.problems.add_rows(str(error).rstrip("."), names.index[shapes[:, 2] == count], names.get)
    opener.channels = wanted
    unplaced = Footprint(*[np.nan] * len(Footprint._fields))
    return Images(
        open=opener,
        channels=wanted,
        sizes=shapes[:, :2],
        pixel_sizes=column("pixel_size", float),
        digests=column("digest", np.uint64),
        identities=column("identity", np.uint64),
        blank=column("blank", bool),
        has_nodata=column("has_nodata", bool),
        extents=np.fromiter((one.extent for one in facts), object)[index],
        georeferences=column("georeference", object),
        groups=stated_groups([one.groups for one in facts], index),
        footprints=np.array([one.footprint or unplaced for one in facts])[index],
    )


def stated_groups(stated: list[tuple[str, ...]], index: Array) -> Array:
    """The widest unit that tells images apart, or "" for each. Anonymisers often give every patient the same id.

    Units are numbered, so that no patient's id can reach a message, a report or a model's metadata.
    """
    for kind, units in zip(("patient", "study"), zip_longest(*stated, fillvalue=""), strict=False):
        if len(names := {unit: f"{kind} #{i}" for i, unit in enumerate(dict.fromkeys(filter(None, units)), 1)}) > 1:
            return np.asarray(np.array([names.get(unit, "") for unit in units], object)[index])
    return np.full(len(index), "", object)


def with_image_columns(table: pd.DataFrame, images: Images, options: DataOptions) -> pd.DataFrame:
    """The table with each image's name and size, and what its file declares where the user said nothing."""
    table = table.assign(name=table["image"], height=images.sizes[:, 0], width=images.sizes[:, 1])
    declared = [*zip(Footprint._fields[:3], images.footprints.T, strict=False), ("pixel_size", images.pixel_sizes)]
    for role, values in declared:
        if not np.isnan(values).all():
            table[role] = np.where(table[role].isna(), values, table[role]) if role in table else values
    if options.columns.get("group") != "" and images.groups.any():
        table["group"] = table["group"].mask(table["group"] == "", images.groups)
    first = ["name", "domain", "split", "group", "pixel_size", "height", "width"]
    return table[first + [column for column in table if column not in first]]
