"""How long a search or study takes on two cores, and how to shorten it. Both follow from counts, not from a clock."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import keras
import numpy as np
from pydantic import Field

from keras_condnets.config import Settings
from keras_condnets.data import Dataset
from keras_condnets.data.splits import interleaved
from keras_condnets.evaluation.report import counted
from keras_condnets.layers import NeighborhoodSimilarity
from keras_condnets.models.pretrained import backbone_layers
from keras_condnets.models.receptive_field import calls
from keras_condnets.tasks import TASKS
from keras_condnets.training import Recipe
from keras_condnets.training.defaults import crops_per_example, working_sizes
from keras_condnets.training.plan import Plan
from keras_condnets.tuning.variants import Changes

SECONDS = 1800
LENGTH_KEYS = {"training.epochs", "training.steps_per_epoch"}
"""Whoever sets one of these has chosen the length of a run."""
EPOCHS, FEWEST_STEPS, FEWEST_CROPS, FEWEST_TESTS = 4, 40, 32, 8
SCORING_SHARE = 0.15
"""Of a run's time, for each of validation, test and linear probe."""
OPERATION, VALUE, PAIR = 1 / 130e9, 2.5e-10, 5e-11
"""Seconds for a floating-point operation of a kernel, for a value that a layer gives, and for a product in NSL."""
RUN, LAYER, STEP, IMAGE, PIXEL = 5, 0.08, 3e-3, 3e-4, 2e-8
"""Seconds to set up a run and each of its layers, to start a step, and to read an image and each of its pixels."""


@dataclass(frozen=True)
class Cost:
    """The seconds that the parts of one run take."""

    plan: Plan
    setup: float
    step: float
    crop: float
    """To score one."""
    validation_crops: float
    test_crops: float

    @classmethod
    def of(cls, plan: Plan, model: keras.Model) -> Self:
        frozen, forward, training, layers = set(backbone_layers(model, "frozen")), 0.0, 0.0, 0
        for layer, output, field in calls(model):
            *axes, channels = output.shape[1:] or [1]
            positions = math.prod(axes) if all(axes) else (plan.input_size / field.stride) ** 2
            kernels = (
                sum(math.prod(x.shape) for x in layer.weights if x.name == "kernel") if hasattr(layer, "weights") else 0
            )
            kernels /= math.prod(layer.strides) if isinstance(layer, keras.layers.Conv2DTranspose) else 1
            pairs = layer.size**2 * layer.input.shape[-1] if isinstance(layer, NeighborhoodSimilarity) else 0
            seconds = positions * (2 * kernels * OPERATION + (channels or 1) * VALUE + pairs * PAIR)
            forward, layers = forward + seconds, layers + 1
            training += seconds * (1 / plan.reuse if layer in frozen else 3)
        task, reading = TASKS[plan.description.task](plan.description), PIXEL * plan.input_size**2

        def crops(*parts: Dataset) -> float:
            return sum(float(crops_per_example(working_sizes(part, task), task).sum()) for part in parts if len(part))

        overlap = 2 if task.dense else 1
        return cls(
            plan,
            RUN + LAYER * layers,
            STEP + plan.batch_size * (training + reading),
            overlap * forward + reading + IMAGE,
            crops(plan.splits.validation),
            crops(plan.splits.test, *plan.tests),
        )

    @property
    def seconds(self) -> float:
        scored = (
            (self.plan.epochs + 1) * self.validation_crops + self.test_crops + (self.plan.recipe.training.probe or 0)
        )
        return self.setup + self.plan.steps * self.step + scored * self.crop


class Budget(Settings):
    """How the runs of a search or study are shortened. Its folder records this, so that later runs are the same."""

    lengths: dict[str, Changes] = Field(default_factory=dict)
    """Changes to the recipe, for each start. Every start gets the same time."""
    test_images: int | None = None
    folds: int | None = None

    @classmethod
    def of(cls, costs: Mapping[str, Sequence[Cost]], runs: int, recipe: Recipe) -> Self:
        """For so many `runs`, given the cost of some typical ones from each start. What `recipe` sets stays."""
        every, share = [cost for group in costs.values() for cost in group], SECONDS / runs
        if statistics.fmean(cost.seconds for cost in every) <= share:
            return cls()
        affordable = SCORING_SHARE * share / max(statistics.fmean(c.crop for c in group) for group in costs.values())
        crops, test = max(FEWEST_CROPS, int(affordable / (EPOCHS + 1))), every[0].plan.splits.test
        tested = min(1, affordable / max(1, every[0].test_crops))
        images = max(FEWEST_TESTS * test.table["domain"].nunique(), int(tested * len(test)))
        lengths = {}
        for start, group in costs.items():
            plan = group[0].plan
            probe = min(plan.recipe.training.probe or 0, max(int(affordable), 10 * len(plan.description.class_names)))
            scored = (EPOCHS + 1) * min(crops, group[0].validation_crops) + tested * group[0].test_crops + probe
            left = share - statistics.fmean(cost.setup + scored * cost.crop for cost in group)
            steps = min(plan.steps, max(FEWEST_STEPS, left / statistics.fmean(cost.step for cost in group)))
            training = {"epochs": EPOCHS, "steps_per_epoch": math.ceil(steps / EPOCHS), "probe": probe}
            training["validation_crops"] = crops if max(cost.validation_crops for cost in every) > crops else 0
            is_open = {key for key in training if getattr(recipe.training, key) is None}
            lengths[start] = {f"training.{key}": value for key, value in training.items() if value and key in is_open}
        return cls(lengths=lengths, test_images=images if tested < 1 else None)

    def changes(self, start: str = "") -> Changes:
        """A start that was added later takes the steps of the first."""
        first = {key: x for key, x in next(iter(self.lengths.values()), {}).items() if key != "training.probe"}
        return self.lengths.get(start, first)

    def sample(self, test: Dataset) -> Dataset:
        """The test examples that are scored: the same ones in every run, evenly from the domains."""
        order = np.random.default_rng(0).permutation(len(test))
        if not self.test_images or len(test) <= self.test_images:
            return test
        return test.select(np.sort(order[interleaved(test.table["domain"].to_numpy()[order])][: self.test_images]))

    def identity(self) -> Changes:
        return {"budget": self.tables()} if self.lengths or self.folds else {}

    def notes(self) -> list[str]:
        steps = " or ".join(f"{EPOCHS * one['training.steps_per_epoch']:,}" for one in self.lengths.values())
        tests = f", and is tested on at most {self.test_images:,} images" if self.test_images else ""
        return [
            f"To end in about half an hour, each run has {steps} steps{tests}. Longer runs can rank differently: "
            "--epochs N lifts the limit."
        ] * bool(self.lengths)


def duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    rounded = counted(minutes if minutes < 10 else 5 * round(minutes / 5), "minute")
    return f"This takes about {rounded if minutes < 120 else counted(round(minutes / 60), 'hour')} on two cores."
