"""`tune`, and keras-tuner's algorithms, made to start with the plain model, never repeat a trial and survive a kill."""

import contextlib
import io
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import tensorflow as tf
from keras_tuner.engine.trial import TrialStatus
from rich.console import Console
from sklearn.exceptions import ConvergenceWarning

import keras_condnets
from keras_condnets.config import dotted
from keras_condnets.errors import InputError, as_path, require_count
from keras_condnets.runtime import hardware_name
from keras_condnets.storage import IDENTITY, Identity, OutputFolder, read_record
from keras_condnets.training.loop import Monitor
from keras_condnets.training.sources import Arguments, RecipeOrData
from keras_condnets.tuning.budget import LENGTH_KEYS, Budget, duration
from keras_condnets.tuning.hypermodel import HyperModel
from keras_condnets.tuning.leaderboard import (
    FORMAT,
    PLOTS,
    TABLE,
    TRIALS,
    Leaderboard,
    Trial,
    read_trials,
    trial_files,
)
from keras_condnets.tuning.space import MOST_TRIALS, Space, Values, is_plain
from keras_condnets.tuning.variants import BEST, identity_of, is_watched, recorded_in, training_command
from keras_condnets.tuning.workers import Node
from keras_condnets.types import PathLike

VERSIONS = {module.__name__: module.__version__ for module in (keras_condnets, tf, keras, keras_tuner)}
IDENTITY_FORMAT = 2
_FIRST_RULES = {
    "validation": "on the validation data of the source domains",
    "worst_domain": "on the validation data of the worst source domain",
    "held_out": "averaged over source domains held out in turn ({domains})",
    "restyled": "averaged over restyled copies of the validation data ({styles})",
}
"""How identities of format 1 spelt each selection rule, after the name of the metric."""
DEFAULT_TRIALS = 20


def tune(
    search: RecipeOrData,
    out: PathLike,
    *,
    trials: int | None = None,
    changes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    chief: str | int | None = None,
    worker: str | int | None = None,
    verbose: bool = True,
) -> Leaderboard:
    """Search for the best neighborhood size, conditioning and alpha, and write `best.toml` and a leaderboard.

    ```python
    board = kc.tuning.tune("patches.csv", "search", trials=20, changes={"data.metadata": "site"})
    kc.train("search/best.toml", "runs/best")
    ```

    The same call carries on if it was interrupted, or if `trials` has grown. Unless the recipe sets the length of a
    run, the trials are shortened so that the default number of them takes about half an hour on two cores.

    Args:
        search: A search or recipe, as a TOML file, a dict or a `Recipe`; or just data, as for `train`.
        trials: How many to run in all, the plain model among them.
        changes: Values that replace the search's own, by dotted key.
        overwrite: Discard the trials in `out`, and start again. Files that you added are kept.
        chief: Hand out the trials at `[HOST:]PORT`, and train none. There is no authentication.
        worker: Train the trials of the chief at `[HOST:]PORT`, which must see the same `out`.
    """
    given = Arguments(search, changes, overwrite)
    if trials is not None:
        require_count("trials", trials, MOST_TRIALS)
        given.changes["search.trials"] = int(trials)
    path, node, console = as_path("out", out).absolute(), Node.of(chief, worker), Monitor(verbose=verbose).console
    with given.active():
        hypermodel, records = HyperModel(given.recipe, changes=given.changes), path / TRIALS
        if node.is_worker:
            console.print(f"Waiting for the chief at {node}.")
            node.wait_for_chief()
        _settle(hypermodel, recorded_in(path, overwrite and not node.is_worker, IDENTITY_FORMAT))
        folder, selection = _search_folder(path, hypermodel), hypermodel.selection
        if node.is_worker:
            folder.verify()
            _search(hypermodel, node, records, console)
            return Leaderboard.of(hypermodel, path, is_final=False)
        seconds = statistics.fmean(cost.seconds for costs in hypermodel.costs().values() for cost in costs)
        with folder.claim(overwrite):
            left = _runs(hypermodel, hypermodel.search.search.trials, len(read_trials(records)))
            notes = [*selection.notes, *selection.budget.notes(), *hypermodel.space.notes]
            console.print(duration(left * seconds), *notes, f"Selection rule: {selection}.", sep="\n")
            if node.is_chief:
                console.print(f"Handing out trials at {node}, to anyone who can reach it.")
            _search(hypermodel, node, records, console)
            board = Leaderboard.of(hypermodel, path)
            board.write(hypermodel)
    return replace(board, command=training_command(path / BEST, hypermodel.recipe(board.best.values)))


