"""A study's page: its verdict, its learning curves, and the arms' predictions side by side."""

import itertools
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from keras_condnets import zoo
from keras_condnets.data import Dataset
from keras_condnets.evaluation.pages import render
from keras_condnets.evaluation.report import words
from keras_condnets.evaluation.views import Panel, view_of
from keras_condnets.inference import Predictor
from keras_condnets.runtime import disposable_graphs
from keras_condnets.tasks import TASKS
from keras_condnets.training.plan import Plan
from keras_condnets.tuning.results import Comparison
from keras_condnets.tuning.study import Design
from keras_condnets.tuning.verdict import RISK
from keras_condnets.zoo.cards import MODEL

EXAMPLES, MOST_TURNS_SHOWN = 6, 3


class Example(NamedTuple):
    title: str
    panels: list[Panel]
    verdicts: dict[str, str]


def study_page(comparison: Comparison, design: Design) -> str:
    palette = ["#333333", *map(matplotlib.colors.to_hex, matplotlib.color_sequences["tab10"])]
    colours = dict(zip(comparison.arms, itertools.cycle(palette), strict=False))
    turns = design.turns[:MOST_TURNS_SHOWN]
    ends = [abs(end) for one in comparison.differences for end in one.interval or [one.mean]]
    return render(
        "keras_condnets.tuning",
        "study.html",
        comparison=comparison,
        design=design,
        confidence=f"{1 - RISK:.0%}",
        span=2.1 * max(ends, default=0) or 1,
        colours=colours,
        curves=_curves(comparison, colours),
        examples=[one for turn in turns for one in _examples(comparison, design, turn, EXAMPLES // len(turns))],
        classes=view_of(TASKS[design.plain.description.task](design.plain.description)).legend,
    )


def _curves(comparison: Comparison, colours: dict[str, str]) -> Figure:
    figure = Figure(figsize=(9.5, 3.2), layout="constrained")
    titles = {"task": "Training loss of the task", "validation": f"{words(comparison.metric)} on source validation, %"}
    for axes, (key, title), scale in zip(figure.subplots(1, 2), titles.items(), (1, 100), strict=True):
        for arm, colour in colours.items():
            runs = [run for run in comparison.runs if run.arm == arm and not run.error]
            histories = [zoo.card(comparison.path / run.folder)["run"]["history"] for run in runs]
            # Turns can differ in their number of epochs. A mean over ever fewer of them would jump.
            epochs = np.arange(min(map(len, histories), default=0))
            curves = scale * np.array([[history[i][key] for i in epochs] for history in histories], float)
            if curves.size:
                axes.plot(epochs + 1, curves.mean(axis=0), color=colour, marker=".")
                axes.fill_between(epochs + 1, curves.min(axis=0), curves.max(axis=0), color=colour, alpha=0.08, lw=0)
        axes.set(title=title, xlabel="epoch")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _examples(comparison: Comparison, design: Design, turn: str, count: int) -> Iterator[Example]:
    """Evenly spaced images, and what the first seed of each arm that is scored on the same ones makes of them."""
    jobs = [design.job(arm, turn, design.study.seed) for arm in comparison.arms]
    jobs = [job for job in jobs if (comparison.path / job.folder / MODEL).exists()]
    rows: list[tuple[Dataset, int]] = []
    outputs: dict[str, Any] = {}
    for job in jobs:
        own = _spaced(design.plan(job.recipe), [turn] if turn else design.counted, count)
        rows = rows or own
        if _fingerprints(own) == _fingerprints(rows):
            with disposable_graphs():
                predictor = Predictor(zoo.load(comparison.path / job.folder))
                images = ((part.image(i), part.table["pixel_size"][i]) for part, i in rows)
                outputs[job.arm] = view_of(predictor.task), list(predictor.probabilities(images))
    for number, (part, i) in enumerate(rows):
        image, target, panels, verdicts = part.image(i), part.target(i), list[Panel](), {}
        for arm, (view, answers) in outputs.items():  # Each arm has its own threshold, and so its own view.
            panels += view.panels(image, target, {arm: answers[number]})[2 if panels else 0 :]
            verdicts[arm] = view.verdict(answers[number], target, image.shape[:2])
        yield Example(f"{part.table['domain'][i]}: {PurePath(part.table['name'][i]).name}", panels, verdicts)


def _spaced(plan: Plan, domains: list[str], count: int) -> list[tuple[Dataset, int]]:
    parts = [part.select(part.table["domain"].isin(domains)) for part in (plan.splits.test, *plan.tests)]
    rows = [(part, i) for part in (parts if domains else [plan.splits.validation]) for i in range(len(part))]
    return [rows[i] for i in np.unique(((np.arange(count) + 0.5) * len(rows) / count).astype(int))]


def _fingerprints(rows: list[tuple[Dataset, int]]) -> list[str]:
    return [part.select([i]).fingerprint() for part, i in rows]
