"""Scores of masks volume by volume, so that a small organ or a small patient counts as much as a large one."""

import numpy as np

from keras_condnets.tasks import metrics
from keras_condnets.tasks.task import Tally
from keras_condnets.types import Array

_NAMES = ("dice", "iou", "precision", "recall")


def volume_stats(slices: Tally) -> Tally:
    """One volume's statistics, from the stacked ones of its slices. Like those, they add up over examples."""
    stats = {key: values.sum(axis=0) for key, values in slices.items()}
    confusion = stats["confusion"]
    common, true, found = confusion.diagonal()[1:], confusion.sum(axis=1)[1:], confusion.sum(axis=0)[1:]
    parts = np.array([2 * common, common, common, common])
    wholes = np.array([true + found, true + found - common, found, true])
    return stats | {"by_volume": np.stack([parts / np.maximum(wholes, 1), wholes > 0])}


def volume_scores(stats: Tally) -> dict[str, float | None]:
    """The mean over volumes, and then over the classes but the first. Nothing if the examples are no volumes."""
    if "by_volume" not in stats:
        return {}
    sums: Array = stats["by_volume"].sum(axis=0)
    return {
        name: metrics.mean_of_defined(list(map(metrics.ratio, totals, counts, strict=True)))
        for name, totals, counts in zip(_NAMES, *sums, strict=True)
    }
