"""The input pipeline: sampled examples in, augmented batches out."""

import functools
import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_condnets import models
from keras_condnets.data import Dataset, ImageSource
from keras_condnets.data.images.regions import fill_nodata, has_nodata
from keras_condnets.data.images.volume import labelled_areas
from keras_condnets.data.volumes import VolumeDataset
from keras_condnets.inference.predictor import working_image
from keras_condnets.layers import AuxiliaryNetwork
from keras_condnets.runtime import prefetch
from keras_condnets.tasks import IGNORE, Task, task_of
from keras_condnets.tasks.task import OUTSIDE
from keras_condnets.training.augment import (
    Draws,
    add_neighbors,
    blank_like,
    change_appearance,
    thicken,
    warp,
    window_side,
)
from keras_condnets.training.defaults import crops_per_example, working_sizes
from keras_condnets.training.metadata_trainer import encode_metadata
from keras_condnets.training.plan import Plan
from keras_condnets.types import Array, Size, Tensor

MEMORY = 4 * 2**30
"""Bytes of decoded examples to keep."""
MOST_OVERSAMPLING = 10
"""A class's examples are drawn at most this many times as often as the largest one's, or they are learnt by heart."""
ON_LABEL = 1 / 3
"""The share of a volume's crops that are made to hold a labelled voxel, since an organ may lie in few of its slices."""

WHOLE = slice(None)
"""The share of each batch that a lone process takes."""

type Example = Callable[[Array], tuple[Array, Array, Array]]
"""Given four random fractions: an image at working scale, its encoded target, and where in them to crop."""


