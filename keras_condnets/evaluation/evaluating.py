"""A model and labelled data go in, a report comes out."""

import os
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import keras
import numpy as np

import keras_condnets
from keras_condnets import zoo
from keras_condnets.data import Dataset
from keras_condnets.data.memory import DataLike, hold
from keras_condnets.data.splits import interleaved
from keras_condnets.errors import InputError, as_path, require_count, require_type, unknown
from keras_condnets.evaluation.provenance import Origin, fitted_to, read_for, require_model_and_data, select_rows
from keras_condnets.evaluation.report import (
    FORMAT,
    DomainSummary,
    Example,
    Gap,
    NoveltySummary,
    Report,
    Summary,
    calibration_bins,
    class_summaries,
    notes,
    percent,
    words,
)
from keras_condnets.evaluation.scoring import LEVEL, dataset_stats, intervals, resampling_units
from keras_condnets.evaluation.views import Panel, View, view_of
from keras_condnets.inference import Predictor
from keras_condnets.inference.novelty import NoveltyScore, joint_score
from keras_condnets.models.adapt import with_both_classes
from keras_condnets.storage import refuse_to_overwrite, write_json, write_text
from keras_condnets.tasks.task import Tally, rows_of
from keras_condnets.types import Array, PathLike
from keras_condnets.zoo.cards import MODEL

JSON, PAGE = "report.json", "report.html"
MOST_EXAMPLES, MOST_RESAMPLES = 10_000, 100_000


def evaluate(
    model: zoo.ModelLike,
    data: DataLike,
    out: PathLike | None = None,
    *,
    split: str | None = None,
    changes: Mapping[str, Any] | None = None,
    metric: str | None = None,
    examples: int = 12,
    resamples: int = 1000,
    seed: int = 0,
    overwrite: bool = False,
) -> Report:
    """Score a model on labelled data, domain by domain.

    ```python
    report = kc.evaluate("runs/a", "other.csv", out="report")
    report["pooled"]["scores"]["auc"], report["worst_domain"], report["gap"]
    ```

    Images that the model, or the weights that it started from, was trained on are recognised by their content. They
    are left out of the scores, and counted in `report["data"]["left_out"]`.

    Args:
        model: A model, a zoo name, a run folder or a `.keras` file. The gap needs a card, so a zoo name or a run.
        data: A manifest, a folder, a `.npz` file, a TFDS name, or anything else that `data.as_dataset` takes.
        out: A folder in which to write `report.json` and `report.html`.
        split: "test", "validation", "train" or "all". By default the first of test, validation and all that has rows.
            Training images are scored only if you ask for "train" or "all", and the report then warns of them.
        changes: Data options by dotted key, as in `{"data.columns.domain": "site"}`. They replace those that carry
            over from the model's recipe, and `None` removes one.
        metric: The score that ranks domains and gives the gap. By default the one that the model was selected by.
        examples: How many of the worst examples to list, and to show on the page.
        resamples: For the bootstrap intervals. 0 leaves them out.
        seed: Of the bootstrap.
        overwrite: Replace an earlier report in `out`.
    """
    require_model_and_data(model, data)
    require_type("split", split, str | None, "text")
    require_type("metric", metric, str | None, "text")
    require_type("overwrite", overwrite, bool, "True or False")
    require_type("changes", changes, Mapping | None, "a dict with dotted keys")
    for key in changes or {}:
        require_type("changes", key, str, "a dict with dotted keys")
    require_count("examples", examples, MOST_EXAMPLES, least=0)
    require_count("resamples", resamples, MOST_RESAMPLES, least=0)
    require_count("seed", seed, 2**64, least=0)
    folder = None if out is None else as_path("out", out)
    if folder:
        refuse_to_overwrite(folder / JSON, folder / PAGE, overwrite=overwrite)
        if folder.is_file():
            raise InputError(f"Expected a folder for the report, and {folder} is a file.")
    network, origin = with_both_classes(zoo.as_model(model)), Origin.of(model)
    predictor = Predictor(network)
    task, view, card = predictor.task, view_of(predictor.task), origin.card if origin else None
    metric = metric or (card["metric"] if card else task.metric)
    if metric not in task.rankings:
        raise unknown(f"{task.name} metric", metric, task.rankings)

    given = data if isinstance(data, str | os.PathLike) else hold(data)
    if isinstance(given, Dataset):
        source, dataset, carried = None, fitted_to(network, origin, given, changes or {}), dict[str, Any]()
    else:
        source, (dataset, carried) = given, read_for(network, origin, given, changes or {})
    selection = select_rows(network, origin, source, dataset, split)
    dataset, seen = selection.dataset.read_as(task.description), selection.seen
    task.check(next(predictor.probabilities(dataset.select([0]).sources())))
    with predictor.tallying() as tallies:
        stats = dataset_stats(predictor, dataset, progress=True)
    ends = [0, *np.cumsum(dataset.depths)]
    novelties = [joint_score(tallies[start:stop]) for start, stop in pairwise(ends)]

    units, unit = resampling_units(dataset)
    summarize = _Summarizer(view, stats, novelties, units, resamples, seed)
    members = dataset.table.groupby("domain").indices
    unseen = [name for name in members if seen[name] is False]
    reference = card["validation"].get(metric) if card else None
    domains: dict[str, DomainSummary] = {}
    for name, rows in members.items():
        gap = _gap(reference, summarize(rows), metric) if name in unseen else None
        domains[name] = {**summarize(rows), "seen": seen[name], "gap": gap["value"] if gap else None}
    ranked = {name: score for name in domains if (score := domains[name]["scores"][metric]) is not None}
    unseen_rows = np.flatnonzero(dataset.table["domain"].isin(unseen))
    worst = _worst_examples(predictor, view, dataset, stats, examples)

    report: Report = {
        "format": FORMAT,
        "version": keras_condnets.__version__,
        "task": task.name,
        "metric": metric,
        "model": {
            "name": network.name if isinstance(model, keras.Model) else zoo.locate(model).resolve().name,
            "sha256": card["sha256"][MODEL] if card else None,
            "threshold": task.description.threshold,
            "validation": card["validation"] if card else None,
        },
        "data": {
            "name": dataset.name,
            "fingerprint": dataset.fingerprint(),
            "split": selection.split,
            "rule": " ".join([selection.rule, *dataset.notes()]),
            "left_out": selection.left_out,
            "included": selection.included,
            "options_from_recipe": carried,
        },
        "warnings": [*selection.warnings, *sorted(predictor.warnings)],
        "pooled": summarize(np.arange(len(dataset))),
        "domains": dict(sorted(domains.items(), key=lambda item: ranked.get(item[0], np.inf))),
        "worst_domain": min(ranked, key=ranked.__getitem__, default=None),
        "gap": _gap(reference, summarize(unseen_rows), metric) if unseen else None,
        "classes": class_summaries(view.confusion(stats), view.names),
        "calibration": calibration_bins(view.reliability(stats)),
        "worst_examples": [example for example, _ in worst],
        "bootstrap": {"unit": unit, "resamples": int(resamples), "level": LEVEL, "seed": int(seed)},
    }
    if report["gap"] and card and "split" in card["data"] and card["data"]["split"]["validation_trained_on"]:
        report["warnings"].append("The starting weights were trained on the validation images, so the gap is too wide.")
    if folder:
        from keras_condnets.evaluation.pages import render

        page = render("keras_condnets.evaluation", PAGE, report=report, notes=notes(report), view=view, worst=worst)
        write_text(folder / PAGE, page)
        write_json(folder / JSON, report)
    return report


