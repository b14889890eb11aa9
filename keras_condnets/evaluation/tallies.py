"""Comparing a model's output with a dataset's targets."""

import sys
from collections.abc import Iterable, Sequence

import numpy as np
from rich.console import Console
from rich.progress import track

from keras_condnets.data import Dataset
from keras_condnets.inference import Predictor
from keras_condnets.tasks.scale import Size
from keras_condnets.tasks.task import Array, Tally, Task, rows_of, stack
from keras_condnets.zoo.cards import Scores


def tally_dataset(
    predictor: Predictor,
    dataset: Dataset,
    progress: bool = False,
    images: Iterable[tuple[Array, float | None]] | None = None,
) -> Tally:
    """One tally for each example, stacked in the dataset's order. `images`, with pixel sizes, stand in for its own."""
    table = dataset.table
    if images is None:
        images = ((dataset.image(i), pixel_size) for i, pixel_size in enumerate(table["pixel_size"]))
    outputs: Iterable[tuple[Array, Size]] = zip(
        predictor.probabilities(images), zip(table["height"], table["width"], strict=True), strict=True
    )
    if progress and sys.stderr.isatty():
        outputs = track(outputs, "Scoring", len(dataset), console=Console(stderr=True), transient=True)
    return stack([predictor.task.tally(output, dataset.target(i), size) for i, (output, size) in enumerate(outputs)])


def scores_by_domain(task: Task, tallies: Tally, domains: Sequence[str]) -> dict[str, Scores]:
    """Each domain's scores, in the order in which the domains first appear."""
    names = np.asarray(domains)
    return {str(name): task.scores(rows_of(tallies, names == name)) for name in dict.fromkeys(domains)}
