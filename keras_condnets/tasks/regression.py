"""One or more measurements for each image."""

import re
from collections.abc import Iterable, Sequence

import keras
import numpy as np
from keras import ops

from keras_condnets.models.adapt import Head, head
from keras_condnets.tasks import losses, metrics
from keras_condnets.tasks.task import NO_TARGET, Tally
from keras_condnets.tasks.values import Values
from keras_condnets.types import Array, Size, Tensor

UNITS = "units"
"""The last layer, which takes the head's standardised values to the units of the labels."""


class Regression(Values):
    """Several outputs are scored by their mean. R² ranks models as the squared error does, and has no unit."""

    name = "regression"
    head = Head("linear", 1)
    starts_from = ("classification", "multilabel")
    measures = True
    losses = ("huber", "squared_error", "absolute_error")
    rankings = ("r2", "correlation")

    @property
    def metric(self) -> str:
        return "r2"

    @classmethod
    def names_in(cls, cells: Sequence[list[str]]) -> tuple[str, ...]:
        count = int(np.median(list(map(len, cells))))
        return ("value",) if count < 2 else tuple(f"value_{i + 1:0{len(str(count))}}" for i in range(count))

    @classmethod
    def parse(cls, cell: list[str], indices: Sequence[int | None], count: int) -> Array:
        if any(re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", part) for part in cell):
            raise ValueError("the comma is unclear, so write 1234 or 1.234")
        values = np.array([part.replace("\N{MINUS SIGN}", "-").replace(",", ".") for part in cell], float)
        if len(values) != count or not (np.abs(values) < 1e15).all():
            raise ValueError(f"expected {count} finite number(s), below 1e15")
        return values

    def in_words(self, values: Array) -> str:
        return ";".join(f"{value:.6g}" for value in values)

    def check(self, output: Array, model: str = "The model") -> None:
        """Any number will do."""

    def prepared(self, model: keras.Model, examples: Iterable[tuple[Array, Size]]) -> keras.Model:
        """A head that has units already, from an earlier run, keeps them if the new values lie in its range."""
        mean, deviation = _moments(target for target, _ in examples)
        if (last := model.layers[-1]).name == UNITS:
            if (np.abs(mean - last.offset) < 3 * np.array(last.scale)).all() and (
                np.abs(np.log(deviation / last.scale)) < 2
            ).all():
                return model
            model = keras.Model(model.inputs[0], last.input, name=model.name)
        head(model).set_weights(
            [np.zeros_like(weight) for weight in head(model).get_weights()]
        )  # It starts at the mean.
        units = keras.layers.Rescaling(deviation.tolist(), mean.tolist(), dtype="float32", name=UNITS)
        return keras.Model(model.inputs[0], units(model.outputs[0]), name=model.name)

    def class_weights(self, targets: Iterable[Array], balance: float) -> Array:
        """Errors count in standard deviations, so that no setting depends on the unit."""
        return np.asarray(1 / _moments(targets)[1], np.float32)

    def loss(self, name: str, targets: Tensor, probabilities: Tensor, class_weights: Tensor) -> Tensor:
        known = ops.cast(targets != NO_TARGET, "float32")
        errors = ops.abs((probabilities - targets) * known * class_weights)
        if name != "absolute_error":
            near = ops.minimum(errors, 1) if name == "huber" else errors
            errors = near * (errors - near / 2)
        return losses.weighted_mean(errors, known)

    def disagreement(self, first: Tensor, second: Tensor, class_weights: Tensor) -> Tensor:
        return self.loss("squared_error", first, second, class_weights)

    def decide(self, probabilities: Tensor) -> Tensor:
        return probabilities

    def errors(self, stats: Tally) -> Array:
        return np.asarray((np.abs(stats["output"] - stats["truth"]) / _moments(stats["truth"])[1]).mean(axis=1))

    def scores(self, stats: Tally) -> dict[str, float | None]:
        truth, output = stats["truth"], stats["output"]
        squared, ours, theirs = (
            ((output - truth) ** 2).mean(axis=0),
            output - output.mean(axis=0),
            truth - truth.mean(axis=0),
        )
        varies = np.ptp(truth, axis=0) > 0
        spreads = truth.std(axis=0) * output.std(axis=0) * varies * (np.ptp(output, axis=0) > 0)
        unexplained = metrics.mean_of_defined(
            list(map(metrics.ratio, squared, truth.var(axis=0) * varies, strict=True))
        )
        return {
            "r2": None if unexplained is None else 1 - unexplained,
            "correlation": metrics.mean_of_defined(
                list(map(metrics.ratio, (ours * theirs).mean(axis=0), spreads, strict=True))
            ),
            "mae": float(np.abs(output - truth).mean()),
            "rmse": float(np.sqrt(squared).mean()),
        }


def _moments(targets: Iterable[Array]) -> tuple[Array, Array]:
    """The mean and the standard deviation of each output. That of a constant counts as 1."""
    values = np.array(list(targets), float)
    return values.mean(axis=0), np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)