def _settle(hypermodel: HyperModel, recorded: Identity) -> None:
    """Bound the length of the trials. A search that is carried on keeps the bound and the space that it began with."""
    search, selection = hypermodel.search, hypermodel.selection
    if recorded and hypermodel.obstacles.trained:  # Release 0.1.0 did not search a method that the start had.
        has = {"neighborhood": hypermodel.obstacles.neighborhood, "conditioning": hypermodel.obstacles.is_conditional}
        lacking: dict[str, Any] = {key: [] for key in has if has[key] and f"search.{key}" not in recorded}
        table = search.search.updated(lacking | search.search.model_dump(include=set(has), exclude_none=True))
        with contextlib.suppress(InputError):  # Then it was another search, which the folder's check will say.
            hypermodel.space = Space(table, hypermodel.obstacles, search.model.parallel, selection.backbones)
    if not LENGTH_KEYS & search.choices().keys():
        budget = Budget.parse(recorded.get("budget", {}), IDENTITY)
        selection.shorten(budget if recorded else Budget.of(hypermodel.costs(), _runs(hypermodel, None), search))


def _runs(hypermodel: HyperModel, trials: int | None, finished: int = 0) -> int:
    trials = min(trials or DEFAULT_TRIALS, sum(1 for _ in hypermodel.space))
    return max(0, trials - finished) * hypermodel.search.search.seeds * max(1, len(hypermodel.selection.folds))


def _search_folder(path: Path, hypermodel: HyperModel) -> OutputFolder:
    selection, table = hypermodel.selection, hypermodel.search.search
    settings = table.tables(include={"algorithm", "seeds"}) | table.choices(include={"styles"})
    settings |= {"select": selection.rule, "domains": selection.folds}
    settings |= {one.name: list(one.values) for one in hypermodel.space.dimensions}
    plan, stream = selection.plain, {"model.parallel": hypermodel.search.model.parallel}
    identity = identity_of(plan.recipe, plan.splits[:2], plan.unlabelled) | stream | dotted(settings, "search.")
    identity |= selection.budget.identity()

    def migrate(_: Path, recorded: Identity) -> Identity:
        rule = _FIRST_RULES[selection.rule].format(
            domains=", ".join(selection.folds), styles=", ".join(selection.styles)
        )
        is_same = recorded.get("format") == 1 and str(recorded.get("search.select")).endswith(rule)
        return {**recorded, **{key: identity[key] for key in ("search.select", "search.domains") if is_same}}

    def results(folder: Path) -> list[Path]:
        return [folder / BEST, folder / TABLE, folder / PLOTS, *trial_files(folder / TRIALS)]

    return OutputFolder(path, "search", identity, results, IDENTITY_FORMAT, migrate)


def _search(hypermodel: HyperModel, node: Node, records: Path, console: Console) -> None:
    finished = read_trials(records)
    oracle = make_oracle(hypermodel, finished)
    if not node.is_worker:
        settings = sum(1 for _ in hypermodel.space)
        limit = f", at most {oracle.max_trials} trials" if oracle.max_trials else ""
        done = f" {len(finished)} are done already." if finished else ""
        console.print(f"{hypermodel.search.search.algorithm.capitalize()} search of {settings} settings{limit}.{done}")
    # keras-tuner prints a stray line for every condition that it sends to another process.
    quiet = contextlib.redirect_stdout(io.StringIO()) if node.port else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as scratch, node.activated(records.parent), quiet:
        try:
            _Tuner(oracle, hypermodel, records, console, scratch).search()
        except RuntimeError as error:
            if node.is_chief and "Failed to bind" in str(error):
                raise InputError(
                    f"Cannot listen at {node}. Choose a free port and an address of this machine."
                ) from None
            if isinstance(error, keras_tuner.errors.FatalError) and error.__cause__:
                raise error.__cause__ from None
            raise


class _Tuner(keras_tuner.Tuner):
    """Keeps a record of each trial and no weights, and takes the score from the record if there is one."""

    def __init__(
        self, oracle: keras_tuner.Oracle, hypermodel: HyperModel, records: Path, console: Console, scratch: str
    ) -> None:
        super().__init__(oracle, directory=scratch)
        self._hypermodel, self._records, self._console = hypermodel, records, console
        self._idle = self._failed = False

    def pre_create_trial(self) -> None:
        if self._idle:  # keras-tuner would ask again without a pause.
            time.sleep(1)
        self._idle = True

    def run_trial(self, trial: Any) -> float:
        self._idle = False
        wanted = as_trial(self._hypermodel, trial.hyperparameters.values)
        path = wanted.path(self._records)
        try:
            if not path.exists():
                self._train(wanted, int(trial.trial_id) + 1).write(self._records)
            score = read_record(path, Trial, FORMAT).score
        except (OSError, InputError) as error:  # A trial that leaves no record would be lost without a word.
            raise keras_tuner.errors.FatalRuntimeError from error
        self._failed = score is None
        return score or 0.0

    def on_trial_end(self, trial: Any) -> None:
        if self._failed:  # Raising in `run_trial` would do the same, and print a traceback of no use.
            trial.status = keras_tuner.engine.trial.TrialStatus.FAILED
        super().on_trial_end(trial)

    def _train(self, trial: Trial, number: int) -> Trial:
        began = time.monotonic()
        try:
            outcome = self._hypermodel.run(trial.values, trial.epochs, verbose=is_watched(self._console))
            trial = replace(trial, **outcome._asdict())
        except Exception as error:
            trial = replace(trial, error=str(error) if isinstance(error, InputError) else repr(error))
        trial = replace(trial, seconds=round(time.monotonic() - began, 1), hardware=hardware_name(), versions=VERSIONS)
        result = f"failed: {trial.error}" if trial.score is None else f"{100 * trial.score:.2f}"
        self._console.print(f"Trial {number} ({trial}; {trial.seconds:.0f} s): {result}")
        return trial


