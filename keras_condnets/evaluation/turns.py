"""Choosing evenly among groups of unequal size."""

import numpy as np
import pandas as pd

from keras_condnets.tasks.task import Array


def in_turns(groups: Array) -> Array:
    """Positions in `groups`: the first of each group, then the second of each, and so on."""
    return np.argsort(pd.Series(groups).groupby(groups).cumcount().to_numpy(), kind="stable")
