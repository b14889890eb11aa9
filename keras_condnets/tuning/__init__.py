"""Finding a recipe's best settings with keras-tuner, and finding out which method helps."""

from keras_condnets.tuning.comparing import compare
from keras_condnets.tuning.hypermodel import HyperModel
from keras_condnets.tuning.leaderboard import Leaderboard
from keras_condnets.tuning.results import Comparison
from keras_condnets.tuning.searching import tune
from keras_condnets.tuning.space import Search
from keras_condnets.tuning.study import Study

__all__ = ["Comparison", "HyperModel", "Leaderboard", "Search", "Study", "compare", "tune"]
