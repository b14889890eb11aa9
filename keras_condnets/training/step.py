"""The training step: the same one on one device and on many machines, where Keras's own `fit` does not run."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from keras_condnets.errors import InputError
from keras_condnets.models.graph import all_layers, with_policy
from keras_condnets.models.pretrained import pretrained_layers
from keras_condnets.runtime import has_bfloat16
from keras_condnets.training.batches import Batch
from keras_condnets.training.distribute import Cluster
from keras_condnets.training.objective import Objective
from keras_condnets.training.plan import Plan
from keras_condnets.training.recipe import Training
from keras_condnets.types import Tensor

WARM_UP = 0.05
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: min(done / WARM_UP, (1 + math.cos(math.pi * done)) / 2),
    "exponential": lambda done: 0.01 ** max(0, 2 * done - 1),
    "step": lambda done: 1 if done < 0.8 else 0.1,
    "constant": lambda done: 1,
}
"""The learning rate's factor, by the share of the run that is done."""


class _Group(NamedTuple):
    """Variables that learn at one share of the learning rate. A Keras optimizer has one rate for all of its own."""

    share: float
    variables: list[keras.Variable]
    optimizer: keras.Optimizer


def _optimizer(settings: Training, variables: list[keras.Variable]) -> keras.Optimizer:
    if settings.optimizer == "sgd":
        optimizer = keras.optimizers.SGD(momentum=0.9, weight_decay=settings.weight_decay or None)
    else:
        optimizer = keras.optimizers.AdamW(weight_decay=settings.weight_decay)
    optimizer.exclude_from_weight_decay([variable for variable in variables if variable.ndim < 2])
    optimizer.build(variables)
    return optimizer


@contextmanager
def _moving_statistics(model: keras.Model) -> Iterator[None]:
    """Within this, batch normalisation works as at inference. Keras ties that to whether the layer is trainable."""
    layers = [layer for layer in all_layers(model) if layer.trainable and hasattr(layer, "moving_mean")]
    for layer in layers:
        layer.trainable = False
    try:
        yield
    finally:
        for layer in layers:
            layer.trainable = True


class Loss(Protocol):
    """The terms of a batch's loss, with their sum as `"loss"`. `parts` are the layers and models that learn."""

    parts: list[Any]

    def __call__(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]: ...


class Descent:
    """`steps` steps down any loss, with the optimizer, schedule and precision of `settings`."""

    def __init__(
        self,
        model: keras.Model,
        loss: Callable[[keras.Model], Loss],
        settings: Training,
        steps: int,
        cluster: Cluster,
        backbone_share: float = 1,
    ) -> None:
        if settings.precision == "bfloat16" and has_bfloat16():
            model = with_policy(model, "mixed_bfloat16")
        self.settings, self.steps, self.cluster, self.model = settings, steps, cluster, cluster.mirror(model)
        with cluster.strategy.scope():
            self.objective = loss(self.model)
            top, decay = settings.pretrained_rate * backbone_share, settings.layer_decay or 1
            shares = {
                id(variable): top * decay ** backbone.blocks_above(layer.name)
                for layer, backbone in pretrained_layers(self.model)
                for variable in layer.weights
            }
            by_share: dict[float, list[keras.Variable]] = defaultdict(list)
            for variable in (variable for part in self.objective.parts for variable in part.trainable_weights):
                by_share[shares.get(id(variable), 1)].append(variable)
            self.groups = [_Group(share, group, _optimizer(settings, group)) for share, group in by_share.items()]
        # XLA's convolutions are slower than oneDNN's on a CPU, and it cannot compile across replicas.
        xla = bool(tf.config.list_physical_devices("GPU")) if settings.xla is None else settings.xla
        self._run = tf.function(self._everywhere, jit_compile=xla and cluster.replicas == 1, autograph=False)

    @property
    def variables(self) -> list[keras.Variable]:
        """Everything that changes from step to step."""
        holders = (*self.objective.parts, *(group.optimizer for group in self.groups))
        return [variable for holder in holders for variable in holder.variables]

    def __call__(self, batch: Batch, step: int) -> dict[str, float]:
        """Learn from this process's share of one batch, and return the terms of its loss."""
        settings, done = self.settings, (step + 0.5) / self.steps
        rate = (settings.learning_rate or 0) * SCHEDULES[settings.schedule](done)
        terms = self._run(batch, tf.constant([rate, done], "float32"), done > 1 - (settings.freeze_statistics or 0))
        return {name: float(term) for name, term in terms.items()}

    def _everywhere(self, batch: Batch, rate_and_progress: Tensor, frozen: bool) -> dict[str, Tensor]:
        rate, progress = tf.unstack(rate_and_progress)
        for group in self.groups:
            group.optimizer.learning_rate = rate * group.share
        strategy = self.cluster.strategy
        with _moving_statistics(self.model) if frozen else nullcontext():
            terms = strategy.run(self._on_replica, args=(batch, progress))
        return dict(strategy.experimental_local_results(terms)[0])

    def _on_replica(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        replicas = self.cluster.replicas
        if (devices := replicas // self.cluster.workers) > 1:
            device = tf.distribute.get_replica_context().replica_id_in_sync_group % devices
            batch = {key: tf.reshape(x, (devices, -1, *x.shape[1:]))[device] for key, x in batch.items()}
        with tf.GradientTape() as tape:
            terms = self.objective(batch, progress)
            # Every replica computes the whole batch's loss, and the optimizer adds up their gradients.
            share = terms["loss"] / replicas
        gradients = tape.gradient(share, [group.variables for group in self.groups], unconnected_gradients="zero")
        for group, its_gradients in zip(self.groups, gradients, strict=True):
            group.optimizer.apply(its_gradients, group.variables)
        return terms


class Step(Descent):
    """The step of a plan."""

    def __init__(self, model: keras.Model, plan: Plan, cluster: Cluster, backbone_share: float = 1) -> None:
        if plan.batch_size % cluster.replicas:
            raise InputError(f"training.batch_size, {plan.batch_size}, must divide among {cluster.replicas} devices.")
        super().__init__(
            model, lambda copy: Objective(copy, plan), plan.recipe.training, plan.steps, cluster, backbone_share
        )
