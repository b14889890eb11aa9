"""The report that `evaluate` returns and writes, and the sentences that explain it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from keras_condnets.evaluation.scoring import FEWEST_UNITS, Interval
from keras_condnets.inference.novelty import UNFAMILIAR
from keras_condnets.tasks.metrics import ratio, shown
from keras_condnets.types import Array
from keras_condnets.zoo.cards import Scores

_NAMES = {"auc": "AUC", "iou": "IoU", "dice": "Dice", "f_score": "F-score"}
_NAMES |= {"aji": "AJI", "r2": "R²", "mae": "Mean absolute error", "rmse": "RMS error"}
FORMAT = 2
USES = {
    "trained": "that the model was trained on",
    "validated": "that the model was validated on",
    "same_group": "from the same group as a training image",
    "adapted": "that the model was adapted to",
}
ENOUGH_UNITS = 20
_UNNAMED = "The data names none, so it is one domain, under its own name. --column domain=NAME chooses a column."


def words(metric: str) -> str:
    return _NAMES.get(metric, metric.replace("_", " ").capitalize())


def percent(fraction: float | None, metric: str = "") -> str:
    return "\N{EN DASH}" if fraction is None else shown(fraction, metric)


def points(difference: float | None) -> str:
    """A difference of two scores, with its sign."""
    return percent(None) if difference is None else f"{100 * difference:+z.1f}".replace("-", "\N{MINUS SIGN}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def span(interval: Sequence[float] | None, number: Callable[[float], str] = percent) -> str:
    return " to ".join(map(number, interval or ()))


def listed_uses(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{counted(count, 'image')} {USES[use]}" for use, count in counts.items() if count)


class NoveltySummary(TypedDict):
    median: float
    unfamiliar: float
    """The share of the examples that seem to be of another kind than the training data."""


class Summary(TypedDict):
    """The scores of some rows, as fractions."""

    examples: int
    units: int
    """How many groups, or else images, the intervals were drawn from."""
    scores: Scores
    intervals: dict[str, Interval]
    novelty: NoveltySummary | None
    """`None` if the model does not know its training data."""


class DomainSummary(Summary):
    seen: bool | None
    """Whether the model has seen images of this domain, or a domain of this name. `None` if that is not known."""
    gap: float | None


class Gap(TypedDict):
    """The card's validation score, minus the score of all rows from unseen domains. The former counts as exact."""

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


class ScoredData(TypedDict):
    name: str
    fingerprint: str
    """A digest of the rows that were scored."""
    split: str
    rule: str
    left_out: dict[str, int]
    """How many rows were not scored because the model had seen them, for each key of `USES`."""
    included: dict[str, int]
    """The same for the rows that were scored."""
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
    data: ScoredData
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


def notes(report: Report) -> dict[str, str]:
    """By subject: which rows were scored and how they were read, the gap, the novelty and the intervals."""
    carried = report["data"]["options_from_recipe"].items()
    options = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in carried)
    sentences = {
        "Rows": report["data"]["rule"],
        "Options": options and f"From the model's recipe: {options}.",
        "Domains": _UNNAMED if list(report["domains"]) == [report["data"]["name"]] else "",
        "Gap": _gap(report),
        "Novelty": _novelty(report),
        "Intervals": _intervals(report),
    }
    return {subject: sentence for subject, sentence in sentences.items() if sentence}


def _gap(report: Report) -> str:
    gap, metric = report["gap"], words(report["metric"])
    if gap:
        within = f" ({span(gap['interval'], points)})" if gap["interval"] else ""
        return (
            f"{points(gap['value'])} points{within}: {metric} was {percent(gap['validation'])} on the run's validation "
            f"data, and is {percent(gap['unseen'])} on the domains that it has not seen."
        )
    if report["model"]["validation"] is None:
        return "Unknown. Only a run folder or a zoo model has a card with its validation score and seen domains."
    seen = {domain["seen"] for domain in report["domains"].values()}
    if None in seen:
        return "Unknown, because the model's record does not tell which of these domains it has seen."
    if seen == {True}:
        return "Unknown, because the model has seen every one of these domains."
    return f"Unknown, because {metric} is undefined on the validation data or on the unseen domains."


def _novelty(report: Report) -> str:
    if not (pooled := report["pooled"]["novelty"]):
        return ""
    flagged = round(pooled["unfamiliar"] * report["pooled"]["examples"])
    return (
        f"The median for each domain, where 1 is the edge of the training data. Above {UNFAMILIAR:g}, an image seems "
        f"to be of another kind: {flagged:,} of {report['pooled']['examples']:,} here."
    )


def _intervals(report: Report) -> str:
    bootstrap, units = report["bootstrap"], report["pooled"]["units"]
    if not bootstrap["resamples"]:
        return ""
    unit = {"image": "images", "group": "groups"}.get(bootstrap["unit"], f"groups ({bootstrap['unit']})")
    if units < FEWEST_UNITS:
        return f"None, because they take {FEWEST_UNITS} {unit} and the data has {units}."
    sizes = [domain["units"] for domain in report["domains"].values()]
    sentences = [f"{bootstrap['level']:.0%}, from {bootstrap['resamples']:,} resamples of the {units:,} {unit}."]
    if bootstrap["unit"] == "image":
        sentences.append("If images share a patient or a place, name that column with --column group=NAME.")
    if min(sizes) < FEWEST_UNITS:
        sentences.append(f"A domain with fewer than {FEWEST_UNITS} has no interval.")
    if any(FEWEST_UNITS <= size < ENOUGH_UNITS for size in (units, *sizes)):
        sentences.append(f"With fewer than {ENOUGH_UNITS}, an interval tends to be too narrow.")
    return " ".join(sentences)
