"""A checked dataset: a table with a row for each example, and the means to read its pixels and target."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from keras_condnets.data.columns import as_domains, as_metadata, find_column, text_key
from keras_condnets.data.images.intensity import adapt_channels, check_channels, find_sensors
from keras_condnets.data.images.regions import Window, window_of
from keras_condnets.data.images.source import ImageSource, from_pixels
from keras_condnets.data.options import DataOptions
from keras_condnets.errors import InputError, unknown
from keras_condnets.layers.described import Description, TaskName
from keras_condnets.layers.sensor import Sensor
from keras_condnets.layers.slicing import Slicing
from keras_condnets.types import Array


def digest(*arrays: Array) -> int:
    """64 bits that stand for the shapes and values of `arrays`."""
    state = hashlib.sha256()
    for array in arrays:
        state.update(repr(array.shape).encode())
        state.update(np.ascontiguousarray(array).data)
    return int.from_bytes(state.digest()[:8])


@dataclass(frozen=True)
class Images:
    """The images of a dataset as it was loaded, by position. One that could not be read has size zero."""

    open: Callable[[int, tuple[Sensor, ...]], AbstractContextManager[ImageSource]]
    channels: int
    sizes: Array  # (n, 2): height, width
    pixel_sizes: Array  # As the files declare them, or NaN.
    digests: Array  # Of the pixels as the options read them.
    identities: Array  # Digests that do not depend on the options or the bit depth.
    blank: Array  # Images of a single colour, which are equal without being copies of each other.
    has_nodata: Array
    extents: Array  # An `Extent` for each image that needs a range, and None for the others.
    groups: Array  # As the files declare them, or "".
    georeferences: Array  # A `Georeference` or None.
    footprints: Array  # (n, 5): the fields of `Footprint`, NaN where the file is not georeferenced.

    def valid(self, position: int) -> Array | None:
        """An HW array that is false at an image's nodata, if it has any."""
        if not self.has_nodata[position]:
            return None
        with self.open(position, ()) as image:
            return image.valid()


@dataclass(frozen=True)
class Targets:
    """The targets of a dataset as it was loaded, by position."""

    read: Callable[[int], Any]
    class_names: tuple[str, ...]
    digests: Array
    labels: Array | None = None


