"""Any recipe as a `keras_tuner.HyperModel`."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import keras_tuner
import tensorflow as tf

from keras_condnets.runtime import disposable_graphs
from keras_condnets.training import Recipe
from keras_condnets.training.build import build_model
from keras_condnets.training.distribute import Cluster
from keras_condnets.training.loop import Epoch, Monitor, fit
from keras_condnets.training.plan import Plan
from keras_condnets.training.recipe import RecipeLike
from keras_condnets.tuning.methods import PLAIN, Obstacles
from keras_condnets.tuning.selection import Selection
from keras_condnets.tuning.space import Search, Space, Values


class Outcome(NamedTuple):
    score: float
    by_seed: list[float]
    parts: dict[str, float]
    """By domain or style, averaged over the seeds."""
    histories: list[list[Epoch]]


class HyperModel(keras_tuner.HyperModel):
    """Searches a recipe's neighborhood size, its conditioning and alpha, with any stock tuner.

    ```python
    hypermodel = kc.tuning.HyperModel("patches.csv", changes={"data.metadata": "site"})
    tuner = keras_tuner.RandomSearch(hypermodel, hypermodel.objective, max_trials=20)
    tuner.search()
    kc.train(hypermodel.recipe(tuner.get_best_hyperparameters()[0]), "runs/best")
    ```

    The default of every hyperparameter gives the plain model. The objective is the main task's score on source data.

    Args:
        search: A search or recipe, as a TOML file, a dict or a `Recipe`; or just data.
        changes: Values that replace its own, by dotted key.
    """

    def __init__(self, search: RecipeLike, *, changes: Mapping[str, Any] | None = None) -> None:
        super().__init__(name="keras_condnets")
        self.search = Search.of(search, changes)
        self.selection = Selection(self.search)
        self.space = Space(self.search.search, Obstacles.of(self.selection.plans(PLAIN)), self.search.model.parallel)
        self.objective = keras_tuner.Objective("score", "max")

    def recipe(self, hp: keras_tuner.HyperParameters | Values) -> Recipe:
        """The recipe with these hyperparameters, for `train`. Its test data is back in place."""
        values = self.space.tidy(hp if isinstance(hp, dict) else hp.values)
        return self.search.recipe.updated(self.space.changes(values))

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        return build_model(self._plans(self.space.draw(hp), 0, None)[0])

    def fit(
        self,
        hp: keras_tuner.HyperParameters,
        model: keras.Model,
        *,
        epochs: int | None = None,
        initial_epoch: int = 0,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        verbose: int | str = 0,
    ) -> dict[str, float]:
        """Train `model` by the recipe, whose data it is. To `callbacks` the whole trial is one epoch."""
        listeners = keras.callbacks.CallbackList(list(callbacks), model=model)
        listeners.on_train_begin()
        listeners.on_epoch_begin(0)
        length = (epochs or self.selection.plain.epochs) - initial_epoch if epochs or initial_epoch else None
        logs = {"score": self.run(self.space.draw(hp), length, first=model, verbose=bool(verbose)).score}
        listeners.on_epoch_end(0, dict(logs))
        listeners.on_train_end(dict(logs))
        return logs

    def run(
        self, values: Values, epochs: int | None = None, *, first: keras.Model | None = None, verbose: bool = False
    ) -> Outcome:
        """Train and score a model for each seed and each held-out source domain. `first` serves as the first."""
        by_seed, histories, parts = [], [], defaultdict[str, list[float]](list)
        for seed in range(self.search.search.seeds):
            scores: dict[str, float | None] = {}
            for plan in self._plans(values, seed, epochs):
                model, first = first or build_model(plan), None
                # Each worker of a search trains alone, whatever TF_CONFIG says.
                alone = Cluster(tf.distribute.get_strategy())
                with disposable_graphs():
                    histories.append(fit(model, plan, monitor=Monitor(verbose=verbose), cluster=alone).history)
                    scores |= self.selection.measure(model, plan)
            by_seed.append(self.selection.combine(scores))
            for name, score in scores.items():
                parts[name] += [] if score is None else [score]
        means = {name: statistics.fmean(found) for name, found in parts.items() if found}
        return Outcome(statistics.fmean(by_seed), by_seed, means, histories)

    def _plans(self, values: Values, seed: int, epochs: int | None) -> list[Plan]:
        length = {"training.epochs": epochs} if epochs else {}
        return self.selection.plans(self.space.changes(values) | length | {"seed": self.search.seed + seed})