def make_oracle(hypermodel: HyperModel, finished: Sequence[Trial]) -> keras_tuner.Oracle:
    """A new oracle, which will ask for the `finished` trials again and so come to know their scores.

    keras-tuner's own files are not used to resume: it writes them in place, so a kill can leave them cut short.
    """
    table = hypermodel.search.search
    if table.algorithm == "hyperband":
        return _Hyperband(hypermodel, table.trials, max_epochs=hypermodel.selection.plain.epochs)
    oracle = (_Random if table.algorithm == "random" else _Bayesian)(hypermodel, table.trials or DEFAULT_TRIALS)
    if table.algorithm == "bayesian":  # Its proposals depend on the order in which workers happened to finish.
        oracle.first += [trial.values for trial in finished]
    return oracle


def as_trial(hypermodel: HyperModel, values: Mapping[str, Any]) -> Trial:
    """The trial, as yet unscored, that an oracle means by `values`."""
    epochs = values.get("tuner/epochs")
    return Trial(hypermodel.space.tidy(values), None if epochs == hypermodel.selection.plain.epochs else epochs)


class _Guided(keras_tuner.Oracle):
    def __init__(self, hypermodel: HyperModel, trials: int | None, **algorithm: Any) -> None:
        hp = keras_tuner.HyperParameters()
        hypermodel.space.draw(hp)
        # At every learning rate, so that the baseline is as well tuned as its rivals.
        self.hypermodel, self.first = hypermodel, list(filter(is_plain, hypermodel.space))
        super().__init__(
            objective=hypermodel.objective,
            hyperparameters=hp,
            seed=hypermodel.search.seed + 1,  # keras-tuner takes 0 for no seed.
            max_consecutive_failed_trials=sys.maxsize,
            **algorithm,
        )
        self.max_trials, self.verbose = trials, 0

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        for values in self.first:
            if self.is_new(values):
                return _running(values)
        return self.propose(trial_id)

    def propose(self, trial_id: str) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Usual with a few points.
            proposal: dict[str, Any] = super().populate_space(trial_id)
        # The Bayesian oracle proposes its favourite again, and the random one gives up before the last few are drawn.
        return proposal if proposal["values"] and self.is_new(proposal["values"]) else self.any_untried()

    def any_untried(self) -> dict[str, Any]:
        untried = list(filter(self.is_new, self.hypermodel.space))
        return _running(random.Random(self.seed).choice(untried)) if untried else {"status": TrialStatus.STOPPED}

    def is_new(self, values: Mapping[str, Any]) -> bool:
        wanted = as_trial(self.hypermodel, values)
        return all(as_trial(self.hypermodel, trial.hyperparameters.values) != wanted for trial in self.trials.values())


class _Random(_Guided, keras_tuner.oracles.RandomSearchOracle):
    pass


class _Bayesian(_Guided, keras_tuner.oracles.BayesianOptimizationOracle):
    pass


class _Hyperband(_Guided, keras_tuner.oracles.HyperbandOracle):
    """Hyperband stops where it is when trials or settings run out, so the leader is then given a full-length trial."""

    def propose(self, trial_id: str) -> dict[str, Any]:
        if self.remaining_trials() != 1:
            proposal: dict[str, Any] = keras_tuner.oracles.HyperbandOracle.populate_space(self, trial_id)
            if proposal["status"] != TrialStatus.STOPPED:
                return proposal
        if self.ongoing_trials:
            return {"status": TrialStatus.IDLE}
        ended = [
            replace(as_trial(self.hypermodel, trial.hyperparameters.values), score=trial.score)
            for trial in self.trials.values()
            if trial.status == TrialStatus.COMPLETED
        ]
        if not (short := [trial for trial in ended if trial.epochs]):
            return self.any_untried() if self.max_trials else {"status": TrialStatus.STOPPED}
        leader = max(short, key=lambda trial: (trial.epochs, trial.score)).values
        return _running(leader) if self.is_new(leader) else {"status": TrialStatus.STOPPED}


def _running(values: Values) -> dict[str, Any]:
    return {"status": TrialStatus.RUNNING, "values": dict(values)}
