"""Running a study into a folder."""

from collections.abc import Mapping
from typing import Any

from keras_condnets.evaluation.report import counted, percent
from keras_condnets.runtime import disposable_graphs
from keras_condnets.storage import write_json, write_text
from keras_condnets.training import train
from keras_condnets.training.loop import Diverged, Monitor
from keras_condnets.training.recipe import RecipeLike
from keras_condnets.tuning.experiment import Folder, identity_of, is_watched
from keras_condnets.tuning.results import Comparison, Result
from keras_condnets.tuning.study import Design, Study
from keras_condnets.tuning.study_page import study_page
from keras_condnets.types import PathLike

_, RECORD, PAGE = PRODUCTS = ("runs", "study.json", "study.html")


def compare(
    study: RecipeLike,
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
    print(result.verdict)
    ```

    It writes `study.json`, `study.html` and a run folder for each run. The same call carries on if it was interrupted,
    or if seeds or arms were added.

    Args:
        study: A study or recipe, as a TOML file, a dict or a `Recipe`; or just data.
        seeds: How many for each arm and held-out domain.
        changes: Values that replace the study's own, by dotted key.
        overwrite: Discard the runs in `out`, and start again.
    """
    design = Design(Study.of(study, {**(changes or {}), **({} if seeds is None else {"study.seeds": seeds})}))
    recipe, console = design.study.recipe, Monitor(verbose=verbose).console
    identity = identity_of(recipe, [design.dataset(recipe)], design.plain.unlabelled)
    with Folder(out, "study", identity, PRODUCTS).claim(overwrite) as folder:
        jobs, runs = list(design), []
        console.print(_announce(design, len(jobs)), *design.notes, sep="\n")
        for number, job in enumerate(jobs, start=1):
            try:
                with disposable_graphs():
                    dataset = design.dataset(job.recipe)
                    run = train(job.recipe, folder / job.folder, dataset=dataset, verbose=is_watched(console))
                runs.append(Result.of(job, run.card, design))
            except Diverged as error:
                runs.append(Result(job.arm, job.turn, job.seed, job.folder, error=str(error)))
            console.print(f"Run {number} of {len(jobs)} ({job}): {runs[-1].error or percent(runs[-1].score)}")
        comparison = Comparison.of(design, runs, folder)
        write_json(folder / RECORD, comparison.record())
        write_text(folder / PAGE, study_page(comparison, design))
    return comparison


def _announce(design: Design, runs: int) -> str:
    turns = f" x {counted(len(design.turns), 'held-out domain')}" if design.turns[0] else ""
    arms, seeds = f"{len(design.arms)} arms ({'; '.join(design.arms)})", counted(design.study.study.seeds, "seed")
    return f"{runs} runs: {arms}{turns} x {seeds}, of {counted(design.plain.epochs, 'epoch')} each."
