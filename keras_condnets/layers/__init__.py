"""Keras layers. Importing them registers them, so that `keras.saving.load_model` finds them."""

from keras_condnets.layers.conditional_normalization import ConditionalNormalization
from keras_condnets.layers.described import Described, Description
from keras_condnets.layers.neighborhood_similarity import NeighborhoodSimilarity
from keras_condnets.layers.resize import Resize

__all__ = ["ConditionalNormalization", "Described", "Description", "NeighborhoodSimilarity", "Resize"]
