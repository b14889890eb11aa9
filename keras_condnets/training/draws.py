"""Random numbers that depend only on the seed and the step, so that a resumed run sees the same batches."""

import itertools

import tensorflow as tf

from keras_condnets.ops.types import Tensor


class Draws:
    """Each call gives new numbers: one per image, or per image and channel, shaped to broadcast over a batch."""

    def __init__(self, seed: int, step: Tensor, batch_size: int) -> None:
        self.batch_size = batch_size
        self._seeds = (tf.stack([tf.constant(seed * 1000 + call, "int64"), step]) for call in itertools.count())

    def between(self, low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * tf.random.stateless_uniform((self.batch_size, 1, 1, channels), next(self._seeds))

    def around_zero(self, limit: float, channels: int = 1) -> Tensor:
        return self.between(-limit, limit, channels)

    def chance(self, probability: float) -> Tensor:
        return self.between(0, 1) < probability

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        return tf.random.stateless_normal(shape, next(self._seeds))
