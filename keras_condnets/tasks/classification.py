"""One class for each image."""

from collections.abc import Callable

import numpy as np
from keras import ops

from keras_condnets.tasks import losses, metrics
from keras_condnets.tasks.task import Tally, Task
from keras_condnets.types import Array, Size, Tensor

FEWEST_FOR_THRESHOLD = 10
"""Validation examples of each class, with fewer of which a half is the safer threshold."""


def choose_class(probabilities: Tensor, threshold: float) -> Tensor:
    """The likeliest class or, of two, the second wherever it reaches `threshold`. NumPy in gives NumPy out."""
    xp = np if isinstance(probabilities, np.ndarray) else ops
    if probabilities.shape[-1] == 2:
        return xp.where(probabilities[..., 1] >= threshold, 1, 0)
    return xp.argmax(probabilities, axis=-1)


class Classification(Task):
    name = "classification"
    target = output = "label"
    roles = ("label",)
    dense = False
    losses = ("cross_entropy",)
    rankings = ("accuracy", "balanced_accuracy", "auc")

    @property
    def metric(self) -> str:
        return "auc" if self.classes == 2 else "accuracy"

    def encode(self, target: int, size: Size, working: Size) -> Array:
        return np.array(target, np.float32)

    def loss(self, name: str, targets: Tensor, probabilities: Tensor, class_weights: Tensor) -> Tensor:
        return losses.cross_entropy(ops.one_hot(ops.cast(targets, "int32"), self.classes), probabilities, class_weights)

    def decide(self, probabilities: Tensor) -> Tensor:
        return choose_class(probabilities, self.description.threshold)

    def decode(self, probabilities: Array, size: Size) -> Array:
        return np.asarray(self.decide(probabilities))

    def example_stats(self, probabilities: Array, target: int, size: Size) -> Tally:
        return {"truth": np.asarray(target), "probabilities": probabilities}

    def scores(self, stats: Tally) -> dict[str, float | None]:
        return self.weighted_scores(stats)(np.ones(len(stats["truth"])))

    def weighted_scores(self, stats: Tally, auc: bool = True) -> Callable[[Array], dict[str, float | None]]:
        """A function from each example's weight to the scores. The examples are sorted once, for all its calls."""
        truth, probabilities = stats["truth"], stats["probabilities"]
        correct = self.decide(probabilities) == truth
        confidence, likeliest = probabilities.max(axis=-1), probabilities.argmax(axis=-1) == truth
        bins = metrics.confidence_bins(confidence)
        ranked = [1] if self.classes == 2 else np.unique(truth).tolist()
        cells = [_auc_cells(probabilities[:, k], truth == k) for k in ranked if auc]

        def score(weights: Array) -> dict[str, float | None]:
            hits, counts = np.bincount(truth, weights * correct), np.bincount(truth, weights)
            recalls = hits[counts > 0] / counts[counts > 0]
            aucs = [metrics.auc(*np.bincount(cell, weights, 2 * n).reshape(2, n)) for cell, n in cells]
            reliability = np.stack([np.bincount(bins, weights * x) for x in (1, confidence, likeliest)])
            return {
                "accuracy": metrics.ratio(hits.sum(), counts.sum()),
                "balanced_accuracy": metrics.ratio(recalls.sum(), len(recalls)),
                "auc": metrics.mean_of_defined(aucs),
                "calibration_error": metrics.calibration_error(reliability),
            }

        return score

    def best_threshold(self, stats: Tally) -> float:
        """For the best balanced accuracy, if that beats the present threshold's by more than its standard error.

        Each example counts softly, or a few near the threshold would decide it.
        """
        positive = stats["truth"] == 1
        if self.classes != 2 or min(positive.sum(), (~positive).sum()) < FEWEST_FOR_THRESHOLD:
            return self.description.threshold
        log_odds = np.diff(np.log(np.maximum(stats["probabilities"], 1e-30)))[:, 0]
        width, thresholds = log_odds.std() * len(log_odds) ** -0.2 + 1e-6, np.arange(5, 96) / 100
        above = np.tanh((log_odds[:, None] - np.log(thresholds / (1 - thresholds))) / width)
        best = metrics.best_of(thresholds, above[positive].mean(axis=0) - above[~positive].mean(axis=0))
        present = self.description.threshold
        moved = np.subtract(*(stats["probabilities"][:, 1] >= [[best], [present]]), dtype=float)
        gain = moved[positive].mean() - moved[~positive].mean()
        error = np.sqrt(sum(part.var() / len(part) for part in (moved[positive], moved[~positive])))
        return best if gain > error else present

    def recalls(self, stats: Tally) -> tuple[Array, Array]:
        scores = np.sort(stats["probabilities"][stats["truth"] == 1, 1])
        return np.append(0, scores), np.append(len(scores), len(scores) - np.searchsorted(scores, scores))


def _auc_cells(scores: Array, positive: Array) -> tuple[Array, int]:
    """Each example's cell in a `(2, n)` table for `metrics.auc`. Scores between the same two positives share one."""
    steps = np.unique(scores[positive])
    columns = 2 * len(steps) + 1
    return steps.searchsorted(scores, "left") + steps.searchsorted(scores, "right") + columns * positive, columns
