"""What the auxiliary network predicts: columns of numbers or categories, and their encoding."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from keras_condnets.errors import InputError, unknown

MOST_NUMBERED_CATEGORIES = 20
"""A column of whole numbers holds categories if it has at most this many different ones, and else a quantity."""


@dataclass(frozen=True)
class Column:
    """Either `categories`, or numbers that are scaled so that `low`..`high` becomes -1..1."""

    name: str
    categories: tuple[str, ...] = ()
    low: float = 0
    high: float = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "categories", tuple(self.categories))
        if len(self.categories) < 2 and not -np.inf < self.low < self.high < np.inf:
            raise InputError(
                f"The metadata column {self.name!r} needs at least two different values, all finite, in the training "
                "data. A constant gives the auxiliary network nothing to learn."
            )

    @classmethod
    def of(cls, name: str, values: Any) -> Self:
        """From a `(low, high)` tuple, a list of categories, or all of a column's training values.

        A few whole numbers, such as sites 1, 2 and 3, are categories. Any other numbers are quantities.
        """
        if isinstance(values, str):
            raise InputError(f"Expected the values of the metadata column {name!r}. Received the text {values!r}")
        present = [value for value in _cells(values) if value is not None]
        distinct = set(present)
        if present and all(isinstance(value, Real) and not isinstance(value, bool) for value in distinct):
            is_range = isinstance(values, tuple) and len(values) == 2
            # A missing value turns a column of integers into floats, but its values still repeat.
            whole = all(isinstance(v, int) or (len(distinct) < len(present) and v.is_integer()) for v in distinct)
            if is_range or not whole or len(distinct) > MOST_NUMBERED_CATEGORIES:
                return cls(name, low=float(min(distinct)), high=float(max(distinct)))
        return cls(name, tuple(sorted(set(map(_category, distinct)))))

    @property
    def width(self) -> int:
        """How many outputs predict it."""
        return len(self.categories) or 1

    def encode(self, values: Any, strict: bool = True) -> NDArray[np.float32]:
        """Category indices or scaled numbers. NaN where a value is missing or, unless `strict`, an unknown category."""
        cells = _cells(values)
        if self.categories:
            index = {name: i for i, name in enumerate(self.categories)}
            names = [None if cell is None else _category(cell) for cell in cells]
            if strict and (unseen := set(names) - {None, *index}):
                hint = "For other metadata, call `models.conditionalize` again."
                raise InputError(f"{unknown(self.name, unseen.pop(), index)} {hint}")
            return np.array([index.get(name or "", np.nan) for name in names], np.float32)
        try:
            numbers = np.array(cells, np.float64)
        except ValueError as error:
            raise InputError(f"The metadata column {self.name!r} must hold numbers: {error}") from None
        if np.isinf(numbers).any():
            raise InputError(f"The metadata column {self.name!r} holds an infinite value.")
        return (2 * (numbers - self.low) / (self.high - self.low) - 1).astype(np.float32)

    def decode(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """The values that `(n, width)` outputs of the auxiliary network stand for."""
        if self.categories:
            return np.array([self.categories[i] for i in outputs.argmax(axis=-1)])
        return np.asarray(self.low + (outputs[:, 0] + 1.0) / 2 * (self.high - self.low), np.float64)


def columns_of(metadata: Mapping[str, Any]) -> tuple[Column, ...]:
    """`metadata` is a dict or DataFrame: see `Column.of` for each column."""
    if not hasattr(metadata, "keys") or not len(metadata.keys()):
        raise InputError(f"`metadata` must name its columns, as in {{'site': ['a', 'b']}}. Received: {metadata!r:.200}")
    return tuple(Column.of(str(name), values) for name, values in metadata.items())


def _cells(values: Any) -> list[Any]:
    """Plain Python values, with `None` for each way of writing that one is missing."""
    cells = np.asarray(sorted(values) if isinstance(values, set) else values, object).ravel()
    plain = (cell.item() if isinstance(cell, np.generic) else cell for cell in cells)
    texts = (cell.decode() if isinstance(cell, bytes) else cell for cell in plain)
    return [None if cell is None or str(cell) in ("", "nan", "<NA>") else cell for cell in texts]


def _category(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
