"""Any recipe as a `keras_tuner.HyperModel`, and the selection rule that scores its trials."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, NamedTuple

import keras
import keras_tuner
import numpy as np
import tensorflow as tf

from keras_condnets.data import Dataset
from keras_condnets.data.columns import text_key
from keras_condnets.data.images.regions import fill_nodata
from keras_condnets.errors import InputError, unknown
from keras_condnets.evaluation.report import words
from keras_condnets.evaluation.scoring import dataset_stats, scores_by_domain
from keras_condnets.inference import Predictor
from keras_condnets.inference.predictor import working_image
from keras_condnets.models import ARCHITECTURES
from keras_condnets.runtime import disposable_graphs
from keras_condnets.tasks import TASKS
from keras_condnets.tasks.task import Task
from keras_condnets.training import Recipe
from keras_condnets.training.augment import Draws, change_appearance
from keras_condnets.training.build import build_model
from keras_condnets.training.distribute import Cluster
from keras_condnets.training.exposure import can_be_scored, images_seen_before
from keras_condnets.training.loop import Epoch, Monitor, fit
from keras_condnets.training.plan import Plan, make_plan, read_data
from keras_condnets.training.recipe import Augment
from keras_condnets.training.record import record_images
from keras_condnets.training.sources import Arguments, RecipeOrData
from keras_condnets.tuning.budget import Budget, Cost
from keras_condnets.tuning.space import KEYS, Search, Space, Values
from keras_condnets.tuning.variants import PLAIN, Changes, Obstacles, source_domains, with_start
from keras_condnets.types import Array

STYLES = {
    "recoloured": Augment(color=1.0),
    "retextured": Augment(random_convolution=1.0),
    "degraded": Augment(blur=1.0, noise=1.0),
}
STYLE_SEED, STYLE_PIXELS = 7919, 2**20
_MOVES = {"flip", "rotate", "zoom", "shear", "shift", "thicken", "neighbors", "blank"}


class SelectionRule:
    """Which source data scores a trial. It makes the plans that a trial trains on, none of which has a test row."""

    def __init__(self, search: Search) -> None:
        table, self._recipe = search.search, search.recipe.updated({"test": []})
        implied = "held_out" if table.domains else "restyled" if table.styles else search.training.select
        self.rule = table.select or ("validation" if implied == "last" else implied)
        for key, rule in (("domains", "held_out"), ("styles", "restyled")):
            if getattr(table, key) and self.rule != rule:
                raise InputError(f'search.{key} has no effect unless search.select is "{rule}".')
        self.styles = table.styles or STYLES
        for name, style in self.styles.items():
            for key in _MOVES & style.model_dump(exclude_defaults=True).keys():
                raise InputError(f"search.styles.{name}.{key}: a style can change only how an image looks.")

        # The test rows take part in the split, which is how their duplicates and groups are kept out of training.
        self._dataset = self._sources = read_data(self._recipe)
        self.backbones = self._backbones(table.backbone)
        first = {"model.from": self.backbones[0]} if self.backbones else {}
        start = with_start(self._recipe.updated(first), self._dataset, carries_over=not table.learning_rate)
        self._recipe, self.final, self.notes = start
        self.start, self.folds = self._recipe.model.start, list[str]()
        self.shorten(Budget())
        if self.rule == "held_out":
            self.folds = self._domains_to_hold_out(table.domains)
            names = [*self.plain.splits.train.table["name"], *self.plain.splits.validation.table["name"]]
            self._sources = self._dataset.select(self._dataset.table["name"].isin(names))

    def __str__(self) -> str:
        metric = words(self.plain.metric)
        return {
            "validation": f"{metric} on the validation data of the source domains",
            "worst_domain": f"{metric} on the validation data of the worst source domain",
            "held_out": f"{metric} averaged over source domains held out in turn ({', '.join(self.folds)})",
            "restyled": f"{metric} averaged over augmented copies of the validation data ({', '.join(self.styles)})",
        }[self.rule]

    def plans(self, changes: Changes) -> list[Plan]:
        """One plan or, if source domains are held out, one for each, which has that domain as its `splits.test`."""
        changes = self.budget.changes(changes.get("model.from", "")) | changes
        plans = [make_plan(self._recipe.updated(changes | {"data.hold_out": d}), self._sources) for d in self.folds]
        plans = [replace(x, splits=x.splits._replace(test=self.budget.sample(x.splits.test))) for x in plans]
        # A backbone's defaults can cut the validation data down, and all trials must be scored on the same.
        return plans or [replace(self._plan(changes), splits=self.plain.splits)]

    def shorten(self, budget: Budget) -> None:
        self.budget, self.plain = budget, self._plan(budget.changes() | PLAIN)

    def measure(self, model: keras.Model, plan: Plan) -> dict[str, float | None]:
        """The task's score on each of the parts that the rule looks at."""
        predictor, validation = Predictor(model), plan.splits.validation
        task = predictor.task
        if self.rule == "restyled":
            scores = {name: _restyled_scores(predictor, validation, style) for name, style in self.styles.items()}
        elif self.rule == "validation":
            scores = {"validation": task.scores(dataset_stats(predictor, validation))}
        else:
            scored = plan.splits.test if self.folds else validation
            if self.folds and not len(scored := scored.select(can_be_scored(scored, images_seen_before(plan.recipe)))):
                return {}
            scores = scores_by_domain(task, dataset_stats(predictor, scored), scored.table["domain"])
        return {name: found[plan.metric] for name, found in scores.items()}

    def combine(self, parts: dict[str, float | None]) -> float:
        if not (defined := [score for score in parts.values() if score is not None]):
            raise InputError(f"{self} is undefined. Choose another training.metric or search.select.")
        return min(defined) if self.rule == "worst_domain" else statistics.fmean(defined)

    def _plan(self, changes: Changes) -> Plan:
        plan = make_plan(self._recipe.updated(changes), self._dataset)
        return replace(plan, splits=plan.splits._replace(test=plan.splits.test.select([])))

    def _backbones(self, wanted: tuple[str, ...]) -> list[str]:
        """Architectures, with the recipe's own first. For a dense task, a backbone stands for its U-Net."""
        dense, own = TASKS[self._dataset.task].dense, self._recipe.model.start
        if wanted and own not in (None, *ARCHITECTURES):
            raise InputError(f"{own} is built already, so its backbone cannot be searched. Leave out --from.")
        known = [name for name in ARCHITECTURES if name.startswith("unet") == dense]
        names = [f"unet_{name}" if f"unet_{name}" in known else name for name in wanted]
        for name in set(names) - set(known):
            raise unknown(f"backbone for {self._dataset.task}", name, known)
        return list(dict.fromkeys([own, *names] if own and names else names))

    def _domains_to_hold_out(self, wanted: tuple[str, ...]) -> list[str]:
        sources = {text_key(domain): domain for domain in source_domains(self._dataset, self.plain)}
        if len(sources) < 2:
            raise InputError(
                'Holding out a source domain needs two or more of them. With one, try search.select = "restyled".'
            )
        for name in wanted:
            if text_key(name) not in sources:
                raise unknown("source domain", name, sources.values())
        return [domain for key, domain in sources.items() if not wanted or key in map(text_key, wanted)]


