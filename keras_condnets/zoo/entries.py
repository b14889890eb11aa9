"""Finding a model by zoo name, path or URL, and loading it."""

import os
import tomllib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import keras_condnets_zoo
import numpy as np

from keras_condnets import models
from keras_condnets.errors import InputError, as_path, naming, require_type, root_cause, unknown
from keras_condnets.layers.described import SEEN
from keras_condnets.models.adapt import keep_statistics
from keras_condnets.models.description import add_seen_images, carry
from keras_condnets.models.detaching import attach_backbone
from keras_condnets.storage import sha256
from keras_condnets.types import PathLike
from keras_condnets.zoo.cards import CARD, MODEL, RECIPE, Card, read_card, verified_model

ROOT = Path(keras_condnets_zoo.__file__).parent


def list_models() -> list[str]:
    """The names of the pretrained models."""
    return sorted(path.parent.name for path in ROOT.glob(f"*/{CARD}"))


def card(name: PathLike) -> Card:
    """The record of a zoo entry or run folder: its data and their terms, its scores, and how it was trained."""
    return read_card(locate(name))


def locate(name: PathLike) -> Path:
    """The folder of a zoo entry or run, or a `.keras` file. An entry at a URL is fetched into the cache."""
    require_type("model", name, str | os.PathLike, "a zoo name, a run folder or a .keras file")
    if isinstance(name, str) and "://" in name:
        if name.lower().startswith("grpc") or "/v1/models/" in name:
            raise InputError(f"{name} is a server, which only predicts: `kc.predict(kc.serving.connect(url), ...)`.")
        from keras_condnets.zoo.remote import fetch  # It imports an HTTP library, which few runs need.

        return fetch(name)
    text, path = os.fspath(name), as_path("model", name)
    if isinstance(name, str) and name in list_models():
        if (path / CARD).exists() and not path.samefile(ROOT / name):
            raise InputError(f"{name!r} is both a zoo model and a run here. Write ./{name}, or {ROOT / name}.")
        return ROOT / name
    if os.path.exists(path):  # noqa: PTH110 - `Path.exists` raises for a name that is too long.
        return path
    if path.suffix or path.name != text:
        raise InputError(f"{path} does not exist. Expected a zoo name, a run folder or a .keras file.")
    raise unknown("model", text, list_models())


type ModelLike = keras.Model | PathLike
"""A model, a zoo name, a run folder or a `.keras` file."""


def load(
    name: PathLike,
    *,
    num_classes: int | None = None,
    channels: int | None = None,
    class_names: Sequence[str] | None = None,
    freeze: bool = False,
    weights: PathLike = "pretrained",
    **description: Any,
) -> keras.Model:
    """Load a plain functional Keras model that takes pixels in 0..255 and gives probabilities.

    ```python
    model = kc.zoo.load("digits_nsl", class_names=["tick", "cross"], channels=1, freeze=True)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(images, labels)
    ```

    Args:
        name: A zoo name, a run folder, a `.keras` file, or a published entry at `https://...` or `hf://owner/name`.
        num_classes: Give the model a head for this many classes. See `models.adapt`.
        channels: Take images with this many channels.
        class_names: Like `num_classes`, with the names that results will carry.
        freeze: Train only the head, until `models.unfreeze(model)`.
        weights: For an entry that fetches its backbone, a copy of that file to use in place of the download.
        **description: Fields of `layers.Description` to set, such as `threshold`, `image_size` or `pixel_size`.
    """
    require_type("freeze", freeze, bool | np.bool_, "True or False")
    path = locate(name)
    file = verified_model(path) if path.is_dir() else path
    if file.suffix != ".keras" or not zipfile.is_zipfile(file):
        raise InputError(f"{file} is not a .keras model, or is cut short. Save one with `model.save('name.keras')`.")
    try:
        model = as_model(keras.saving.load_model(file, compile=False, safe_mode=True))
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        raise InputError(f"Keras cannot load {file}: {root_cause(error)}") from error
    model = attach_backbone(model, weights)
    if path.is_dir() or _is_a_runs_model(file):
        _complete_from_run(model, file.parent)
    if description or any(argument is not None for argument in (num_classes, channels, class_names)):
        model = models.adapt(model, num_classes=num_classes, channels=channels, class_names=class_names, **description)
    if freeze:
        models.freeze(model)
    elif "frozen_statistics" in description:
        models.unfreeze(model)
    return model


def _is_a_runs_model(file: Path) -> bool:
    """Whether this is the file that the card beside it describes, and not another that was saved in its place."""
    try:
        return read_card(file.parent)["sha256"].get(MODEL) == sha256(file)
    except InputError:
        return False


def _complete_from_run(model: keras.Model, folder: Path) -> None:
    """Give a model what a run of format 1 kept only beside its file: its training digests, and parts of its recipe."""
    if (folder / SEEN).exists():
        with naming(folder / SEEN):
            add_seen_images(model, np.load(folder / SEEN))
    if (folder / RECIPE).exists() and "crop" not in read_card(folder)["description"]:
        with naming(folder / RECIPE):
            recipe = tomllib.loads((folder / RECIPE).read_text(encoding="utf-8"))
            frozen = bool(recipe.get("training", {}).get("freeze_statistics"))
            carry(model, crop=recipe.get("data", {}).get("crop"), frozen_statistics=frozen)
        keep_statistics(model)


def as_model(model: ModelLike) -> keras.Model:
    """The model itself, or the one that a name, a path or a view from `with_metadata` stands for."""
    return getattr(model, "image_model", model) if isinstance(model, keras.Model) else load(model)
