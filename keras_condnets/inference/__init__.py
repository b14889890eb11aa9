"""Running a model on the user's images, whatever their size."""

from keras_condnets.inference.interface import predict
from keras_condnets.inference.networks import Network
from keras_condnets.inference.predictor import Predictor
from keras_condnets.inference.results import FailedImagesError, Prediction

__all__ = ["FailedImagesError", "Network", "Prediction", "Predictor", "predict"]
