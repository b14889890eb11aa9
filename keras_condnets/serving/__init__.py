"""Deploying a model on TF Serving, ONNX Runtime or LiteRT, calling a server, and publishing a run."""

from keras_condnets.serving.client import Client, connect, is_server_url
from keras_condnets.serving.exporting import export, export_zoo, instructions
from keras_condnets.serving.publishing import publish

__all__ = ["Client", "connect", "export", "export_zoo", "instructions", "is_server_url", "publish"]