@dataclass(frozen=True, eq=False)
class Dataset:
    """Examples to train on or to score, as `load` returns them. Pixels are read on demand, from any thread.

    `table` has a row for each example: `name`, `domain`, `split` ("train", "validation", "test" or ""), `group` ("" if
    none), `pixel_size` (metres or NaN), `height`, `width`, `latitude` and `longitude` where known, and the user's other
    columns as text.

    >>> data = load("patches.csv")
    >>> site_a = data.select(data.table.domain == "site-A")
    >>> site_a.image(0).shape, site_a.class_names[site_a.target(0)]
    ((100, 100, 3), 'tumour')
    """

    name: str
    task: TaskName
    table: pd.DataFrame = field(repr=False)
    options: DataOptions = field(repr=False)
    _images: Images = field(repr=False)
    _targets: Targets = field(repr=False)
    _loaded: pd.DataFrame = field(repr=False)  # The table before any `select`.
    _positions: Array = field(repr=False)  # Of each row, in the three above.
    sensors: tuple[Sensor, ...] = field(default=(), repr=False)
    """The ranges that its images of more than 8 bits share."""
    slicing: Slicing | None = field(default=None, repr=False)
    """How its examples are cut, if they are volumes."""

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._targets.class_names

    @property
    def channels(self) -> int:
        return self._images.channels

    @property
    def labels(self) -> Array:
        """The class index of every example, for classification."""
        if self._targets.labels is None:
            raise InputError(f"{self.name} has no label for each image.")
        return np.asarray(self._targets.labels[self._positions])

    def image(self, i: int) -> Array:
        """HWC pixels in 0..255: uint8, or float32 where the source has more than 8 bits."""
        with self.open(i) as image:
            return image.read()

    def open(self, i: int) -> AbstractContextManager[ImageSource]:
        """The image of example `i`, with its nodata and its pixel size."""
        return self._images.open(int(self._positions[i]), self.sensors)

    def sources(self) -> Iterator[ImageSource]:
        """Every image in order, each open until the next is asked for."""
        for i in range(len(self)):
            with self.open(i) as image:
                yield image

    def slices(self, i: int) -> Iterator[ImageSource]:
        """The image of example `i` or, of a volume, each slice."""
        with self.open(i) as image:
            yield image

    @property
    def depths(self) -> Array:
        """How many `slices` each example has."""
        return np.ones(len(self), int)

    def notes(self) -> list[str]:
        """What was assumed in reading the examples, in sentences."""
        return []

    def read_as(self, description: Description) -> Self:
        """The same examples, scaled and sliced as the training data of this model was."""
        return self.with_sensors(description.sensors)

    def with_channels(self, channels: int) -> Self:
        """The same examples, with grey as RGB or RGB as grey."""
        check_channels(self.channels, channels)

        @contextmanager
        def converted(position: int, sensors: tuple[Sensor, ...]) -> Iterator[ImageSource]:
            with self._images.open(position, sensors) as image:
                yield from_pixels(adapt_channels(image.read(), channels), image.pixel_size, image.valid())

        return replace(self, _images=replace(self._images, open=converted, channels=channels))

    def with_sensors(self, sensors: tuple[Sensor, ...]) -> Self:
        """The same examples, scaled as a model with these `sensors` has them scaled."""
        return replace(self, sensors=sensors)

    def target(self, i: int) -> Any:
        """A class index, an HW uint8 mask of class indices (255 is ignored), or (n, 2) float32 points as x, y."""
        return self._targets.read(int(self._positions[i]))

    def locate(self, i: int, x: float, y: float) -> tuple[float, float] | None:
        """The latitude and longitude of a pixel of example `i`, if its file is geo-referenced."""
        georeference = self._images.georeferences[self._positions[i]]
        return georeference.locate(x, y) if georeference else None

    def select(self, rows: ArrayLike | slice) -> Self:
        """The examples at these positions, or where this boolean mask is true. No pixels are copied."""
        index = rows if isinstance(rows, slice) else np.asarray(rows)
        if not isinstance(index, slice) and not index.size:
            index = slice(0)
        return replace(self, table=self.table.iloc[index].reset_index(drop=True), _positions=self._positions[index])

    def with_positive(self, name: str) -> Self:
        """The same examples, with this one of their two labels as the second class."""
        names = [text_key(known) for known in self.class_names]
        if self._targets.labels is None or len(names) != 2:
            raise InputError(f"`positive` is for a label of two classes, and {self.name} has none.")
        if text_key(name) not in names:
            raise unknown("class", name, self.class_names)
        if name == self.class_names[1] or (name not in self.class_names and text_key(name) == names[1]):
            return self
        labels = 1 - self._targets.labels
        return replace(self, _targets=Targets(lambda i: int(labels[i]), self.class_names[::-1], labels, labels))

    def central(self, side: int) -> Self:
        """The same examples, with images and masks cut to at most `side` pixels about their centres."""
        images, targets = self._images, self._targets

        def window(position: int) -> Window:
            lengths = images.sizes[position].tolist()
            return window_of((max(0, (n - side) // 2), min(n, (n + side) // 2)) for n in lengths)

        @contextmanager
        def open_part(position: int, sensors: tuple[Sensor, ...]) -> Iterator[ImageSource]:
            with images.open(position, sensors) as image:
                yield image.part(window(position))

        sizes = {key: self.table[key].clip(upper=side) for key in ("height", "width")}
        return replace(
            self,
            table=self.table.assign(**sizes),
            _images=replace(images, open=open_part),
            _targets=replace(targets, read=lambda position: targets.read(position)[window(position)]),
        )

    def with_domain(self, column: str) -> Self:
        """The same examples, with the values of `column` as their domains. An empty cell is the domain "unknown"."""
        return self._with_domains(as_domains(self._loaded[self._column(column)].fillna("").astype(str)))

    def as_one_domain(self, name: str) -> Self:
        """The same examples, all in the domain `name`."""
        return self._with_domains(pd.Series(name, self._loaded.index))

    def _with_domains(self, domains: pd.Series) -> Self:
        table = self.table.assign(domain=domains.to_numpy()[self._positions])
        return replace(self, table=table, _loaded=self._loaded.assign(domain=domains))

    def metadata(self, columns: Iterable[str]) -> dict[str, Array]:
        """For each column, float64 quantities with NaN where missing, or an object array of str and None.

        A few whole numbers, such as sites 1, 2 and 3, are categories. The whole dataset decides which a column is, so
        every selection from it agrees.
        """
        found = {name: self._column(name) for name in columns}
        return {name: as_metadata(column, self._loaded[column])[self._positions] for name, column in found.items()}

    def copies(self) -> Array:
        """A number for each example, shared by those with the same pixels. It is -1 for images of a single colour."""
        codes = pd.factorize(self._images.digests[self._positions])[0]
        return np.where(self._images.blank[self._positions], -1, codes)

    def footprints(self) -> Array:
        """(n, 5) fields of each example's `Footprint`: from its file, or else from the table. NaN where unknown."""
        stated = self.table.reindex(columns=["latitude", "longitude", "pixel_size", "width", "height"])
        footprints: Array = stated.to_numpy(np.float64, copy=True)
        footprints[:, 3:] *= footprints[:, [2]]
        measured = self._images.footprints[self._positions]
        return np.where(np.isnan(measured), footprints, measured)

    def digests(self) -> Array:
        """64 bits for the pixels of each image that is not of a single colour, and 64 more if its identity differs."""
        positions = self._positions[~self._images.blank[self._positions]]
        return np.union1d(self._images.digests[positions], self._images.identities[positions])

    def is_among(self, digests: Array) -> Array:
        """For each example, whether its image is one of those that gave these `digests`."""
        own = np.stack([self._images.digests[self._positions], self._images.identities[self._positions]])
        return np.asarray(np.isin(own, digests).any(axis=0))

    def fingerprint(self) -> str:
        """A SHA-256 of the pixels, targets and class names, in order. Where the files lie makes no difference."""
        state = hashlib.sha256(json.dumps(["version 1", self.task, self.channels, self.class_names]).encode())
        for digests in (self._images.digests, self._targets.digests):
            state.update(digests[self._positions].astype("<u8").tobytes())
        return state.hexdigest()

    def _column(self, name: str) -> str:
        column = find_column(name, self._loaded.columns)
        # A patient's height, say, which had to make way for the image's.
        return f"given_{column}" if f"given_{column}" in self._loaded else column


def sensors_of(parts: Sequence[Dataset], known: Sequence[Sensor] = ()) -> tuple[Sensor, ...]:
    """The `known` ranges, and one for each further sensor that these examples come from."""
    extents = (extent for part in parts for extent in part._images.extents[part._positions])
    return find_sensors(extents, (domain for part in parts for domain in part.table["domain"].tolist()), known)
