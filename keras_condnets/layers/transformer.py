"""The parts of vision transformers and ConvNeXt, in forms that are fast on a CPU and that every exporter takes."""

import math
from typing import Any

import keras
from keras import ops

from keras_condnets.layers.arguments import whole
from keras_condnets.ops.bilinear import resize_bicubic
from keras_condnets.types import Shape, Tensor

register = keras.saving.register_keras_serializable(package="keras_condnets")


@register
def erf_gelu(x: Tensor) -> Tensor:
    """The exact GELU. Keras's own uses `erfc`, which ONNX lacks."""
    return (ops.erf(x * math.sqrt(0.5)) + 1.0) * 0.5 * x


@register
class Linear(keras.layers.Dense):
    """A `Dense` layer that is one product of two matrices at any rank, and so are its gradients."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        outputs = super().call(ops.reshape(inputs, (-1, inputs.shape[-1])))
        return ops.reshape(outputs, (*ops.shape(inputs)[:-1], self.units))


@register
class Tokenize(keras.layers.Layer):
    """Turns a map of embedded patches (B, h, w, C) into tokens (B, 1 + h * w, C), the class token first.

    The position embeddings are learned for `side` x `side` patches, and resized bicubically for any other map.
    """

    def __init__(self, side: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.side = whole("side", side, 1, 256)

    def build(self, input_shape: Shape) -> None:
        width, small = input_shape[-1], keras.initializers.RandomNormal(stddev=0.02)
        self.class_token = self.add_weight((width,), small, name="class_token")
        self.positions = self.add_weight((self.side, self.side, width), small, name="positions", autocast=False)

    def call(self, patches: Tensor) -> Tensor:
        batch, rows, columns, width = ops.shape(patches)
        positions = ops.cast(resize_bicubic(self.positions, rows, columns), patches.dtype)
        tokens = ops.reshape(patches + positions, (batch, rows * columns, width))
        return ops.concatenate([ops.zeros_like(tokens[:, :1]) + self.class_token, tokens], axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, rows, columns, width = input_shape
        return (batch, rows and columns and 1 + rows * columns, width)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "side": self.side}


@register
class SelfAttention(keras.layers.Layer):
    """Attention with several heads, from queries, keys and values side by side (B, N, 3 * C) to (B, N, C)."""

    def __init__(self, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads = whole("heads", heads)

    def call(self, qkv: Tensor) -> Tensor:
        batch, count, _ = ops.shape(qkv)
        depth = qkv.shape[-1] // 3 // self.heads
        by_head = ops.transpose(ops.reshape(qkv, (batch, count, 3 * self.heads, depth)), (0, 2, 1, 3))
        queries, keys, values = ops.split(by_head, 3, axis=1)
        # TensorFlow folds this transpose into the product. There are fewer queries to scale than scores.
        scores = ops.matmul(queries * depth**-0.5, ops.transpose(keys, (0, 1, 3, 2)))
        mixed = ops.matmul(ops.softmax(scores), values)
        return ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), (batch, count, self.heads * depth))

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return (*input_shape[:2], input_shape[2] // 3)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "heads": self.heads}


@register
class ScaledResidual(keras.layers.Layer):
    """`x + scale * branch` for `[x, branch]`, with a learned scale for each channel (LayerScale)."""

    def build(self, input_shape: list[Shape]) -> None:
        self.scale = self.add_weight(input_shape[0][-1:], keras.initializers.Constant(0.1), name="scale")

    def call(self, inputs: list[Tensor]) -> Tensor:
        return inputs[0] + inputs[1] * self.scale

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]


@register
class TokensToMap(keras.layers.Layer):
    """Lays out the patch tokens of `[tokens, patches]` as the patches are, and drops the class token."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        tokens, patches = inputs
        return ops.reshape(tokens[:, 1:], (*ops.shape(patches)[:3], tokens.shape[-1]))

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return (*input_shape[1][:3], input_shape[0][-1])


@register
class TokenPooling(keras.layers.Layer):
    """The class token beside the mean of the patch tokens: (B, N, C) to (B, 2 * C)."""

    def call(self, tokens: Tensor) -> Tensor:
        return ops.concatenate([tokens[:, 0], ops.mean(tokens[:, 1:], axis=1)], axis=-1)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return (input_shape[0], 2 * input_shape[2])