class Sampler:
    """Gives any step's `side` x `side` examples as a function of the seed and the step alone.

    Data that does not fit in `memory` is taken in pools that do, drawn anew for each epoch. All of a pool's crops
    come before the next pool's, so a large image is decoded once an epoch, however many crops it gives.
    """

    def __init__(
        self,
        dataset: Dataset,
        task: Task,
        *,
        side: int,
        batch_size: int,
        steps_per_epoch: int,
        seed: int,
        balance_domains: float = 0,
        oversample: float = 0,
        labelled: bool = True,
        memory: int = MEMORY,
    ) -> None:
        self.dataset = dataset = dataset.read_as(task.description)
        self.task, self.side, self.labelled = task, side, labelled
        self.batch_size, self.steps_per_epoch, self.seed = batch_size, steps_per_epoch, seed
        self._sizes = working_sizes(dataset, task)
        self._pool_shares = np.prod(self._sizes, axis=1) * (4 * (dataset.channels + 1) / memory)
        if isinstance(dataset, VolumeDataset):
            self._pool_shares = dataset.decoded_bytes / memory
        crops = crops_per_example(self._sizes, task)
        _, domains = np.unique(dataset.table["domain"].to_numpy(str), return_inverse=True)
        self._weights = crops / np.bincount(domains, crops)[domains] ** balance_domains
        if oversample:
            counts = np.bincount(dataset.labels)
            self._weights *= np.minimum(counts.max() / counts[dataset.labels], MOST_OVERSAMPLING) ** oversample
        fitting = int(np.searchsorted(np.cumsum(self._pool_shares), 1, side="right"))
        self.example = functools.lru_cache(max(fitting, 1) + 2)(self._read)
        self._plan = functools.lru_cache(2)(self._draw_plan)

    def batch(self, step: int, places: Sequence[int] | slice = WHOLE) -> tuple[Array, Array, Array, Array]:
        """Images, encoded targets, their rows in the dataset, and where in its image each lies (x, y in 0..1)."""
        epoch, position = divmod(step, self.steps_per_epoch)
        rows = self._plan(epoch)[position, places]
        draws = np.hstack([*np.random.default_rng((self.seed, 1, step)).random((2, self.batch_size, 2))])[places, :]
        crops = [self._crop(*self.example(int(row))(draw)) for row, draw in zip(rows, draws, strict=True)]
        images, targets, centres = (np.stack(part, dtype=np.float32) for part in zip(*crops, strict=True))
        return images, targets, rows, centres

    def _draw_plan(self, epoch: int) -> Array:
        """`(steps, batch)` rows. Each example appears in proportion to its weight, to within one."""
        random = np.random.default_rng((self.seed, 0, epoch))
        order, wanted = random.permutation(len(self.dataset)), self.steps_per_epoch * self.batch_size
        ends = np.cumsum(self._weights[order])
        picks = np.searchsorted(ends, (np.arange(wanted) + random.random()) * (ends[-1] / wanted))
        pools = np.floor(np.cumsum(self._pool_shares[order]))[picks]
        return np.reshape(order[picks[np.lexsort((random.random(wanted), pools))]], (-1, self.batch_size))

    def _read(self, row: int) -> Example:
        if isinstance(self.dataset, VolumeDataset):
            return self._read_volume(self.dataset, row)
        with self.dataset.open(row) as source:
            image, target = self._encoded(row, source, self.dataset.target(row) if self.labelled else None, source.size)
        return lambda draw: (image, target, draw[:2])

    def _read_volume(self, dataset: VolumeDataset, row: int) -> Example:
        """The volume is kept as it was decoded, and only the slices that are drawn are scaled."""
        slices, masks = dataset.cut(row), dataset.masks(row) if self.labelled and self.task.dense else None
        label = dataset.target(row) if self.labelled and masks is None else None
        holding = np.flatnonzero(labelled_areas(() if masks is None else masks))

        def one_slice(draw: Array) -> tuple[Array, Array, Array]:
            place, number = draw[:2], int(draw[2] * len(slices))
            if masks is not None and len(holding) and draw[3] < ON_LABEL:
                number = holding[int(draw[2] * len(holding))]
                voxels = np.argwhere((masks[number] != 0) & (masks[number] != IGNORE))
                size, crop = np.array(self._sizes[row]), self.task.description.input_size or self.side
                voxel = (voxels[int(draw[3] / ON_LABEL * len(voxels))] + 0.5) / slices.grid * size
                around = np.clip((voxel - place * crop) / np.maximum(size - crop, 1), 0, 1 - 1e-9)
                place = np.where(size > crop, around, place)
            source = dataset.source(row, slices, number)
            return *self._encoded(row, source, label if masks is None else masks[number], slices.grid), place

        return one_slice

    def _encoded(self, row: int, source: ImageSource, truth: Any, size: Size) -> tuple[Array, Array]:
        image = working_image(self.task, source)
        target = self.task.encode(truth, size, self._sizes[row]) if self.labelled else np.zeros(())
        if self.labelled and has_nodata(image):
            target[np.isnan(image[..., 0])] = IGNORE
        return fill_nodata(image), target

    def _crop(self, image: Array, target: Array, place: Array) -> tuple[Array, Array, tuple[float, float]]:
        if not self.task.dense:
            return image, target, (0.5, 0.5)
        # A window may hang over the edge by its margin, or the pixels near an edge would never be in a crop.
        inside = self.task.description.input_size or self.side
        if self.task.framed:
            # Objects that the edge cuts are the hardest to place, so on each axis a quarter of the crops straddle it.
            inside, place = inside // 3, np.clip((8 * place - 1) / 6, 0, 1 - 1e-9)
        margin = (self.side - inside) // 2
        window, padding, centre = [], [], []
        for length, fraction in zip(image.shape[:2], place, strict=True):
            start = math.floor(fraction * (length + 2 * margin - self.side + 1)) - margin
            window.append(slice(max(start, 0), start + self.side))
            padding.append((max(-start, 0), max(start + self.side - length, 0)))
            centre.append((start + self.side / 2) / length)
        image = np.pad(image[tuple(window)], [*padding, (0, 0)], "symmetric")
        if self.labelled:
            target = np.pad(
                target[tuple(window)], [*padding, (0, 0)], constant_values=OUTSIDE if self.task.framed else IGNORE
            )
        return image, target, (centre[1], centre[0])


type Batch = dict[str, Tensor]
"""`images` and `targets`; as the recipe asks, a `second_view` of the images, `unlabelled` ones and `metadata`."""
VIEWS = ("images", "second_view", "unlabelled")
"""The keys of a batch that go through the model."""


