"""Models in another precision."""

from typing import Any

import keras

from keras_condnets.models.description import all_layers
from keras_condnets.models.rewriting import Rewriter, copy_of


def in_float32(model: keras.Model) -> keras.Model:
    """`model` itself if it has no half-precision layer."""
    if not any(layer.compute_dtype in ("float16", "bfloat16") for layer in all_layers(model)):
        return model
    return with_policy(model, "float32")


def with_policy(model: keras.Model, policy: str) -> keras.Model:
    """A copy with this Keras dtype policy. The layer that gives the answer is float32 under any of them."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)  # For the layers that a layer makes inside itself.
    try:
        return _Caster(policy, last=[*all_layers(model)][-1]).rewrite(model)
    finally:
        keras.config.set_dtype_policy(before)


def round_kernels(model: keras.Model) -> None:
    """Round the trainable kernels to bfloat16, as mixed precision does before each use. They then compress to half."""
    for variable in model.trainable_weights:
        if variable.ndim > 1:
            variable.assign(keras.ops.cast(keras.ops.cast(variable, "bfloat16"), variable.dtype))


class _Caster(Rewriter):
    def __init__(self, policy: str, last: keras.Layer) -> None:
        super().__init__()
        self.policy, self.last = policy, last

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        dtype = "float32" if layer is self.last else self.policy
        return self.call_copy(layer, args, kwargs, make=lambda: copy_of(layer, dtype=dtype))
