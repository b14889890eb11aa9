"""Losses that skip ignored pixels.

Each is a ratio of sums over the whole batch, so it comes out the same however the batch is spread over devices.
"""

import keras
from keras import ops

from keras_condnets.ops.replicas import sum_over_replicas
from keras_condnets.types import Tensor


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    total, weight = ops.unstack(sum_over_replicas(ops.stack([ops.sum(values * weights), ops.sum(weights)])))
    return ops.divide_no_nan(total, weight)


def cross_entropy(truth: Tensor, probabilities: Tensor, class_weights: Tensor) -> Tensor:
    """`truth` is one-hot, and all zero where it is to be ignored."""
    losses = keras.losses.categorical_crossentropy(truth, probabilities)
    return weighted_mean(losses, ops.sum(truth * class_weights, axis=-1))


def overlap(truth: Tensor, probabilities: Tensor, jaccard: bool) -> Tensor:
    """One minus the soft Dice or Jaccard index, averaged over classes. Of two, the first is background."""
    classes = probabilities.shape[-1]
    probabilities = probabilities * ops.sum(truth, axis=-1, keepdims=True)
    sums = [ops.sum(ops.reshape(x, (-1, classes)), axis=0) for x in (truth * probabilities, truth + probabilities)]
    common, total = ops.unstack(sum_over_replicas(ops.stack(sums)))
    index = (common + 1) / (total - common + 1) if jaccard else (2 * common + 1) / (total + 1)
    return 1 - (index[1] if classes == 2 else ops.mean(index))


def named(name: str, truth: Tensor, probabilities: Tensor, class_weights: Tensor) -> Tensor:
    """The sum of the terms that `name` lists, as in "cross_entropy+dice"."""
    return sum(
        cross_entropy(truth, probabilities, class_weights)
        if term == "cross_entropy"
        else overlap(truth, probabilities, jaccard=term == "jaccard")
        for term in name.split("+")
    )


def disagreement(first: Tensor, second: Tensor) -> Tensor:
    """The Jensen-Shannon divergence between the probabilities for two views of the same images."""
    if first.shape[-1] == 1:
        first, second = (ops.concatenate([1 - heat, heat], axis=-1) for heat in (first, second))
    middle = (first + second) / 2
    divergence = (keras.losses.kl_divergence(first, middle) + keras.losses.kl_divergence(second, middle)) / 2
    return weighted_mean(divergence, ops.ones_like(divergence))