def batches(plan: Plan, model: keras.Model, first_step: int = 0, share: slice = WHOLE) -> Generator[Batch]:
    """A `share` of the run's fresh batches from `first_step` on. One thread reads them, and another augments them."""
    task, augment, side, seed = task_of(model), plan.augment, plan.input_size, plan.recipe.seed
    metadata = _metadata_reader(plan, models.auxiliary_network(model)) if plan.recipe.model.conditional else None
    window = window_side(augment, side) if task.dense else side
    own = range(plan.batch_size)[share]
    beside = bool(augment.neighbors) and len(own) < plan.batch_size  # Those reach in from the next places.
    places = [place % plan.batch_size for place in range(own.start - beside, own.stop + beside)]

    def sampler(dataset: Dataset, labelled: bool) -> Sampler:
        return Sampler(
            dataset,
            task,
            side=window,
            batch_size=plan.batch_size,
            steps_per_epoch=plan.fresh_steps,
            seed=seed,
            balance_domains=plan.recipe.training.balance_domains,
            oversample=(plan.recipe.training.oversample or 0) * labelled,
            labelled=labelled,
        )

    labelled = sampler(plan.splits.train, labelled=True)
    unlabelled = None if plan.unlabelled is None else sampler(plan.unlabelled, labelled=False)

    def read(step: int) -> dict[str, Array]:
        images, targets, rows, centres = labelled.batch(step, places)
        arrays = {"step": np.array(step, np.int64), "images": images, "targets": targets}
        if metadata:
            arrays["metadata"] = metadata(rows, centres)
        if unlabelled:
            arrays["unlabelled"] = unlabelled.batch(step, places)[0]
        return arrays

    def move(images: Tensor, maps: Tensor | None, draw: Draws) -> tuple[Tensor, Tensor | None]:
        if augment.thicken:
            images = thicken(images, augment.thicken, draw)
        if augment.neighbors:
            images = add_neighbors(images, augment.neighbors, draw)
        return warp(images, maps, side, augment, draw)

    @tf.function(autograph=False)
    def augmented(step: Tensor, **batch: Tensor) -> Batch:
        draw = Draws(seed, step, plan.batch_size, places)
        images, maps = move(batch["images"], batch["targets"] if task.dense else None, draw)
        target_domain = batch.pop("unlabelled", None)
        batch["images"] = change_appearance(images, augment, draw)
        if task.dense:
            batch["targets"] = maps
        if plan.recipe.training.consistency:
            batch["second_view"] = change_appearance(images, augment, draw)
        if augment.blank:
            batch = _with_blanks(batch, augment.blank, draw)
        if task.framed:  # Beyond an image's edge lies black, as in `PadToGrid`'s frame.
            for view in batch.keys() & {"images", "second_view"}:
                batch[view] = tf.where(maps == OUTSIDE, 0.0, batch[view])
        if unlabelled:
            batch["unlabelled"], _ = warp(target_domain, None, side, augment, draw)
        return {key: x[1:-1] for key, x in batch.items()} if beside else batch

    def made() -> Generator[Batch]:
        with closing(prefetch(read(step) for step in range(first_step, plan.epochs * plan.fresh_steps))) as examples:
            for arrays in examples:
                with tf.device("CPU"):
                    batch = augmented(**arrays)
                yield batch

    # Not tf.data: if one of its threads is running Python code when the interpreter ends, the process never does.
    return prefetch(made())


def _metadata_reader(plan: Plan, network: AuxiliaryNetwork) -> Callable[[Array, Array], Array]:
    """Gives the encoded metadata of crops, from their rows and centres. In a GeoTIFF each has its own coordinates."""
    train = plan.splits.train
    encoded = encode_metadata(network, train.metadata(plan.recipe.data.metadata))
    sizes, axes = train.table[["width", "height"]].to_numpy(), ("latitude", "longitude")
    located = [(i, column) for i, column in enumerate(network.columns) if column.name in axes and not column.categories]

    def read(rows: Array, centres: Array) -> Array:
        values = encoded.take(rows, axis=0)
        for crop, row in enumerate(rows if located else []):
            if place := train.locate(row, *centres[crop] * sizes[row]):
                for i, column in located:
                    # The range was taken from the images' centres, so a crop may lie a little outside it.
                    values[crop, i] = np.clip(column.encode([place[axes.index(column.name)]])[0], -2, 2)
        return values

    return read


def _with_blanks(batch: Batch, probability: float, draw: Draws) -> Batch:
    """Replace some examples by empty fields, which hold the first class, no object and no metadata."""
    chosen, blank = draw.chance(probability), blank_like(batch["images"], draw)
    fill = {"images": blank, "second_view": blank, "targets": 0.0, "metadata": np.nan}
    return {
        key: tf.where(tf.reshape(chosen, (-1,) + (1,) * (value.shape.rank - 1)), fill[key], value)
        for key, value in batch.items()
    }
