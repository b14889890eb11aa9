"""Training on several devices or machines, through tf.distribute."""

import functools
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_condnets.errors import InputError
from keras_condnets.models.graph import Rewriter, copy_of
from keras_condnets.workers import Workers, configured_workers


@dataclass(frozen=True)
class Cluster:
    strategy: tf.distribute.Strategy
    worker: int = 0
    workers: int = 1

    @property
    def is_chief(self) -> bool:
        """Whether this process is the one that writes the run."""
        return self.worker == 0

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    def share(self, batch_size: int) -> slice:
        """The places in each batch that this process reads and learns from."""
        return slice(batch_size * self.worker // self.workers, batch_size * (self.worker + 1) // self.workers)

    def mirror(self, model: keras.Model) -> keras.Model:
        """The model to train: `model` itself on one device, or a copy on each that shares its batch statistics."""
        if self.replicas == 1:
            return model
        with self.strategy.scope():
            return _Synchronizer().rewrite(model)

    def agree(self, number: int) -> bool:
        """Whether every process has the same `number`. It returns once all of them have asked."""
        if self.replicas == 1:
            return True
        powers = self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant([number, number**2], "float64")
        )
        total, squares = self.strategy.reduce("sum", powers, axis=None).numpy()
        return bool(total**2 == squares * self.replicas)


class _Synchronizer(Rewriter):
    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        changes = {"synchronized": True} if hasattr(layer, "synchronized") else {}
        return self.call_copy(layer, args, kwargs, lambda: copy_of(layer, **changes))


def join_cluster(mirrored: bool = False) -> Cluster:
    """All the machines in `TF_CONFIG` if that is set, all local GPUs if `mirrored`, and otherwise one device."""
    if workers := configured_workers():
        return _machines(workers)
    return Cluster(tf.distribute.MirroredStrategy() if mirrored else tf.distribute.get_strategy())


@functools.cache  # A process can join a cluster only once.
def _machines(workers: Workers) -> Cluster:
    try:
        return Cluster(tf.distribute.MultiWorkerMirroredStrategy(), workers.own, len(workers.addresses))
    except (ValueError, TypeError) as error:
        raise InputError(f"TensorFlow cannot use the cluster in TF_CONFIG: {error}") from error
    except RuntimeError as error:
        raise InputError(f"With TF_CONFIG set, call `train` before anything else uses TensorFlow: {error}") from error
