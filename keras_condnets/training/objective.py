"""The loss of one batch."""

import keras
import numpy as np
from keras import ops

from keras_condnets.ops.types import Tensor
from keras_condnets.tasks import losses, task_of
from keras_condnets.training.batches import Batch
from keras_condnets.training.plan import Plan


class Objective:
    """The task's loss, and each further term that the recipe asks for. `"loss"` is their weighted sum."""

    def __init__(self, model: keras.Model, plan: Plan) -> None:
        self.settings, self.task = plan.recipe.training, task_of(model)
        self.class_weights = np.ones(self.task.classes, np.float32)
        if self.settings.balance_classes:
            train = plan.splits.train
            counts = self.task.class_counts(train.target(i) for i in range(len(train)))
            self.class_weights = np.maximum(counts, 1).astype(np.float32) ** -self.settings.balance_classes
        self.network = keras.Model(model.inputs[0], {"probabilities": model.outputs[0]})
        self.parts = [self.network]

    def __call__(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        """`progress` is the share of the run that is done."""
        views = [view for view in ("images", "restyled") if view in batch]
        # Apart, the views would each be normalised by their own batch statistics, which hides how they differ.
        outputs = self.network(_joined([batch[view] for view in views]), training=True)
        probabilities = outputs["probabilities"]
        targets = _joined([batch["targets"]] * len(views))
        terms = {"task": self.task.loss(str(self.settings.loss), targets, probabilities, self.class_weights)}
        weights = {"task": 1.0, "consistency": self.settings.consistency}
        if "restyled" in batch:
            terms["consistency"] = losses.disagreement(*ops.split(probabilities, 2))
        return {"loss": sum(weights[name] * term for name, term in terms.items()), **terms}


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else ops.concatenate(tensors)
