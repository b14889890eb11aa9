"""What a report does differently for each task: resampling, finding the worst examples, and showing them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from keras_condnets.evaluation.report import percent, words
from keras_condnets.evaluation.scoring import Scorer
from keras_condnets.inference.writers.overlays import class_color, overlay
from keras_condnets.tasks import Classification, Detection, Segmentation, Tally, Task, metrics
from keras_condnets.tasks.task import stack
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
    def scorer(self, tallies: Tally) -> Scorer:
        """`Task.scores` for many resamples of these examples, without copying or sorting them for each."""

    @abstractmethod
    def worst_first(self, tallies: Tally) -> Array:
        """The positions of the examples that have a mistake."""

    @abstractmethod
    def panels(self, image: Array, target: Any, outputs: Mapping[str, Array]) -> list[Panel]:
        """Pictures of one example, given the probabilities of one or more named models."""

    @abstractmethod
    def verdict(self, probabilities: Array, target: Any, size: Size) -> str:
        """A few words on how a model did on one example."""

    def confusion(self, tallies: Tally) -> Array | None:
        """True classes in rows, and predicted ones in columns."""
        return None

    def reliability(self, tallies: Tally) -> Array | None:
        """The `metrics.reliability` table of all the examples."""
        return None

    @property
    def legend(self) -> dict[str, str]:
        """The CSS colour of each class in `panels`."""
        return {}


class ClassificationView(View):
    counts = "image"

    def scorer(self, tallies: Tally) -> Scorer:
        truth, probabilities = tallies["truth"], tallies["probabilities"]
        correct = self.task.decide(probabilities) == truth
        confidence, likeliest = probabilities.max(axis=-1), probabilities.argmax(axis=-1) == truth
        bins = metrics.confidence_bins(confidence)
        ranked = range(self.task.classes == 2, self.task.classes * (self.task.classes <= MOST_CLASSES_FOR_AUC_INTERVAL))
        places = [_places(probabilities[:, k], truth == k) for k in ranked]

        def score(weights: Array) -> Iterator[Scores]:
            for drawn in weights:
                hits, counts = np.bincount(truth, drawn * correct), np.bincount(truth, drawn)
                table = np.stack([np.bincount(bins, drawn * x) for x in (1, confidence, likeliest)])
                aucs = [metrics.auc(*np.bincount(place, drawn, 2 * n).reshape(2, n)) for place, n in places]
                yield {
                    "accuracy": metrics.ratio(hits.sum(), counts.sum()),
                    "balanced_accuracy": float(np.mean(hits[counts > 0] / counts[counts > 0])),
                    "auc": metrics.mean_of_defined(aucs),
                    "calibration_error": metrics.calibration_error(table),
                }

        return score

    def worst_first(self, tallies: Tally) -> Array:
        truth, probabilities = tallies["truth"], tallies["probabilities"]
        wrong = np.flatnonzero(self.task.decide(probabilities) != truth)
        return wrong[np.argsort(probabilities[wrong, truth[wrong]], kind="stable")]

    def panels(self, image: Array, target: int, outputs: Mapping[str, Array]) -> list[Panel]:
        return [Panel(self.names[target], overlay(image, None, self.task, 224))]

    def verdict(self, probabilities: Array, target: int, size: Size) -> str:
        answer = int(self.task.decode(probabilities, size))
        judged = "right" if answer == target else f"taken for {self.names[answer]}"
        return f"{self.names[target]}, {judged} ({percent(probabilities[answer])}%)"

    def confusion(self, tallies: Tally) -> Array:
        pairs = tallies["truth"] * self.task.classes + self.task.decide(tallies["probabilities"])
        return np.bincount(pairs, minlength=self.task.classes**2).reshape(self.task.classes, -1)

    def reliability(self, tallies: Tally) -> Array:
        return metrics.reliability(tallies["probabilities"], tallies["truth"])


def _places(scores: Array, positive: Array) -> tuple[Array, int]:
    """Each example's cell in a `(2, n)` table for `metrics.auc`. Scores between the same two positives share one."""
    steps = np.unique(scores[positive])
    columns = 2 * len(steps) + 1
    return steps.searchsorted(scores, "left") + steps.searchsorted(scores, "right") + columns * positive, columns


class DenseView(View):
    """A dense task's tallies are counts, so those of a resample are one weighted sum."""

    def scorer(self, tallies: Tally) -> Scorer:
        flat = {key: values.reshape(len(values), -1).astype(float) for key, values in tallies.items()}

        def score(weights: Array) -> Iterator[Scores]:
            sums = {key: (weights @ flat[key]).reshape(-1, 1, *tallies[key].shape[1:]) for key in tallies}
            return (self.task.scores({key: sums[key][i] for key in sums}) for i in range(len(weights)))

        return score

    @abstractmethod
    def mistakes(self, tallies: Tally) -> Array:
        """How many pixels or points each example has wrong."""

    def worst_first(self, tallies: Tally) -> Array:
        # On its own, a speck on an empty image scores as badly as can be. So each is scored with an average image.
        average = {key: values.mean(axis=0) for key, values in tallies.items()}
        wrong = np.flatnonzero(self.mistakes(tallies))
        pairs = ({key: np.stack([tallies[key][row], average[key]]) for key in tallies} for row in wrong)
        return wrong[np.argsort([self.task.scores(pair)[self.task.metric] or 0 for pair in pairs], kind="stable")]

    def panels(self, image: Array, target: Array, outputs: Mapping[str, Array]) -> list[Panel]:
        answers = [(name, self.task.decode(output, image.shape[:2])) for name, output in outputs.items()]
        layers = [("Image", None), ("Label", target), *answers]
        return [Panel(title, overlay(image, answer, self.task, 512)) for title, answer in layers]

    def verdict(self, probabilities: Array, target: Array, size: Size) -> str:
        scores = self.task.scores(stack([self.task.tally(probabilities, target, size)]))
        return " · ".join(
            f"{words(name)} {percent(scores[name])}" for name in (self.task.metric, "precision", "recall")
        )


class SegmentationView(DenseView):
    counts = "pixel"

    def mistakes(self, tallies: Tally) -> Array:
        return np.asarray(tallies["confusion"].sum(axis=(1, 2)) - tallies["confusion"].trace(axis1=1, axis2=2))

    def confusion(self, tallies: Tally) -> Array:
        return np.asarray(tallies["confusion"].sum(axis=0))

    def reliability(self, tallies: Tally) -> Array:
        return np.asarray(tallies["reliability"].sum(axis=0))

    @property
    def legend(self) -> dict[str, str]:
        return {name: "#{:02x}{:02x}{:02x}".format(*class_color(i)) for i, name in enumerate(self.names) if i}


class DetectionView(DenseView):
    counts = "point"

    def mistakes(self, tallies: Tally) -> Array:
        matched, found, true = tallies["counts"].T
        return np.asarray(found + true - 2 * matched)


_VIEWS: dict[type[Task], type[View]] = {
    Classification: ClassificationView,
    Segmentation: SegmentationView,
    Detection: DetectionView,
}


def view_of(task: Task) -> View:
    return _VIEWS[type(task)](task)
