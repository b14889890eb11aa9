"""The input pipeline: sampled examples in, augmented batches out."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_condnets import models
from keras_condnets.ahead import ahead
from keras_condnets.data import Dataset
from keras_condnets.layers import AuxiliaryNetwork
from keras_condnets.ops.types import Tensor
from keras_condnets.tasks import IGNORE, task_of
from keras_condnets.tasks.task import Array
from keras_condnets.training import appearance, geometry
from keras_condnets.training.draws import Draws
from keras_condnets.training.metadata import encode_metadata
from keras_condnets.training.plan import Plan
from keras_condnets.training.sampler import Sampler

Batch: TypeAlias = dict[str, Tensor]
"""`images` and `targets`; where the recipe calls for them, `restyled` images, `unlabelled` ones and `metadata`."""


def batches(plan: Plan, model: keras.Model, first_step: int = 0) -> Generator[Batch, None, None]:
    """The run's batches from `first_step` on. One thread reads them, and another augments them."""
    task, augment, side, seed = task_of(model), plan.augment, plan.input_size, plan.recipe.seed
    metadata = _metadata_reader(plan, models.auxiliary_network(model)) if plan.recipe.model.conditional else None
    window = geometry.window_side(augment, side) if task.dense else side

    def sampler(dataset: Dataset, labelled: bool) -> Sampler:
        return Sampler(
            dataset,
            task,
            side=window,
            batch_size=plan.batch_size,
            steps_per_epoch=plan.steps_per_epoch,
            seed=seed,
            balance_domains=plan.recipe.training.balance_domains,
            labelled=labelled,
        )

    labelled = sampler(plan.splits.train, labelled=True)
    unlabelled = None if plan.unlabelled is None else sampler(plan.unlabelled, labelled=False)

    def read(step: int) -> dict[str, Array]:
        images, targets, rows, centres = labelled.batch(step)
        arrays = {"step": np.array(step, np.int64), "images": images, "targets": targets}
        if metadata:
            arrays["metadata"] = metadata(rows, centres)
        if unlabelled:
            arrays["unlabelled"] = unlabelled.batch(step)[0]
        return arrays

    def move(images: Tensor, maps: Tensor | None, draw: Draws) -> tuple[Tensor, Tensor | None]:
        if augment.thicken:
            images = geometry.thicken(images, augment.thicken, draw)
        if augment.neighbors:
            images = geometry.add_neighbors(images, augment.neighbors, draw)
        return geometry.warp(images, maps, side, augment, draw)

    @tf.function(autograph=False)
    def augmented(step: Tensor, **batch: Tensor) -> Batch:
        draw = Draws(seed, step, plan.batch_size)
        images, maps = move(batch["images"], batch["targets"] if task.dense else None, draw)
        target_domain = batch.pop("unlabelled", None)
        batch["images"] = appearance.restyle(images, augment, draw)
        if task.dense:
            batch["targets"] = maps
        if plan.recipe.training.consistency:
            batch["restyled"] = appearance.restyle(images, augment, draw)
        if augment.blank:
            batch = _with_blanks(batch, augment.blank, draw)
        if task.name == "detection":  # Beyond an image's edge lies black, as in `PadToGrid`'s frame.
            for view in batch.keys() & {"images", "restyled"}:
                batch[view] = tf.where(maps == IGNORE, 0.0, batch[view])
        if unlabelled:
            batch["unlabelled"], _ = geometry.warp(target_domain, None, side, augment, draw)
        return batch

    def made() -> Generator[Batch, None, None]:
        with closing(ahead(read(step) for step in range(first_step, plan.steps))) as examples:
            for arrays in examples:
                with tf.device("CPU"):
                    batch = augmented(**arrays)
                yield batch

    # Not tf.data: if one of its threads is running Python code when the interpreter ends, the process never does.
    return ahead(made())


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
    chosen, blank = draw.chance(probability), appearance.blank_like(batch["images"], draw)
    fill = {"images": blank, "restyled": blank, "targets": 0.0, "metadata": np.nan}
    return {
        key: tf.where(tf.reshape(chosen, (-1,) + (1,) * (value.shape.rank - 1)), fill[key], value)
        for key, value in batch.items()
    }
