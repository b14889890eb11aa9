"""A float32 copy of a mixed-precision model. REST has no half precision, and a stock server lacks some of its ops."""

from typing import Any

import keras

from keras_condnets.models.description import all_layers
from keras_condnets.models.rewriting import Rewriter, copy_of


def in_float32(model: keras.Model) -> keras.Model:
    """`model` itself if it has no half-precision layer."""
    if not any(layer.compute_dtype in ("float16", "bfloat16") for layer in all_layers(model)):
        return model
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")  # For the layers that a layer makes inside itself.
    try:
        return _Widener().rewrite(model)
    finally:
        keras.config.set_dtype_policy(policy)


class _Widener(Rewriter):
    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        return self.call_copy(layer, args, kwargs, make=lambda: copy_of(layer, dtype="float32"))
