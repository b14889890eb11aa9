"""What a recipe leaves open about volumes, from the training data alone. docs/volumes.md gives the rules."""

import math
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from keras_condnets.data import IGNORE, Dataset, Splits
from keras_condnets.data.images.intensity import MAX_CHANNELS
from keras_condnets.data.images.volume import HOUNSFIELD, PLANES, labelled_areas
from keras_condnets.data.volumes import VolumeDataset
from keras_condnets.layers import Description
from keras_condnets.layers.sensor import ValueRange
from keras_condnets.layers.slicing import Plane, Slicing
from keras_condnets.training.recipe import Recipe
from keras_condnets.training.traits import SAMPLED_MASKS, sample
from keras_condnets.types import Array

SMALL_SLICES = 96
"""In pixels. Smaller slices show a pretrained backbone too little, and are cheap enough to learn from scratch."""
CONTEXT = 2
SAMPLED_VOLUMES, NARROWEST_WINDOW = 12, 400
FEWEST_VOLUMES, FEWEST_SLICES = 4, 12
"""That validation keeps, however short of time it is."""


def slice_volumes(recipe: Recipe, splits: Splits, start: Description | None) -> tuple[Recipe, Splits, list[str]]:
    """The recipe and the splits with the slicing settled, and the reasons. Images are left as they are."""
    if not isinstance(train := splits.train, VolumeDataset):
        return recipe, splits, []
    slicing, reasons, wanted = train.usual_slicing(), [], recipe.model
    if start and (known := start.slicing):
        slicing = replace(known, plane=known.plane or slicing.plane, modality=slicing.modality)
    train = train.with_slicing(slicing)
    is_small = train.has_masks and _has_small_slices(train)
    if is_small and not (train.acquired or train.options.plane or (start and start.slicing)):
        train = train.with_slicing(slicing := replace(slicing, plane=_fullest_plane(train)))
        reasons.append(f"The voxels favour no plane, and the labels fit into the fewest {slicing.plane} slices.")
    if is_small and wanted.start is None and wanted.options.keys() <= {"widths"}:
        recipe = recipe.updated({"model.from": "unet"})
        reasons.append("The slices are small, so a U-Net learns from scratch.")
    if is_small and recipe.model.start == "unet" and recipe.data.context is None and not wanted.channels:
        slicing = replace(slicing, context=min(CONTEXT, (MAX_CHANNELS // train.channels - 1) // 2))
    if slicing.context:
        slicing = replace(slicing, step=(step := slicing.step or float(f"{np.median(train.steps):.3g}")))
        reasons.append(f"Each slice comes with {slicing.context} on either side, {1000 * step:g} mm apart.")
    if train.has_masks and "ct" in train.modalities and not slicing.window and not recipe.data.value_range:
        slicing = replace(slicing, window=(window := _window(train.select(np.array(train.modalities) == "ct"))))
        reasons.append(f"CT is seen from {window[0]:g} to {window[1]:g} HU, which spans the labelled tissue.")
    train, validation, test = (cast(VolumeDataset, part).with_slicing(slicing) for part in splits[:3])
    recipe = recipe.updated({"data.context": slicing.context})
    return recipe, Splits(train, validation, test, splits.rule), [*train.notes(), *reasons]


def _has_small_slices(volumes: VolumeDataset) -> bool:
    return bool(np.median(volumes.table["height"] * volumes.table["width"]) <= SMALL_SLICES**2)


def _sample(volumes: VolumeDataset, count: int) -> VolumeDataset:
    return cast(VolumeDataset, sample(volumes, count, volumes.table["domain"].to_numpy()))


def _fullest_plane(train: VolumeDataset) -> Plane:
    """Of the planes with small slices, that in which one slice shows the most of what is labelled."""

    def labelled_slices(plane: Plane) -> tuple[bool, int]:
        cut = train.with_slicing(Slicing(plane))
        part = _sample(cut, SAMPLED_MASKS)
        return not _has_small_slices(cut), sum(
            len(labelled_areas(part.masks(i)).nonzero()[0]) for i in range(len(part))
        )

    return min(PLANES, key=labelled_slices)


def _window(scans: VolumeDataset) -> ValueRange:
    """Around all but the outer half percents of each class's values."""
    part, ends = _sample(scans, SAMPLED_VOLUMES), []
    for i in range(len(part)):
        slices, masks = part.cut(i), part.masks(i)
        marked = (masks != 0) & (masks != IGNORE)
        values, classes = slices.of(slices.volume.stored)[..., 0][marked], masks[marked]
        ends += [(k, *np.nanpercentile(values[classes == k], [0.5, 99.5])) for k in np.unique(classes)]
    if not ends:
        return HOUNSFIELD
    usual = pd.DataFrame(ends).groupby(0).median()
    low, high = usual[1].min(), usual[2].max()
    half = max(NARROWEST_WINDOW, 1.25 * (high - low)) / 2
    return float(round((low + high) / 2 - half, -1)), float(round((low + high) / 2 + half, -1))


def with_fewer_slices(validation: Dataset, crops: Array, limit: int) -> tuple[Dataset, int, str]:
    """The volumes with so few slices, of `crops` each, that they make about `limit` crops; a new limit; and a note."""
    if not isinstance(validation, VolumeDataset):
        return validation, limit, ""
    depths = validation.depths
    stride = max(1, min(math.ceil(crops @ depths / limit), int(np.median(depths)) // FEWEST_SLICES))
    validation = replace(validation, stride=stride)
    limit = max(limit, int((FEWEST_VOLUMES - 0.5) * np.median(crops * validation.depths)))
    return validation, limit, f" To bound the time, validation scores one slice in {stride}." * (stride > 1)
