"""A study's settings, and the runs that follow from them. docs/compare.md describes each key of `[study]`."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

import pydantic
from pydantic import Field, PositiveInt

from keras_condnets.config import Settings, dotted
from keras_condnets.data import Dataset
from keras_condnets.errors import InputError, unknown
from keras_condnets.models import ARCHITECTURES
from keras_condnets.training import Recipe
from keras_condnets.training.build import build_model
from keras_condnets.training.exposure import domains_seen_before
from keras_condnets.training.plan import Plan, make_plan, read_data
from keras_condnets.training.recipe import Location, Names, TestData
from keras_condnets.tuning.budget import EPOCHS, LENGTH_KEYS, Budget, Cost
from keras_condnets.tuning.variants import (
    CONDITIONINGS,
    PLAIN,
    UNCONDITIONAL_TWIN,
    Changes,
    Experiment,
    Obstacles,
    source_domains,
    with_start,
)

NEIGHBORHOOD, OTHER_NEIGHBORHOOD, SEEDS, SEEDS_PER_FOLD = 5, 9, 3, 1000
MOST_FOLDS, ENOUGH_STEPS = 4, 300
"""A study that must be shortened holds out at most so many domains, and fewer for the sake of so many steps."""
_PATHS: dict[str, Any] = {
    **dict.fromkeys(("data.source", "data.unlabelled", "data.unlabelled.source", "model.from"), Location),
    "test": tuple[TestData, ...],
}


class StudyTable(Settings):
    seeds: PositiveInt = Field(SEEDS, le=SEEDS_PER_FOLD)
    domains: Names | None = None
    pooled: bool = False
    arms: dict[str, dict[str, Any]] = Field(default_factory=dict)
    controls: dict[str, str] = Field(default_factory=dict)

    @pydantic.field_validator("arms")
    @classmethod
    def _flat_and_anchored(cls, arms: dict[str, Changes], info: pydantic.ValidationInfo) -> dict[str, Changes]:
        if len(arms) == 1:
            raise ValueError("Expected two or more arms, the baseline first")
        flat = {name: dotted(changes) for name, changes in arms.items()}
        for changes in flat.values():
            if "seed" in changes:
                raise ValueError("Arms share their seeds, so none can set `seed`")
            for key in changes.keys() & _PATHS:
                kind: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(_PATHS[key])
                changes[key] = kind.dump_python(
                    kind.validate_python(changes[key], context=info.context), mode="json", exclude_none=True
                )
        return flat


class Study(Experiment):
    """A recipe and its `[study]` table."""

    study: StudyTable = Field(default_factory=lambda: StudyTable.parse({}))


@dataclass(frozen=True)
class StudyRun:
    arm: str
    fold: str
    """The domain that is held out, or empty text if the test data is the recipe's own."""
    seed: int
    recipe: Recipe

    def __str__(self) -> str:
        return f"{self.arm}{f' without {self.fold}' * bool(self.fold)}, seed {self.seed}"

    @property
    def folder(self) -> str:
        name = f"{self.arm}{f'-without-{self.fold}' * bool(self.fold)}-seed-{self.seed}"
        return "runs/" + re.sub(r"[^\w+.-]", lambda found: quote(found[0], safe=""), name)


