"""Finding a model by zoo name, path or URL."""

import os
from pathlib import Path

import keras_condnets_zoo

from keras_condnets.errors import InputError, unknown
from keras_condnets.files import PathLike
from keras_condnets.zoo.cards import CARD, Card, read_card

ROOT = Path(keras_condnets_zoo.__file__).parent


def list_models() -> list[str]:
    """The names of the pretrained models."""
    return sorted(path.parent.name for path in ROOT.glob(f"*/{CARD}"))


def card(name: PathLike) -> Card:
    """The record of a zoo entry or run folder: its data and their terms, its scores, and how it was trained."""
    return read_card(locate(name))


def locate(name: PathLike) -> Path:
    """The folder of a zoo entry or run, or a `.keras` file. An entry at a URL is fetched into the cache."""
    if isinstance(name, str) and "://" in name:
        if name.lower().startswith("grpc") or "/v1/models/" in name:
            raise InputError(f"{name} is a server, which only predicts: `kc.predict(kc.serving.connect(url), ...)`.")
        from keras_condnets.zoo.remote import fetch  # It imports an HTTP library, which few runs need.

        return fetch(name)
    text, path = os.fspath(name), Path(name).expanduser()
    if isinstance(name, str) and name in list_models():
        if (path / CARD).exists() and not path.samefile(ROOT / name):
            raise InputError(f"{name!r} is both a zoo model and a run here. Write ./{name}, or {ROOT / name}.")
        return ROOT / name
    if text and path.exists():
        return path
    if path.suffix or path.name != text:
        raise InputError(f"{path} does not exist. Expected a zoo name, a run folder or a .keras file.")
    raise unknown("model", text, list_models())
