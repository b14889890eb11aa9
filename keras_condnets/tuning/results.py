"""What a study found, from the cards of its runs."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from keras_condnets.evaluation.report import percent, points, words
from keras_condnets.tuning.experiment import FORMAT
from keras_condnets.tuning.study import Design, Job
from keras_condnets.tuning.verdict import Difference, differences, verdict
from keras_condnets.zoo.cards import Card


@dataclass(frozen=True)
class Result:
    """One run's scores, all by the study's metric."""

    arm: str
    turn: str
    seed: int
    folder: str
    score: float | None = None
    """What the verdict rests on."""
    validation: float | None = None
    domains: dict[str, float | None] = field(default_factory=dict)
    error: str = ""

    @classmethod
    def of(cls, job: Job, card: Card, design: Design) -> Self:
        domains = {name: scores[design.metric] for name, scores in card["scores"].items() if job.turn in ("", name)}
        validation = card["validation"][design.metric]
        counted = Summary.of(score for name, score in domains.items() if name in design.counted).mean
        if design.study.study.pooled:
            counted = card["pooled_test"].get(design.metric)
        return cls(
            job.arm, job.turn, job.seed, job.folder, counted if design.counted else validation, validation, domains
        )


class Summary(NamedTuple):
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

    @classmethod
    def of(cls, design: Design, runs: list[Result], path: Path) -> Self:
        notes = [*design.notes, *(f"{run.folder} failed: {run.error}" for run in runs if run.error)]
        # An arm's surviving runs are its lucky ones, so one that failed anywhere takes no part.
        arms = [arm for arm in design.arms if not any(run.error for run in runs if run.arm == arm)]
        undefined = {run.turn for run in runs if run.arm in arms and run.score is None}
        turns = [turn for turn in design.turns if turn not in undefined]
        if missing := [name for name in design.counted if {r.domains.get(name) for r in runs} == {None}]:
            notes.append(f"{words(design.metric)} is undefined on {', '.join(missing)}, which the verdict leaves out.")
        found: list[Difference] = []
        if not design.comparable:
            winner, text = None, "No verdict: the arms share neither test data nor validation data."
        elif turns and len(arms) > 1 and arms[0] == next(iter(design.arms)):
            scores = defaultdict(list)
            for run in runs:
                scores[run.arm, run.turn].append(run.score)
            table = {arm: np.array([scores[arm, turn] for turn in turns]) for arm in arms}
            found = differences(table, design.controls)
            winner, text = verdict(table, found)
        else:
            winner, text = None, "No verdict: too few runs have a score."
        return cls(
            path, design.metric, list(design.arms), runs, design.counted, design.seen, found, winner, text, notes
        )

    def by_domain(self, arm: str) -> dict[str, Summary]:
        """Mean and deviation over the seeds, for every domain that any arm was tested on."""
        names = dict.fromkeys(name for run in self.runs for name in run.domains)
        return {name: Summary.of(run.domains.get(name) for run in self.runs if run.arm == arm) for name in names}

    def overall(self, arm: str, part: str = "score") -> Summary:
        """Mean and deviation over the seeds of the `"score"` or `"validation"`, once that is averaged over turns."""
        runs = [run for run in self.runs if run.arm == arm]
        seeds = dict.fromkeys(run.seed for run in runs)
        return Summary.of(Summary.of(getattr(run, part) for run in runs if run.seed == seed).mean for seed in seeds)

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
        rows = [
            [one.arm, one.against, one.finding, points(one.mean), " to ".join(map(points, one.interval or [None]))]
            for one in self.differences
        ]
        return [["arm", "against", "finding", "difference", "interval"], *rows]

    def record(self) -> dict[str, Any]:
        """The content of `study.json`."""
        content = {key: value for key, value in asdict(self).items() if key != "path"}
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