class _Summarizer:
    """Scores and intervals of any rows. One domain is often all the unseen rows too, so results are kept."""

    def __init__(
        self, view: View, stats: Tally, novelties: list[NoveltyScore | None], units: Array, resamples: int, seed: int
    ) -> None:
        self.novelties = novelties
        self.view, self.stats, self.units, self.resamples, self.seed = view, stats, units, resamples, seed
        self._known: dict[bytes, Summary] = {}

    def __call__(self, rows: Array) -> Summary:
        if (key := rows.tobytes()) not in self._known:
            stats, units = rows_of(self.stats, rows), self.units[rows]
            scores = self.view.task.scores(stats)
            found = intervals(self.view.scorer(stats), units, self.resamples, self.seed)
            bounds = {name: found.get(name) for name in scores}
            self._known[key] = Summary(
                examples=len(rows), units=len(set(units)), scores=scores, intervals=bounds, novelty=self._novelty(rows)
            )
        return self._known[key]

    def _novelty(self, rows: Array) -> NoveltySummary | None:
        if not (known := [score for row in rows if (score := self.novelties[row])]):
            return None
        novelty, unfamiliar = np.transpose(known)
        return {"median": float(np.median(novelty)), "unfamiliar": float(unfamiliar.sum() / len(rows))}


def _gap(validation: float | None, unseen: Summary, metric: str) -> Gap | None:
    score, interval = unseen["scores"][metric], unseen["intervals"][metric]
    if validation is None or score is None:
        return None
    interval = interval and [validation - end for end in reversed(interval)]
    return {"value": validation - score, "interval": interval, "validation": validation, "unseen": score}


def _worst_examples(
    predictor: Predictor, view: View, dataset: Dataset, stats: Tally, count: int
) -> list[tuple[Example, list[Panel]]]:
    """The worst examples, taken evenly from the domains, so that one bad domain does not hide the others."""
    order, table = view.worst_first(stats), dataset.table
    worst = []
    for row in order[np.sort(interleaved(table["domain"].to_numpy()[order])[:count])]:
        image, target = dataset.image(row), dataset.target(row)
        (output,) = predictor.probabilities(dataset.select([row]).sources())
        verdict = view.verdict(output, target, image.shape[:2])
        if dataset.slicing:  # That is of the one slice that is shown.
            score = view.task.scores(rows_of(stats, np.array([row])))[view.task.metric]
            verdict = f"Volume: {words(view.task.metric)} {percent(score)}. This slice: {verdict}"
        example = Example(name=table["name"][row], domain=table["domain"][row], verdict=verdict)
        worst.append((example, view.panels(image, target, {"Prediction": output})))
    return worst
