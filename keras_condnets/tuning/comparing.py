"""`compare`, and the study's page with its verdict, learning curves and the arms' predictions side by side."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from keras_condnets import zoo
from keras_condnets.data import Dataset
from keras_condnets.errors import as_path, require_count
from keras_condnets.evaluation.pages import render
from keras_condnets.evaluation.report import counted, percent, words
from keras_condnets.evaluation.views import Panel, view_of
from keras_condnets.inference import Predictor
from keras_condnets.runtime import disposable_graphs
from keras_condnets.storage import IDENTITY, OutputFolder, write_json, write_text
from keras_condnets.tasks import TASKS
from keras_condnets.training import train
from keras_condnets.training.loop import Diverged, Monitor
from keras_condnets.training.plan import Plan
from keras_condnets.training.run import FIRST_IDENTITY, run_files
from keras_condnets.training.sources import Arguments, RecipeOrData
from keras_condnets.tuning.budget import Budget, duration
from keras_condnets.tuning.results import RISK, Comparison, Result
from keras_condnets.tuning.study import SEEDS_PER_FOLD, Design, Study, StudyRun
from keras_condnets.tuning.variants import BEST, identity_of, is_watched, recorded_in, refuse_to_discard
from keras_condnets.types import PathLike
from keras_condnets.zoo.cards import CARD, MODEL

RECORD, PAGE = "study.json", "study.html"
EXAMPLES, MOST_FOLDS_SHOWN = 6, 3


def compare(
    study: RecipeOrData,
    out: PathLike,
    *,
    seeds: int | None = None,
    changes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    verbose: bool = True,
) -> Comparison:
    """Train each arm with several seeds and each domain held out in turn, and say which wins, if one does.

    ```python
    result = kc.tuning.compare("patches.csv", "study", changes={"data.metadata": "site"})
    print(result.verdict, result.recommendation)
    ```

    It writes `study.json`, `study.html`, the recommended recipe `best.toml`, and a run folder for each run. The same
    call carries on if it was interrupted, or if seeds or arms were added. Unless the recipe sets the length of a run,
    the runs are shortened so that three seeds take about half an hour on two cores.

    Args:
        study: A study or recipe, as a TOML file, a dict or a `Recipe`; or just data, as for `train`.
        seeds: How many for each arm and held-out domain.
        changes: Values that replace the study's own, by dotted key.
        overwrite: Discard the runs in `out`, and start again. Files that you added are kept.
    """
    given, path = Arguments(study, changes, overwrite), as_path("out", out).absolute()
    if seeds is not None:
        require_count("seeds", seeds, SEEDS_PER_FOLD)
        given.changes["study.seeds"] = int(seeds)
    if not overwrite and any(path.glob(f"runs/*/{FIRST_IDENTITY}")):  # So that new runs are like those of 0.1.0.
        given.changes["format"] = 1
    wanted, recorded = Study.of(given.recipe, given.changes), recorded_in(path, overwrite)
    with given.active():
        design = Design(wanted, Budget.parse(recorded.get("budget", {}), IDENTITY) if recorded else None)
        return _compare(design, path, overwrite, verbose)


def _compare(design: Design, path: Path, overwrite: bool, verbose: bool) -> Comparison:
    recipe, console = design.study.recipe, Monitor(verbose=verbose).console
    identity = identity_of(recipe, [design.dataset(recipe)], design.plain.unlabelled) | design.budget.identity()
    output, jobs, runs = OutputFolder(path, "study", identity, _study_files), list(design), []
    if overwrite:
        refuse_to_discard((job.recipe for job in jobs[: len(design.arms)]), output)
    with output.claim(overwrite) as folder:
        console.print(_announce(design, jobs, folder), *design.notes, sep="\n")
        for number, job in enumerate(jobs, start=1):
            try:
                with disposable_graphs():
                    dataset = design.rows(job.recipe)
                    run = train(job.recipe, folder / job.folder, dataset=dataset, verbose=is_watched(console))
                runs.append(Result.of(job, run.card, design))
            except Diverged as error:
                runs.append(Result(job.arm, job.fold, job.seed, job.folder, error=str(error)))
            console.print(f"Run {number} of {len(jobs)} ({job}): {runs[-1].error or percent(runs[-1].score)}")
        comparison = Comparison.of(design, runs, folder)
        (folder / BEST).unlink(missing_ok=True)
        if arm := comparison.recommended:
            write_text(folder / BEST, f"# keras-condnets train {BEST} --out DIR\n\n{design.recipe(arm).to_toml()}")
        write_json(folder / RECORD, comparison.record())
        write_text(folder / PAGE, study_page(comparison, design))
    return comparison


def _study_files(folder: Path) -> list[Path]:
    """A run that the user added files to keeps its identity, by which `train` knows that it may write there."""
    found = [folder / RECORD, folder / PAGE, folder / BEST]
    for run in sorted(folder.glob("runs/*/")):
        if re.fullmatch(r".*-seed-\d+(\.partial)?", run.name):
            files, identities = run_files(run), [run / IDENTITY, run / FIRST_IDENTITY]
            added = set(run.rglob("*")).difference(files, identities, (file.parent for file in files if file.exists()))
            found += files if added else files + identities
    return found


def _announce(design: Design, jobs: list[StudyRun], folder: Path) -> str:
    folds = f" x {counted(len(design.folds), 'held-out domain')}" if design.folds[0] else ""
    arms, seeds = f"{len(design.arms)} arms ({'; '.join(design.arms)})", counted(design.study.study.seeds, "seed")
    left = sum(not (folder / job.folder / CARD).exists() for job in jobs)
    return (
        f"{len(jobs)} runs: {arms}{folds} x {seeds}, of {design.steps:,} steps each. {duration(left * design.seconds)}"
    )


class ExampleRow(NamedTuple):
    title: str
    panels: list[Panel]
    verdicts: dict[str, str]


def study_page(comparison: Comparison, design: Design) -> str:
    palette = ["#333333", *map(matplotlib.colors.to_hex, matplotlib.color_sequences["tab10"])]
    colours = dict(zip(comparison.arms, itertools.cycle(palette), strict=False))
    folds = design.folds[:MOST_FOLDS_SHOWN]
    ends = [abs(end) for one in comparison.differences for end in one.shown or [one.mean]]
    return render(
        "keras_condnets.tuning",
        "study.html",
        comparison=comparison,
        design=design,
        confidence=f"{1 - RISK:.0%}",
        span=2.1 * max(ends, default=0) or 1,
        colours=colours,
        curves=_curves(comparison, colours),
        examples=[one for fold in folds for one in _examples(comparison, design, fold, EXAMPLES // len(folds))],
        classes=view_of(TASKS[design.plain.description.task](design.plain.description)).legend,
    )


def _curves(comparison: Comparison, colours: dict[str, str]) -> Figure:
    figure = Figure(figsize=(9.5, 3.2), layout="constrained")
    titles = {"task": "Training loss of the task", "validation": f"{words(comparison.metric)} on source validation, %"}
    for axes, (key, title), scale in zip(figure.subplots(1, 2), titles.items(), (1, 100), strict=True):
        for arm, colour in colours.items():
            runs = [run for run in comparison.runs if run.arm == arm and not run.error]
            histories = [zoo.card(comparison.path / run.folder)["run"]["history"] for run in runs]
            # Folds can differ in their number of epochs. A mean over ever fewer of them would jump.
            epochs = np.arange(min(map(len, histories), default=0))
            curves = scale * np.array([[history[i][key] for i in epochs] for history in histories], float)
            if curves.size:
                axes.plot(epochs + 1, curves.mean(axis=0), color=colour, marker=".")
                axes.fill_between(epochs + 1, curves.min(axis=0), curves.max(axis=0), color=colour, alpha=0.08, lw=0)
        axes.set(title=title, xlabel="epoch")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _examples(comparison: Comparison, design: Design, fold: str, count: int) -> Iterator[ExampleRow]:
    """Evenly spaced images, and what the first seed of each arm that is scored on the same ones makes of them."""
    jobs = [design.job(arm, fold, design.study.seed) for arm in comparison.arms]
    jobs = [job for job in jobs if (comparison.path / job.folder / MODEL).exists()]
    rows: list[tuple[Dataset, int]] = []
    outputs: dict[str, Any] = {}
    for job in jobs:
        own = _spaced(design.plan(job.recipe), [fold] if fold else design.counted, count)
        rows = rows or own
        if _fingerprints(own) == _fingerprints(rows):
            with disposable_graphs():
                predictor = Predictor(zoo.load(comparison.path / job.folder))
                known = predictor.task.description
                images = (image for part, i in rows for image in part.select([i]).read_as(known).sources())
                outputs[job.arm] = view_of(predictor.task), list(predictor.probabilities(images))
    for number, (part, i) in enumerate(rows):
        image, target, panels, verdicts = part.image(i), part.target(i), list[Panel](), {}
        for arm, (view, predictions) in outputs.items():  # Each arm has its own threshold, and so its own view.
            panels += view.panels(image, target, {arm: predictions[number]})[2 if panels else 0 :]
            verdicts[arm] = view.verdict(predictions[number], target, image.shape[:2])
        yield ExampleRow(f"{part.table['domain'][i]}: {PurePath(part.table['name'][i]).name}", panels, verdicts)


def _spaced(plan: Plan, domains: list[str], count: int) -> list[tuple[Dataset, int]]:
    parts = [part.select(part.table["domain"].isin(domains)) for part in (plan.splits.test, *plan.tests)]
    rows = [(part, i) for part in (parts if domains else [plan.splits.validation]) for i in range(len(part))]
    return [rows[i] for i in np.unique(((np.arange(count) + 0.5) * len(rows) / count).astype(int))]


def _fingerprints(rows: list[tuple[Dataset, int]]) -> list[str]:
    return [part.select([i]).fingerprint() for part, i in rows]
