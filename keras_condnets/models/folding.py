"""Folding batch normalisation into the convolution before it, for inference."""

from typing import Any

import keras
from keras import layers, ops

from keras_condnets.models.graph import all_layers, graph_of, is_graph, is_stock
from keras_condnets.types import Shape, Tensor


def folded(model: keras.Model) -> keras.Model:
    """A model over the same variables that computes what `model` does at inference, with fewer passes over each map.

    The kernels are scaled on every call, which costs little, so it follows the weights as they change.
    """
    if not is_stock(model) or not any(map(_is_plain_normalization, all_layers(model))):
        return model
    convolved: dict[int, tuple[layers.Conv2D, Tensor, Tensor]] = {}

    def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_plain_normalization(operation) and not kwargs.get("training") and id(args[0]) in convolved:
            convolution, inputs, _ = convolved[id(args[0])]
            return _Folded(convolution, operation)(inputs)
        outputs = (folded(operation) if is_graph(operation) else operation)(*args, **kwargs)
        if _is_plain_convolution(operation):
            convolved[id(outputs)] = operation, args[0], outputs  # Holding the outputs keeps their `id` their own.
        return outputs

    return keras.models.clone_model(graph_of(model), clone_function=lambda same: same, call_function=call)


def _is_plain_normalization(layer: Any) -> bool:
    return type(layer) is layers.BatchNormalization and layer.axis in (-1, 3) and layer.compute_dtype == "float32"


def _is_plain_convolution(layer: Any) -> bool:
    if type(layer) is not layers.Conv2D or layer.activation is not keras.activations.linear:
        return False
    return bool(layer.groups == 1 and layer.data_format == "channels_last" and layer.compute_dtype == "float32")


class _Folded(keras.Layer):
    def __init__(self, convolution: layers.Conv2D, normalization: layers.BatchNormalization) -> None:
        super().__init__(name=normalization.name, dtype="float32")
        self.convolution, self.normalization, self.built = convolution, normalization, True

    def call(self, inputs: Tensor) -> Tensor:
        convolution, norm = self.convolution, self.normalization
        gain = ops.rsqrt(norm.moving_variance + norm.epsilon) * (norm.gamma if norm.scale else 1)
        bias = (convolution.bias - norm.moving_mean if convolution.use_bias else -norm.moving_mean) * gain
        outputs = convolution.convolution_op(inputs, convolution.kernel * gain)
        return ops.add(outputs, bias + norm.beta if norm.center else bias)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return tuple(self.convolution.compute_output_shape(input_shape))
