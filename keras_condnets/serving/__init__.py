"""Deploying a model on TF Serving."""

from keras_condnets.serving.exporting import export

__all__ = ["export"]
