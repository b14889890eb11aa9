"""The state from which an interrupted run carries on."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from keras_condnets.files import staged
from keras_condnets.tasks.task import Array

Epoch: TypeAlias = dict[str, float | None]
ARRAYS = ("variables", "best", "average")


@dataclass
class Checkpoint:
    history: list[Epoch] = field(default_factory=list)
    seconds: float = 0
    best_epoch: int = 0
    averaged: int = 0
    """How many sets of weights are in `average`."""
    variables: list[Array] = field(default_factory=list)
    best: list[Array] = field(default_factory=list)
    average: list[Array] = field(default_factory=list)

    def add_to_average(self, weights: list[Array]) -> None:
        self.averaged += 1
        pairs = zip(self.average or weights, weights, strict=True)
        self.average = [mean + (weight - mean) / self.averaged for mean, weight in pairs]

    def write(self, path: Path) -> None:
        plain = json.dumps({key: value for key, value in vars(self).items() if key not in ARRAYS})
        arrays = {f"{key}/{i}": array for key in ARRAYS for i, array in enumerate(getattr(self, key))}
        with staged(path) as draft:
            np.savez(draft, plain=plain, **arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        """The checkpoint at `path`, or the state before the first step if there is none."""
        if not path.exists():
            return cls()
        with np.load(path) as file:
            arrays: dict[str, Any] = {
                key: [file[name] for name in file if name.startswith(f"{key}/")] for key in ARRAYS
            }
            return cls(**json.loads(str(file["plain"])), **arrays)
