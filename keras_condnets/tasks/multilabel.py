"""Any number of classes for each image."""

from collections.abc import Iterable, Sequence

import numpy as np
from keras import ops

from keras_condnets.errors import InputError
from keras_condnets.layers.described import numbered
from keras_condnets.models.adapt import Head
from keras_condnets.tasks import losses, metrics
from keras_condnets.tasks.task import NO_TARGET, Tally
from keras_condnets.tasks.values import Values
from keras_condnets.types import Array, Tensor

FLAGS = ("<no>", "<yes>")
"""A cell that was made from a row of 0 and 1 has one of these for each class."""
THRESHOLDS = np.arange(1, 20) / 20


class MultiLabel(Values):
    """A sigmoid for each class, with one threshold for all. Scores are means over the classes that define them."""

    name = "multilabel"
    head = Head("sigmoid", 1)
    starts_from = ("classification", "regression")
    losses = ("cross_entropy",)
    rankings = ("auc", "average_precision", "f_score", "accuracy")

    @property
    def metric(self) -> str:
        return "auc"

    @classmethod
    def split(cls, text: str) -> list[str]:
        """Also at commas, and from a list as Python prints it."""
        inner = text[1:-1] if text[:1] + text[-1:] == "[]" else text
        return [part.strip("'\"") for part in super().split(inner.replace(",", ";"))]

    @classmethod
    def names_in(cls, cells: Sequence[list[str]]) -> tuple[str, ...]:
        names = {name for cell in cells for name in cell}
        if max(map(len, cells)) == 1 and (spaced := sorted(name for name in names if " " in name)):
            raise InputError(f"No image has two labels. If {spaced[0]!r} is several, put `;` between them.")
        return numbered(len(cells[0])) if names and names <= set(FLAGS) else tuple(names)

    @classmethod
    def parse(cls, cell: list[str], indices: Sequence[int | None], count: int) -> Array:
        if cell and set(cell) <= set(FLAGS):
            if len(cell) != count:
                raise ValueError(f"expected a 0 or a 1 for each of {count} classes")
            return np.array(list(map(FLAGS.index, cell)), float)
        if None in indices:
            raise ValueError(f"{cell[indices.index(None)]!r} is none of the classes")
        return np.isin(np.arange(count), np.array(indices, int)).astype(float)

    @classmethod
    def cell_of(cls, row: Array) -> list[str]:
        if not np.isin(row, (0, 1)).all():
            raise InputError(f"Expected a 0 or a 1 for each class. Received: {row[:10].tolist()}")
        return [FLAGS[int(flag)] for flag in row]

    def in_words(self, values: Array) -> str:
        return ";".join(self.description.class_names[i] for i in np.flatnonzero(values))

    def columns(self, probabilities: Array) -> list[tuple[str, str]]:
        return [("label", self.label(probabilities)[0]), *super().columns(probabilities)]

    def check(self, output: Array, model: str = "The model") -> None:
        if output.min() < 0 or output.max() > 1:
            raise InputError(f"{model} does not give probabilities. Expected a sigmoid for each class.")

    def class_weights(self, targets: Iterable[Array], balance: float) -> Array:
        """The factor of each class's positive examples."""
        truth = np.array(list(targets))
        return np.asarray((((1 - truth).sum(axis=0) + 1) / (truth.sum(axis=0) + 1)) ** balance, np.float32)

    def loss(self, name: str, targets: Tensor, probabilities: Tensor, class_weights: Tensor) -> Tensor:
        known = ops.cast(targets != NO_TARGET, "float32")
        weights = known * ops.where(targets == 1, class_weights, 1.0)
        return losses.weighted_mean(ops.binary_crossentropy(targets * known, probabilities), weights)

    def disagreement(self, first: Tensor, second: Tensor, class_weights: Tensor) -> Tensor:
        return losses.disagreement(first[..., None], second[..., None])

    def decide(self, probabilities: Tensor) -> Tensor:
        return probabilities >= self.description.threshold

    def errors(self, stats: Tally) -> Array:
        wrong = self.decide(stats["output"]) != stats["truth"]
        return np.asarray((np.abs(stats["output"] - stats["truth"]) * wrong).sum(axis=1))

    def scores(self, stats: Tally) -> dict[str, float | None]:
        truth, output = stats["truth"] == 1, stats["output"]
        aucs, precisions = zip(*map(_ranking, truth.T, output.T, strict=True), strict=True)
        return {
            "auc": metrics.mean_of_defined(list(aucs)),
            "average_precision": metrics.mean_of_defined(list(precisions)),
            "f_score": _f_score(truth, self.decide(output)),
            "accuracy": float((self.decide(output) == truth).all(axis=1).mean()),
        }

    def best_threshold(self, stats: Tally) -> float:
        scores = [_f_score(stats["truth"] == 1, stats["output"] >= threshold) or 0 for threshold in THRESHOLDS]
        return metrics.best_of(THRESHOLDS, np.array(scores))


def _f_score(truth: Array, found: Array) -> float | None:
    matched, total = (truth & found).sum(axis=0), truth.sum(axis=0) + found.sum(axis=0)
    return metrics.mean_of_defined(list(map(metrics.ratio, 2 * matched, total, strict=True)))


def _ranking(truth: Array, scores: Array) -> tuple[float | None, float | None]:
    """One class's AUC and average precision."""
    ranks = np.unique(scores, return_inverse=True)[1]
    negatives, positives = np.bincount(ranks, ~truth), np.bincount(ranks, truth)
    precisions = positives[::-1].cumsum() / (positives + negatives)[::-1].cumsum()
    return metrics.auc(negatives, positives), metrics.ratio(float(precisions @ positives[::-1]), positives.sum())
