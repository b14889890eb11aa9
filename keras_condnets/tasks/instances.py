"""An outline for each object: interiors and boundaries in, a watershed out."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_condnets.models.adapt import Head
from keras_condnets.models.description import carry
from keras_condnets.tasks import losses, metrics, watershed
from keras_condnets.tasks.classification import choose_class
from keras_condnets.tasks.task import IGNORE, Tally, Task, at_size
from keras_condnets.types import Array, Size, Tensor

BACKGROUND, BOUNDARY = "background", "boundary"
BORDER = 2
"""The width of the boundary at working scale. In a thin object it is narrower, to leave an interior."""
SAMPLED = 64
SPECK = 1 / 5
"""Objects below this share of the usual diameter are dropped."""
THRESHOLDS = np.array([0.35, 0.5, 0.65, 0.8])
"""For the interior. A higher one parts more of the objects that touch, and drops the unsure ones."""


class Instances(Task):
    """The output is a softmax over the background, the interior of each class of object, and the boundary.

    Targets and predictions are HW int32 images that number the objects, with 0 for the background and
    `watershed.UNKNOWN` for pixels that count for nothing. A target's number `n` is of class `(n - 1) % len(kinds)`.
    """

    name = target = output = "instances"
    roles = ("instances", "mask", "points")
    head = Head("softmax", 3)
    starts_from = ("segmentation", "detection")
    dense = True
    losses = ("cross_entropy+dice", "cross_entropy")
    rankings = ("f_score", "panoptic_quality", "aji")

    @property
    def metric(self) -> str:
        return "f_score"

    @property
    def kinds(self) -> tuple[str, ...]:
        """The classes of the objects."""
        return self.description.class_names[1:-1]

    @property
    def diameter(self) -> float | None:
        return self.description.diameter

    @classmethod
    def as_mask(cls, target: Array) -> Array:
        return np.select([target < 0, watershed.outlines(target)], [IGNORE, 0], target > 0).astype(np.uint8)

    def prepared(self, model: keras.Model, examples: Iterable[tuple[Array, Size]]) -> keras.Model:
        """It notes the size of the objects. Each image counts alike, however many it has."""
        sampled = islice(((target, working) for target, working in examples if target.max() > 0), SAMPLED)
        areas = [np.median(areas_of(target)) * np.prod(working) / target.size for target, working in sampled]
        carry(model, diameter=round(diameter_of(np.median(areas)), 1) if areas else None)
        return model

    def encode(self, target: Array, size: Size, working: Size) -> Array:
        numbers = watershed.resized(target, working)
        depth, deepest = watershed.depths(numbers)
        classes = np.where(
            depth > np.minimum(BORDER, deepest / 2), (numbers - 1) % len(self.kinds) + 1, self.classes - 1
        )
        return np.select([numbers > 0, numbers == 0], [classes, 0], IGNORE).astype(np.uint8)[..., None]

    def loss(self, name: str, targets: Tensor, probabilities: Tensor, class_weights: Tensor) -> Tensor:
        truth = ops.cast(targets == ops.arange(self.classes, dtype="float32"), "float32")
        return losses.named(name, truth, probabilities, class_weights)

    def decide(self, probabilities: Tensor) -> Tensor:
        return choose_class(probabilities, self.description.threshold)

    def is_foreground(self, probabilities: Array) -> Array:
        """False at nodata, which is NaN."""
        return np.asarray(probabilities[..., 0] <= 0.5)

    def flood(self, probabilities: Array) -> Array:
        """Numbers at working scale that reach a little beyond the objects, for `is_foreground` to trim."""
        interior = probabilities[..., 1:-1].sum(axis=-1)
        return watershed.flood(interior, self.is_foreground(probabilities), self.description.threshold)

    def votes(self, probabilities: Array) -> Array:
        """The likeliest of `kinds` at each interior pixel, and -1 elsewhere. An object is of the commonest one."""
        interiors = probabilities[..., 1:-1]
        return np.where(interiors.sum(axis=-1) >= self.description.threshold, interiors.argmax(axis=-1), -1)

    def least_area(self, size: Size, working: Size) -> float:
        """In the pixels of an image of `size`. Anything smaller is a speck."""
        return np.pi / 4 * (SPECK * (self.diameter or 0)) ** 2 * size[0] * size[1] / (working[0] * working[1])

    def decode(self, probabilities: Array, size: Size) -> Array:
        """Objects are numbered from 1, in the order in which a row-by-row scan meets them."""
        numbers = watershed.resized(self.flood(probabilities), size)
        numbers = numbers * self.is_foreground(at_size(probabilities, size))
        pixels = np.flatnonzero(numbers)
        found, first, areas = np.unique(numbers.flat[pixels], return_index=True, return_counts=True)
        kept = areas >= self.least_area(size, probabilities.shape[:2])
        renumbered = np.zeros(numbers.max() + 1, np.int32)
        renumbered[found[kept][np.argsort(first[kept])]] = np.arange(kept.sum()) + 1
        return np.asarray(renumbered[numbers])

    def measure(self, probabilities: Array, pixels: Array) -> tuple[float, Array]:
        y, x = np.nonzero(numbers := self.decode(probabilities, probabilities.shape[:2]))
        areas, *sums = (np.bincount(numbers[y, x], values)[1:] for values in (None, x, y, 1 - probabilities[y, x, 0]))
        return float(diameter_of(np.median(areas))) if len(areas) else 0, np.transpose(sums / areas)

    def example_stats(self, probabilities: Array, target: Array, size: Size) -> Tally:
        found = self.decode(probabilities, size)
        stats, pairs = compare_objects(found, target)

        def counts_at(threshold: float) -> Array:
            if threshold == self.description.threshold:
                return stats["counts"]
            other = type(self)(replace(self.description, threshold=threshold))
            return compare_objects(other.decode(probabilities, size), target)[0]["counts"]

        stats["counts_by_threshold"] = np.array(list(map(counts_at, THRESHOLDS)))
        if (kinds := len(self.kinds)) > 1:
            votes = self.votes(at_size(probabilities, size))
            cells = (found * kinds + votes)[votes >= 0]
            chosen = np.bincount(cells, minlength=(found.max() + 1) * kinds).reshape(-1, kinds).argmax(axis=1)
            stats["same_class"] = np.sum(chosen[pairs[:, 0]] == (pairs[:, 1] - 1) % kinds)
        return stats

    def scores(self, stats: Tally) -> dict[str, float | None]:
        total: dict[str, Any] = {key: values.sum(axis=0) for key, values in stats.items()}
        matched, found, true = total["counts"]
        return {
            "f_score": metrics.ratio(2 * matched, found + true),
            "precision": metrics.ratio(matched, found),
            "recall": metrics.ratio(matched, true),
            "panoptic_quality": metrics.ratio(2 * total["matched_iou"], found + true),
            "aji": metrics.ratio(*total["aji"]),
            "count_error": metrics.ratio(total["miscounted"], true),
            **({"class_accuracy": metrics.ratio(total["same_class"], matched)} if "same_class" in total else {}),
        }

    def best_threshold(self, stats: Tally) -> float:
        matched, found, true = stats["counts_by_threshold"].sum(axis=0).T
        return metrics.best_of(THRESHOLDS, 2 * matched / np.maximum(found + true, 1))

    def class_counts(self, targets: Iterable[Array]) -> Array:
        return super().class_counts(self.encode(target, target.shape, target.shape) for target in targets)


def areas_of(numbers: Array) -> Array:
    return np.unique(numbers[numbers > 0], return_counts=True)[1]


def diameter_of(area: Any) -> Any:
    """Of a disc with that area."""
    return 2 * np.sqrt(area / np.pi)


def compare_objects(found: Array, truth: Array) -> tuple[Tally, Array]:
    """One image's statistics, and the `(n, 2)` numbers of the found and true objects whose IoU is above a half.

    The aggregated Jaccard index is that of Kumar et al. 2017. Pixels that are `UNKNOWN` in `truth` are left out, and
    so is a found object that lies mostly on them.
    """
    known = truth != watershed.UNKNOWN
    if not known.all():
        is_scored = 2 * np.bincount(found.ravel(), known.ravel()) >= np.bincount(found.ravel())
        found, truth = (found * is_scored[found])[known], truth[known]
    found_areas, true_areas = (np.bincount(numbers.ravel(), minlength=1) for numbers in (found, truth))
    found_areas[0] = true_areas[0] = 0
    both = (found > 0) & (truth > 0)
    codes, common = np.unique(found[both].astype(np.int64) * len(true_areas) + truth[both], return_counts=True)
    ours, theirs = np.divmod(codes, len(true_areas))
    union = found_areas[ours] + true_areas[theirs] - common
    matched = 2 * common > union

    by_iou = np.argsort(-common / union, kind="stable")
    best = by_iou[np.unique(theirs[by_iou], return_index=True)[1]]
    unpaired = np.delete(found_areas, ours[best]).sum() + np.delete(true_areas, theirs[best]).sum()
    whole, counts = union[best].sum() + unpaired, [matched.sum(), *map(np.count_nonzero, (found_areas, true_areas))]
    stats = {
        "counts": np.array(counts),
        "matched_iou": np.sum(common[matched] / union[matched]),
        "aji": np.array([common[best].sum() / max(whole, 1), whole > 0]),
        "miscounted": np.abs(counts[1] - counts[2]),
    }
    return stats, np.column_stack([ours, theirs])[matched]
