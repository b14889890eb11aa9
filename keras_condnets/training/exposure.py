"""Which images a run's weights have seen, counting the weights that it starts from."""

from collections.abc import Sequence

import numpy as np

from keras_condnets import zoo
from keras_condnets.data import Dataset, Splits
from keras_condnets.data.leakage import earlier_uses
from keras_condnets.errors import InputError
from keras_condnets.models import ARCHITECTURES
from keras_condnets.models.description import seen_images
from keras_condnets.training.recipe import Recipe, expand
from keras_condnets.training.sources import is_held, model_at
from keras_condnets.types import Array
from keras_condnets.zoo.cards import CARD, MODEL


def domains_seen_before(recipe: Recipe) -> list[str]:
    """The domains that the card of the starting weights names as seen."""
    if not (start := _starting_weights(recipe)) or is_held(start):
        return []
    path = zoo.locate(expand(start))
    folder = path.parent if path.name == MODEL else path
    return zoo.card(folder)["data"]["seen_domains"] if (folder / CARD).is_file() else []


def images_seen_before(recipe: Recipe) -> Array:
    """The digests that the starting weights carry."""
    start = _starting_weights(recipe)
    return seen_images(model_at(start)) if start else np.zeros(0, np.uint64)


def can_be_scored(dataset: Dataset, seen: Array) -> Array:
    """Which test examples give an honest score of the model that carries `seen`."""
    return np.isin(earlier_uses(dataset, seen), ("", "adapted"))


def without_leaks(recipe: Recipe, splits: Splits, tests: Sequence[Dataset]) -> Splits:
    """Keep a recipe's further tests out of training, and the starting weights' training images out of validation."""
    train, validation, test, rule = splits
    for other in tests:
        copies = [part.is_among(other.digests()) for part in (train, validation)]
        if count := sum(map(np.count_nonzero, copies)):
            if not recipe.data.drop_leaks or any(map(np.all, copies)):
                raise InputError(
                    f"{count} images to train or validate on are also in the test data {other.name}. "
                    "Remove them from one side or, if others remain, leave them out of training with --drop-leaks."
                )
            train, validation = train.select(~copies[0]), validation.select(~copies[1])
            rule += f" Left out {count:,} image(s) that are also in {other.name}."

    seen = images_seen_before(recipe)
    if (known := validation.is_among(seen)).all():
        rule += " The starting weights were trained on all the validation images, so their score is too high."
    elif known.any():
        validation = validation.select(~known)
        rule += f" Left out {known.sum():,} validation image(s) that the starting weights were trained on."
    if count := sum(int((~can_be_scored(part, seen)).sum()) for part in (test, *tests)):
        rule += f" The starting weights have seen {count:,} of the test images, which are not scored."
    return Splits(train, validation, test, rule)


def _starting_weights(recipe: Recipe) -> str | None:
    start = recipe.model.start
    return None if start is None or start in ARCHITECTURES else start
