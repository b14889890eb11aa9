"""DINOv2's vision transformers (Oquab et al. 2023)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from keras import layers

from keras_condnets.layers import ConditionalNormalization
from keras_condnets.layers.transformer import (
    Linear,
    ScaledResidual,
    SelfAttention,
    Tokenize,
    TokenPooling,
    TokensToMap,
    erf_gelu,
)
from keras_condnets.models.backbones.backbone import TORCH_NAMES, Backbone, from_torch
from keras_condnets.models.blocks import Normalizer
from keras_condnets.types import Array, Tensor

PATCH, POSITIONS = 14, 37
SOURCES = {
    "patches": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
    "projection": "attention.output.dense",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
    "residual1": "layer_scale1",
    "residual2": "layer_scale2",
}
"""The published names of layers, where ours differ."""


@dataclass(frozen=True)
class Transformer:
    width: int
    heads: int
    depth: int = 12

    def maps(self, pixels: Tensor, normalize: Normalizer, stages: int) -> dict[int, Tensor]:
        """The patch tokens after each quarter of the blocks, each through the final norm, side by side."""
        patches, blocks = self._blocks(pixels)
        norm, quarter = _norm("vit_norm"), self.depth // 4
        tokens = layers.Concatenate(name="vit_quarters")([norm(x) for x in blocks[quarter - 1 :: quarter]])
        return {PATCH: TokensToMap(name="vit_map")([tokens, patches])}

    def vector(self, pixels: Tensor, normalize: Normalizer) -> Tensor:
        return TokenPooling(name="vit_pool")(_norm("vit_norm")(self._blocks(pixels)[1][-1]))

    def blocks_above(self, layer: str) -> int:
        part = layer.split("_")[1]
        return self.depth - 1 - int(part) if part.isdigit() else 0 if part == "norm" else self.depth

    def _blocks(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The embedded patches, and the tokens after each block."""
        patches = layers.Conv2D(self.width, PATCH, PATCH, name="vit_patches")(pixels)
        x, outputs = Tokenize(POSITIONS, name="vit_tokens")(patches), []
        for name in (f"vit_{i}" for i in range(self.depth)):
            y = Linear(3 * self.width, name=f"{name}_qkv")(_norm(f"{name}_norm1")(x))
            y = Linear(self.width, name=f"{name}_projection")(SelfAttention(self.heads, name=f"{name}_attention")(y))
            x = ScaledResidual(name=f"{name}_residual1")([x, y])
            y = Linear(4 * self.width, erf_gelu, name=f"{name}_fc1")(_norm(f"{name}_norm2")(x))
            x = ScaledResidual(name=f"{name}_residual2")([x, Linear(self.width, name=f"{name}_fc2")(y)])
            outputs.append(x)
        return patches, outputs


def _norm(name: str) -> ConditionalNormalization:
    return ConditionalNormalization("layer", epsilon=1e-6, name=name)


def _read(tensors: Mapping[str, Array], layer: str, variable: str) -> Array:
    _, *block, part = layer.split("_")
    if part == "tokens":
        first, patches = np.split(tensors["embeddings.position_embeddings"][0], [1])
        if variable == "class_token":  # Its position never changes, so the two are one vector.
            return np.asarray(tensors["embeddings.cls_token"][0, 0] + first[0])
        return np.reshape(patches, (POSITIONS, POSITIONS, -1))
    prefix, suffix = f"encoder.layer.{block[0]}." if block else "", TORCH_NAMES.get(variable, "lambda1")
    fused = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    sources = fused if part == "qkv" else [SOURCES.get(part, part)]
    return from_torch(np.concatenate([tensors[f"{prefix}{source}.{suffix}"] for source in sources]))


def dinov2(transformer: Transformer, repository: str, sha256: str) -> Backbone:
    return Backbone(
        maps=transformer.maps,
        vector=transformer.vector,
        layers=r"vit_.*",
        low_rank=r"vit_\d+_(qkv|projection)",
        stem="vit_patches",
        read=_read,
        repository=repository,
        sha256=sha256,
        patch=PATCH,
        blocks_above=transformer.blocks_above,
        embedding=("vit_patches", "vit_tokens"),
    )


SMALL = dinov2(
    Transformer(384, 6), "facebook/dinov2-small", "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
)
BASE = dinov2(
    Transformer(768, 12), "facebook/dinov2-base", "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841"
)
