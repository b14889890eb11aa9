"""Which examples make up each training step, and reading them."""

import functools
import math

import numpy as np

from keras_condnets.data import Dataset
from keras_condnets.inference.resampling import at_size
from keras_condnets.tasks import IGNORE, Task
from keras_condnets.tasks.scale import Size
from keras_condnets.tasks.task import Array

MEMORY = 4 * 2**30
"""Bytes of decoded examples to keep."""


def working_sizes(dataset: Dataset, task: Task) -> list[Size]:
    rows = dataset.table[["height", "width", "pixel_size"]].itertuples(index=False)
    return [task.working_size((height, width), pixel_size) for height, width, pixel_size in rows]


def crops_per_example(sizes: list[Size], task: Task) -> Array:
    """How many crops cover each example once, given their working sizes. For a classifier that is one."""
    areas: Array = np.prod(sizes, axis=1)
    return np.clip(areas / (task.description.input_size or 1) ** 2, 1, None)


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
        labelled: bool = True,
        memory: int = MEMORY,
    ) -> None:
        self.dataset, self.task, self.side, self.labelled = dataset, task, side, labelled
        self.batch_size, self.steps_per_epoch, self.seed = batch_size, steps_per_epoch, seed
        self._sizes = working_sizes(dataset, task)
        self._pool_shares = np.prod(self._sizes, axis=1) * (4 * (dataset.channels + 1) / memory)
        crops = crops_per_example(self._sizes, task)
        _, domains = np.unique(dataset.table["domain"].to_numpy(str), return_inverse=True)
        self._weights = crops / np.bincount(domains, crops)[domains] ** balance_domains
        fitting = int(np.searchsorted(np.cumsum(self._pool_shares), 1, side="right"))
        self._example = functools.lru_cache(max(fitting, 1) + 2)(self._read)
        self._plan = functools.lru_cache(2)(self._draw_plan)

    def batch(self, step: int) -> tuple[Array, Array, Array, Array]:
        """Images, encoded targets, their rows in the dataset, and where in its image each lies (x, y in 0..1)."""
        epoch, position = divmod(step, self.steps_per_epoch)
        rows = self._plan(epoch)[position]
        places = np.random.default_rng((self.seed, 1, step)).random((len(rows), 2))
        crops = [self._crop(*self._example(int(row)), place) for row, place in zip(rows, places, strict=True)]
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

    def _read(self, row: int) -> tuple[Array, Array]:
        image, working = self.dataset.image(row), self._sizes[row]
        size = image.shape[:2]
        target = self.task.encode(self.dataset.target(row), size, working) if self.labelled else np.zeros(())
        return at_size(image, working), target

    def _crop(self, image: Array, target: Array, place: Array) -> tuple[Array, Array, tuple[float, float]]:
        if not self.task.dense:
            return image, target, (0.5, 0.5)
        # A window may hang over the edge by its margin, or the pixels near an edge would never be in a crop.
        inside = self.task.description.input_size or self.side
        if self.task.name == "detection":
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
            target = np.pad(target[tuple(window)], [*padding, (0, 0)], constant_values=IGNORE)
        return image, target, (centre[1], centre[0])
