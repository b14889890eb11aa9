"""Fitting the summary of training features, by which a model tells unfamiliar images.

A distance from the training features alone takes a new camera for a new kind of image. So the summary also holds the
direction that leads from the training images, as other cameras might show them, to made-up images of other kinds.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import keras
import numpy as np
from numpy.random import Generator

from keras_condnets import models, zoo
from keras_condnets.data import Dataset, ImageSource, ReadOptions, synthetic
from keras_condnets.data.images.regions import Reader, at_size, fill_nodata, window_of
from keras_condnets.data.images.volume import Slice
from keras_condnets.data.splits import interleaved
from keras_condnets.errors import InputError, require_count
from keras_condnets.inference.inputs import Inputs, Item, list_items
from keras_condnets.inference.predictor import BATCH_PIXELS, working_image
from keras_condnets.inference.tracing import Tracer
from keras_condnets.layers.feature_summary import FeatureSummary
from keras_condnets.models.adapt import with_both_classes
from keras_condnets.models.description import carriers
from keras_condnets.models.features import carry_summary, feature_layers
from keras_condnets.tasks import Task, task_of
from keras_condnets.types import Array, Size

type Opener = Callable[[], AbstractContextManager[ImageSource]]

PIXELS = 10**7
"""About how many the model is shown by default, which takes seconds."""
FEWEST_VIEWS, MOST_VIEWS, VIEWS_OF_EACH = 160, 5000, 8
SIDE = 160
"""Of a dense model's views, unless its images are smaller or it is always given one size."""
ZOOM = 1.45
SLICES = 16
"""How many may be drawn from a volume that is given as a file."""
CLEAN, CAMERA, APPEARANCE, MADE_UP = range(4)
KINDS = (CLEAN, CAMERA, APPEARANCE, MADE_UP, MADE_UP)
"""The views are of these kinds in turn."""
FOLDS, RANK, SHRINKAGE = 4, 96, 0.3
EDGE, LIMIT = 0.97, 0.95
"""The share of training views below a novelty of 1, and of their shifted copies that are not unfamiliar."""
LEAST_GAP = 1.5
"""Between the scores at the edge and at the limit."""


class Views(NamedTuple):
    features: Array
    """`(views, windows, features)`."""
    kinds: Array
    folds: Array

    def where(self, chosen: Array) -> Views:
        return Views(*(values[chosen] for values in self))


