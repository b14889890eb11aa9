"""The loss of one batch, as a sum of terms. A new term is a `LossTerm` and an entry in `LOSS_TERMS`."""

from abc import ABC, abstractmethod
from typing import ClassVar

import keras
from keras import layers, ops

from keras_condnets import models
from keras_condnets.errors import InputError
from keras_condnets.layers import GradientReversal
from keras_condnets.models.adapt import head
from keras_condnets.tasks import losses, task_of
from keras_condnets.tasks.task import NO_TARGET
from keras_condnets.training.batches import VIEWS, Batch
from keras_condnets.training.metadata_trainer import metadata_loss
from keras_condnets.training.plan import Plan
from keras_condnets.types import Tensor

type Outputs = dict[str, Tensor]
"""The model's `probabilities` and the tensors that terms ask for, for the views of a batch one after another."""


class LossTerm(ABC):
    """One term of the loss.

    Attributes:
        weight: Its factor in the sum.
        tensors: What it needs of the model, by name, besides the probabilities.
        layers: Its own, which are trained with the model and not saved.
    """

    name: ClassVar[str]

    def __init__(self, model: keras.Model, plan: Plan) -> None:
        self.settings, self.weight = plan.recipe.training, 1.0
        self.tensors: dict[str, Tensor] = {}
        self.layers: list[keras.Layer] = []

    @staticmethod
    @abstractmethod
    def is_wanted(plan: Plan) -> bool: ...

    @abstractmethod
    def __call__(self, batch: Batch, outputs: Outputs, progress: Tensor) -> Tensor:
        """`progress` is the share of the run that is done."""


class TaskLoss(LossTerm):
    name = "task"

    def __init__(self, model: keras.Model, plan: Plan) -> None:
        super().__init__(model, plan)
        self.task, train = task_of(model), plan.splits.train
        targets = map(train.target, range(len(train)))
        self.class_weights = self.task.class_weights(targets, self.settings.balance_classes or 0)

    @staticmethod
    def is_wanted(plan: Plan) -> bool:
        return True

    def __call__(self, batch: Batch, outputs: Outputs, progress: Tensor) -> Tensor:
        # Unlabelled rows are not sliced off: Keras would lose the logits, and with them the gradient of a sure mistake.
        known = batch["targets"]
        targets = [
            ops.full_like(known, NO_TARGET) if view == "unlabelled" else known for view in VIEWS if view in batch
        ]
        return self.task.loss(str(self.settings.loss), _joined(targets), outputs["probabilities"], self.class_weights)


class MetadataLoss(LossTerm):
    name = "metadata"

    def __init__(self, model: keras.Model, plan: Plan) -> None:
        super().__init__(model, plan)
        self.weight, self.auxiliary = self.settings.alpha, models.auxiliary_network(model)
        self.auxiliary.trainable = not plan.recipe.model.freeze
        self.tensors["metadata"] = self.auxiliary.output[1]

    @staticmethod
    def is_wanted(plan: Plan) -> bool:
        return bool(plan.recipe.model.conditional)

    def __call__(self, batch: Batch, outputs: Outputs, progress: Tensor) -> Tensor:
        return metadata_loss(self.auxiliary, batch["metadata"], _view(batch, "images", outputs["metadata"]))


class ConsistencyLoss(TaskLoss):
    """The disagreement between two appearance augmentations of the same images."""

    name = "consistency"

    def __init__(self, model: keras.Model, plan: Plan) -> None:
        super().__init__(model, plan)
        self.weight = self.settings.consistency

    @staticmethod
    def is_wanted(plan: Plan) -> bool:
        return bool(plan.recipe.training.consistency)

    def __call__(self, batch: Batch, outputs: Outputs, progress: Tensor) -> Tensor:
        first, second = (_view(batch, view, outputs["probabilities"]) for view in VIEWS[:2])
        return self.task.disagreement(first, second, self.class_weights)


class AdversarialLoss(LossTerm):
    """A discriminator's loss in telling source from target features. Its gradient teaches the model to prevent that."""

    name = "adversary"

    def __init__(self, model: keras.Model, plan: Plan) -> None:
        super().__init__(model, plan)
        if head(model) not in model.layers:
            raise InputError("data.unlabelled needs the features that enter the head, which is in a nested model.")
        self.tensors["features"] = features = head(model).input
        self.discriminator = keras.Sequential(
            [keras.Input(features.shape[-1:]), layers.Dense(100, "relu"), layers.Dense(1)]
        )
        self.reversal, self.layers = GradientReversal(), [self.discriminator]

    @staticmethod
    def is_wanted(plan: Plan) -> bool:
        return plan.unlabelled is not None

    def __call__(self, batch: Batch, outputs: Outputs, progress: Tensor) -> Tensor:
        both = ops.concatenate([_view(batch, view, outputs["features"]) for view in ("images", "unlabelled")])
        features = ops.cast(ops.reshape(both, (-1, both.shape[-1])), "float32")
        # Otherwise the model defeats the discriminator by making its features ever larger, and not more alike.
        features *= ops.rsqrt(ops.mean(features**2, axis=-1, keepdims=True) + 1e-4)
        # Ganin's schedule: early features are noise, and so is the discriminator's gradient.
        strength = self.settings.adversarial * ops.tanh(5 * progress)
        as_source, as_target = ops.split(self.discriminator(self.reversal(features, strength=strength)), 2)
        errors = ops.cast(ops.softplus(as_source) + ops.softplus(-as_target), "float32") / 2
        return losses.weighted_mean(errors, ops.ones_like(errors))


LOSS_TERMS: tuple[type[LossTerm], ...] = (TaskLoss, MetadataLoss, ConsistencyLoss, AdversarialLoss)


class Objective:
    """The terms that a plan asks for. `"loss"` is their weighted sum."""

    def __init__(self, model: keras.Model, plan: Plan) -> None:
        self.terms = [term(model, plan) for term in LOSS_TERMS if term.is_wanted(plan)]
        tensors = {name: tensor for term in self.terms for name, tensor in term.tensors.items()}
        tensors["probabilities"] = model.outputs[0]
        split = models.split_frozen(model, tensors) if plan.reuse > 1 else None
        self.network = split[1] if split else keras.Model(model.inputs[0], tensors)
        self.parts = [*(layer for term in self.terms for layer in term.layers), self.network]

    def __call__(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        # One pass for all: apart, each would be normalised by its own batch statistics, which hides how they differ.
        inputs = _joined([batch[view] for view in VIEWS if view in batch])
        if features := [batch[key] for view in VIEWS if (key := f"{view}_features") in batch]:
            inputs = [inputs, ops.cast(_joined(features), self.network.inputs[1].dtype)]
        outputs = self.network(inputs, training=True)
        values = {term.name: term(batch, outputs, progress) for term in self.terms}
        return {"loss": sum(term.weight * values[term.name] for term in self.terms), **values}


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else ops.concatenate(tensors)


def _view(batch: Batch, view: str, output: Tensor) -> Tensor:
    """The rows of `output` that belong to one view."""
    size, position = batch["images"].shape[0], [name for name in VIEWS if name in batch].index(view)
    return output[position * size : (position + 1) * size]
