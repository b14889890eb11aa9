"""Running a model over a stream of images of any size."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice

import keras
import numpy as np
import tensorflow as tf

from keras_condnets.tasks import task_of
from keras_condnets.tasks.scale import resample
from keras_condnets.tasks.task import Array

BATCH_PIXELS = 2**18


class Predictor:
    """Traces the model once and reads its current weights on every call, so it can follow a model in training."""

    def __init__(self, model: keras.Model) -> None:
        self.task = task_of(model)
        self.channels: int = model.inputs[0].shape[-1]
        side = None if self.task.dense else self.task.description.input_size
        signature = tf.TensorSpec((None, side, side, self.channels), "float32")
        self._forward = tf.function(lambda images: model(images, training=False), input_signature=[signature])

    def probabilities(self, images: Iterable[tuple[Array, float | None]]) -> Iterator[Array]:
        """For each image and its metres per pixel, if known, the model's output at working scale, in order."""
        scaled = (self._at_working_scale(*item) for item in images)
        for (height, width, _), alike in groupby(scaled, np.shape):
            while batch := list(islice(alike, max(1, BATCH_PIXELS // (height * width)))):
                yield from self._forward(np.stack(batch, dtype=np.float32)).numpy()

    def _at_working_scale(self, image: Array, pixel_size: float | None) -> Array:
        size = self.task.working_size(image.shape[:2], pixel_size)
        return image if size == image.shape[:2] else np.asarray(resample(image, size))
