"""Scoring a model on a dataset, with bootstrap intervals that resample whole groups."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from rich.console import Console
from rich.progress import track

from keras_condnets.data import Dataset, ImageSource
from keras_condnets.data.columns import candidates
from keras_condnets.data.leakage import connect, group_codes, same_code
from keras_condnets.data.volumes import VolumeDataset
from keras_condnets.inference import Predictor
from keras_condnets.tasks.task import Tally, Task, rows_of, stack
from keras_condnets.tasks.volume_scores import volume_stats
from keras_condnets.types import Array
from keras_condnets.zoo.cards import Scores

type Interval = list[float] | None
type Scorer = Callable[[Array], Iterator[Scores]]
"""Takes `(resamples, examples)`, how often each example was drawn, and gives the scores of each resample."""

LEVEL = 0.95
FEWEST_UNITS = 5
"""With fewer, an interval would look precise and mean little."""
_WEIGHTS_AT_ONCE = 2**21


def dataset_stats(
    predictor: Predictor,
    dataset: Dataset,
    progress: bool = False,
    images: Iterable[ImageSource | tuple[Array, float | None]] | None = None,
) -> Tally:
    """Per-example statistics, stacked in the dataset's order. `images`, with pixel sizes, replace its own."""
    task, dataset = predictor.task, dataset.read_as(predictor.task.description)
    stats: Iterable[Tally]
    if images is None and isinstance(dataset, VolumeDataset):
        stats = (_whole_volume(predictor, dataset, i) for i in range(len(dataset)))
    else:
        outputs = predictor.probabilities(dataset.sources() if images is None else images)
        examples = enumerate(zip(outputs, dataset.table["height"], dataset.table["width"], strict=True))
        stats = (
            task.example_stats(output, dataset.target(i), (height, width)) for i, (output, height, width) in examples
        )
    if progress and sys.stderr.isatty():
        stats = track(stats, "Scoring", len(dataset), console=Console(stderr=True), transient=True)
    return stack(list(stats))


def _whole_volume(predictor: Predictor, dataset: VolumeDataset, i: int) -> Tally:
    """A mask is scored on the volume's own grid, and a label by the mean of the slices' probabilities."""
    task, outputs = predictor.task, predictor.probabilities(dataset.slices(i))
    if not task.dense:
        return task.example_stats(np.mean(list(outputs), axis=0), dataset.target(i), (1, 1))
    masks = dataset.masks(i)
    pairs = zip(outputs, dataset.scored(len(masks)), strict=True)
    return volume_stats(stack([task.example_stats(output, masks[k], masks[k].shape) for output, k in pairs]))


def scores_by_domain(task: Task, stats: Tally, domains: Sequence[str]) -> dict[str, Scores]:
    """Each domain's scores, in the order in which the domains first appear."""
    names = np.asarray(domains)
    return {str(name): task.scores(rows_of(stats, names == name)) for name in dict.fromkeys(domains)}


def resampling_units(dataset: Dataset) -> tuple[Array, str]:
    """A number for each example, shared by those that are drawn together, and what to call such a unit."""
    groups = {role: codes for role, codes in group_codes(dataset.table).items() if (codes >= 0).any()}
    units = connect(len(dataset), map(same_code, (*groups.values(), dataset.copies())))
    if not groups:
        return units, "image"
    role = next(iter(groups))
    likely = candidates(role, dataset.table.columns.drop(role))
    return units, dataset.options.columns.get(role) or next(iter(likely), role)


def intervals(scorer: Scorer, units: Array, resamples: int, seed: int) -> dict[str, Interval]:
    """The percentile interval of each score that is defined in at least half of the resamples."""
    distinct, members = np.unique(units, return_inverse=True)
    count, random = len(distinct), np.random.default_rng(seed)
    if count < FEWEST_UNITS or not resamples:
        return {}
    step = max(1, _WEIGHTS_AT_ONCE // len(units))
    drawn: list[Scores] = []
    for start in range(0, resamples, step):
        picks = random.integers(count, size=(min(step, resamples - start), count))
        drawn += scorer(np.stack([np.bincount(row, minlength=count)[members] for row in picks], dtype=float))
    defined = {name: [value for scores in drawn if (value := scores[name]) is not None] for name in drawn[0]}
    tails = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
    return {
        name: np.quantile(values, tails).tolist() for name, values in defined.items() if 2 * len(values) >= resamples
    }