@contextmanager
def _naming_arm(arm: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the arm {arm!r}: {error}") from None


class Design:
    """Which arms run on which data. Every arm is planned and built here, so its mistakes show before training.

    Attributes:
        arms: Each one's changes to the recipe. The first is the baseline.
        controls: For an arm, another that it must also beat for its gain to be its own.
        folds: The domains that are held out, one at a time, or one empty name.
        counted: The test domains on which the verdict rests. With none, it rests on the validation data.
        comparable: Whether there are images on which every arm is scored.
        seen: The counted domains on which the starting weights were trained.
        notes: What the user should know about the design.
        budget: How the runs are shortened, if the study leaves their length open. Pass the one that it began with.
        seconds: About what a run takes on two cores.
    """

    def __init__(self, study: Study, budget: Budget | None = None) -> None:
        self.study, self.budget = study, Budget()
        self._datasets: dict[str, Dataset] = {}
        # Naming metadata makes a recipe conditional, but here it is the arms that say which are.
        recipe = study.recipe.updated({"model.conditional": bool(study.model.conditional)})
        self._recipe, self._final, self.notes = with_start(recipe, self.dataset(recipe), not study.study.arms)
        self.plain = self.plan(self._recipe.updated(PLAIN))
        self._domains = source_domains(self.dataset(self._recipe), self.plain)
        self.folds = self._choose_folds()
        if study.study.pooled and self.folds[0]:
            raise InputError("study.pooled is for fixed test data. Add study.domains = [], or name it with --hold-out.")
        self.arms, self.controls = (study.study.arms, {}) if study.study.arms else self._default_arms()
        self.controls |= study.study.controls
        for name in {*self.controls, *self.controls.values()} - self.arms.keys():
            raise unknown("arm", name, self.arms)
        if not any(LENGTH_KEYS & changes.keys() for changes in (study.choices(), *self.arms.values())):
            self._shorten(self._fitting_budget() if budget is None else budget)
        self._check_arms()

    def __iter__(self) -> Iterator[StudyRun]:
        """Seed by seed, so that whatever has finished is paired."""
        seeds = range(self.study.seed, self.study.seed + self.study.study.seeds)
        return (self.job(arm, fold, seed) for seed in seeds for fold in self.folds for arm in self.arms)

    def job(self, arm: str, fold: str, seed: int) -> StudyRun:
        # Within a fold the arms share a seed. Folds do not, so that their noise is independent.
        own = {"data.hold_out": fold, "seed": seed + SEEDS_PER_FOLD * self._domains.index(fold)} if fold else {}
        changes = self.budget.changes(self._start_of(arm)) | self.arms[arm] | {"seed": seed} | own
        return StudyRun(arm, fold, seed, self._recipe.updated(changes))

    def dataset(self, recipe: Recipe) -> Dataset:
        """Files are checked once for all the runs that read them alike."""
        reading = recipe.data.model_dump(exclude={"hold_out", "unlabelled"})
        key = repr(
            (reading, recipe.model.channels, None if recipe.model.start in ARCHITECTURES else recipe.model.start)
        )
        if key not in self._datasets:
            self._datasets[key] = read_data(recipe)
        return self._datasets[key]

    def plan(self, recipe: Recipe) -> Plan:
        return make_plan(recipe, self.rows(recipe))

    def rows(self, recipe: Recipe) -> Dataset:
        """The data of a run: all of it, apart from test examples that the budget has no time for."""
        dataset = self.dataset(recipe)
        if not self.budget.test_images:
            return dataset
        if (key := repr((id(dataset), recipe.data))) not in self._datasets:
            test, table = make_plan(recipe, dataset).splits.test, dataset.table
            unscored = set(test.table["name"]) - set(self.budget.sample(test).table["name"])
            self._datasets[key] = dataset.select(~table["name"].isin(unscored))
        return self._datasets[key]

    def recipe(self, arm: str) -> Recipe:
        """For `train`: at full length, and with no fold held out."""
        return self._recipe.updated(self.arms[arm] | self._final)

    def _start_of(self, arm: str) -> str:
        return PurePath(self.arms[arm].get("model.from", "")).name

    def _fitting_budget(self) -> Budget:
        """It is for the default number of seeds, so that more seeds add runs of the same length."""
        costs = defaultdict[str, list[Cost]](list)
        for arm in self.arms:
            with _naming_arm(arm):
                plan = self.plan(self.job(arm, self._largest(1)[0], self.study.seed).recipe)
                costs[self._start_of(arm)].append(Cost.of(plan, build_model(plan)))
        budget, count = Budget.of(costs, SEEDS * len(self.arms) * len(self.folds), self.study), len(self.folds)
        while budget.lengths and count > 2 and not self.study.study.domains:
            if count <= MOST_FOLDS and EPOCHS * budget.changes()["training.steps_per_epoch"] >= ENOUGH_STEPS:
                break
            count = min(count - 1, MOST_FOLDS)
            budget = Budget.of(costs, SEEDS * len(self.arms) * count, self.study).updated({"folds": count})
        return budget

    def _largest(self, count: int) -> list[str]:
        sizes = self.dataset(self._recipe).table["domain"].value_counts()
        kept = sorted(self.folds, key=lambda fold: -sizes.get(fold, 0))[:count]
        return [fold for fold in self.folds if fold in kept]

    def _shorten(self, budget: Budget) -> None:
        self.budget = budget
        self.notes += budget.notes()
        if budget.folds and budget.folds < len(self.folds) and not self.study.study.domains:
            self.notes.append(
                f"To save time, only the {budget.folds} largest of {len(self.folds)} domains are held out. "
                "study.domains names others."
            )
            self.folds = self._largest(budget.folds)

    def _choose_folds(self) -> list[str]:
        study, sources = self.study, self._domains
        if wanted := study.study.domains:
            if study.data.hold_out:
                raise InputError("Give study.domains to hold domains out in turn, or --hold-out, but not both.")
            for name in set(wanted) - set(sources):
                raise unknown("domain with training rows", name, sources)
            return list(dict.fromkeys(wanted))
        if wanted is not None or study.data.hold_out or study.test or len(sources) < 2:
            return [""]
        if others := set(self.plain.splits.test.table["domain"]) - set(sources):
            self.notes.append(
                f"Domains with only test rows ({len(others)}) are not used as folds. Each run's card has their scores."
            )
        return sources

    def _default_arms(self) -> tuple[dict[str, Changes], dict[str, str]]:
        held = [{"data.hold_out": fold} if fold else {} for fold in self.folds]
        obstacles = Obstacles.of([self.plan(self._recipe.updated(PLAIN | change)) for change in held])
        arms, controls = {"plain": PLAIN}, dict[str, str]()
        sizes = (self.study.model.neighborhood, NEIGHBORHOOD, OTHER_NEIGHBORHOOD)
        size = next(size for size in sizes if size and size != obstacles.neighborhood)
        nsl, name = (
            {"model.neighborhood": size, "model.conditional": False},
            "nsl" + f"{size}" * bool(obstacles.neighborhood),
        )
        arms[name] = nsl
        self.notes += obstacles.notes()
        if obstacles.conditioning:
            self.notes.append(f"CBN and CGN are left out: {obstacles.conditioning}.")
        for kind, twin in {} if obstacles.conditioning else UNCONDITIONAL_TWIN.items():
            if not obstacles.is_plain(twin) and obstacles.trained:
                self.notes.append(f"{kind} also changes the trained model's statistics, and no arm has that alone.")
            elif not obstacles.is_plain(twin):
                arms[twin], controls[kind] = PLAIN | CONDITIONINGS[twin], twin
            arms[kind] = PLAIN | CONDITIONINGS[kind]
        if not obstacles.conditioning:
            arms["both"], controls["both"] = nsl | {"model.conditional": True}, name
        return arms, controls

    def _check_arms(self) -> None:
        metrics, budgets, tested, trained, before, validated = set(), set(), [], set(), set(), set()
        costs = []
        for arm in self.arms:
            with _naming_arm(arm):
                for fold in self.folds:
                    plan = self.plan(self.job(arm, fold, self.study.seed).recipe)
                    budgets.add((fold, plan.steps, plan.batch_size))
                costs.append(Cost.of(plan, build_model(plan)))
            metrics.add(plan.metric)
            tested.append(
                [domain for part in (plan.splits.test, *plan.tests) for domain in part.table["domain"].unique()]
            )
            trained |= set(plan.splits.train.table["domain"])
            validated.add(plan.splits.validation.fingerprint())
            before |= set(domains_seen_before(plan.recipe))
        if len(metrics) > 1:
            raise InputError(f"The arms must share one training.metric. They have {', '.join(sorted(metrics))}.")
        if len(budgets) > len(self.folds):
            self.notes.append("The arms differ in their number of steps or their batch size.")
        self.metric, self.seconds = metrics.pop(), statistics.fmean(cost.seconds for cost in costs)
        self.steps = costs[0].plan.steps
        shared = [domain for domain in dict.fromkeys(tested[0]) if all(domain in other for other in tested)]
        unseen = self.folds if self.folds[0] else [domain for domain in shared if domain not in trained]
        self.counted = unseen or shared
        self.seen = [domain for domain in unseen if domain in before]
        self.comparable = bool(self.counted) or len(validated) == 1
        if self.comparable and not unseen:
            data = "test data from the training domains" if shared else "the validation data that chose the weights"
            self.notes.append(
                f"No domain is unseen by every arm, so they are compared on {data}. That says nothing about a new "
                "domain: name the domains with --column domain=NAME, or add [[test]] data."
            )
        if self.seen:
            self.notes.append(f"The starting weights were trained on {', '.join(self.seen)}: that is not unseen data.")
