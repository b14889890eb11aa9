"""The loss of one batch."""

import keras
import numpy as np
from keras import layers, ops

from keras_condnets import models
from keras_condnets.errors import InputError
from keras_condnets.layers import GradientReversal
from keras_condnets.models.adapt import head
from keras_condnets.tasks import losses, task_of
from keras_condnets.training.batches import Batch
from keras_condnets.training.metadata_trainer import metadata_loss
from keras_condnets.training.plan import Plan
from keras_condnets.types import Tensor


class Objective:
    """The task's loss, and each further term that the recipe asks for. `"loss"` is their weighted sum."""

    def __init__(self, model: keras.Model, plan: Plan) -> None:
        self.settings, self.task = plan.recipe.training, task_of(model)
        self.class_weights = np.ones(self.task.classes, np.float32)
        if self.settings.balance_classes:
            train = plan.splits.train
            counts = self.task.class_counts(train.target(i) for i in range(len(train)))
            self.class_weights = np.maximum(counts, 1).astype(np.float32) ** -self.settings.balance_classes

        outputs, self.parts = {"probabilities": model.outputs[0]}, []
        if plan.recipe.model.conditional:
            self.auxiliary = models.auxiliary_network(model)
            self.auxiliary.trainable = not plan.recipe.model.freeze
            outputs["metadata"] = self.auxiliary.output[1]
        if plan.unlabelled is not None:
            if head(model) not in model.layers:
                raise InputError("data.unlabelled needs the features that enter the head, which is in a nested model.")
            outputs["features"] = head(model).input
            self.adversary = _Adversary(outputs["features"].shape[-1])
            self.parts.append(self.adversary)
        self.network = keras.Model(model.inputs[0], outputs)
        self.parts.append(self.network)

    def __call__(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        """`progress` is the share of the run that is done."""
        views = [view for view in ("images", "restyled") if view in batch]
        # One pass for all: apart, each would be normalised by its own batch statistics, which hides how they differ.
        everything = _joined([batch[view] for view in (*views, "unlabelled") if view in batch])
        outputs, size = self.network(everything, training=True), batch["images"].shape[0]
        labelled = slice(size * len(views))

        probabilities = outputs["probabilities"]
        if "unlabelled" in batch:
            probabilities = _rows_with_logits(probabilities, labelled)
        targets = _joined([batch["targets"]] * len(views))
        terms = {"task": self.task.loss(str(self.settings.loss), targets, probabilities, self.class_weights)}
        if "metadata" in outputs:
            terms["metadata"] = metadata_loss(self.auxiliary, batch["metadata"], outputs["metadata"][:size])
        if "restyled" in batch:
            terms["consistency"] = losses.disagreement(*ops.split(probabilities, 2))
        if "unlabelled" in batch:
            # Ganin's schedule: early features are noise, and the adversary's advice about them is too.
            strength = self.settings.adversarial * ops.tanh(5 * progress)
            terms["adversary"] = self.adversary(outputs["features"][:size], outputs["features"][-size:], strength)
        weights = {"metadata": self.settings.alpha, "consistency": self.settings.consistency}
        return {"loss": sum(weights.get(name, 1) * term for name, term in terms.items()), **terms}


class _Adversary(keras.Layer):
    """The loss of telling source features from target features, whose gradient teaches the model to prevent it."""

    def __init__(self, channels: int) -> None:
        super().__init__(name="adversary")  # The class's own name is no valid scope in a graph.
        self.reversal = GradientReversal()
        self.judge = keras.Sequential([keras.Input((channels,)), layers.Dense(100, "relu"), layers.Dense(1)])
        self.built = True

    def call(self, source: Tensor, target: Tensor, strength: Tensor) -> Tensor:
        features = ops.cast(ops.reshape(ops.concatenate([source, target]), (-1, source.shape[-1])), "float32")
        # Otherwise the model defeats the judge by making its features ever larger, and not more alike.
        features *= ops.rsqrt(ops.mean(features**2, axis=-1, keepdims=True) + 1e-4)
        as_source, as_target = ops.split(self.judge(self.reversal(features, strength=strength)), 2)
        errors = ops.cast(ops.softplus(as_source) + ops.softplus(-as_target), "float32") / 2
        return losses.weighted_mean(errors, ops.ones_like(errors))


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else ops.concatenate(tensors)


def _rows_with_logits(probabilities: Tensor, rows: slice) -> Tensor:
    """A slice that stays an activation of logits, so that a confidently wrong answer still gets a gradient."""
    logits = getattr(probabilities, "_keras_logits", None)
    if logits is None:
        return probabilities[rows]
    return (keras.activations.sigmoid if logits.shape[-1] == 1 else keras.activations.softmax)(logits[rows])
