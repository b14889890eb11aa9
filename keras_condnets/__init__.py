"""Keras image models that keep working on cameras, scanners and cities they never saw.

Importing the package registers its layers. The parts that need TensorFlow or other large libraries are imported on
first use, so that layers and models also run on Keras's JAX backend alone.
"""

from typing import TYPE_CHECKING

import lazy_loader

from keras_condnets import layers, models, tasks, training, zoo
from keras_condnets.errors import InputError

if TYPE_CHECKING:
    from keras_condnets import data, evaluation, inference, serving, tuning
    from keras_condnets.evaluation import evaluate
    from keras_condnets.inference import predict
    from keras_condnets.training import train

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "data",
    "evaluate",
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

__getattr__, *_ = lazy_loader.attach(
    __name__,
    submodules=["data", "evaluation", "inference", "serving", "tuning"],
    submod_attrs={"evaluation": ["evaluate"], "inference": ["predict"], "training": ["train"]},
)


def __dir__() -> list[str]:
    return __all__
