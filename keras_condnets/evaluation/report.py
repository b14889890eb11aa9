"""The report: what `evaluate` returns, and writes as `report.json`."""

from typing import Any

import numpy as np
from typing_extensions import TypedDict

from keras_condnets.evaluation.bootstrap import Interval
from keras_condnets.tasks.metrics import ratio
from keras_condnets.tasks.task import Array
from keras_condnets.zoo.cards import Scores

FORMAT = 1


class Summary(TypedDict):
    """The scores of some rows, as fractions."""

    examples: int
    units: int
    """How many groups, or else images, the intervals were drawn from."""
    scores: Scores
    intervals: dict[str, Interval]


class DomainSummary(Summary):
    seen: bool | None
    """Whether the model was trained on a domain of this name. `None` if that is not known."""
    gap: float | None


class Gap(TypedDict):
    """The card's validation score, minus the score of all rows from unseen domains. The first is taken as exact."""

    value: float
    interval: Interval
    validation: float
    unseen: float


class ClassSummary(TypedDict):
    count: int
    precision: float | None
    recall: float | None
    mistaken_for: str | None


class CalibrationBin(TypedDict):
    count: int
    confidence: float
    accuracy: float


class Example(TypedDict):
    name: str
    domain: str
    verdict: str


class ModelRecord(TypedDict):
    name: str
    sha256: str | None
    threshold: float
    validation: Scores | None


class DataRecord(TypedDict):
    name: str
    fingerprint: str
    """Of the rows that were scored."""
    split: str
    rule: str
    options_from_recipe: dict[str, Any]


class BootstrapRecord(TypedDict):
    unit: str
    resamples: int
    level: float
    seed: int


class Report(TypedDict):
    format: int
    version: str
    task: str
    metric: str
    model: ModelRecord
    data: DataRecord
    warnings: list[str]
    pooled: Summary
    domains: dict[str, DomainSummary]
    """The worst first."""
    worst_domain: str | None
    gap: Gap | None
    classes: dict[str, ClassSummary]
    calibration: list[CalibrationBin]
    worst_examples: list[Example]
    bootstrap: BootstrapRecord


def class_summaries(confusion: Array | None, names: tuple[str, ...]) -> dict[str, ClassSummary]:
    """For each class that occurs or is predicted."""
    if confusion is None:
        return {}
    right, true, found = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    wrong = confusion - np.diag(right)
    return {
        names[k]: {
            "count": int(true[k]),
            "precision": ratio(right[k], found[k]),
            "recall": ratio(right[k], true[k]),
            "mistaken_for": names[wrong[k].argmax()] if wrong[k].any() else None,
        }
        for k in np.flatnonzero(true + found)
    }


def calibration_bins(reliability: Array | None) -> list[CalibrationBin]:
    rows = [] if reliability is None else reliability.T.tolist()
    return [{"count": int(n), "confidence": sure / n, "accuracy": right / n} for n, sure, right in rows if n]
