"""Targets without labels: for each kind of output, how a model's own predictions are made better than they are."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_condnets.inference.network import KerasNetwork
from keras_condnets.inference.predictor import BATCH_PIXELS
from keras_condnets.models.adapt import head
from keras_condnets.tasks import Tally, Task, task_of
from keras_condnets.tasks.task import stack
from keras_condnets.training.augment import Draws, change_appearance, warp
from keras_condnets.training.recipe import Augment
from keras_condnets.types import Array, Tensor

SCARCE = 0.5
"""A class is scarce if it has less than this part of an equal share."""


class Symmetries(NamedTuple):
    """The changes that a model is indifferent to, so that they cannot alter a label."""

    flip: Literal["none", "horizontal", "all"]
    invert: bool


def in_batches(function: Callable[[Array], Any], images: Array) -> Array:
    length = max(2, BATCH_PIXELS // 2 // math.prod(images.shape[1:3]))
    return np.concatenate([function(images[i : i + length].astype(np.float32)) for i in range(0, len(images), length)])


def agreement(first: Array, second: Array) -> float:
    """Lin's concordance of two sets of probabilities: 1 if they are equal, and 0 if unrelated or constant."""
    first, second = (x.reshape(-1, x.shape[-1]).astype(np.float64) for x in (first, second))
    means = first.mean(axis=0), second.mean(axis=0)
    spread = first.var(axis=0) + second.var(axis=0) + (means[0] - means[1]) ** 2
    return float(2 * ((first - means[0]) * (second - means[1])).mean(axis=0).sum() / (spread.sum() + 1e-6))


class Teacher(ABC):
    """Makes the targets from which `model` learns. It follows the model's weights as they change.

    Attributes:
        tile: The side of the sampled images, in multiples of the side that the model learns on.
        rounds: The most passes over the sample.
        renews: Whether each round has new targets, from the model as it then is.
        cost: Of the targets, in forward passes.
        work: The share of the allowed work that is used.
        checked: The most images on which the result is checked.
        steady: The steadiness above which there is little to learn.
        most_unsteadiness: That adapting may leave, as a multiple of what there was.
    """

    tile: ClassVar[int]
    batch_size: ClassVar[int]
    learning_rate: ClassVar[float]
    rounds: ClassVar[int]
    renews: ClassVar[bool]
    cost: ClassVar[float]
    work: ClassVar[float]
    checked: ClassVar[int]
    steady: ClassVar[float]
    most_unsteadiness: ClassVar[float]

    def __init__(self, model: keras.Model) -> None:
        self.task = task_of(model)

    @abstractmethod
    def predict(self, images: Array) -> Array:
        """The model's own output."""

    @abstractmethod
    def targets(self, images: Array, symmetries: Symmetries, progress: float) -> Array:
        """As the task encodes them, and NaN for an image that is left out. `progress` runs from 0 to 1."""

    def prior(self, targets: Array) -> Array | None:
        """The factor of each class's probability in the loss, if there is one.

        It accounts for a class being scarce among the targets, so that the weights need not (Menon et al. 2021).
        """
        return None

    @abstractmethod
    def augment(self, symmetries: Symmetries) -> Augment:
        """The changes through which the model must still find the targets."""

    @abstractmethod
    def hold_out(self, images: Array, symmetries: Symmetries) -> None:
        """Before the model learns, make other views of images that it will not learn from."""

    @abstractmethod
    def steadiness(self, threshold: float) -> float:
        """How well the model now agrees with those views. At best it is 1."""

    @abstractmethod
    def threshold(self, before: Array, after: Array) -> float:
        """For the model as it is now, given its outputs for the same images before and after it learned."""


