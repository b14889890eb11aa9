"""The pretrained models, and loading any model by name, run folder or file."""

from keras_condnets.zoo.cards import Card
from keras_condnets.zoo.entries import ModelLike, as_model, card, list_models, load, locate

__all__ = ["Card", "ModelLike", "as_model", "card", "list_models", "load", "locate"]
