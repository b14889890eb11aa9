"""Metrics from counts, so that a score can be pooled or resampled without keeping any pixels."""

import numpy as np

from keras_condnets.types import Array

CALIBRATION_BINS = 15
IN_UNITS = ("mae", "rmse")
"""The scores that have the unit of the labels. All others are fractions."""


def shown(score: float, metric: str) -> str:
    """In percent, unless it is one of `IN_UNITS`."""
    return f"{score:.4g}" if metric in IN_UNITS else f"{100 * score:.1f}"


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def mean_of_defined(values: list[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return ratio(sum(defined), len(defined))


def auc(negatives: Array, positives: Array) -> float | None:
    """Area under the ROC curve, from the number of each at every score in rising order. A tie counts half."""
    below = np.cumsum(negatives, dtype=float) - negatives / 2
    return ratio(below @ positives, float(negatives.sum()) * float(positives.sum()))


def confidence_bins(confidence: Array) -> Array:
    return np.asarray(np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1), np.intp)


def reliability(probabilities: Array, truth: Array) -> Array:
    """For `(n, classes)` probabilities, `(3, bins)`: count, summed confidence and number correct, by confidence."""
    confidence = probabilities.max(axis=-1)
    bins = confidence_bins(confidence)
    weights = (None, confidence, probabilities.argmax(axis=-1) == truth)
    return np.stack([np.bincount(bins, weight, CALIBRATION_BINS) for weight in weights])


def calibration_error(table: Array) -> float | None:
    """Expected calibration error of a `reliability` table: how far confidence is from accuracy."""
    count, confidence, correct = table
    return ratio(np.abs(confidence - correct).sum(), count.sum())


def best_of(thresholds: Array, scores: Array) -> float:
    """The threshold in 0.05..0.95 with the best score. Of equals, the one nearest a half."""
    distance = np.abs(thresholds - 0.5)
    order = [i for i in np.argsort(distance) if distance[i] < 0.451]
    return round(float(thresholds[max(order, key=lambda i: scores[i])]), 4)
