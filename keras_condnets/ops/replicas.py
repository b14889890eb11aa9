"""Sums over a batch that tf.distribute has spread over devices or machines."""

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
