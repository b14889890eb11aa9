"""keras-tuner's three algorithms, made to start with the plain model, never repeat a trial and survive a kill."""

import random
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import TrialStatus
from sklearn.exceptions import ConvergenceWarning

from keras_condnets.tuning.hypermodel import HyperModel
from keras_condnets.tuning.space import Values, is_plain
from keras_condnets.tuning.trials import Trial

DEFAULT_TRIALS = 20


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
