"""What every task provides, so that no other folder needs to ask which task it has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from keras_condnets.errors import InputError
from keras_condnets.layers.described import OUTPUT_RANKS, Description, TaskName
from keras_condnets.models.adapt import HEADS, Head
from keras_condnets.tasks import losses
from keras_condnets.types import Array, Size, Tensor

COARSEST, FINEST = 8, 100
"""How many times larger or smaller than the model's an image's pixels may be."""
SAME_SCALE = 0.02
"""Pixel sizes this close count as equal: resampling would blur more than the difference matters."""


def working_size(description: Description, size: Size, pixel_size: float | None = None) -> Size:
    """The size to which an image of `size`, with `pixel_size` metres per pixel if known, is brought for the model."""
    if description.pixel_size and pixel_size and pixel_size > 0:
        zoom = pixel_size / description.pixel_size
        if zoom > COARSEST or zoom < 1 / FINEST:
            raise InputError(
                f"Pixels of {pixel_size:.3g} m are {max(zoom, 1 / zoom):,.0f} times "
                f"{'larger' if zoom > 1 else 'smaller'} than the {description.pixel_size:.3g} m of the model. "
                f"The limit is {COARSEST if zoom > 1 else FINEST}. If that is wrong, give their size with --pixel-size."
            )
        if abs(zoom - 1) <= SAME_SCALE:
            return size
        return max(1, round(size[0] * zoom)), max(1, round(size[1] * zoom))
    if description.image_size:
        return fit_side(size[0], max(size), description.image_size), fit_side(
            size[1], max(size), description.image_size
        )
    return size


def fit_side(side: Tensor, longer_side: Tensor, image_size: int) -> Tensor:
    """`side`, scaled as `longer_side` is to `image_size` and rounded up. Takes integers, or tensors in a graph."""
    return (side * image_size + longer_side - 1) // longer_side


def resample(maps: Tensor, size: tuple[Tensor, Tensor]) -> Tensor:
    """Images or probabilities, `([batch,] height, width, channels)`, at another size: bilinear, antialiased."""
    maps = keras.ops.cast(maps, "float32")
    if all(isinstance(side, int) for side in size) and tuple(maps.shape[-3:-1]) == tuple(size):
        return maps
    return keras.ops.image.resize(maps, size, antialias=True)


def at_size(probabilities: Array, size: Size) -> Array:
    """One image's probabilities at `size`. Nodata is NaN, and adds nothing to its neighbours."""
    if not np.isnan(probabilities.min()):
        return np.asarray(resample(probabilities, size))
    weighted = np.asarray(resample(np.nan_to_num(probabilities), size))
    return np.asarray(weighted / np.maximum(weighted.sum(axis=-1, keepdims=True), 1e-30))


type Tally = dict[str, Array]
"""Per-example statistics: all that the scores need of one example, in a few arrays of fixed shape. See `stack`."""

IGNORE = 255
"""The value of a mask or dense target at pixels that count for nothing."""
NO_TARGET = 2**24
"""The target of an unlabelled image, which no task counts."""
OUTSIDE = IGNORE + 1
"""In the target of a `framed` task, the value beyond the image's edge. It counts for nothing either."""


