"""One class for each pixel."""

import numpy as np
from keras import ops

from keras_condnets.tasks import losses, metrics
from keras_condnets.tasks.classification import choose_class
from keras_condnets.tasks.task import IGNORE, Tally, Task, at_size
from keras_condnets.tasks.volume_scores import volume_scores
from keras_condnets.types import Array, Size, Tensor

# AUC and the threshold come from a histogram of log-odds, which stays fine near 0 and 1, where most pixels lie.
LOG_ODDS, BINS = 16, 1024
THRESHOLDS = 1 / (1 + np.exp(LOG_ODDS - np.arange(BINS) * (2 * LOG_ODDS / BINS)))


class Segmentation(Task):
    """Of two classes the second is the foreground, and is the one scored. More are scored by their mean."""

    name = "segmentation"
    target = output = "mask"
    roles = ("mask",)
    dense = True
    losses = ("cross_entropy+dice", "cross_entropy+jaccard", "cross_entropy", "dice", "jaccard")
    rankings = ("dice", "iou", "accuracy")

    @property
    def metric(self) -> str:
        return "dice" if self.classes == 2 or self.description.slicing else "iou"

    def encode(self, target: Array, size: Size, working: Size) -> Array:
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(size, working, strict=True)
        )
        return target.take(rows, axis=0).take(columns, axis=1)[..., None]

    def loss(self, name: str, targets: Tensor, probabilities: Tensor, class_weights: Tensor) -> Tensor:
        truth = ops.cast(targets == ops.arange(self.classes, dtype="float32"), "float32")
        return losses.named(name, truth, probabilities, class_weights)

    def decide(self, probabilities: Tensor) -> Tensor:
        return choose_class(probabilities, self.description.threshold)

    def decode(self, probabilities: Array, size: Size) -> Array:
        return np.asarray(self.decide(at_size(probabilities, size)), np.uint8)

    def example_stats(self, probabilities: Array, target: Array, size: Size) -> Tally:
        counted = np.flatnonzero(target != IGNORE)
        probabilities = at_size(probabilities, size).reshape(-1, self.classes).take(counted, axis=0)
        truth = target.take(counted).astype(np.intp)
        pairs = np.bincount(truth * self.classes + self.decide(probabilities), minlength=self.classes**2)
        stats = {"confusion": pairs.reshape(self.classes, -1), "reliability": metrics.reliability(probabilities, truth)}
        if self.classes == 2:
            logs = np.log(np.maximum(probabilities, 1e-30))
            bins = np.clip((logs[:, 1] - logs[:, 0] + LOG_ODDS) * (BINS / 2 / LOG_ODDS), 0, BINS - 1).astype(np.intp)
            stats["histogram"] = np.bincount(truth * BINS + bins, minlength=2 * BINS).reshape(2, BINS)
        return stats

    def scores(self, stats: Tally) -> dict[str, float | None]:
        confusion = stats["confusion"].sum(axis=0)
        scored = slice(1 if self.classes == 2 else 0, None)
        common, true, found = (x[scored] for x in (confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)))

        def mean(parts: Array, wholes: Array) -> float | None:
            return metrics.mean_of_defined(list(map(metrics.ratio, parts, wholes, strict=True)))

        return {
            "dice": mean(2 * common, true + found),
            "iou": mean(common, true + found - common),
            "precision": mean(common, found),
            "recall": mean(common, true),
            "accuracy": metrics.ratio(confusion.trace(), confusion.sum()),
            **({"auc": metrics.auc(*stats["histogram"].sum(axis=0))} if self.classes == 2 else {}),
            "calibration_error": metrics.calibration_error(stats["reliability"].sum(axis=0)),
            **volume_scores(stats),
        }

    def best_threshold(self, stats: Tally) -> float:
        if self.classes != 2 or not stats["confusion"][:, 1].any():
            return self.description.threshold
        false, true = np.cumsum(stats["histogram"].sum(axis=0)[:, ::-1], axis=1)[:, ::-1]
        return metrics.best_of(THRESHOLDS, 2 * true / (true + false + true[0]))

    def recalls(self, stats: Tally) -> tuple[Array, Array]:
        return THRESHOLDS, np.cumsum(stats["histogram"].sum(axis=0)[1, ::-1])[::-1]
