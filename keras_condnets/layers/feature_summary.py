"""What a model remembers of its training data: statistics of pooled features, from which no image can be rebuilt."""

import hashlib
import io
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_condnets.storage import check_format, staged
from keras_condnets.types import Array

FORMAT = 1
DISTANCE_WEIGHT = 4.0
"""What a distance that is e times greater counts for, in log odds."""


@dataclass(frozen=True, eq=False)
class FeatureSummary:
    """A Gaussian for the training features, and a linear rule that tells them from those of made-up images.

    Attributes:
        layers: The names of the layers whose pooled channels are the features.
        centre, scale: `(features,)` each. They standardise the features, for all that follows.
        axes: `(features, rank)`. The squared distance is `|z|^2 - |z @ axes|^2`, so it counts for less along these.
        direction: `(features,)`. `z @ direction` is the log odds of a made-up image, but for a constant.
        edge, limit: The `score` at the edge of the training data, and that from which an image is unfamiliar.
        weights: A checksum of the weights that gave the features.
        probe: `(features,)`. Those of a fixed image, which tell whether the graph is still the same.
    """

    layers: tuple[str, ...]
    centre: Array
    scale: Array
    axes: Array
    direction: Array
    edge: float = 0.0
    limit: float = 1.0
    weights: int = 0
    probe: Array = field(default_factory=lambda: np.zeros(0))

    def score(self, features: Any, ops: Any = np) -> Any:
        """Of `(n, features)`, in NumPy or with `keras.ops`. Higher is less like the training data."""
        z = (features - self.centre) / self.scale
        squared = ops.sum(ops.square(z), axis=1) - ops.sum(ops.square(ops.matmul(z, self.axes)), axis=1)
        return ops.sum(z * self.direction, axis=1) + DISTANCE_WEIGHT / 2 * ops.log(ops.maximum(squared, 0.0) + 1.0)

    @cached_property
    def digest(self) -> str:
        parts = (np.asarray(getattr(self, part.name)).tobytes() for part in fields(self))
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    def write(self, path: Path) -> None:
        arrays: dict[str, Any] = {part.name: getattr(self, part.name) for part in fields(self)}
        np.savez(buffer := io.BytesIO(), format=FORMAT, **arrays)
        with staged(path) as draft:
            draft.write_bytes(buffer.getvalue())

    @classmethod
    def read(cls, path: Path) -> Self:
        with np.load(path) as stored:
            values: dict[str, Any] = {name: value if value.ndim else value.item() for name, value in stored.items()}
        check_format(values.pop("format", None), "This model's novelty summary", FORMAT)
        return cls(layers=tuple(values.pop("layers").tolist()), **values)
