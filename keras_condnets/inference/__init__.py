"""Running a model on the user's images, whatever their size."""

from keras_condnets.inference.network import Network
from keras_condnets.inference.predicting import FailedImagesError, Prediction, predict
from keras_condnets.inference.predictor import Predictor
from keras_condnets.inference.summarizing import fit_novelty

__all__ = ["FailedImagesError", "Network", "Prediction", "Predictor", "fit_novelty", "predict"]
