"""The training step: the same one on one device and on many machines, where Keras's own `fit` does not run."""

import math
from collections.abc import Callable

import keras
import tensorflow as tf

from keras_condnets.errors import InputError
from keras_condnets.models.precision import with_policy
from keras_condnets.ops.types import Tensor
from keras_condnets.training.batches import Batch
from keras_condnets.training.cluster import Cluster
from keras_condnets.training.objective import Objective
from keras_condnets.training.plan import Plan

WARM_UP = 0.05
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: min(done / WARM_UP, (1 + math.cos(math.pi * done)) / 2),
    "exponential": lambda done: 0.01 ** max(0, 2 * done - 1),
    "step": lambda done: 1 if done < 0.8 else 0.1,
    "constant": lambda done: 1,
}
"""The learning rate's factor, by the share of the run that is done."""


class Step:
    def __init__(self, model: keras.Model, plan: Plan, cluster: Cluster) -> None:
        if plan.batch_size % cluster.replicas:
            raise InputError(f"training.batch_size, {plan.batch_size}, must divide among {cluster.replicas} devices.")
        settings = plan.recipe.training
        if settings.precision == "bfloat16":
            model = with_policy(model, "mixed_bfloat16")
        self.plan, self.cluster, self.model = plan, cluster, cluster.mirror(model)
        with cluster.strategy.scope():
            self.objective = Objective(self.model, plan)
            self.trained = [variable for part in self.objective.parts for variable in part.trainable_weights]
            if settings.optimizer == "sgd":
                self.optimizer = keras.optimizers.SGD(momentum=0.9, weight_decay=settings.weight_decay or None)
            else:
                self.optimizer = keras.optimizers.AdamW(weight_decay=settings.weight_decay)
            self.optimizer.exclude_from_weight_decay([variable for variable in self.trained if variable.ndim < 2])
            self.optimizer.build(self.trained)
        # XLA's convolutions are slower than oneDNN's on a CPU, and it cannot compile across replicas.
        xla = bool(tf.config.list_physical_devices("GPU")) if settings.xla is None else settings.xla
        self._run = tf.function(self._everywhere, jit_compile=xla and cluster.replicas == 1, autograph=False)

    @property
    def variables(self) -> list[keras.Variable]:
        """Everything that changes from step to step."""
        return [*(variable for part in self.objective.parts for variable in part.variables), *self.optimizer.variables]

    def __call__(self, batch: Batch, step: int) -> dict[str, float]:
        """Learn from one batch, and return the terms of its loss."""
        settings, done = self.plan.recipe.training, (step + 0.5) / self.plan.steps
        rate = (settings.learning_rate or 0) * SCHEDULES[settings.schedule](done)
        terms = self._run(batch, tf.constant([rate, done], "float32"))
        return {name: float(term) for name, term in terms.items()}

    def _everywhere(self, batch: Batch, rate_and_progress: Tensor) -> dict[str, Tensor]:
        rate, progress = tf.unstack(rate_and_progress)
        self.optimizer.learning_rate = rate
        strategy = self.cluster.strategy
        return dict(strategy.experimental_local_results(strategy.run(self._on_replica, args=(batch, progress)))[0])

    def _on_replica(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        replicas = self.cluster.replicas
        if replicas > 1:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            batch = {key: tf.reshape(x, (replicas, -1, *x.shape[1:]))[replica] for key, x in batch.items()}
        with tf.GradientTape() as tape:
            terms = self.objective(batch, progress)
            # Every replica computes the whole batch's loss, and the optimizer adds up their gradients.
            share = terms["loss"] / replicas
        gradients = tape.gradient(share, self.trained, unconnected_gradients="zero")
        self.optimizer.apply(gradients, self.trained)
        return terms
