"""What a recipe's `source` and `from` stand for. Data and models in memory have a name there, for one call."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_condnets import zoo
from keras_condnets.data import Dataset
from keras_condnets.data.memory import KINDS, SCHEME, DataLike, Held, hold, is_in_memory
from keras_condnets.errors import InputError, require_shallow, require_type
from keras_condnets.models import describe
from keras_condnets.models.description import seen_images
from keras_condnets.models.graph import all_layers, graph_of
from keras_condnets.storage import model_fingerprint
from keras_condnets.training.recipe import Recipe, RecipeLike, expand

type RecipeOrData = RecipeLike | DataLike
_ACTIVE: ContextVar[Mapping[str, Any]] = ContextVar("objects")


class Arguments:
    """The arguments of `train`, `tune` or `compare`, with a name in the place of each object in memory."""

    def __init__(self, recipe: RecipeOrData, changes: Mapping[str, Any] | None, overwrite: object = False) -> None:
        if is_in_memory(recipe):
            recipe = {"data": {"source": recipe}}
        expected = f"the path of a recipe or of data, a dict, a `Recipe`, or {KINDS}"
        require_type("recipe", recipe, Recipe | Mapping | str | os.PathLike, expected)
        require_type("changes", changes, Mapping | None, "a dict such as {'training.epochs': 5}")
        require_type("overwrite", overwrite, int | np.bool_ | None, "True or False")
        require_shallow([recipe, changes], "Problems in the settings: tables or lists are")
        self._objects: dict[str, Any] = {}
        self.recipe: RecipeLike = self._named(recipe)
        self.changes: dict[str, Any] = self._named(changes or {})

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, the names stand for their objects."""
        token = _ACTIVE.set({**_ACTIVE.get({}), **self._objects})
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def _named(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
            return [self._named(item) for item in value]
        if not isinstance(value, Mapping):
            return value
        table, defaults = dict[str, Any](), dict[str, Any]()
        for key, item in value.items():
            last = str(key).rpartition(".")[2]
            if last in ("from", "start") and isinstance(item, keras.Model):
                table[key] = self._add(*_copy_of(item))
            elif last == "source" and "unlabelled" not in key and is_in_memory(item):
                table[key] = self._add((held := hold(item)).name, held)
                defaults |= {key.removesuffix(last) + name: option for name, option in _options_of(held).items()}
            else:
                table[key] = item if last == "unlabelled" else self._named(item)
        return defaults | table

    def _add(self, name: str, thing: object) -> str:
        while self._objects.setdefault(SCHEME + name, thing) is not thing:
            name += "+"
        return SCHEME + name


def _options_of(held: Held) -> dict[str, Any]:
    """How a `Dataset` was read, which the model must carry to read other files alike."""
    if not isinstance(held, Dataset):
        return {}
    options = held.options.model_dump(mode="json", exclude_defaults=True)
    return options | ({"positive": held.class_names[1]} if "positive" in options else {})


def _copy_of(model: keras.Model) -> tuple[str, keras.Model]:
    """A name that follows from the model's content, and a copy through a file, which shows that the run will load."""
    graph_of(model := zoo.as_model(model))
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save(path := Path(folder, "model.keras"))
            copy = zoo.load(path)
        except (ValueError, TypeError, NotImplementedError) as error:
            reason = str(error).replace(str(path), "it")[:600]
            raise InputError(f"{model.name} must be a model that can be saved and loaded. {reason}") from error
    settings = [
        (type(layer).__name__, [x for key, x in layer.get_config().items() if key != "name" and np.isscalar(x)])
        for layer in all_layers(copy)
    ]
    return f"model-{model_fingerprint(describe(copy), [*copy.get_weights(), seen_images(copy)], settings)[:12]}", copy


def is_held(location: str | None) -> bool:
    return str(location).startswith(SCHEME)


def data_at(location: str) -> str | Held:
    """What to pass to `data.as_dataset`."""
    found: str | Held = _held(location, "data", "data.source") if is_held(location) else expand(location)
    return found


def model_at(location: str) -> keras.Model:
    return _held(location, "model", "model.from") if is_held(location) else zoo.load(expand(location))


def _held(name: str, what: str, key: str) -> Any:
    if name not in _ACTIVE.get({}):
        raise InputError(
            f"The recipe names {name}: {what} that a program passed from memory, and that no file holds. "
            f'Pass it again with changes={{"{key}": {what}}}, or name a file with --set {key}=PATH.'
        )
    return _ACTIVE.get()[name]