def fit_novelty(
    model: zoo.ModelLike, images: Inputs | Dataset, *, views: int | None = None, seed: int = 0
) -> keras.Model:
    """Let a model tell when an image is unlike `images`, which it was trained on. Call it after the last `fit`.

    ```python
    model.fit(images, labels)
    model = kc.fit_novelty(model, images)
    kc.predict(model, "new.png").unfamiliar
    ```

    Args:
        model: A Keras model, a zoo name, a run folder or a `.keras` file.
        images: Whatever `predict` takes, or a `kc.data.Dataset`. Only a sample is read.
        views: How many crops, shifted copies and made-up images to show the model. By default, a few seconds' worth.
        seed: Of those.

    Returns:
        The model, with the summary in it. One from elsewhere has no layer to keep that in, so this is then a copy.
    """
    if views is not None:
        require_count("views", views, 100_000, FEWEST_VIEWS)
    require_count("seed", seed, 2**64, least=0)
    model = zoo.as_model(model)
    model = model if carriers(model) else models.adapt(model)
    tracer, random = Tracer(with_both_classes(model)), np.random.default_rng(seed)
    task = task_of(tracer.model)
    openers = _openers(images, tracer, random)
    sizes = []
    for opener in openers[:9]:
        with opener() as source:
            sizes.append(_working_size(task, source))
    side = _side(tracer, sizes)
    crops = len(openers) * (np.mean(np.prod(sizes, axis=1)) / side**2 if task.dense else 1)
    views = views or _default_views(side, crops)
    count, pieces = views // len(KINDS), []
    # Each file that is decoded should give a few crops. Those of one image follow each other.
    for number, opener in enumerate(openers := openers[: max(1, count // 2 if crops > 4 * len(openers) else count)]):
        with opener() as source:
            share = count * (number + 1) // len(openers) - count * number // len(openers)
            pieces += [(number, piece) for piece in _pieces(task, source, side, share, random)]
    if not pieces:
        raise InputError("Expected images to summarise, and these are all nodata.")
    _summarize(tracer, pieces, side, views, random)
    return model


def fit_novelty_to_tiles(model: keras.Model, tiles: Sequence[Array] | Array, seed: int = 0) -> None:
    """Like `fit_novelty`, in place, for HWC arrays in 0..255 that are at working scale already."""
    tracer, random = Tracer(model), np.random.default_rng(seed)
    side = _side(tracer, [tile.shape[:2] for tile in tiles[:9]])
    pieces = [(number, tiles[i]) for number, i in enumerate(random.permutation(len(tiles)))]
    _summarize(tracer, pieces, side, _default_views(side, len(tiles) * len(tiles[0]) ** 2 / side**2), random)


def _openers(images: Inputs | Dataset, tracer: Tracer, random: Generator) -> list[Opener]:
    """One for each image, and for slices of each volume, in random order."""
    if not isinstance(images, Dataset):
        reading = ReadOptions.for_model(tracer.description, tracer.channels)
        items = list_items(images, lambda _: False, tracer.description)
        items = [item for item in items for _ in range(SLICES if item.volume else 1)]
        return [partial(_open_item, items[i], reading, random.random()) for i in random.permutation(len(items))]
    if not len(images):
        raise InputError("Expected one or more images. Received none.")
    dataset = images if images.channels == tracer.channels else images.with_channels(tracer.channels)
    dataset = dataset.read_as(tracer.description)
    starts = np.concatenate([[0], np.cumsum(dataset.depths)])
    positions = random.permutation(starts[-1])
    rows = np.searchsorted(starts, positions, "right") - 1
    evenly = interleaved(dataset.table["domain"].to_numpy()[rows])  # Or a small domain would hardly be known.
    positions, rows = positions[evenly], rows[evenly]
    return [partial(_open_row, dataset, *pair) for pair in zip(rows, positions - starts[rows], strict=True)]


@contextmanager
def _open_item(item: Item, reading: ReadOptions, depth: float) -> Iterator[ImageSource]:
    """Of a volume, the slice at this share of its depth."""
    with item.open(reading) as source:
        slices = source.stored.slices if isinstance(source.stored, Slice) else None
        yield ImageSource(slices[int(depth * len(slices))], source.options) if slices else source


@contextmanager
def _open_row(dataset: Dataset, row: int, number: int) -> Iterator[ImageSource]:
    slices = dataset.slices(row)  # It keeps the image open.
    yield next(islice(slices, number, None))


def _working_size(task: Task, source: ImageSource) -> Size:
    return task.working_size(source.size, source.pixel_size if task.dense else None)


def _side(tracer: Tracer, sizes: Sequence[Size]) -> int:
    typical, description = max(8, int(np.median(np.min(sizes, axis=1)))), tracer.description
    if not tracer.dense:
        return description.input_size or min(typical, 2 * SIDE)
    return min(typical, SIDE if description.halo is not None else description.input_size or 2 * SIDE)


def _default_views(side: int, crops: float) -> int:
    return int(max(FEWEST_VIEWS, min(PIXELS / side**2, VIEWS_OF_EACH * crops, MOST_VIEWS)))


def _pieces(task: Task, source: ImageSource, side: int, count: int, random: Generator) -> list[Array]:
    """A classifier's image, or up to `count` crops at working scale that are large enough to zoom out."""
    if not task.dense:
        return [at_size(working_image(task, source), (side, side))]
    read = source.at(size := _working_size(task, source))
    crops = (_crop(read, size, round(side * ZOOM), random) for _ in range(4 * count))
    return [fill_nodata(crop) for crop in islice((x for x in crops if np.isnan(x).mean() < 0.5), count)]


def _crop(read: Reader, size: Size, side: int, random: Generator) -> Array:
    """A random square, or as much of one as fits. It keeps to the image's edges as often as tiles do."""
    starts = [int(np.clip(random.integers(-side // 2, n - side // 2), 0, max(0, n - side))) for n in size]
    return read(window_of((start, min(n, start + side)) for start, n in zip(starts, size, strict=True)))


def _view(piece: Array, side: int, kind: int, dense: bool, random: Generator) -> Array:
    if kind == MADE_UP:
        return synthetic.other_kind(side, piece.shape[-1], random)
    wanted = side if kind == CLEAN else round(side * ZOOM ** (random.uniform(-1, 1) * (1 if dense else 0.75)))
    slack = 0 if dense or kind == CLEAN else side // 8  # For a classifier's object to be off centre.
    lacking = [max(0, wanted + slack - length) for length in piece.shape[:2]]
    piece = np.pad(piece, [*((n // 2, n - n // 2) for n in lacking), (0, 0)], "symmetric")
    top, left = (random.integers(length - wanted + 1) for length in piece.shape[:2])
    view = at_size(piece[top : top + wanted, left : left + wanted].astype(np.float32), (side, side))
    if kind == CLEAN:
        return view
    return (synthetic.other_camera if kind == CAMERA else synthetic.other_appearance)(view, random)


def _summarize(tracer: Tracer, pieces: list[tuple[int, Array]], side: int, count: int, random: Generator) -> None:
    """`pieces` each come with the number of their image, so that no image is in two folds."""
    layers = feature_layers(tracer.model)
    graph = tracer.trace(lambda _, features: features, layers)
    kinds, taken = np.resize(KINDS, count), np.arange(count) // len(KINDS) % len(pieces)
    # The ground behind an object is no part of its kind. A scene that is inverted or cluttered is another scene.
    if np.mean([synthetic.has_plain_ground(piece) for _, piece in pieces]) < 0.5:
        kinds[kinds == APPEARANCE] = CAMERA
    batches = []
    for batch in np.array_split(np.arange(count), -(-count * side**2 // BATCH_PIXELS)):
        if len(batch):
            images = [_view(pieces[taken[i]][1], side, kinds[i], tracer.dense, random) for i in batch]
            found = tracer.run(graph, np.stack(images))
            windows = found[:, ::3, ::3] if tracer.dense else found
            batches.append(windows.reshape(len(batch), -1, found.shape[-1]))
    if not np.isfinite(features := np.concatenate(batches)).all():
        raise InputError(f"The features of {tracer.model.name} are not finite. Its weights may have diverged.")
    owners = np.array([number for number, _ in pieces])[taken]
    folds = (owners if len(set(owners)) >= FOLDS else np.arange(count) // len(KINDS)) % FOLDS
    summary = _calibrated(layers, Views(features, kinds, folds))
    probe = tracer.run(graph, tracer.probe()).reshape(-1, features.shape[-1]).mean(axis=0)
    carry_summary(tracer.model, replace(summary, probe=probe))


def _calibrated(layers: tuple[str, ...], views: Views) -> FeatureSummary:
    """The edge and limit come from each view's score under a summary that was fitted without its image."""
    scores = np.empty(len(views.kinds))
    for fold in np.unique(views.folds):
        held = views.features[views.folds == fold]
        found = _fitted(layers, views.where(views.folds != fold)).score(held.reshape(-1, held.shape[-1]))
        scores[views.folds == fold] = found.reshape(len(held), -1).mean(axis=1)
    edge = np.quantile(scores[views.kinds == CLEAN], EDGE)
    limit = np.quantile(scores[np.isin(views.kinds, (CAMERA, APPEARANCE))], LIMIT)
    return replace(_fitted(layers, views), edge=float(edge), limit=float(max(limit, edge + LEAST_GAP)))


def _fitted(layers: tuple[str, ...], views: Views) -> FeatureSummary:
    from sklearn.linear_model import LogisticRegression

    features, kinds = views.features.reshape(-1, views.features.shape[-1]), views.kinds.repeat(views.features.shape[1])
    clean, spread = features[kinds == CLEAN], _spread(features)
    centre, deviation = clean.mean(axis=0), np.maximum(_spread(clean), 0.02 * spread)
    _, singular, axes = np.linalg.svd((clean - centre) / deviation, full_matrices=False)
    variances = (1 - SHRINKAGE) * singular**2 / len(clean) + SHRINKAGE
    rank = min(RANK, int(np.sum(views.kinds == CLEAN)) // 2, len(variances) - 1)
    rest = SHRINKAGE + np.sum(variances[rank:] - SHRINKAGE) / (len(centre) - rank)
    scale, axes = deviation * np.sqrt(rest), axes[:rank].T * np.sqrt(np.maximum(0, 1 - rest / variances[:rank]))

    middle = features.mean(axis=0)
    rule = LogisticRegression(
        alpha=views.features.shape[1] ** 0.5 / 0.3, class_weight="balanced", tol=1e-3, max_iter=1000
    )
    direction = rule.fit((features - middle) / spread, kinds == MADE_UP).coef_[0] / spread
    centre, scale, axes, direction = (np.asarray(x, np.float32) for x in (centre, scale, axes, direction * scale))
    return FeatureSummary(layers, centre, scale, axes, direction)


def _spread(features: Array) -> Array:
    """The standard deviation of each, with a floor for those that are nearly always zero."""
    deviation = features.std(axis=0)
    return np.asarray(deviation + 0.1 * deviation.mean() + 1e-6)
