"""Keras layers. Importing them registers them, so that `keras.saving.load_model` finds them."""

from keras_condnets.layers import transformer  # noqa: F401
from keras_condnets.layers.auxiliary_network import AuxiliaryNetwork
from keras_condnets.layers.backbone_input import BackboneInput
from keras_condnets.layers.conditional_normalization import ConditionalNormalization
from keras_condnets.layers.described import Described, Description
from keras_condnets.layers.gradient_reversal import GradientReversal
from keras_condnets.layers.grid import CropLike, PadToGrid
from keras_condnets.layers.local_context_normalization import LocalContextNormalization
from keras_condnets.layers.neighborhood_similarity import NeighborhoodSimilarity
from keras_condnets.layers.resize import Resize

__all__ = [
    "AuxiliaryNetwork",
    "BackboneInput",
    "ConditionalNormalization",
    "CropLike",
    "Described",
    "Description",
    "GradientReversal",
    "LocalContextNormalization",
    "NeighborhoodSimilarity",
    "PadToGrid",
    "Resize",
]
