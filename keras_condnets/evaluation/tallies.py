"""Comparing a model's output with a dataset's targets."""

from collections.abc import Sequence

import numpy as np

from keras_condnets.data import Dataset
from keras_condnets.inference import Predictor
from keras_condnets.tasks.task import Tally, Task, rows_of, stack
from keras_condnets.zoo.cards import Scores


def tally_dataset(predictor: Predictor, dataset: Dataset) -> Tally:
    """One tally for each example, stacked in the dataset's order."""
    table = dataset.table
    images = ((dataset.image(i), pixel_size) for i, pixel_size in enumerate(table["pixel_size"]))
    outputs = zip(predictor.probabilities(images), zip(table["height"], table["width"], strict=True), strict=True)
    return stack([predictor.task.tally(output, dataset.target(i), size) for i, (output, size) in enumerate(outputs)])


def scores_by_domain(task: Task, tallies: Tally, domains: Sequence[str]) -> dict[str, Scores]:
    """Each domain's scores, in the order in which the domains first appear."""
    names = np.asarray(domains)
    return {str(name): task.scores(rows_of(tallies, names == name)) for name in dict.fromkeys(domains)}
