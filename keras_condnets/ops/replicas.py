"""Sums and maxima over a batch that tf.distribute has spread over devices or machines."""

import keras

from keras_condnets.types import Tensor


def sum_over_replicas(x: Tensor) -> Tensor:
    """The sum of `x` over all replicas, differentiably. Outside a strategy that is `x`."""
    if keras.backend.backend() != "tensorflow":
        return x
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return x
    return context.all_reduce(tf.distribute.ReduceOp.SUM, x)


def max_over_replicas(x: Tensor) -> Tensor:
    """The elementwise maximum of `x` over all replicas. Outside a strategy that is `x`."""
    if keras.backend.backend() != "tensorflow":
        return x
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return x
    return tf.reduce_max(context.all_gather(x[None], axis=0), axis=0)
