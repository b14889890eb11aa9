"""What the training data shows about itself: its symmetries, and the size and position of its objects."""

from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from keras_condnets.data import IGNORE, Dataset
from keras_condnets.data.images.regions import whole
from keras_condnets.data.listing import WINDOW
from keras_condnets.data.splits import interleaved
from keras_condnets.data.volumes import VolumeDataset
from keras_condnets.tasks import TASKS
from keras_condnets.types import Array

SAMPLED_IMAGES, SAMPLED_MASKS = 600, 48
THUMBNAIL, CELLS = 48, 3
FEWEST_PER_CLASS = 12
"""With fewer examples, an asymmetry could go unnoticed."""
SIGNIFICANT, LARGE = 4.5, 0.25
"""An asymmetry counts from this t statistic and this effect size."""
DISTINCT, CONCENTRATED = 1.0, 0.9
"""An object is centred if the mean image departs from its margin by this many of an image's standard deviations, and
this share of its squared departure lies in the central ninth."""


def sample(dataset: Dataset, count: int, groups: Array) -> Dataset:
    """Up to `count` examples, taken evenly from the groups. Every call gives the same ones."""
    order = np.random.default_rng(0).permutation(len(dataset))
    return dataset.select(np.sort(order[interleaved(groups[order])[:count]]))


def safe_flips(train: Dataset, dense: bool) -> Literal["none", "horizontal", "all"]:
    """The flips under which each class looks the same on average, so that they cannot change a label.

    Tissue and aerial images have no orientation, photographs have an up, and digits and chests also a left and right.
    Volumes are all turned one way up.
    """
    if train.slicing and len(train) < FEWEST_PER_CLASS:
        return "none"
    if dense:
        part = sample(train, SAMPLED_MASKS, train.table["domain"].to_numpy())
        classes = np.arange(1, len(train.class_names))
        groups = [np.stack([_presence(part, i, classes) for i in range(len(part))])]
    else:
        groups = _thumbnails(train)
        if np.median(list(map(len, groups))) < FEWEST_PER_CLASS:
            return "none"
        groups.append(np.concatenate(groups))
    if any(_differs(group, group[:, :, ::-1]) for group in groups):
        return "none"
    has_up = train.slicing or any(_differs(group, np.rot90(group, axes=(1, 2))) for group in groups)
    return "horizontal" if has_up else "all"


def is_centred(train: Dataset) -> bool:
    """Whether each image is a patch around one small object, such as a cell that a person or a detector picked.

    Whatever lies around it then averages out, in every class.
    """
    groups = [_standardised(group)[..., 0] for group in _thumbnails(train) if len(group) >= FEWEST_PER_CLASS]
    middle = np.pad(np.ones((THUMBNAIL // 3,) * 2, bool), THUMBNAIL // 3)
    peak, squares = 0.0, np.zeros(middle.shape)
    for group in groups:
        departure = (mean := group.mean(axis=0)) - np.median(mean[~middle])
        peak = max(peak, np.abs(departure[middle]).max())
        squares += len(group) * departure**2 - group.var(axis=0, ddof=1)  # Less what chance alone would give.
    return bool(peak > DISTINCT and squares[middle].sum() > CONCENTRATED * squares.sum())


def _thumbnails(train: Dataset) -> list[Array]:
    """Small grey copies of some images of each class. Of many classes, the first so many speak for all."""
    ranks = np.unique(train.labels, return_inverse=True)[1]
    part = train.select(ranks < SAMPLED_IMAGES // (2 * FEWEST_PER_CLASS))
    part, size = sample(part, SAMPLED_IMAGES, part.labels), (THUMBNAIL, THUMBNAIL)
    images = np.stack([image.at(size, nodata=False)(whole(size)).mean(-1, keepdims=True) for image in part.sources()])
    return [images[part.labels == label] for label in np.unique(part.labels)]


def _standardised(images: Array) -> Array:
    x = images.astype(np.float32)
    return np.asarray((x - x.mean(axis=(1, 2), keepdims=True)) / (x.std(axis=(1, 2), keepdims=True) + 1e-3))


def _presence(dataset: Dataset, i: int, classes: Array) -> Array:
    """Where each class lies in an example: of a volume, in any slice."""
    masks = dataset.masks(i) if isinstance(dataset, VolumeDataset) else [_mask(dataset, i)]
    return np.asarray(np.any([_subsampled(mask)[..., None] == classes for mask in masks], axis=0))


def _mask(dataset: Dataset, row: int) -> Array:
    return TASKS[dataset.task].as_mask(dataset.target(row))


def _subsampled(mask: Array) -> Array:
    rows, columns = (((np.arange(THUMBNAIL) + 0.5) * side / THUMBNAIL).astype(int) for side in mask.shape)
    return np.asarray(mask[np.ix_(rows, columns)])


def _differs(images: Array, turned: Array) -> bool:
    """A paired t-test of each part of the images' layout."""
    if len(images) < 3:
        return False
    differences = _layout(images) - _layout(turned)
    effect = np.abs(differences.mean(axis=0)) / (differences.std(axis=0, ddof=1) + 1e-4)
    threshold = stats.t.isf(stats.norm.sf(SIGNIFICANT), len(images) - 1) / np.sqrt(len(images))
    return bool(effect.max() > max(LARGE, threshold))


def _layout(images: Array) -> Array:
    """In each cell of a coarse grid, the mean level and the strength of edges in four directions."""
    x = _standardised(images)
    down, across = np.gradient(x, axis=(1, 2))
    maps = np.concatenate([x, *map(np.abs, (down, across, down + across, down - across))], axis=-1)
    cell = THUMBNAIL // CELLS
    return np.asarray(maps.reshape(len(x), CELLS, cell, CELLS, cell, -1).mean(axis=(2, 4)).reshape(len(x), -1))


class Objects(NamedTuple):
    """What masks show of their objects.

    Attributes:
        thickness: In pixels: twice the area over the perimeter, which is a line's width or a disc's radius.
        are_framed: Whether objects keep clear of the images' edges, as in whole photographs and unlike in tiles.
    """

    thickness: float
    are_framed: bool


def measure_objects(train: Dataset) -> Objects:
    """The thickness is that of the thinner classes, at the median pixel size if the images have one."""
    part, classes = sample(train, SAMPLED_MASKS, train.table["domain"].to_numpy()), len(train.class_names)
    zooms = (part.table["pixel_size"] / train.table["pixel_size"].median()).fillna(1)
    areas, perimeters, on_edge, overall = np.zeros(classes), np.zeros(classes), 0.0, 0.0
    for i, zoom in enumerate(zooms):
        mask = _mask(part, i)
        marked = (mask != 0) & (mask != IGNORE)
        on_edge += np.concatenate([marked[0], marked[-1], marked[:, 0], marked[:, -1]]).mean()
        overall += marked.mean()
        areas += zoom**2 * np.bincount(mask.ravel(), minlength=classes)[:classes]
        for one, other in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
            edge = (one != other) & (one != IGNORE) & (other != IGNORE)
            # Steps along the axes overstate a slanted edge's length, by 4 / pi on average.
            perimeters += zoom * np.pi / 4 * np.bincount(np.append(one[edge], other[edge]), minlength=classes)
    present = np.flatnonzero(perimeters[1:]) + 1
    thickness = np.quantile(2 * areas[present] / perimeters[present], 0.25) if len(present) else THUMBNAIL
    return Objects(float(thickness), bool(on_edge < overall / 10 and WINDOW not in train.table))
