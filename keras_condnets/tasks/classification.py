"""One class for each image."""

import numpy as np
from keras import ops

from keras_condnets.tasks import losses, metrics
from keras_condnets.tasks.task import Tally, Task
from keras_condnets.types import Array, Size, Tensor


def choose_class(probabilities: Tensor, threshold: float) -> Tensor:
    """The likeliest class or, of two, the second wherever it reaches `threshold`. NumPy in gives NumPy out."""
    xp = np if isinstance(probabilities, np.ndarray) else ops
    if probabilities.shape[-1] == 2:
        return xp.where(probabilities[..., 1] >= threshold, 1, 0)
    return xp.argmax(probabilities, axis=-1)


class Classification(Task):
    name = "classification"
    target = output = "label"
    dense = False
    losses = ("cross_entropy",)
    rankings = ("accuracy", "balanced_accuracy", "auc")

    @property
    def metric(self) -> str:
        return "auc" if self.classes == 2 else "accuracy"

    def working_size(self, size: Size, pixel_size: float | None = None) -> Size:
        side = self.description.input_size
        return (side, side) if side else size

    def encode(self, target: int, size: Size, working: Size) -> Array:
        return np.array(target, np.float32)

    def loss(self, name: str, targets: Tensor, probabilities: Tensor, class_weights: Tensor) -> Tensor:
        return losses.cross_entropy(ops.one_hot(ops.cast(targets, "int32"), self.classes), probabilities, class_weights)

    def decide(self, probabilities: Tensor) -> Tensor:
        return choose_class(probabilities, self.description.threshold)

    def decode(self, probabilities: Array, size: Size) -> Array:
        return np.asarray(self.decide(probabilities))

    def tally(self, probabilities: Array, target: int, size: Size) -> Tally:
        return {"truth": np.asarray(target), "probabilities": probabilities}

    def scores(self, tallies: Tally) -> dict[str, float | None]:
        truth, probabilities = tallies["truth"], tallies["probabilities"]
        correct = self.decide(probabilities) == truth
        hits, counts = np.bincount(truth, correct), np.bincount(truth)
        ranked = [1] if self.classes == 2 else np.flatnonzero(counts)
        return {
            "accuracy": metrics.ratio(correct.sum(), len(truth)),
            "balanced_accuracy": metrics.mean_of_defined(list(map(metrics.ratio, hits, counts))),
            "auc": metrics.mean_of_defined([_one_against_rest(probabilities[:, k], truth == k) for k in ranked]),
            "calibration_error": metrics.calibration_error(metrics.reliability(probabilities, truth)),
        }


def _one_against_rest(scores: Array, positive: Array) -> float | None:
    _, ranks = np.unique(scores, return_inverse=True)
    return metrics.auc(np.bincount(ranks, ~positive), np.bincount(ranks, positive))
