"""What a study found: its runs' scores, and whether the differences between its arms are more than noise."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats

from keras_condnets.evaluation.report import percent, points, words
from keras_condnets.tuning.study import Design, StudyRun
from keras_condnets.tuning.variants import BEST, training_command
from keras_condnets.types import Array
from keras_condnets.zoo.cards import Card

RISK = 0.05
"""The chance that any one of a study's intervals misses its true difference."""
type Table = Mapping[str, Array]
"""For each arm, `(folds, seeds)` scores. The baseline comes first."""
FORMAT = 1
WIDEST = 0.3
"""A wider interval says only that there are too few runs, and is put into words."""


@dataclass(frozen=True)
class Difference:
    arm: str
    against: str
    mean: float
    interval: tuple[float, float] | None
    """`None` if the runs give no measure of the noise."""
    ahead: int
    turns: int
    """`arm` has the better mean in `ahead` of these."""

    @property
    def finding(self) -> str:
        low, high = self.interval or (0, 0)
        return "better" if low > 0 else "worse" if high < 0 else "within noise"

    @property
    def shown(self) -> tuple[float, float] | None:
        """The interval, if it is narrow enough to be of use."""
        return self.interval if self.interval and self.interval[1] - self.interval[0] <= WIDEST else None

    @property
    def bounds(self) -> str:
        if not self.interval or self.shown:
            return " to ".join(map(points, self.interval or [None]))
        low, high = map(points, self.interval)
        return {"better": f"at least {low}", "worse": f"at most {high}"}.get(self.finding, "too few runs to tell")

    def __str__(self) -> str:
        return f"{points(self.mean)} points against {self.against}" + f" ({self.bounds})" * bool(self.interval)


def paired_difference(table: Table, arm: str, against: str, risk: float = RISK) -> Difference:
    """The mean over folds of the difference, with Student's interval from its spread over the seeds within each.

    Folds may differ in their noise, so the degrees of freedom are Welch and Satterthwaite's.
    """
    differences = table[arm] - table[against]
    (folds, seeds), mean, interval = differences.shape, float(differences.mean()), None
    # Seeds that agree exactly do so because the score moves in steps, not because there is no noise.
    if np.ptp(differences, axis=1).max() > 1e-12:
        variances = differences.var(axis=1, ddof=1) / seeds
        freedom = (seeds - 1) * variances.sum() ** 2 / (variances**2).sum()
        margin = float(stats.t.ppf(1 - risk / 2, freedom) * np.sqrt(variances.sum()) / folds)
        interval = (max(mean - margin, -1), min(mean + margin, 1))  # Scores are fractions.
    return Difference(arm, against, mean, interval, int((differences.mean(axis=1) > 0).sum()), folds)


def differences(table: Table, controls: Mapping[str, str]) -> list[Difference]:
    """Each arm against the baseline and against its control. The comparisons share `RISK` (Bonferroni)."""
    baseline, *others = table
    pairs = [(arm, against) for arm in others for against in dict.fromkeys([baseline, controls.get(arm, baseline)])]
    pairs = [pair for pair in pairs if pair[1] in table]
    return [paired_difference(table, arm, against, RISK / len(pairs)) for arm, against in pairs]


def verdict(table: Table, found: Sequence[Difference]) -> tuple[str | None, str]:
    """The arm that wins, if one does, and a few sentences on it."""
    baseline = next(iter(table))
    main = sorted((one for one in found if one.against == baseline), key=lambda one: -one.mean)
    better, worse = ([one for one in main if one.finding == finding] for finding in ("better", "worse"))
    if len(worse) == len(main):
        return baseline, f"{baseline} wins: every other arm is worse. The nearest, {main[0].arm}, has {main[0]}."
    losers = f" Worse than {baseline}: {'; '.join(one.arm for one in worse)}." if worse else ""
    if not better:
        advice = "One seed gives no measure of the noise." if table[baseline].shape[1] == 1 else "More seeds may tell."
        near = next(one for one in main if one not in worse)
        return None, f"No arm wins: {near.arm} has {near}, which is within noise.{losers} {advice}"
    best = better[0]
    text = f"{best.arm} wins, with {best}."
    if best.turns > 1:
        text += f" It is ahead on {best.ahead} of the {best.turns} held-out domains."
    for control in found:
        if control.arm == best.arm and control.against != baseline and control.finding != "better":
            text += f" It has only {control}, so {control.against} alone may explain the gain."
    rivals = [paired_difference(table, best.arm, one.arm, RISK / len(found)) for one in main if one is not best]
    if close := [one.against for one in rivals if one.finding != "better"]:
        text += f" Its difference from {', '.join(close)} is within noise."
    return best.arm, text + losers


