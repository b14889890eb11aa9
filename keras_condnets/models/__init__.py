"""Functional model factories, and functions that adapt a model you already have."""

from collections.abc import Callable

import keras

from keras_condnets.models.adapt import adapt, freeze, unfreeze
from keras_condnets.models.description import describe, redescribe
from keras_condnets.models.digit_net import digit_net

ARCHITECTURES: dict[str, Callable[..., keras.Model]] = {"digit_net": digit_net}
"""The names that a recipe can start from."""

__all__ = ["ARCHITECTURES", "adapt", "describe", "digit_net", "freeze", "redescribe", "unfreeze"]
