"""Replacing the stock layers that TF Serving or ONNX cannot run by others that compute the same."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_condnets.layers.transformer import erf_gelu
from keras_condnets.models.graph import Rewriter, copy_of, is_graph

SHARED_SETTINGS = ("kernel_size", "strides", "padding", "dilation_rate", "use_bias", "activation", "name", "dtype")


def portable(model: keras.Model) -> keras.Model:
    """`model` itself or, if it has layers that an exporter cannot take, a copy with equivalent ones.

    Keras runs grouped convolutions through XLA, which a stock TF Serving has off. Its exact GELU uses `erfc`, which
    ONNX lacks, and the constants of its `Normalization` layer become inputs of an ONNX model.
    """
    return _Porter().rewrite(model) if _needs_porting(model) else model


def _needs_porting(operation: Any) -> bool:
    if is_graph(operation):
        return any(map(_needs_porting, getattr(operation, "operations", operation.layers)))
    return _is_grouped(operation) or _has_gelu(operation) or _is_gelu(operation) or _standardizes(operation)


def _is_grouped(layer: Any) -> bool:
    return isinstance(layer, layers.Conv2D) and layer.groups > 1 and layer.data_format == "channels_last"


def _standardizes(layer: Any) -> bool:
    by_channel = isinstance(layer, layers.Normalization) and layer.axis in ((), (-1,), (len(layer.mean.shape) - 1,))
    return by_channel and not layer.invert


def _has_gelu(layer: Any) -> bool:
    return getattr(layer, "activation", None) is keras.activations.gelu


def _is_gelu(operation: Any) -> bool:
    """What `keras.ops.gelu` and `keras.activations.gelu` leave in a graph."""
    return type(operation).__name__ == "Gelu" and not getattr(operation, "approximate", True)


class _Porter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.parts: dict[keras.Layer, list[keras.Layer]] = {}

    def _call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_gelu(operation):
            return layers.Activation(erf_gelu)(*args)
        return super()._call(operation, *args, **kwargs)

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if _standardizes(layer):
            mean, variance = (np.ravel(ops.convert_to_numpy(x)) for x in (layer.mean, layer.variance))
            scale = 1 / np.maximum(np.sqrt(variance), keras.config.epsilon())
            rescaling = layers.Rescaling(scale.tolist(), (-mean * scale).tolist(), name=layer.name)
            return self.parts.setdefault(layer, [rescaling])[0](args[0])
        changes = {"activation": keras.activations.serialize(erf_gelu)} if _has_gelu(layer) else {}
        if not _is_grouped(layer):
            return self.call_copy(layer, args, kwargs, lambda: copy_of(layer, **changes))
        if layer not in self.parts:
            self.parts[layer] = _ungrouped(layer, layer.get_config() | changes)
        if len(parts := self.parts[layer]) == 1:
            return parts[0](args[0])
        groups = ops.split(args[0], len(parts), axis=-1)
        return layers.Concatenate(name=layer.name)([part(x) for part, x in zip(parts, groups, strict=True)])


def _ungrouped(layer: keras.Layer, config: dict[str, Any]) -> list[keras.Layer]:
    """One depthwise convolution if each group has one channel, and otherwise a convolution for each group."""
    kernel, *bias = layer.get_weights()
    inputs, outputs = kernel.shape[2], layer.filters // layer.groups
    if inputs == 1:
        settings = {key: config[key] for key in SHARED_SETTINGS} | {"depth_multiplier": outputs}
        depthwise = layers.DepthwiseConv2D.from_config(settings)
        depthwise.build((None, None, None, layer.groups))
        depthwise.set_weights([kernel.reshape(depthwise.kernel.shape), *bias])
        return [depthwise]
    parts = []
    for i in range(layer.groups):
        parts.append(layers.Conv2D.from_config(config | {"groups": 1, "filters": outputs, "name": f"{layer.name}_{i}"}))
        parts[i].build((None, None, None, inputs))
        parts[i].set_weights([value[..., i * outputs : (i + 1) * outputs] for value in (kernel, *bias)])
    return parts
