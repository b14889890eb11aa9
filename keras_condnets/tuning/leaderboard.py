"""What a search leaves behind: a record of each trial, the ranking, its plots, and the best recipe."""

import csv
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from matplotlib.figure import Figure

from keras_condnets.data import spreadsheet_text
from keras_condnets.errors import InputError
from keras_condnets.evaluation.report import words
from keras_condnets.storage import read_record, staged, write_json, write_text
from keras_condnets.training.loop import Epoch
from keras_condnets.tuning.hypermodel import HyperModel
from keras_condnets.tuning.space import KEYS, Dimension, Values, in_words, is_plain
from keras_condnets.tuning.variants import BEST

FORMAT = 1
_WORD = rf"(plain|c?[bg]n|backbone_\w+|({'|'.join(KEYS)}|cut_short_at_epoch)_(true|false|[\d.]+(e[-+]\d+)?))"
_TRIAL_FILE = re.compile(rf"{_WORD}(-{_WORD})*\.json")
TRIALS, TABLE, PLOTS = "trials", "leaderboard.csv", "scores.png"
COLOURS = {"none": "#4d4d4d", "cbn": "#0072b2", "cgn": "#d55e00", "bn": "#56b4e9", "gn": "#e69f00"}


@dataclass(frozen=True)
class Trial:
    """One setting, trained for `epochs` or, if that is `None`, for as long as the recipe says.

    The trials' files, which appear by rename, are all the state that a search has.
    """

    values: Values
    epochs: int | None
    score: float | None = None
    """`None` if the trial failed, and then `error` says why."""
    error: str = ""
    by_seed: list[float] = field(default_factory=list)
    parts: dict[str, float] = field(default_factory=dict)
    seconds: float = 0
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    histories: list[list[Epoch]] = field(default_factory=list)

    def __str__(self) -> str:
        return in_words(self.values) + (f", cut short at epoch {self.epochs}" if self.epochs else "")

    def path(self, folder: Path) -> Path:
        return folder / f"{str(self).replace(', ', '-').replace(' ', '_')}.json"

    def write(self, folder: Path) -> None:
        write_json(self.path(folder), {"format": FORMAT, **asdict(self)})


def trial_files(folder: Path) -> list[Path]:
    """The files that are named as `Trial.path` names them. Any others are the user's."""
    return sorted(path for path in folder.glob("*.json") if _TRIAL_FILE.fullmatch(path.name))


def read_trials(folder: Path) -> list[Trial]:
    """Best first: full-length trials, then shorter ones, then failures. Of equal scores the simpler model leads."""

    def rank(trial: Trial) -> tuple[bool, float, float, int]:
        methods = sum(value not in (0, "none") for value in trial.values.values())
        return trial.score is None, -(trial.epochs or float("inf")), -(trial.score or 0), methods

    return sorted((read_record(path, Trial, FORMAT) for path in trial_files(folder)), key=rank)


@dataclass(frozen=True)
class Leaderboard:
    """The trials of a search, best first, and the rule by which they were scored."""

    path: Path
    rule: str
    trials: list[Trial]
    is_final: bool = True
    """False for a worker, which may leave while others still train."""
    command: str = ""
    """What trains the best recipe."""

    @classmethod
    def of(cls, hypermodel: HyperModel, path: Path, is_final: bool = True) -> Self:
        return cls(path, str(hypermodel.selection), read_trials(path / TRIALS), is_final)

    @property
    def ranked(self) -> list[Trial]:
        """The trials that ran to the end of the recipe. Only their scores compare."""
        return [trial for trial in self.trials if trial.score is not None and not trial.epochs]

    @property
    def best(self) -> Trial:
        if not self.ranked:
            causes = "".join(f"\n  {trial}: {trial.error}" for trial in self.trials if trial.error)
            raise InputError(f"No full-length trial succeeded:{causes}")
        return self.ranked[0]

    @property
    def plain(self) -> Trial | None:
        """The best trial with neither method. `None` if it failed."""
        return next((trial for trial in self.ranked if is_plain(trial.values)), None)

    @property
    def summary(self) -> str:
        best, plain = self.best, self.plain
        text = f"Best: {best}, with {100 * (best.score or 0):.2f}."
        if plain is None or plain is best:
            return text
        return (
            f"{text} The plain model has {100 * (plain.score or 0):.2f}. The best of {len(self.ranked)} trials owes "
            "part of its lead to luck: `compare` tells whether a gain holds."
        )

    def write(self, hypermodel: HyperModel) -> None:
        dimensions = hypermodel.space.dimensions
        self._write_table([one.name for one in dimensions])
        rule = " ".join(self.rule.split())  # A line break in a domain's name would end the comment.
        header = f"# keras-condnets train {BEST} --out DIR\n# Best of {len(self.ranked)}: {self.best}.\n# {rule}.\n\n"
        write_text(self.path / BEST, header + hypermodel.recipe(self.best.values).to_toml())
        self._draw(dimensions, hypermodel.selection.plain.metric)

    def _write_table(self, names: list[str]) -> None:
        parts = list(dict.fromkeys(name for trial in self.trials for name in trial.parts))
        rows: list[list[Any]] = [["rank", *names, "score", *parts, "cut_short_at_epoch", "seconds", "error", "rule"]]
        for rank, trial in enumerate(self.trials, start=1):
            scores = [score and round(score, 5) for score in (trial.score, *map(trial.parts.get, parts))]
            settings = map(trial.values.get, names)
            rows.append([rank, *settings, *scores, trial.epochs, trial.seconds, trial.error, self.rule])
        with staged(self.path / TABLE) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            cells = (["" if cell is None else spreadsheet_text(cell) for cell in row] for row in rows)
            csv.writer(file, lineterminator="\n").writerows(cells)

    def _draw(self, dimensions: list[Dimension], metric: str) -> None:
        figure = Figure(figsize=(max(8, 3.4 * len(dimensions)), 3.9), layout="constrained")
        panels = figure.subplots(1, len(dimensions), sharey=True, squeeze=False)[0]
        legend = {}
        for axes, one in zip(panels, dimensions, strict=True):
            for trial in self.trials:
                if trial.score is None or one.name not in trial.values:
                    continue
                kind, x = trial.values.get("conditioning", "none"), one.values.index(trial.values[one.name])
                style = {"color": COLOURS[kind], "markerfacecolor": "none" if trial.epochs else COLOURS[kind]}
                axes.vlines(x, 100 * min(trial.by_seed), 100 * max(trial.by_seed), COLOURS[kind], alpha=0.35)
                label = "cut short" if trial.epochs else "not conditional" if kind == "none" else kind
                (legend[label],) = axes.plot(x, 100 * trial.score, "o", alpha=0.85, **style)
            if self.plain:
                legend["plain model"] = axes.axhline(100 * (self.plain.score or 0), color="grey", linestyle=":")
            names = ["none" if (one.name, v) == ("neighborhood", 0) else str(v).removesuffix(".0") for v in one.values]
            axes.set_xticks(range(len(names)), names)
            axes.set(xlabel=one.name.replace("_", " "), xlim=(-0.5, len(names) - 0.5))
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel(f"{words(metric)}, %")
        seeds = len(self.best.by_seed)
        spread = f"\nDots are means, and bars the range of {seeds} seeds" * (seeds > 1)
        figure.suptitle(self.rule + spread, fontsize=10, wrap=True, parse_math=False)
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
        with staged(self.path / PLOTS) as draft:
            figure.savefig(draft, dpi=110)
