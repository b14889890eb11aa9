"""Datasets of volumes. A row is a whole volume, so no split can divide one, and it is sliced when it is read."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from keras_condnets.data.dataset import Dataset, Images, digest
from keras_condnets.data.images.geo import Footprint
from keras_condnets.data.images.nifti import is_nifti
from keras_condnets.data.images.source import ImageSource, ReadOptions, read_volume
from keras_condnets.data.images.volume import PLANES, Geometry, Slices, Volume, fullest
from keras_condnets.data.listing import Listing
from keras_condnets.data.options import DataOptions
from keras_condnets.data.survey import stated_groups, volume_identity
from keras_condnets.errors import InputError, naming
from keras_condnets.layers import Description
from keras_condnets.layers.slicing import Modality, Slicing
from keras_condnets.types import Array

AGREEMENT = 0.9
"""The share of thick-sliced volumes that must have been acquired in one plane for all to be sliced in it."""


class Scan(NamedTuple):
    """What one reading of a volume shows. `outline` is the volume without its values."""

    outline: Volume
    modality: Modality
    bands: int
    digest: int
    identity: int
    blank: bool


@dataclass(frozen=True)
class Volumes(Images):
    """The volumes of a dataset as it was loaded, by position."""

    read: Callable[[int], Volume]
    scans: Sequence[Scan | None]
    given_pixel_sizes: Array


def lists_volumes(listing: Listing) -> bool:
    """Whether its examples are NIfTI files, folders of DICOM files, or multi-frame files with NIfTI masks."""
    table = listing.table
    if "image" in listing.arrays or table.empty:
        return False
    first = table["image"].iloc[0]
    is_series = bool(first) and os.path.isdir(listing.path(first))  # noqa: PTH112  It never raises.
    return is_series or any(table[role].head(100).map(is_nifti).any() for role in ("image", "mask") if role in table)


def survey_volumes(listing: Listing, options: DataOptions, channels: int | None) -> Volumes:
    """Decode each volume once, as `survey_images` does each image."""
    for name in ("crop", "appearance"):
        if getattr(options, name):
            raise InputError(f"`{name}` is for images, and {listing.name} holds volumes.")
    names, first = listing.table["image"], listing.first_alike("image")
    files = names.tolist()

    def read(position: int) -> Volume:
        return read_volume(listing.path(files[position]))

    def inspect(position: int) -> Scan:
        volume = read(position)
        with naming(files[position]):
            bands = Slices(volume, Slicing(options.plane), options.bands).channels
        blank = all((values == values.flat[0]).all() for values in (volume.sample, volume.stored))
        return Scan(volume.outline(), volume.modality, bands, digest(volume.voxels), volume_identity(volume), blank)

    found = dict(listing.read_each("image", inspect, listing.existing("image", np.unique(first))))
    scans = [found.get(position) for position in first.tolist()]
    usual = max((counts := Counter(scan.bands for scan in found.values())), key=counts.__getitem__, default=1)
    odd = names.index[[scan is not None and scan.bands != usual for scan in scans]]
    listing.problems.add_rows(
        f"Volumes without the {usual} band(s) that most have (choose with `bands`)", odd, names.get
    )

    def column(field: str, dtype: type) -> Array:
        return np.array([getattr(scan, field, 0) for scan in scans], dtype)

    def never(*_: object) -> Any:
        raise AssertionError("A volume is opened through its dataset, which knows how to slice it.")

    count, nothing = len(scans), np.full(len(scans), None)
    return Volumes(
        open=never,
        channels=channels or usual,
        sizes=np.zeros((count, 2), int),
        pixel_sizes=np.full(count, np.nan),
        digests=column("digest", np.uint64),
        identities=column("identity", np.uint64),
        blank=column("blank", bool),
        has_nodata=np.zeros(count, bool),
        extents=nothing,
        groups=stated_groups([scan.outline.groups if scan else () for scan in scans], np.arange(count)),
        georeferences=nothing,
        footprints=np.full((count, len(Footprint._fields)), np.nan),
        read=read,
        scans=scans,
        given_pixel_sizes=listing.table["pixel_size"].to_numpy(float),
    )


@dataclass(frozen=True, eq=False)
class VolumeDataset(Dataset):
    """A `Dataset` whose examples are volumes. Its `height`, `width` and `pixel_size` are those of their slices.

    `image`, `open` and `target` give the one slice that stands for a volume: that with the most labelled voxels, or
    else the middle one. `cut` and `masks` give them all.
    """

    _images: Volumes
    slicing: Slicing = Slicing()  # noqa: RUF009
    stride: int = 1
    """Only every so many slices are scored."""

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        volumes = cls(**vars(dataset))
        return volumes.with_slicing(volumes.usual_slicing())

    @property
    def channels(self) -> int:
        scan = self._images.scans[0]
        return scan.bands * (2 * self.slicing.context + 1) if scan and self.slicing.context else self._images.channels

    @property
    def depths(self) -> Array:
        return np.array([len(self.scored(geometry.shape[axis])) for geometry, axis in self._axes()], int)

    @property
    def decoded_bytes(self) -> Array:
        """The memory that each volume takes, with its mask."""
        stored = [scan.outline.stored for scan in self._scans()]
        return np.array([values.nbytes + values.size for values in stored])

    @property
    def steps(self) -> Array:
        """The distance between each volume's slices, in metres."""
        return np.array([geometry.spacing[axis] for geometry, axis in self._axes()])

    @property
    def modalities(self) -> list[Modality]:
        """What each volume is read as."""
        return [self.slicing.modality or scan.modality for scan in self._scans()]

    @property
    def acquired(self) -> Counter[int]:
        """How many of the volumes show that they were acquired along each axis."""
        return Counter(axis for scan in self._scans() if (axis := scan.outline.geometry.acquired) is not None)

    def usual_slicing(self) -> Slicing:
        """The plane and the modality on which these volumes agree, where the options name none."""
        stacked = self.acquired
        axis, count = stacked.most_common(1)[0] if stacked else (0, 0)
        kinds = {scan.modality for scan in self._scans()}
        return Slicing(
            self.options.plane or (PLANES[axis] if count >= AGREEMENT * stacked.total() else None),
            self.options.modality or (kinds.pop() if len(kinds) == 1 else None),
            context=self.options.context or 0,
        )

    def with_slicing(self, slicing: Slicing) -> Self:
        """The same volumes, sliced so. A plane or modality in their options still holds."""
        stated = self.options.model_dump(include={"plane", "modality"}, exclude_none=True)
        sliced = replace(self, slicing=replace(slicing, **stated))
        found = [geometry.slice_size(axis) for geometry, axis in sliced._axes()]
        sizes, given = np.array([size for size, _ in found], int).reshape(-1, 2), self._given_pixel_sizes()
        pixel_sizes = np.where(np.isnan(given), [side for _, side in found], given)
        return replace(sliced, table=self.table.assign(height=sizes[:, 0], width=sizes[:, 1], pixel_size=pixel_sizes))

    def read_as(self, description: Description) -> Self:
        return self.with_slicing(description.slicing or Slicing())

    def with_channels(self, channels: int) -> Self:
        return replace(self, _images=replace(self._images, channels=channels))

    def central(self, side: int) -> Self:
        return self

    def notes(self) -> list[str]:
        planes = " or ".join(dict.fromkeys(PLANES[axis] for _, axis in self._axes()))
        kinds = {"ct": "CT (on its absolute scale)", "mri": "MRI (scaled by volume)"}
        read = " and ".join(f"{count:,} as {kinds[kind]}" for kind, count in Counter(self.modalities).items())
        other = sum(scan.modality != kind for scan, kind in zip(self._scans(), self.modalities, strict=True))
        why = f"as in training, though {other:,} look otherwise" if other else "going by their files"
        if self.options.value_range:
            read = "all with the given `value_range`"
        elif not self.options.modality:
            read += f", {why}. --set data.modality=ct (or mri) overrides that"
        return [f"Volumes are read in {planes} slices: {read}."] if len(self) else []

    def cut(self, i: int) -> Slices:
        """Volume `i`, decoded."""
        volume = self._images.read(int(self._positions[i]))
        with naming(self.table["name"].iloc[i]):
            return Slices(volume, self.slicing, self.options.bands, self.options.value_range)

    def masks(self, i: int) -> Array:
        """The `(slices, rows, columns)` class indices of volume `i`, on its own grid."""
        outline = self.select([i])._scans()[0].outline
        mask = outline.upright(self._targets.read(int(self._positions[i])))
        return np.moveaxis(mask, outline.geometry.axis(self.slicing.plane), 0)

    def source(self, i: int, slices: Slices, number: int) -> ImageSource:
        """One of the `slices` of volume `i`."""
        given = float(self._images.given_pixel_sizes[self._positions[i]])
        return ImageSource(slices[number], ReadOptions(self.channels, pixel_size=None if np.isnan(given) else given))

    def scored(self, depth: int) -> range:
        """Which of so many slices count."""
        return range(min(self.stride, depth) // 2, depth, self.stride)

    def slices(self, i: int) -> Iterator[ImageSource]:
        slices = self.cut(i)
        return (self.source(i, slices, number) for number in self.scored(len(slices)))

    def image(self, i: int) -> Array:
        """Without its context, as a picture."""
        slices = self.cut(i)
        return slices.picture(self._shown(i, slices))

    def open(self, i: int) -> AbstractContextManager[ImageSource]:
        slices = self.cut(i)
        return nullcontext(self.source(i, slices, self._shown(i, slices)))

    def target(self, i: int) -> Any:
        if not self.has_masks:
            return super().target(i)
        masks, size = self.masks(i), self.table[["height", "width"]].iloc[i]
        nearest = (
            ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(masks.shape[1:], size, strict=True)
        )
        return masks[fullest(masks)][np.ix_(*nearest)]

    @property
    def has_masks(self) -> bool:
        return bool(self.class_names) and self._targets.labels is None

    def _shown(self, i: int, slices: Slices) -> int:
        return fullest(self.masks(i)) if self.has_masks else len(slices) // 2

    def _scans(self) -> list[Scan]:
        return [scan for position in self._positions if (scan := self._images.scans[position])]

    def _axes(self) -> list[tuple[Geometry, int]]:
        geometries = (scan.outline.geometry for scan in self._scans())
        return [(geometry, geometry.axis(self.slicing.plane)) for geometry in geometries]

    def _given_pixel_sizes(self) -> Array:
        return np.asarray(self._images.given_pixel_sizes[self._positions])
