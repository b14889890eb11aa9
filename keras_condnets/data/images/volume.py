"""A scan in three dimensions, and its slices as a model sees them, whichever way its file lists the voxels."""

import math
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from keras_condnets.data.images.intensity import MAX_CHANNELS, rescale
from keras_condnets.data.images.regions import at_size
from keras_condnets.data.images.stored import MAX_WHOLE_PIXELS, ArrayImage
from keras_condnets.errors import InputError, import_extra
from keras_condnets.layers.sensor import ValueRange
from keras_condnets.layers.slicing import Modality, Plane, Slicing
from keras_condnets.tasks.task import IGNORE, SAME_SCALE
from keras_condnets.types import Array, Size

PLANES: tuple[Plane, ...] = ("axial", "coronal", "sagittal")
"""By the axis of `Volume.voxels` that they cut."""
HOUNSFIELD = (-1024.0, 3071.0)
"""The range of every CT image, since its values are absolute."""
MAX_VOXELS = 2**31
SAMPLED_VOXELS = 2**17
THICK = 1.5
"""Voxels that are this many times longer one way than the others show how the slices were acquired."""
OBLIQUE = math.cos(math.radians(30))
HEADROOM = 1.25
"""White in MRI, as a multiple of the 99.5th percentile. It leaves room for small, bright lesions."""
_INFERIOR_POSTERIOR_LEFT = np.array([[2, -1], [1, -1], [0, -1]])


def require_volume_size(shape: Sequence[int]) -> None:
    if min(shape) < 1 or math.prod(shape) > MAX_VOXELS:
        declared = " x ".join(f"{length:,}" for length in shape)
        raise InputError(f"It declares {declared} voxels. Expected from 1 to {MAX_VOXELS:,} in all.")


