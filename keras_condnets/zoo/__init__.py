"""The pretrained models, and loading any model by name, run folder or file."""

from keras_condnets.zoo.cards import Card
from keras_condnets.zoo.entries import card, list_models, locate
from keras_condnets.zoo.loading import ModelLike, as_model, load

__all__ = ["Card", "ModelLike", "as_model", "card", "list_models", "load", "locate"]
