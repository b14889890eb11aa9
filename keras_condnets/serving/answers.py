"""What each task replies about one image, from its probabilities at working scale."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from keras_condnets.layers.described import TaskName
from keras_condnets.tasks import Task
from keras_condnets.tasks.detection import move_points
from keras_condnets.tasks.task import resample
from keras_condnets.types import Tensor

Outputs: TypeAlias = dict[str, Tensor]
GraphSize: TypeAlias = tuple[Tensor, Tensor]

RAGGED = frozenset({"points"})
"""The outputs whose length differs from image to image. In a batch they are padded with zeros."""


class Answer(NamedTuple):
    brief: Outputs
    maps: Outputs
    """As large as the image. A REST request cannot choose among outputs, so only `serving_default` has these."""


def classify(task: Task, probabilities: Tensor, size: GraphSize) -> Answer:
    index = task.decide(probabilities)
    label = tf.gather(task.description.class_names, index)
    return Answer({"label": label, "probability": tf.gather(probabilities, index), "probabilities": probabilities}, {})


def segment(task: Task, probabilities: Tensor, size: GraphSize) -> Answer:
    probabilities = resized(probabilities, size)
    classes = tf.cast(task.decide(probabilities), "int32")
    counts = tf.math.bincount(classes, minlength=task.classes, maxlength=task.classes, dtype="int32")
    picture = tf.io.encode_png(tf.cast(classes * (255 if task.classes == 2 else 1), "uint8")[..., None])
    # REST encodes a string as base64 only if its name ends in `_bytes`.
    brief = {"mask_png_bytes": picture, "coverage": tf.cast(counts / tf.size(classes), "float32")}
    return Answer(brief, {"mask": tf.cast(classes, "uint8"), "probabilities": probabilities})


def detect(task: Task, heat: Tensor, size: GraphSize) -> Answer:
    peaks = tf.where(task.decide(heat[None])[0])
    working, full = (tuple(tf.cast(side, "float32") for side in sides) for sides in (size_of(heat), size))
    xy = move_points(tf.cast(peaks[:, ::-1], "float32"), working, full)
    points = tf.concat([xy, tf.gather_nd(heat, peaks)], axis=1)
    return Answer({"points": points, "count": tf.shape(points)[0]}, {"probabilities": resized(heat, size)})


ANSWERS: dict[TaskName, Callable[[Task, Tensor, GraphSize], Answer]] = {
    "classification": classify,
    "segmentation": segment,
    "detection": detect,
}


def size_of(image: Tensor) -> GraphSize:
    shape = tf.shape(image)
    return shape[0], shape[1]


def resized(image: Tensor, size: GraphSize) -> Tensor:
    """`resample`, skipped when the size turns out to be right already."""
    is_right = tf.reduce_all(tf.stack(size_of(image)) == tf.stack(size))
    result = tf.cond(is_right, lambda: image, lambda: resample(image, size))
    return tf.ensure_shape(result, (None, None, image.shape[-1]))
