"""The tf.data pipeline: sampled examples in, augmented batches out."""

from collections.abc import Callable
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_condnets import models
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


def batches(plan: Plan, model: keras.Model, first_step: int = 0) -> tf.data.Dataset:
    """The run's batches from `first_step` on."""
    task, augment, side, seed = task_of(model), plan.augment, plan.input_size, plan.recipe.seed
    metadata = _metadata_reader(plan, models.auxiliary_network(model)) if plan.recipe.model.conditional else None
    window = geometry.window_side(augment, side) if task.dense else side

    def reader(dataset: Dataset, labelled: bool) -> Callable[[Tensor], list[Tensor]]:
        sampler = Sampler(
            dataset,
            task,
            side=window,
            batch_size=plan.batch_size,
            steps_per_epoch=plan.steps_per_epoch,
            seed=seed,
            balance_domains=plan.recipe.training.balance_domains,
            labelled=labelled,
        )

        def read(step: int) -> tuple[Array, ...]:
            images, targets, rows, centres = sampler.batch(int(step))
            return images, targets, metadata(rows, centres) if metadata and labelled else np.zeros(0, np.float32)

        shapes = [array.shape for array in read(first_step)]
        return lambda step: list(map(tf.ensure_shape, tf.numpy_function(read, [step], ["float32"] * 3), shapes))

    def move(images: Tensor, maps: Tensor | None, draw: Draws) -> tuple[Tensor, Tensor | None]:
        if augment.thicken:
            images = geometry.thicken(images, augment.thicken, draw)
        if augment.neighbors:
            images = geometry.add_neighbors(images, augment.neighbors, draw)
        return geometry.warp(images, maps, side, augment, draw)

    read_labelled = reader(plan.splits.train, labelled=True)
    read_unlabelled = None if plan.unlabelled is None else reader(plan.unlabelled, labelled=False)

    def make(step: Tensor) -> Batch:
        draw = Draws(seed, step, plan.batch_size)
        images, targets, encoded = read_labelled(step)
        images, maps = move(images, targets if task.dense else None, draw)
        batch = {"images": appearance.restyle(images, augment, draw), "targets": targets if maps is None else maps}
        if metadata:
            batch["metadata"] = encoded
        if plan.recipe.training.consistency:
            batch["restyled"] = appearance.restyle(images, augment, draw)
        if augment.blank:
            batch = _with_blanks(batch, augment.blank, draw)
        if task.name == "detection":  # Beyond an image's edge lies black, as in `PadToGrid`'s frame.
            batch |= {
                view: tf.where(maps == IGNORE, 0.0, batch[view]) for view in batch.keys() & {"images", "restyled"}
            }
        if read_unlabelled:
            batch["unlabelled"], _ = geometry.warp(read_unlabelled(step)[0], None, side, augment, draw)
        return batch

    steps = tf.data.Dataset.range(first_step, plan.steps)
    return steps.map(make, num_parallel_calls=tf.data.AUTOTUNE).prefetch(2)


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
