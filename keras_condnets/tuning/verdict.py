"""Whether one arm is better than another, or the difference is within noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import stats

from keras_condnets.evaluation.report import points
from keras_condnets.types import Array

RISK = 0.05
"""The chance that any one of a study's intervals misses its true difference."""
Table: TypeAlias = Mapping[str, Array]
"""For each arm, `(turns, seeds)` scores. The baseline comes first."""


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

    def __str__(self) -> str:
        interval = f" ({points(self.interval[0])} to {points(self.interval[1])})" if self.interval else ""
        return f"{points(self.mean)} points against {self.against}{interval}"


def paired_difference(table: Table, arm: str, against: str, risk: float = RISK) -> Difference:
    """The mean over turns of the difference, with Student's interval from its spread over the seeds within each.

    Turns may differ in their noise, so the degrees of freedom are Welch and Satterthwaite's.
    """
    differences = table[arm] - table[against]
    (turns, seeds), mean, interval = differences.shape, float(differences.mean()), None
    # Seeds that agree exactly do so because the score moves in steps, not because there is no noise.
    if np.ptp(differences, axis=1).max() > 1e-12:
        variances = differences.var(axis=1, ddof=1) / seeds
        freedom = (seeds - 1) * variances.sum() ** 2 / (variances**2).sum()
        reach = float(stats.t.ppf(1 - risk / 2, freedom) * np.sqrt(variances.sum()) / turns)
        interval = (max(mean - reach, -1), min(mean + reach, 1))  # Scores are fractions.
    return Difference(arm, against, mean, interval, int((differences.mean(axis=1) > 0).sum()), turns)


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
