"""What tasks have in common whose target is a few numbers for each image."""

import re
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from keras_condnets.tasks.task import Tally, Task
from keras_condnets.types import Array, Size

SEPARATORS = ";|"
"""Between the values in one cell of a table."""


class Values(Task):
    """A subclass is a whole task: it reads its cells of the `label` column, and words its own predictions."""

    target = output = "values"
    roles = ("label",)
    dense = False

    @classmethod
    def split(cls, text: str) -> list[str]:
        """The parts of one cell."""
        return [part.strip() for part in re.split(f"[{SEPARATORS}]", text) if part.strip()]

    @classmethod
    @abstractmethod
    def names_in(cls, cells: Sequence[list[str]]) -> tuple[str, ...]:
        """A name for each output, from the distinct cells of a dataset, each `split`."""

    @classmethod
    @abstractmethod
    def parse(cls, cell: list[str], indices: Sequence[int | None], count: int) -> Array:
        """The `count` targets of one cell, or a `ValueError` that says what is wrong with it.

        Args:
            indices: For each part of the cell, the output that has it as its name, if any.
        """

    @classmethod
    def cell_of(cls, row: Array) -> list[str]:
        """What a table would hold for one row of an array of targets."""
        return list(map(str, row))

    @abstractmethod
    def in_words(self, values: Array) -> str:
        """A target or a decided prediction, as a table would hold it."""

    @abstractmethod
    def errors(self, stats: Tally) -> Array:
        """How wrong each example is."""

    def encode(self, target: Array, size: Size, working: Size) -> Array:
        return np.asarray(target, np.float32)

    def decode(self, probabilities: Array, size: Size) -> Array:
        return np.asarray(self.decide(probabilities))

    def example_stats(self, probabilities: Array, target: Array, size: Size) -> Tally:
        return {"truth": np.asarray(target, float), "output": probabilities.astype(float)}

    def label(self, probabilities: Array) -> tuple[str, None]:
        return self.in_words(self.decide(probabilities)), None

    def columns(self, probabilities: Array) -> list[tuple[str, str]]:
        return [(name, f"{value:.7g}") for name, value in zip(self.description.class_names, probabilities, strict=True)]
