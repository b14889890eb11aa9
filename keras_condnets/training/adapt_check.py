"""Judging a model without labels: what it is indifferent to, how steady it is, and whether adapting went astray."""

from collections.abc import Callable

import numpy as np

from keras_condnets.tasks.classification import choose_class
from keras_condnets.training.adapt_teachers import SCARCE, Symmetries, Teacher, agreement
from keras_condnets.types import Array

INDIFFERENT = 0.75
"""A change is a symmetry if it keeps this share of the agreement that a small shift keeps."""
ERRATIC = 0.3
"""With a lower steadiness, a model has nothing to teach itself."""
LEAST_AGREEMENT, LEAST_RETAINED = 0.6, 0.7
SURE, FEWEST_SURE = 0.8, 5
DIVERGED = "the training diverged."


def find_symmetries(teacher: Teacher, images: Array) -> Symmetries:
    """Measured, since a mirror image is another digit or the other lung, and the same tissue or roof."""
    plain, step = teacher.predict(images), max(1, images.shape[1] // 24)

    def kept(change: Callable[[Array], Array], undo: Callable[[Array], Array]) -> float:
        changed = teacher.predict(change(images))
        return agreement(plain, undo(changed) if teacher.task.dense else changed)

    least = INDIFFERENT * kept(lambda x: np.roll(x, step, (1, 2)), lambda x: np.roll(x, -step, (1, 2)))
    mirrors = kept(lambda x: x[:, :, ::-1], lambda x: x[:, :, ::-1]) >= least
    turns = mirrors and kept(lambda x: np.rot90(x, 1, (1, 2)), lambda x: np.rot90(x, -1, (1, 2))) >= least
    inverts = not teacher.task.dense and kept(lambda x: 255 - x, lambda x: x) >= least
    return Symmetries("all" if turns else "horizontal" if mirrors else "none", inverts)


def retained(before: Array, after: Array, threshold: float, new_threshold: float) -> Array:
    """For each class that ends up scarce, the share of its sure images or pixels that it keeps. 1 for the others.

    A class that stays common may rightly lose many: in a new domain, one class often collects the mistakes.
    """
    if before.shape[-1] == 1:  # A heat map.
        before, after = (np.concatenate([1 - heat, heat], axis=-1) for heat in (before, after))
    classes = np.arange(before.shape[-1])
    sure = (choose_class(before, threshold)[..., None] == classes) & (before >= SURE)
    sure, given = sure.reshape(-1, len(classes)), choose_class(after, new_threshold).reshape(-1, 1) == classes
    at_risk = (sure.sum(axis=0) >= FEWEST_SURE) & (given.mean(axis=0) < SCARCE / len(classes))
    return np.where(at_risk, (sure & given).sum(axis=0) / np.maximum(sure.sum(axis=0), 1), 1)


class Judge:
    """Measures the model that `teacher` follows, now and once it has learned from all but the first `held_out` images.

    Attributes:
        checks: The measures so far, by name.
        threshold: For the model as it was last measured.
    """

    def __init__(self, teacher: Teacher, images: Array, held_out: int) -> None:
        self.teacher, self.images, self._before = teacher, images, teacher.predict(images)
        self.threshold = teacher.task.description.threshold
        self.symmetries = find_symmetries(teacher, images[:held_out])
        teacher.hold_out(images[:held_out], self.symmetries)
        self.checks = {"steadiness_before": teacher.steadiness(self.threshold)}

    def reason_not_to_start(self) -> str | None:
        if (before := self.checks["steadiness_before"]) < ERRATIC:
            return (
                f"the model finds nothing in these images that survives a small change to them (steadiness "
                f"{before:.2f}), so it has nothing to teach itself. If they do hold what it should find, label some "
                "and fine-tune it."
            )
        if before > self.teacher.steady:
            return f"the model is steady on these images already (steadiness {before:.2f}), so there is little to gain."
        return None

    def reason_to_undo(self) -> str | None:
        description, after = self.teacher.task.description, self.teacher.predict(self.images)
        if not np.isfinite(after).all():
            return DIVERGED
        self.threshold = self.teacher.threshold(self._before, after)
        kept = retained(self._before, after, description.threshold, self.threshold)
        self.checks |= {
            "steadiness_after": self.teacher.steadiness(self.threshold),
            "agreement": agreement(self._before, after),
            "retained": float(kept.min()),
        }
        if self.checks["retained"] < LEAST_RETAINED:
            name = ("background", *description.class_names)[kept.argmin() - len(kept)]
            return (
                f"adapting lost {1 - kept.min():.0%} of what the model had been sure was {name!r}, a sign of collapse."
            )
        if self.checks["agreement"] < LEAST_AGREEMENT:
            return f"the predictions drifted too far from the original's (agreement {self.checks['agreement']:.2f})."
        if 1 - self.checks["steadiness_after"] > self.teacher.most_unsteadiness * (
            1 - self.checks["steadiness_before"]
        ):
            return f"there was no sign of a gain. {self.summary()}"
        return None

    def summary(self) -> str:
        before, after = self.checks["steadiness_before"], self.checks["steadiness_after"]
        return (
            f"On held-out images, steadiness went from {before:.2f} to {after:.2f}. "
            f"Agreement with the original is {self.checks['agreement']:.2f}."
        )