class LabelTeacher(Teacher):
    """Lets each image's nearest neighbours vote, and keeps the surest images of each class.

    Of each class, and not of all: one threshold would starve the classes that are rare or hard (Zou et al. 2018).
    """

    tile, batch_size, learning_rate, rounds = 1, 64, 1e-3, 12
    renews, cost, work, checked = True, 1, 1, 2000
    steady, most_unsteadiness = 0.97, 0.9
    NEIGHBORS, TEMPERATURE, VOTE = 20, 0.1, 0.75
    FIRST_SHARE, LAST_SHARE = 0.5, 0.95
    FEWEST_VIEWS = 128

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        # Keras cannot reach into a nested model. There the output stands in for the features.
        before_head = head(model).input if head(model) in model.layers else model.outputs[0]
        both = keras.Model(model.inputs[0], [model.outputs[0], before_head])

        def forward(images: Tensor) -> Tensor:
            output, features = (tf.cast(x, "float32") for x in both(images, training=False))
            return tf.concat([output, tf.reduce_mean(features, list(range(1, features.shape.rank - 1)))], axis=1)

        side, channels = self.task.description.input_size, model.inputs[0].shape[-1]
        self._forward = tf.function(forward, [tf.TensorSpec((None, side, side, channels))], autograph=False)

    def predict(self, images: Array) -> Array:
        return in_batches(lambda batch: self._forward(batch)[:, : self.task.classes], images)

    def targets(self, images: Array, symmetries: Symmetries, progress: float) -> Array:
        own, features = np.split(in_batches(self._forward, images), [self.task.classes], axis=1)
        weight = self.VOTE * self.prior(first := self.task.decide(own))[first, None]  # Or a rare class is outvoted.
        voted = (1 - weight) * own + weight * vote(own, features, self.NEIGHBORS, self.TEMPERATURE)
        labels, share = self.task.decide(voted), self.FIRST_SHARE + (self.LAST_SHARE - self.FIRST_SHARE) * progress
        targets = np.full(len(images), np.nan, np.float32)
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            targets[members[np.argsort(-voted[members, label])[: math.ceil(share * len(members))]]] = label
        return targets

    def prior(self, targets: Array) -> Array:
        counts = np.bincount(targets[~np.isnan(targets)].astype(int), minlength=self.task.classes)
        return np.asarray(np.clip(counts / counts.mean() / SCARCE, 1e-3, 1), np.float32)

    def augment(self, symmetries: Symmetries) -> Augment:
        geometry = {"flip": symmetries.flip, "rotate": 15, "zoom": 0.3, "shear": 0.2, "shift": 0.1}
        return Augment.parse(geometry | {"color": 0.5, "invert": symmetries.invert / 2, "blur": 0.2, "noise": 0.1})

    def hold_out(self, images: Array, symmetries: Symmetries) -> None:
        copies, augment = math.ceil(self.FEWEST_VIEWS / len(images)), self.augment(symmetries)
        with tf.device("CPU"):
            draw = Draws(0, tf.constant(-1, "int64"), copies * len(images))
            moved, _ = warp(tf.cast(images.repeat(copies, axis=0), "float32"), None, images.shape[1], augment, draw)
            self._held_out, self._views = images, change_appearance(moved, augment, draw).numpy()

    def steadiness(self, threshold: float) -> float:
        plain = self.predict(self._held_out).repeat(len(self._views) // len(self._held_out), axis=0)
        return agreement(plain, self.predict(self._views))

    def threshold(self, before: Array, after: Array) -> float:
        own = self.task.description.threshold
        return matching_threshold(before, after, own) if self.task.classes == 2 else own


def matching_threshold(before: Array, after: Array, threshold: float) -> float:
    """At which `after` has as many positives as `before`. Of two classes that overlap, self-training favours one."""
    positives, ranked = np.count_nonzero(before[:, 1] >= threshold), np.sort(np.append(after[:, 1], (0, 1)))[::-1]
    return float(np.clip(ranked[positives : positives + 2].mean(), 1e-6, 1 - 1e-6))


def vote(probabilities: Array, features: Array, neighbors: int, temperature: float) -> Array:
    """For each row, the mean probabilities of the other rows whose features are nearest by angle, weighted by that."""
    features = features - features.mean(axis=0)
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-12
    votes = []
    for start in range(0, len(features), 1024):
        similarity = features[start : start + 1024] @ features.T
        np.fill_diagonal(similarity[:, start:], -np.inf)
        highest, nearest = tf.math.top_k(similarity, min(neighbors, len(features) - 1))
        votes.append(np.einsum("nk,nkc->nc", tf.nn.softmax(highest / temperature), probabilities[nearest.numpy()]))
    return np.concatenate(votes)


class MapTeacher(Teacher):
    """Joins the maps of four views, which differ in orientation, scale and contrast, by their root mean square.

    In a new domain a model mostly misses objects, and other ones in each view. The mean would lose what only one view
    finds, and the maximum would thicken every outline.
    """

    tile, batch_size, learning_rate, rounds = 2, 8, 1.5e-4, 3
    renews, cost, work, checked = False, 3.2, 0.4, 96
    # The original is one of the views that it is scored against, so any learning lowers that score somewhat.
    steady, most_unsteadiness = 0.92, 2
    VIEWS = (((), 1, 1), ((1, 2), 1, 3), ((2,), 0.75, 1), ((1,), 0.75, 8))
    """The axes to flip, the zoom, and the most by which the contrast is raised."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self._network = KerasNetwork(model)

    def predict(self, images: Array) -> Array:
        return in_batches(self._network, images)

    def targets(self, images: Array, symmetries: Symmetries, progress: float) -> Array:
        size = images.shape[1:3]

        def encoded(batch: Array) -> Array:
            maps = [self.task.encode(found, size, size) for found in self._annotations(batch, symmetries)]
            return np.stack(maps).astype(np.float16)

        return in_batches(encoded, images)

    def augment(self, symmetries: Symmetries) -> Augment:
        return Augment.parse({"flip": symmetries.flip, "zoom": 0.1, "color": 0.3})

    def hold_out(self, images: Array, symmetries: Symmetries) -> None:
        self._held_out, self._found = images, self._annotations(images, symmetries)

    def steadiness(self, threshold: float) -> float:
        """The task's own score, against what the views gave before the model learned."""
        task = type(self.task)(replace(self.task.description, threshold=threshold))
        return task.scores(self._stats(task))[task.metric] or 0.0

    def threshold(self, before: Array, after: Array) -> float:
        """Noisy targets make a model less sure, so that at its old threshold it would miss more."""
        return self.task.best_threshold(self._stats(self.task))

    def _stats(self, task: Task) -> Tally:
        pairs = zip(self.predict(self._held_out), self._found, strict=True)
        return stack([task.example_stats(*pair, self._held_out.shape[1:3]) for pair in pairs])

    def _annotations(self, images: Array, symmetries: Symmetries) -> list[Array]:
        """For each image a mask, or points as x and y."""
        allowed, side, squares = {"none": (), "horizontal": (2,), "all": (1, 2)}[symmetries.flip], images.shape[1], 0
        for flips, zoom, gain in self.VIEWS:
            axes = tuple(axis for axis in flips if axis in allowed)
            view = np.flip(stretched(images.astype(np.float32), gain), axes)
            output = self.predict(tf.image.resize(view, [round(zoom * side)] * 2, antialias=True).numpy())
            squares += np.flip(tf.image.resize(output, (side, side)), axes) ** 2
        maps = np.sqrt(squares / len(self.VIEWS))
        if self.task.classes == 2:
            maps[..., 0] = 1 - maps[..., 1]
        found = [self.task.decode(one, (side, side)) for one in maps]
        return [points[:, :2] for points in found] if self.task.output == "points" else found


def stretched(images: Array, most: float) -> Array:
    """Each image with its contrast raised until it fills 0..255, or by the factor `most`."""
    if most == 1:
        return images
    low, high = np.percentile(images[:, ::2, ::2], (0.1, 99.9), axis=(1, 2, 3), keepdims=True)
    gain = np.clip(255 / np.maximum(high - low, 1), 1, most)
    black = np.minimum(low, np.maximum(255 - gain * (high - low), 0))
    return np.asarray(np.clip((images - low) * gain + black, 0, 255), np.float32)


TEACHERS: dict[str, type[Teacher]] = {
    "classification": LabelTeacher,
    "segmentation": MapTeacher,
    "detection": MapTeacher,
}
"""By task. A model for any other cannot be adapted."""
