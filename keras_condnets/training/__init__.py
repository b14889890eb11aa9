"""One training path for the zoo, the papers' experiments, tuning and the user: a recipe in, a run folder out."""

from typing import TYPE_CHECKING

import lazy_loader

from keras_condnets.training.metadata_trainer import with_metadata

if TYPE_CHECKING:
    from keras_condnets.training.adaptation import adapt_to
    from keras_condnets.training.recipe import Recipe
    from keras_condnets.training.run import Run, train

# `with_metadata` works on any backend. The rest needs TensorFlow.
__getattr__, *_ = lazy_loader.attach(
    __name__, submod_attrs={"adaptation": ["adapt_to"], "recipe": ["Recipe"], "run": ["Run", "train"]}
)
__all__ = ["Recipe", "Run", "adapt_to", "train", "with_metadata"]