@dataclass(frozen=True, eq=False)
class Volume:
    """What `read_volume` returns.

    Attributes:
        stored: `(i, j, k, bands)` values in the file's own order, after its slope and intercept.
        affine: From i, j and k to millimetres towards the right, anterior and superior.
        stated_modality: What the file says that it holds. A NIfTI file never does.
        groups: As in `StoredImage`.
        header: Of a NIfTI file.
    """

    stored: Array = field(repr=False)
    affine: Array
    stated_modality: Modality | None = None
    groups: tuple[str, ...] = field(default=(), repr=False)
    header: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not np.isfinite(self.affine).all() or abs(np.linalg.det(self.affine[:3, :3])) < 1e-20:
            raise InputError("Its orientation and spacing are damaged: its affine does not span three dimensions.")

    @cached_property
    def _turn(self) -> Array:
        """For each stored axis, the axis of `voxels` that it becomes, and -1 if it is reversed."""
        orientations = import_extra("nibabel", "nifti").orientations
        return np.asarray(
            orientations.ornt_transform(orientations.io_orientation(self.affine), _INFERIOR_POSTERIOR_LEFT), int
        )

    def outline(self) -> Volume:
        """The same grid with no values in it, which takes no memory."""
        empty = copy(self)
        vars(empty).update(stored=np.broadcast_to(np.zeros((), self.stored.dtype), self.stored.shape), sample=None)
        return empty

    def upright(self, stored: Array) -> Array:
        """A view of an array on this volume's grid, with axes towards the inferior, the posterior and the left."""
        flipped = stored[tuple(slice(None, None, step) for step in self._turn[:, 1])]
        return flipped.transpose(*self._turn[:, 0].argsort(), *range(3, stored.ndim))

    @property
    def voxels(self) -> Array:
        """The values, turned so that their slices look as radiologists view them."""
        return self.upright(self.stored)

    @cached_property
    def _steps(self) -> Array:
        """In its columns, a step along each axis of `voxels`, in metres."""
        return np.asarray(self.affine[:3, np.argsort(self._turn[:, 0])] / 1000)

    @cached_property
    def spacing(self) -> Array:
        """Along each axis of `voxels`, in metres."""
        return np.array([float(f"{length:.6g}") for length in np.linalg.norm(self._steps, axis=0)])

    @cached_property
    def geometry(self) -> Geometry:
        along = np.abs(self._steps).max(axis=0) / self.spacing
        return Geometry(self.voxels.shape[:3], self.spacing, along < OBLIQUE)

    @cached_property
    def sample(self) -> Array:
        """Evenly spread `voxels`, as float32."""
        step = math.ceil((math.prod(self.stored.shape[:3]) / SAMPLED_VOXELS) ** (1 / 3))
        return np.ascontiguousarray(self.voxels[::step, ::step, ::step], np.float32)

    @cached_property
    def modality(self) -> Modality:
        """CT has air or fat well below zero, and tissue near it. MRI is positive, or standardised to small values."""
        if self.stated_modality:
            return self.stated_modality
        values = self.sample[..., 0]
        values = values[(values >= -1100) & (values != 0)]  # Without the padding around the field of view.
        air, below_water, beyond = (x.sum() / max(1, x.size) for x in (values < -900, values < -50, values > 3100))
        if (air < 0.001 and below_water < 0.02) or beyond > 0.02:
            return "mri"
        tissue = values[values > -500]
        return "ct" if np.count_nonzero(np.abs(tissue - 50) < 300) >= tissue.size / 2 else "mri"

    def own_range(self, band: int) -> ValueRange:
        """Black and white by the volume's percentiles, which no gain, offset or empty background changes."""
        values = np.sort(self.sample[..., band], axis=None)
        if not (values := values[np.isfinite(values)]).size:
            return 0.0, 1.0
        black = float(values[values.size // 200])
        brighter = values[np.searchsorted(values, np.float32(black), "right") :]
        return black, black + (HEADROOM * (float(brighter[-1 - brighter.size // 200]) - black) if brighter.size else 1)


@dataclass(frozen=True, eq=False)
class Geometry:
    """The shape and spacing of `Volume.voxels`, and which of its axes lie far from those of the body."""

    shape: tuple[int, ...]
    spacing: Array
    oblique: Array

    @property
    def acquired(self) -> int | None:
        """The axis along which the slices were stacked, if that shows."""
        if 1 in self.shape:
            return self.shape.index(1)
        return int(self.spacing.argmax()) if self.spacing.max() > THICK * sorted(self.spacing)[1] else None

    def axis(self, plane: Plane | None) -> int:
        """Along which to slice for this plane. Oblique slices, as of a heart, are in no plane, and are kept."""
        own = self.acquired
        if own is not None and (plane is None or self.oblique[own] or self.shape[own] == 1):
            return own
        return PLANES.index(plane or "axial")

    def slice_size(self, axis: int) -> tuple[Size, float]:
        """The size of the slices along this axis once their pixels are square, and the side of those in metres."""
        lengths, spacing = np.delete(self.shape, axis), np.delete(self.spacing, axis)
        stretch = spacing / spacing.min()
        height, width = lengths * (stretch if stretch.max() > 1 + SAME_SCALE else 1)
        if height * width > MAX_WHOLE_PIXELS / 10:
            raise InputError(
                f"Its spacing of {' x '.join(f'{1000 * x:.3g}' for x in self.spacing)} mm cannot be right."
            )
        return (round(height), round(width)), float(spacing.min())


class Slices(Sequence["Slice"]):
    """A volume as images with square pixels in 0..255. `bands` and `value_range` are as in `ReadOptions`."""

    def __init__(
        self,
        volume: Volume,
        slicing: Slicing,
        bands: Sequence[int] | None = None,
        value_range: ValueRange | None = None,
    ) -> None:
        count = volume.stored.shape[3]
        self._bands = [band - 1 for band in bands or range(1, count + 1)]
        if not all(0 <= band < count for band in self._bands):
            raise InputError(f"Expected bands from 1 to {count}. Received: {list(bands or ())}")
        if len(self._bands) > MAX_CHANNELS:
            raise InputError(
                f"It holds {count} volumes, as of a time series. Choose up to {MAX_CHANNELS} with `bands`."
            )
        self.volume, self.axis = volume, volume.geometry.axis(slicing.plane)
        self.modality: Modality = slicing.modality or volume.modality
        self.size, self.pixel_size = volume.geometry.slice_size(self.axis)
        self._values = np.moveaxis(volume.voxels, self.axis, 0)
        self.grid: Size = self._values.shape[1:3]
        """The size of a slice in voxels."""
        self._given = value_range or ((slicing.window or HOUNSFIELD) if self.modality == "ct" else None)
        step = slicing.step / volume.spacing[self.axis] if slicing.step else 1
        self._offsets = np.arange(-slicing.context, slicing.context + 1) * (1 if abs(step - 1) < SAME_SCALE else step)
        self.channels = len(self._bands) * len(self._offsets)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, number: Any) -> Any:
        """Its channels are the bands of each slice of its context in turn. Beyond the ends, the last slice repeats."""
        places = np.clip(range(len(self))[number] + self._offsets, 0, len(self) - 1)
        before, share = places.astype(int), (places % 1).astype(np.float32)[:, None, None, None]
        pixels = self._scaled(before)
        if share.any():
            pixels += share * (self._scaled(np.ceil(places).astype(int)) - pixels)
        return Slice(at_size(np.concatenate(pixels, axis=-1), self.size), slices=self, pixel_size=self.pixel_size)

    def picture(self, number: int) -> Array:
        """The bands of one slice alone."""
        return at_size(self._scaled(np.array([number]))[0], self.size)

    def of(self, stored: Array) -> Array:
        """A view of an array on the volume's grid, such as a mask, with these slices along its first axis."""
        return np.moveaxis(self.volume.upright(stored), self.axis, 0)

    @cached_property
    def _ranges(self) -> list[ValueRange]:
        return [self._given or self.volume.own_range(band) for band in self._bands]

    def _scaled(self, numbers: Array) -> Array:
        values = self._values[numbers].astype(np.float32, copy=False)
        return np.stack([rescale(values[..., b], ends) for b, ends in zip(self._bands, self._ranges, strict=True)], -1)


class Slice(ArrayImage):
    """Its bands are chosen, and its values are in 0..255."""

    slices: Slices


def labelled_areas(masks: Iterable[Array]) -> Array:
    """How many voxels of each slice belong to a class other than the first."""
    return np.array([np.count_nonzero((mask != 0) & (mask != IGNORE)) for mask in masks])


def fullest(masks: Array) -> int:
    """The slice with the most labelled voxels, or the middle one if none has any."""
    areas = labelled_areas(masks)
    return int(areas.argmax()) if areas.any() else len(masks) // 2
