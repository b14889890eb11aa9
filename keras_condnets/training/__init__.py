"""One training path for the zoo, the papers' experiments, tuning and the user: a recipe in, a run folder out."""

from keras_condnets.training.recipe import Recipe
from keras_condnets.training.run import Run, train

__all__ = ["Recipe", "Run", "train"]
