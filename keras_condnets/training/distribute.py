"""Training on several devices or machines, through tf.distribute."""

import functools
import json
import os
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_condnets.errors import InputError
from keras_condnets.models.graph import Rewriter, copy_of


@dataclass(frozen=True)
class Cluster:
    strategy: tf.distribute.Strategy
    is_chief: bool = True
    """Whether this process is the one that writes the run."""

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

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
    if os.environ.get("TF_CONFIG"):
        return _machines()
    return Cluster(tf.distribute.MirroredStrategy() if mirrored else tf.distribute.get_strategy())


@functools.cache  # A process can join a cluster only once.
def _machines() -> Cluster:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        chief = ("chief" if "chief" in config["cluster"] else "worker", 0)
        is_chief = (config["task"]["type"], config["task"]["index"]) == chief
        return Cluster(tf.distribute.MultiWorkerMirroredStrategy(), is_chief)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"TF_CONFIG must be JSON with a cluster and a task in it: {error!r}") from error
    except RuntimeError as error:
        raise InputError(f"With TF_CONFIG set, call `train` before anything else uses TensorFlow: {error}") from error
