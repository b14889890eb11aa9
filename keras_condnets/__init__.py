"""Keras image models that keep working on cameras, scanners and cities they never saw."""

from keras_condnets import layers

__version__ = "0.1.0"
__all__ = ["layers"]
