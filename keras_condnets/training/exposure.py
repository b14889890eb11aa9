"""What a run's weights have seen, counting the weights that it starts from. No score may rest on those images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_condnets import zoo
from keras_condnets.data import Dataset, Splits
from keras_condnets.errors import InputError
from keras_condnets.models import ARCHITECTURES
from keras_condnets.training.recipe import Recipe, expand
from keras_condnets.types import Array
from keras_condnets.zoo.cards import CARD, MODEL

SEEN = "seen_images.npy"
"""In a run folder: `Dataset.digests` of all that its weights were trained on."""


def domains_seen_before(recipe: Recipe) -> list[str]:
    folder = _starting_run(recipe)
    return zoo.card(folder)["data"]["seen_domains"] if folder else []


def images_seen_before(recipe: Recipe) -> Array:
    folder = _starting_run(recipe)
    return np.load(folder / SEEN) if folder and (folder / SEEN).exists() else np.zeros(0, np.uint64)


def without_leaks(recipe: Recipe, splits: Splits, tests: Sequence[Dataset]) -> Splits:
    """Keep a recipe's further tests out of training, and what the starting weights know out of validation."""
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
            rule += f" {count} images that are also in {other.name} were left out."

    seen = images_seen_before(recipe)
    if (known := validation.is_among(seen)).all():
        rule += " The starting weights were trained on all the validation images, so their score is too high."
    elif known.any():
        validation = validation.select(~known)
        rule += f" {known.sum()} validation images that the starting weights were trained on were left out."
    if count := sum(int(part.is_among(seen).sum()) for part in (test, *tests)):
        rule += f" The starting weights were trained on {count} of the test images, so their score is too high."
    return Splits(train, validation, test, rule)


def _starting_run(recipe: Recipe) -> Path | None:
    if recipe.model.start is None or recipe.model.start in ARCHITECTURES:
        return None
    path = zoo.locate(expand(recipe.model.start))
    folder = path.parent if path.name == MODEL else path
    return folder if (folder / CARD).is_file() else None
