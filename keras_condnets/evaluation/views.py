"""What a report does differently for each kind of prediction: resampling, and finding and showing mistakes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from keras_condnets.evaluation.report import percent, words
from keras_condnets.evaluation.scoring import Scorer
from keras_condnets.inference.overlays import class_color, overlay
from keras_condnets.tasks import Classification, Tally, Task, metrics
from keras_condnets.tasks.task import rows_of, stack
from keras_condnets.tasks.values import Values
from keras_condnets.types import Array, Size
from keras_condnets.zoo.cards import Scores

MOST_CLASSES_FOR_AUC_INTERVAL = 20
"""AUC takes a pass over the examples for each class, in each resample."""


class Panel(NamedTuple):
    title: str
    picture: Image.Image


class View(ABC):
    """A task's results as a report presents them. `probabilities`, `target` and `size` are as in `Task`."""

    counts: ClassVar[str]
    """What `confusion` and `reliability` count."""

    def __init__(self, task: Task) -> None:
        self.task, self.names = task, task.description.class_names

    @abstractmethod
    def scorer(self, stats: Tally) -> Scorer:
        """`Task.scores` for many resamples of these examples, without copying or sorting them for each."""

    @abstractmethod
    def worst_first(self, stats: Tally) -> Array:
        """The positions of the examples that have a mistake."""

    @abstractmethod
    def panels(self, image: Array, target: Any, outputs: Mapping[str, Array]) -> list[Panel]:
        """Pictures of one example, given the probabilities of one or more named models."""

    @abstractmethod
    def verdict(self, probabilities: Array, target: Any, size: Size) -> str:
        """A few words on how a model did on one example."""

    def confusion(self, stats: Tally) -> Array | None:
        """True classes in rows, and predicted ones in columns."""
        return None

    def reliability(self, stats: Tally) -> Array | None:
        """The `metrics.reliability` table of all the examples."""
        return None

    @property
    def legend(self) -> dict[str, str]:
        """The CSS colour of each class in `panels`."""
        return {}


class ClassificationView(View):
    counts = "image"
    task: Classification

    def scorer(self, stats: Tally) -> Scorer:
        score = self.task.weighted_scores(stats, auc=self.task.classes <= MOST_CLASSES_FOR_AUC_INTERVAL)
        return lambda weights: map(score, weights)

    def worst_first(self, stats: Tally) -> Array:
        truth, probabilities = stats["truth"], stats["probabilities"]
        wrong = np.flatnonzero(self.task.decide(probabilities) != truth)
        return wrong[np.argsort(probabilities[wrong, truth[wrong]], kind="stable")]

    def panels(self, image: Array, target: int, outputs: Mapping[str, Array]) -> list[Panel]:
        return [Panel(self.names[target], overlay(image, None, self.task, 224))]

    def verdict(self, probabilities: Array, target: int, size: Size) -> str:
        predicted = int(self.task.decode(probabilities, size))
        outcome = "correct" if predicted == target else f"predicted as {self.names[predicted]}"
        return f"{self.names[target]}, {outcome} ({percent(probabilities[predicted])}%)"

    def confusion(self, stats: Tally) -> Array:
        pairs = stats["truth"] * self.task.classes + self.task.decide(stats["probabilities"])
        return np.bincount(pairs, minlength=self.task.classes**2).reshape(self.task.classes, -1)

    def reliability(self, stats: Tally) -> Array:
        return metrics.reliability(stats["probabilities"], stats["truth"])


class ValuesView(View):
    counts = "image"
    task: Values

    def scorer(self, stats: Tally) -> Scorer:
        rows = np.arange(len(stats["truth"]))
        return lambda weights: (self.task.scores(rows_of(stats, rows.repeat(drawn))) for drawn in weights.astype(int))

    def worst_first(self, stats: Tally) -> Array:
        errors = self.task.errors(stats)
        return np.argsort(-errors, kind="stable")[: np.count_nonzero(errors)]

    def panels(self, image: Array, target: Array, outputs: Mapping[str, Array]) -> list[Panel]:
        return [Panel(self.task.in_words(target) or "none", overlay(image, None, self.task, 224))]

    def verdict(self, probabilities: Array, target: Array, size: Size) -> str:
        return f"{self.task.in_words(target) or 'none'}, predicted as {self.task.label(probabilities)[0] or 'none'}"


class DenseView(View):
    """A dense task's per-example statistics are counts, so those of a resample are one weighted sum."""

    def scorer(self, stats: Tally) -> Scorer:
        flat = {key: values.reshape(len(values), -1).astype(float) for key, values in stats.items()}

        def score(weights: Array) -> Iterator[Scores]:
            sums = {key: (weights @ flat[key]).reshape(-1, 1, *stats[key].shape[1:]) for key in stats}
            return (self.task.scores({key: sums[key][i] for key in sums}) for i in range(len(weights)))

        return score

    @abstractmethod
    def mistakes(self, stats: Tally) -> Array:
        """How many pixels or points each example has wrong."""

    def worst_first(self, stats: Tally) -> Array:
        # Alone, one false pixel in an empty image would score 0. So each image is pooled with an average one.
        average = {key: values.mean(axis=0) for key, values in stats.items()}
        wrong = np.flatnonzero(self.mistakes(stats))
        pairs = ({key: np.stack([stats[key][row], average[key]]) for key in stats} for row in wrong)
        return wrong[np.argsort([self.task.scores(pair)[self.task.metric] or 0 for pair in pairs], kind="stable")]

    def panels(self, image: Array, target: Array, outputs: Mapping[str, Array]) -> list[Panel]:
        predictions = [(name, self.task.decode(output, image.shape[:2])) for name, output in outputs.items()]
        layers = [("Image", None), ("Label", target), *predictions]
        return [Panel(title, overlay(image, drawn, self.task, 512)) for title, drawn in layers]

    def verdict(self, probabilities: Array, target: Array, size: Size) -> str:
        scores = self.task.scores(stack([self.task.example_stats(probabilities, target, size)]))
        return " · ".join(
            f"{words(name)} {percent(scores[name])}" for name in (self.task.metric, "precision", "recall")
        )


class SegmentationView(DenseView):
    counts = "pixel"

    def mistakes(self, stats: Tally) -> Array:
        return np.asarray(stats["confusion"].sum(axis=(1, 2)) - stats["confusion"].trace(axis1=1, axis2=2))

    def confusion(self, stats: Tally) -> Array:
        return np.asarray(stats["confusion"].sum(axis=0))

    def reliability(self, stats: Tally) -> Array:
        return np.asarray(stats["reliability"].sum(axis=0))

    @property
    def legend(self) -> dict[str, str]:
        return {name: "#{:02x}{:02x}{:02x}".format(*class_color(i)) for i, name in enumerate(self.names) if i}


class DetectionView(DenseView):
    counts = "point"

    def mistakes(self, stats: Tally) -> Array:
        matched, found, true = stats["counts"].T
        return np.asarray(found + true - 2 * matched)


class InstancesView(DetectionView):
    counts = "object"


_VIEWS: dict[str, type[View]] = {
    "label": ClassificationView,
    "mask": SegmentationView,
    "points": DetectionView,
    "instances": InstancesView,
    "values": ValuesView,
}
"""By `Task.output`."""


def view_of(task: Task) -> View:
    return _VIEWS[task.output](task)
