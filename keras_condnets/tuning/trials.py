"""The record of each trial. These files, which appear by rename, are all the state that a search has."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from keras_condnets.errors import InputError
from keras_condnets.storage import write_json
from keras_condnets.training.loop import Epoch
from keras_condnets.tuning.experiment import FORMAT, read_json
from keras_condnets.tuning.space import Values, in_words


@dataclass(frozen=True)
class Trial:
    """One setting, trained for `epochs` or, if that is `None`, for as long as the recipe says."""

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

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path)
        del content["format"]
        try:
            return cls(**content)
        except TypeError as error:
            raise InputError(f"{path} is damaged: {error}") from error


def read_trials(folder: Path) -> list[Trial]:
    """Best first: full-length trials, then shorter ones, then failures. Of equal scores the simpler model leads."""

    def rank(trial: Trial) -> tuple[bool, float, float, int]:
        methods = sum(value not in (0, "none") for value in trial.values.values())
        return trial.score is None, -(trial.epochs or float("inf")), -(trial.score or 0), methods

    return sorted(map(Trial.read, sorted(folder.glob("[!.]*.json"))), key=rank)
