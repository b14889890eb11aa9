"""keras-tuner's three algorithms, made to start with the plain model, never repeat a trial and survive a kill."""

import random
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import TrialStatus
from sklearn.exceptions import ConvergenceWarning

from keras_condnets.tuning.hypermodel import HyperModel
from keras_condnets.tuning.space import Values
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
        self.hypermodel, self.first = hypermodel, [hypermodel.space.draw(hp)]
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
        if proposal["values"] and self.is_new(proposal["values"]):
            return proposal
        # The Bayesian oracle proposes its favourite again, and the random one gives up before the last few are drawn.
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
        if self.remaining_trials() != 1 or len(self.trials) == 1:
            proposal: dict[str, Any] = keras_tuner.oracles.HyperbandOracle.populate_space(self, trial_id)
            if proposal["status"] != TrialStatus.STOPPED:
                last = self.remaining_trials() == 1
                return _running(self.hypermodel.space.tidy(proposal["values"])) if last else proposal
        if self.ongoing_trials:
            return {"status": TrialStatus.IDLE}
        short = [
            (as_trial(self.hypermodel, trial.hyperparameters.values), trial.score)
            for trial in self.trials.values()
            if trial.status == TrialStatus.COMPLETED
        ]
        ranked = [(trial.epochs, score, trial.values) for trial, score in short if trial.epochs]
        if ranked and self.is_new(leader := max(ranked, key=lambda entry: entry[:2])[2]):
            return _running(leader)
        return {"status": TrialStatus.STOPPED}


def _running(values: Values) -> dict[str, Any]:
    return {"status": TrialStatus.RUNNING, "values": dict(values)}