class Task(ABC):
    """The targets, loss, decoding and metrics of one model.

    `probabilities` is the model's output at working scale, and `size` is that of the image as the user has it.
    A `target` is a class index, a mask of class indices at `size`, or `(n, 2)` points as x, y.
    """

    name: ClassVar[TaskName]
    target: ClassVar[str]
    """The kind of its targets. Their readers are keyed by it, and a column with this role asks for the task."""
    roles: ClassVar[tuple[str, ...]]
    """Those of the columns that it can read its targets from, if the user names the task."""
    output: ClassVar[str]
    """The kind of prediction that it makes. Writers, reports and serving replies are keyed by it."""
    head: ClassVar[Head] = Head("softmax", 2)
    starts_from: ClassVar[tuple[TaskName, ...]] = ()
    """The other tasks whose models can be fine-tuned for it, with a new head."""
    dense: ClassVar[bool]
    """Whether the output is a map. A dense model trains on crops, and a classifier on resized images."""
    framed: ClassVar[bool] = False
    """Whether the model sees a black frame around each image, so that training crops must cross the image's edge."""
    measures: ClassVar[bool] = False
    """Whether its targets may be sizes or colours, which zooming or tinting an image would make wrong."""
    losses: ClassVar[tuple[str, ...]]
    """The losses on offer, the default first."""
    rankings: ClassVar[tuple[str, ...]]
    """The scores by which models can be ranked. Higher is better."""

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "name"):  # One without is a base for others.
            OUTPUT_RANKS[cls.name], HEADS[cls.name] = 4 if cls.dense else 2, cls.head

    def __init__(self, description: Description) -> None:
        self.description = description
        self.classes = len(description.class_names)

    @property
    @abstractmethod
    def metric(self) -> str:
        """The score that ranks models unless another is asked for."""

    @property
    def diameter(self) -> float | None:
        """That of the objects that the model knows, in pixels at working scale, if it finds objects."""
        return None

    def working_size(self, size: Size, pixel_size: float | None = None) -> Size:
        """The size at which the model sees an image of `size`."""
        if not self.dense:
            return (side, side) if (side := self.description.input_size) else size
        return working_size(self.description, size, pixel_size)

    @abstractmethod
    def encode(self, target: Any, size: Size, working: Size) -> Array:
        """The training target: a float32 scalar, or a `(*working, 1)` map."""

    @abstractmethod
    def loss(self, name: str, targets: Tensor, probabilities: Tensor, class_weights: Tensor) -> Tensor:
        """The scalar loss of a batch of encoded targets."""

    @abstractmethod
    def decide(self, probabilities: Tensor) -> Tensor:
        """For a batch: class indices per image or per pixel, or a boolean map of peaks. Runs in a graph too."""

    @abstractmethod
    def decode(self, probabilities: Array, size: Size) -> Array:
        """One image's prediction: a class index, a uint8 mask at `size`, or `(n, 3)` rows of x, y, score."""

    @abstractmethod
    def example_stats(self, probabilities: Array, target: Any, size: Size) -> Tally:
        """Compare one image's output with its target."""

    @abstractmethod
    def scores(self, stats: Tally) -> dict[str, float | None]:
        """The metrics of stacked statistics, as fractions. `None` where the examples leave one undefined."""

    def label(self, probabilities: Array) -> tuple[str, float | None]:
        """A whole image's prediction in words, and its probability if it has one."""
        best = int(self.decide(probabilities))
        return self.description.class_names[best], float(probabilities[best])

    def columns(self, probabilities: Array) -> list[tuple[str, str]]:
        """A whole image's prediction as the headings and cells of a table's row."""
        label, probability = self.label(probabilities)
        return [("label", label), ("probability", f"{probability:.6f}")]

    @classmethod
    def as_mask(cls, target: Array) -> Array:
        """For a task whose objects cover areas: the class of each pixel, from which their shapes can be measured."""
        return target

    def measure(self, probabilities: Array, pixels: Array) -> tuple[float, Array]:
        """For a task with a `diameter`: the typical one of the objects found in `pixels`, and their x, y, score."""
        raise NotImplementedError

    def check(self, output: Array, model: str = "The model") -> None:
        """Raise unless one image's output has the meaning that this task gives it."""
        require_probabilities(output, model)

    def prepared(self, model: keras.Model, examples: Iterable[tuple[Any, Size]]) -> keras.Model:
        """The model with which training begins, given each target and its working size, in random order."""
        return model

    def disagreement(self, first: Tensor, second: Tensor, class_weights: Tensor) -> Tensor:
        """The loss for outputs that differ between two views of the same images."""
        return losses.disagreement(first, second)

    def class_weights(self, targets: Iterable[Any], balance: float) -> Array:
        """The factor of each class in the loss. A `balance` of 1 makes rare classes count as much as common ones."""
        counts = self.class_counts(targets) if balance else np.ones(self.classes)
        return np.maximum(counts, 1).astype(np.float32) ** -balance

    def class_counts(self, targets: Iterable[Any]) -> Array:
        """How often each class occurs, in images or pixels."""
        counts = (np.bincount(np.ravel(target), minlength=self.classes)[: self.classes] for target in targets)
        return sum(counts, np.zeros(self.classes, int))

    def best_threshold(self, stats: Tally) -> float:
        """The threshold at which these examples score best, where the task has one to choose."""
        return self.description.threshold

    def recalls(self, stats: Tally) -> tuple[Array, Array]:
        """Thresholds in rising order, and how many of the true positives reach each. The first counts them all."""
        raise InputError(f"A model for {self.name} has no threshold that a sensitivity could choose.")

    def threshold_at(self, stats: Tally, sensitivity: float) -> float:
        """The highest threshold at which these examples have this sensitivity."""
        thresholds, found = self.recalls(stats)
        if not found[0]:
            raise InputError("The validation data has no positive example, so no threshold gives a sensitivity.")
        return float(np.clip(thresholds[found >= sensitivity * found[0]][-1], 1e-7, 1 - 1e-7))


def stack(stats: Sequence[Tally]) -> Tally:
    """Join examples' statistics along a new first axis, from which any subset or resample can then be scored."""
    return {key: np.stack([stats[key] for stats in stats]) for key in stats[0]}


def rows_of(stats: Tally, rows: Array) -> Tally:
    return {key: values[rows] for key, values in stats.items()}


def require_probabilities(output: Array, model: str = "The model") -> None:
    """Check one image's output. Logits, or a lone sigmoid for two classes, give plausible, wrong results."""
    if output.ndim == 3 and not (output := output[~np.isnan(output[..., 0])][None]).size:  # It is all nodata.
        return
    is_heat_map = output.ndim == 3 and output.shape[-1] == 1
    is_softmax = output.shape[-1] > 1 and np.allclose(output.sum(axis=-1), 1, atol=0.02)
    if not (output.min() >= 0 and output.max() <= 1.02 and (is_heat_map or is_softmax)):
        raise InputError(
            f"{model} does not give probabilities. Expected a softmax over two or more classes, or one sigmoid heat "
            f"map. Received {output.shape[-1]} channels with values from {output.min():.3g} to {output.max():.3g}."
        )