def advice(baseline: str, winner: str | None, found: Sequence[Difference], seeds: int) -> tuple[str, str]:
    """The arm to use, and why. The baseline stays unless it is beaten, and a control that does as well is preferred."""
    gains = {one.arm: one for one in found if one.against == baseline}
    if winner and winner != baseline:
        for one in found:
            simpler = gains.get(one.against)
            if one.arm == winner and one.finding != "better" and simpler and simpler.finding == "better":
                return simpler.arm, f"Use {simpler.arm}: it beats {baseline}, and {winner} adds nothing clear to it."
        return winner, f"Use {winner}: it beats {baseline} by {points(gains[winner].mean).lstrip('+')} points."
    text = f"Use {baseline}: no other arm is shown to be better."
    if (near := max(gains.values(), key=lambda one: one.mean, default=None)) and near.mean >= 0.01:
        text += f" To find out whether the lead of {near.arm} holds, run this again with --seeds {max(3, 2 * seeds)}."
    return baseline, text


@dataclass(frozen=True)
class Result:
    """One run's scores, all by the study's metric."""

    arm: str
    turn: str
    """The fold: the domain that is held out, or empty text if the test data is the recipe's own."""
    seed: int
    folder: str
    score: float | None = None
    """What the verdict rests on."""
    validation: float | None = None
    domains: dict[str, float | None] = field(default_factory=dict)
    error: str = ""

    @classmethod
    def of(cls, job: StudyRun, card: Card, design: Design) -> Self:
        domains = {name: scores[design.metric] for name, scores in card["scores"].items() if job.fold in ("", name)}
        validation = card["validation"][design.metric]
        counted = SeedSummary.of(score for name, score in domains.items() if name in design.counted).mean
        if design.study.study.pooled:
            counted = card["pooled_test"].get(design.metric)
        return cls(
            job.arm, job.fold, job.seed, job.folder, counted if design.counted else validation, validation, domains
        )


class SeedSummary(NamedTuple):
    mean: float | None
    deviation: float | None

    @classmethod
    def of(cls, scores: Iterable[float | None]) -> Self:
        known = [score for score in scores if score is not None]
        return cls(statistics.fmean(known) if known else None, statistics.stdev(known) if len(known) > 1 else None)

    def __str__(self) -> str:
        return percent(self.mean) + ("" if self.deviation is None else f" ± {percent(self.deviation)}")


