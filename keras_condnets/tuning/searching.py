"""Running a search into a folder, alone or as one of several processes."""

import contextlib
import io
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import tensorflow as tf
from rich.console import Console

import keras_condnets
from keras_condnets.config import dotted
from keras_condnets.errors import InputError
from keras_condnets.runtime import hardware_name
from keras_condnets.training.loop import Monitor
from keras_condnets.training.recipe import RecipeLike
from keras_condnets.tuning.experiment import Folder, identity_of, is_watched
from keras_condnets.tuning.hypermodel import HyperModel
from keras_condnets.tuning.leaderboard import PRODUCTS, TRIALS, Leaderboard
from keras_condnets.tuning.oracles import as_trial, make_oracle
from keras_condnets.tuning.roles import Role
from keras_condnets.tuning.trials import Trial, read_trials
from keras_condnets.types import PathLike

VERSIONS = {module.__name__: module.__version__ for module in (keras_condnets, tf, keras, keras_tuner)}


def tune(
    search: RecipeLike,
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

    The same call carries on if it was interrupted, or if `trials` has grown.

    Args:
        search: A search or recipe, as a TOML file, a dict or a `Recipe`; or just data.
        trials: How many to run in all, the plain model among them.
        changes: Values that replace the search's own, by dotted key.
        overwrite: Discard the trials in `out`, and start again.
        chief: Hand out the trials at `[HOST:]PORT`, and train none. There is no authentication.
        worker: Train the trials of the chief at `[HOST:]PORT`, which must see the same `out`.
    """
    role, console = Role.of(chief, worker), Monitor(verbose=verbose).console
    hypermodel = HyperModel(
        search, changes={**(changes or {}), **({} if trials is None else {"search.trials": trials})}
    )
    folder = Folder(out, "search", _identity(hypermodel), PRODUCTS)
    records = folder.path / TRIALS
    if role.is_worker:
        console.print(f"Waiting for the chief at {role}.")
        role.wait_for_chief()
        folder.verify()
        _search(hypermodel, role, records, console)
        return Leaderboard.of(hypermodel, folder.path, is_final=False)
    with folder.claim(overwrite):
        console.print(*hypermodel.space.notes, f"Selection rule: {hypermodel.selection}.", sep="\n")
        if role.is_chief:
            console.print(f"Handing out trials at {role}, to anyone who can reach it.")
        _search(hypermodel, role, records, console)
        board = Leaderboard.of(hypermodel, folder.path)
        board.write(hypermodel)
    return board


def _identity(hypermodel: HyperModel) -> dict[str, Any]:
    plan, table = hypermodel.selection.plain, hypermodel.search.search
    settings = table.tables(include={"algorithm", "seeds"}) | table.choices(include={"styles"})
    settings |= {"select": str(hypermodel.selection)} | {
        one.name: list(one.values) for one in hypermodel.space.dimensions
    }
    stream = {"model.parallel": hypermodel.search.model.parallel}
    return identity_of(plan.recipe, plan.splits[:2], plan.unlabelled) | stream | dotted(settings, "search.")


def _search(hypermodel: HyperModel, role: Role, records: Path, console: Console) -> None:
    finished = read_trials(records)
    oracle = make_oracle(hypermodel, finished)
    if not role.is_worker:
        settings = sum(1 for _ in hypermodel.space)
        limit = f", at most {oracle.max_trials} trials" if oracle.max_trials else ""
        done = f" {len(finished)} are done already." if finished else ""
        console.print(f"{hypermodel.search.search.algorithm.capitalize()} search of {settings} settings{limit}.{done}")
    # keras-tuner prints a stray line for every condition that it sends to another process.
    quiet = contextlib.redirect_stdout(io.StringIO()) if role.port else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as scratch, role.assumed(records.parent), quiet:
        try:
            _Tuner(oracle, hypermodel, records, console, scratch).search()
        except RuntimeError as error:
            if role.is_chief and "Failed to bind" in str(error):
                raise InputError(
                    f"Cannot listen at {role}. Choose a free port and an address of this machine."
                ) from None
            if isinstance(error, keras_tuner.errors.FatalError) and error.__cause__:
                raise error.__cause__ from None
            raise


class _Tuner(keras_tuner.Tuner):
    """Keeps a record of each trial and no weights, and answers from the record if there is one."""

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
            score = Trial.read(path).score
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
