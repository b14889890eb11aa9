"""The selection rule: which source data scores a trial. No test row gets past this file."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice

import keras
import numpy as np
import tensorflow as tf

from keras_condnets.data import Dataset
from keras_condnets.data.columns import text_key
from keras_condnets.data.images.windows import at_size
from keras_condnets.errors import InputError, unknown
from keras_condnets.evaluation.report import words
from keras_condnets.evaluation.scoring import scores_by_domain, tally_dataset
from keras_condnets.inference import Predictor
from keras_condnets.tasks.task import Task
from keras_condnets.training.augment import Draws, restyle
from keras_condnets.training.plan import Plan, make_plan, read_data
from keras_condnets.training.recipe import Augment
from keras_condnets.tuning.experiment import source_domains
from keras_condnets.tuning.methods import PLAIN, Changes
from keras_condnets.tuning.space import Search
from keras_condnets.types import Array

STYLES = {
    "recoloured": Augment(color=1.0),
    "retextured": Augment(random_convolution=1.0),
    "degraded": Augment(blur=1.0, noise=1.0),
}
STYLE_SEED, STYLE_PIXELS = 7919, 2**20
_MOVES = {"flip", "rotate", "zoom", "shear", "shift", "thicken", "neighbors", "blank"}


class Selection:
    """Makes the plans that a trial trains on, and scores the models that come of them."""

    def __init__(self, search: Search) -> None:
        table, self._recipe = search.search, search.recipe.updated({"test": []})
        implied = "held_out" if table.domains else "restyled" if table.styles else search.training.select
        self.rule = table.select or ("validation" if implied == "last" else implied)
        for key, rule in (("domains", "held_out"), ("styles", "restyled")):
            if getattr(table, key) and self.rule != rule:
                raise InputError(f'search.{key} has no effect unless search.select is "{rule}".')
        self._styles = table.styles or STYLES
        for name, style in self._styles.items():
            for key in _MOVES & style.model_dump(exclude_defaults=True).keys():
                raise InputError(f"search.styles.{name}.{key}: a style can change only how an image looks.")

        # The test rows take part in the split, which is how their duplicates and groups are kept out of training.
        self._dataset = read_data(self._recipe)
        self.plain = self._plan(PLAIN)
        self._turns: list[str] = []
        if self.rule == "held_out":
            self._turns = self._domains_to_hold_out(table.domains)
            names = [*self.plain.splits.train.table["name"], *self.plain.splits.validation.table["name"]]
            self._dataset = self._dataset.select(self._dataset.table["name"].isin(names))

    def __str__(self) -> str:
        metric = words(self.plain.metric)
        return {
            "validation": f"{metric} on the validation data of the source domains",
            "worst_domain": f"{metric} on the validation data of the worst source domain",
            "held_out": f"{metric} averaged over source domains held out in turn ({', '.join(self._turns)})",
            "restyled": f"{metric} averaged over restyled copies of the validation data ({', '.join(self._styles)})",
        }[self.rule]

    def plans(self, changes: Changes) -> list[Plan]:
        """One plan or, if source domains are held out, one for each, which has that domain as its `splits.test`."""
        turns = [make_plan(self._recipe.updated(changes | {"data.hold_out": d}), self._dataset) for d in self._turns]
        return turns or [self._plan(changes)]

    def measure(self, model: keras.Model, plan: Plan) -> dict[str, float | None]:
        """The task's score on each of the parts that the rule looks at."""
        predictor, validation = Predictor(model), plan.splits.validation
        task = predictor.task
        if self.rule == "restyled":
            scores = {name: _restyled_scores(predictor, validation, style) for name, style in self._styles.items()}
        elif self.rule == "validation":
            scores = {"validation": task.scores(tally_dataset(predictor, validation))}
        else:
            scored = plan.splits.test if self._turns else validation
            scores = scores_by_domain(task, tally_dataset(predictor, scored), scored.table["domain"])
        return {name: found[plan.metric] for name, found in scores.items()}

    def combine(self, parts: dict[str, float | None]) -> float:
        if not (defined := [score for score in parts.values() if score is not None]):
            raise InputError(f"{self} is undefined. Choose another training.metric or search.select.")
        return min(defined) if self.rule == "worst_domain" else statistics.fmean(defined)

    def _plan(self, changes: Changes) -> Plan:
        plan = make_plan(self._recipe.updated(changes), self._dataset)
        return replace(plan, splits=plan.splits._replace(test=plan.splits.test.select([])))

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
    return predictor.task.scores(tally_dataset(predictor, dataset, images=images))


def restyled(dataset: Dataset, task: Task, style: Augment) -> Iterator[Array]:
    """The images at working scale, each with a look drawn from `style`. Every call gives the same ones."""
    images = (
        at_size(image := dataset.image(i), task.working_size(image.shape[:2], pixel_size))
        for i, pixel_size in enumerate(dataset.table["pixel_size"])
    )
    done = 0
    for (height, width, _), alike in groupby(images, np.shape):
        side = max(height, width)
        while batch := list(islice(alike, max(1, STYLE_PIXELS // side**2))):
            squares = np.pad(batch, [(0, 0), (0, side - height), (0, side - width), (0, 0)], "symmetric")
            draw = Draws(STYLE_SEED, tf.constant(done, "int64"), len(batch))
            yield from restyle(tf.cast(squares, "float32"), style, draw).numpy()[:, :height, :width]
            done += len(batch)
