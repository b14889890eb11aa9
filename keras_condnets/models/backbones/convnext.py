"""ConvNeXt (Liu et al. 2022), with the layer names of the weights that timm publishes."""

from collections.abc import Mapping
from dataclasses import dataclass

from keras import layers

from keras_condnets.layers import ConditionalNormalization
from keras_condnets.layers.transformer import Linear, ScaledResidual, erf_gelu
from keras_condnets.models.backbones.backbone import TORCH_NAMES, Backbone, from_torch
from keras_condnets.models.blocks import Normalizer
from keras_condnets.types import Array, Tensor


@dataclass(frozen=True)
class ConvNeXt:
    width: int
    depths: tuple[int, ...]

    def maps(self, pixels: Tensor, normalize: Normalizer, stages: int) -> dict[int, Tensor]:
        """Normalised, because the stages' outputs differ in scale by orders of magnitude."""
        outputs = self._stages(pixels, stages)
        return {4 * 2**i: _norm(f"convnext_output_{i}", learned=False)(x) for i, x in enumerate(outputs)}

    def vector(self, pixels: Tensor, normalize: Normalizer) -> Tensor:
        pooled = layers.GlobalAveragePooling2D(name="convnext_pool")(self._stages(pixels, 4)[-1])
        return _norm("convnext_head_norm")(pooled)

    def _stages(self, pixels: Tensor, count: int) -> list[Tensor]:
        x, outputs = _norm("convnext_stem_1")(layers.Conv2D(self.width, 4, 4, name="convnext_stem_0")(pixels)), []
        for stage, depth in enumerate(self.depths[:count]):
            width, prefix = self.width * 2**stage, f"convnext_stages_{stage}"
            if stage:
                x = layers.Conv2D(width, 2, 2, name=f"{prefix}_downsample_1")(_norm(f"{prefix}_downsample_0")(x))
            for name in (f"{prefix}_blocks_{i}" for i in range(depth)):
                # The same as a convolution with a group for each channel, which would need XLA.
                y = layers.DepthwiseConv2D(7, padding="same", name=f"{name}_depthwise")(x)
                y = Linear(4 * width, erf_gelu, name=f"{name}_mlp_fc1")(_norm(f"{name}_norm")(y))
                x = ScaledResidual(name=f"{name}_residual")([x, Linear(width, name=f"{name}_mlp_fc2")(y)])
            outputs.append(x)
        return outputs


def _norm(name: str, learned: bool = True) -> ConditionalNormalization:
    return ConditionalNormalization("layer", epsilon=1e-6, center=learned, scale=learned, name=name)


def _read(tensors: Mapping[str, Array], layer: str, variable: str) -> Array:
    source = layer.removeprefix("convnext_").replace("_", ".")
    if source.endswith("residual"):
        return tensors[source.replace("residual", "gamma")]
    value = from_torch(tensors[f"{source.replace('depthwise', 'conv_dw')}.{TORCH_NAMES[variable]}"])
    return value.swapaxes(2, 3) if source.endswith("depthwise") and variable == "kernel" else value


def convnext(network: ConvNeXt, repository: str, sha256: str) -> Backbone:
    return Backbone(
        maps=network.maps,
        vector=network.vector,
        layers=r"convnext_.*",
        low_rank=r"convnext_.*_fc2",
        stem="convnext_stem_1",
        read=_read,
        repository=repository,
        sha256=sha256,
    )


TINY = convnext(
    ConvNeXt(96, (3, 3, 9, 3)),
    "timm/convnext_tiny.fb_in22k",
    "2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b",
)
