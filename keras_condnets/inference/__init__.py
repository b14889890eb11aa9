"""Running a model on the user's images."""

from keras_condnets.inference.job import Prediction, predict
from keras_condnets.inference.predictor import Predictor

__all__ = ["Prediction", "Predictor", "predict"]
