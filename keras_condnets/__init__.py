"""Keras image models that keep working on cameras, scanners and cities they never saw.

Importing the package registers its layers. The parts that need TensorFlow or other large libraries are imported on
first use, so that layers and models also run on Keras's JAX backend alone.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_condnets import layers, models, zoo
from keras_condnets.errors import InputError

if TYPE_CHECKING:
    from keras_condnets import data, evaluation, inference, serving, tasks, training, tuning
    from keras_condnets.inference import predict
    from keras_condnets.training import train

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "data",
    "evaluation",
    "inference",
    "layers",
    "models",
    "predict",
    "serving",
    "tasks",
    "train",
    "training",
    "tuning",
    "zoo",
]

_HOMES = {"predict": "inference", "train": "training"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