@dataclass(frozen=True)
class Comparison:
    """A finished study. `winner` is `None` if no arm wins by more than noise."""

    path: Path
    metric: str
    arms: list[str]
    runs: list[Result]
    counted: list[str]
    seen: list[str]
    differences: list[Difference]
    winner: str | None
    verdict: str
    notes: list[str]
    recommended: str | None = None
    """The arm whose recipe is `best.toml`. `None` if the baseline failed."""
    advice: str = ""
    command: str = ""

    @property
    def recommendation(self) -> str:
        return self.advice + f" To train it: {self.command}" * bool(self.command)

    @classmethod
    def of(cls, design: Design, runs: list[Result], path: Path) -> Self:
        notes = [*design.notes, *(f"{run.folder} failed: {run.error}" for run in runs if run.error)]
        # An arm's surviving runs are its lucky ones, so one that failed anywhere takes no part.
        arms = [arm for arm in design.arms if not any(run.error for run in runs if run.arm == arm)]
        undefined = {run.turn for run in runs if run.arm in arms and run.score is None}
        folds = [fold for fold in design.folds if fold not in undefined]
        if missing := [name for name in design.counted if {r.domains.get(name) for r in runs} == {None}]:
            notes.append(f"{words(design.metric)} is undefined on {', '.join(missing)}, which the verdict leaves out.")
        found: list[Difference] = []
        if not design.comparable:
            winner, text = None, "No verdict: the arms share neither test data nor validation data."
        elif folds and len(arms) > 1 and arms[0] == next(iter(design.arms)):
            scores = defaultdict(list)
            for run in runs:
                scores[run.arm, run.turn].append(run.score)
            table = {arm: np.array([scores[arm, fold] for fold in folds]) for arm in arms}
            found = differences(table, design.controls)
            winner, text = verdict(table, found)
        else:
            winner, text = None, "No verdict: too few runs have a score."
        result = cls(
            path, design.metric, list(design.arms), runs, design.counted, design.seen, found, winner, text, notes
        )
        if result.arms[0] not in arms:
            return replace(result, advice="The baseline failed. Run this again with a lower training.learning_rate.")
        arm, why = advice(result.arms[0], winner, found, design.study.study.seeds)
        return replace(result, recommended=arm, advice=why, command=training_command(path / BEST, design.recipe(arm)))

    def by_domain(self, arm: str) -> dict[str, SeedSummary]:
        """Mean and standard deviation over the seeds, for every domain that any arm was tested on."""
        names = dict.fromkeys(name for run in self.runs for name in run.domains)
        return {name: SeedSummary.of(run.domains.get(name) for run in self.runs if run.arm == arm) for name in names}

    def overall(self, arm: str, part: str = "score") -> SeedSummary:
        """Mean and standard deviation over the seeds of the `"score"` or `"validation"`, averaged over folds."""
        runs = [run for run in self.runs if run.arm == arm]
        seeds = dict.fromkeys(run.seed for run in runs)
        return SeedSummary.of(
            SeedSummary.of(getattr(run, part) for run in runs if run.seed == seed).mean for seed in seeds
        )

    def gap(self, arm: str) -> float | None:
        """The generalisation gap: the score on source validation data less that on the counted test domains."""
        known, new = self.overall(arm, "validation").mean, self.overall(arm).mean
        return None if known is None or new is None or not self.counted else known - new

    def score_table(self) -> list[list[str]]:
        """A header, then a row for each domain, with a column for each arm."""
        columns = [self.by_domain(arm) for arm in self.arms]
        marks = {name: "" if name in self.counted else " (not counted)" for name in columns[0]}
        marks |= dict.fromkeys(self.seen, " (seen before)")
        rows = [[name + marks[name], *(str(column[name]) for column in columns)] for name in columns[0]]
        if len(self.counted) > 1:
            rows.append(["overall", *(str(self.overall(arm)) for arm in self.arms)])
        rows.append(["source validation", *(str(self.overall(arm, "validation")) for arm in self.arms)])
        if self.counted:
            rows.append(["generalisation gap", *(points(self.gap(arm)) for arm in self.arms)])
        return [[words(self.metric), *self.arms], *rows]

    def difference_table(self) -> list[list[str]]:
        """A header, then a row for each comparison."""
        rows = [[one.arm, one.against, one.finding, points(one.mean), one.bounds] for one in self.differences]
        return [["arm", "against", "finding", "difference", "interval"], *rows]

    def record(self) -> dict[str, Any]:
        """The content of `study.json`."""
        content = {key: value for key, value in asdict(self).items() if key not in ("path", "command")}
        content["arms"] = {
            arm: {
                "score": self.overall(arm)._asdict(),
                "validation": self.overall(arm, "validation")._asdict(),
                "gap": self.gap(arm),
                "domains": {name: summary._asdict() for name, summary in self.by_domain(arm).items()},
            }
            for arm in self.arms
        }
        return {"format": FORMAT, **content}