def _restyled_scores(predictor: Predictor, dataset: Dataset, style: Augment) -> dict[str, float | None]:
    images = ((image, None) for image in restyled(dataset, predictor.task, style))
    return predictor.task.scores(dataset_stats(predictor, dataset, images=images))


def restyled(dataset: Dataset, task: Task, style: Augment) -> Iterator[Array]:
    """The images after the appearance augmentation `style`, the same in every call. Dense ones are at working scale."""
    sources = dataset.read_as(task.description).sources()
    images = (fill_nodata(working_image(task, source)) if task.dense else source.read() for source in sources)
    done = 0
    for (height, width, _), alike in groupby(images, np.shape):
        side = max(height, width)
        while batch := list(islice(alike, max(1, STYLE_PIXELS // side**2))):
            squares = np.pad(batch, [(0, 0), (0, side - height), (0, side - width), (0, 0)], "symmetric")
            draw = Draws(STYLE_SEED, tf.constant(done, "int64"), len(batch))
            yield from change_appearance(tf.cast(squares, "float32"), style, draw).numpy()[:, :height, :width]
            done += len(batch)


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
        search: A search or recipe, as a TOML file, a dict or a `Recipe`; or just data, as for `train`.
        changes: Values that replace its own, by dotted key.
    """

    def __init__(self, search: RecipeOrData, *, changes: Mapping[str, Any] | None = None) -> None:
        super().__init__(name="keras_condnets")
        self._given = given = Arguments(search, changes)
        self.search = Search.of(given.recipe, given.changes)
        with given.active():
            self.selection = SelectionRule(self.search)
            self.obstacles = Obstacles.of(self.selection.plans(PLAIN))
        self.space = Space(self.search.search, self.obstacles, self.search.model.parallel, self.selection.backbones)
        for one in self.space.dimensions:  # A value that no recipe allows shows now, and not as a failed trial.
            for value in one.values if one.name in KEYS else ():
                self.search.recipe.updated({KEYS[one.name]: value})
        self.objective = keras_tuner.Objective("score", "max")

    def recipe(self, hp: keras_tuner.HyperParameters | Values) -> Recipe:
        """The recipe with these hyperparameters, for `train`: with its test data, and the start that `train` takes."""
        values = self.space.tidy(hp if isinstance(hp, dict) else hp.values)
        start = {"model.from": self.selection.start} | self.selection.final
        return self.search.recipe.updated(start | self.space.changes(values))

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        with self._given.active():
            return build_model(self._plans(self.space.draw(hp), 0, None)[0])

    def costs(self) -> dict[str, list[Cost]]:
        """For each backbone, the cost of its plain model and of two others from across the space."""
        found = defaultdict[str, list[Cost]](list)
        for backbone, group in groupby(self.space, lambda values: values.get("backbone", "")):
            settings = list(group)
            for i in sorted({0, len(settings) // 2, len(settings) - 1}):
                # A setting that cannot be built will be a failed trial. Nothing could be compared without the first.
                with self._given.active(), suppress(*[InputError] * bool(i)):
                    plan = self._plans(settings[i], 0, None)[0]
                    found[backbone].append(Cost.of(plan, build_model(plan)))
        return found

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
        with self._given.active():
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
                record_images(model, plan)
            by_seed.append(self.selection.combine(scores))
            for name, score in scores.items():
                parts[name] += [] if score is None else [score]
        means = {name: statistics.fmean(found) for name, found in parts.items() if found}
        return Outcome(statistics.fmean(by_seed), by_seed, means, histories)

    def _plans(self, values: Values, seed: int, epochs: int | None) -> list[Plan]:
        length = {"training.epochs": epochs} if epochs else {}
        return self.selection.plans(self.space.changes(values) | length | {"seed": self.search.seed + seed})
