"""ResNet-18 and ResNet-50, with the layer names and padding of the weights that timm publishes."""

from collections.abc import Callable, Mapping
from functools import partial

from keras import layers

from keras_condnets.models.backbones.backbone import TORCH_NAMES, Backbone, from_torch
from keras_condnets.models.blocks import Normalizer
from keras_condnets.types import Array, Tensor

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


def resnet_maps(
    x: Tensor,
    normalize: Normalizer,
    stages: int,
    depth: int,
    width: int = 64,
    stem_stride: int = 4,
    after_stem: Callable[[Tensor], Tensor] | None = None,
) -> dict[int, Tensor]:
    """The outputs of the stem's convolution and of each stage, at strides 2, 4, 8, 16 and 32."""
    small = stem_stride == 1
    x = _convolution(x, width, 3 if small else 7, 1 if small else 2, "conv1")
    x = layers.ReLU(name="stem_relu")(normalize(x, "bn1", 1 if small else 2))
    maps = {1 if small else 2: x}
    if not small:
        x = layers.MaxPooling2D(3, 2, name="stem_pool")(layers.ZeroPadding2D(1, name="stem_pool_pad")(x))
    x = after_stem(x) if after_stem else x
    for stage, blocks in enumerate(BLOCKS[depth][:stages]):
        for i in range(blocks):
            step, stride = 2 if stage and not i else 1, stem_stride * 2**stage
            x = _block(x, normalize, width * 2**stage, step, stride, depth == 50, f"layer{stage + 1}_{i}")
        maps[stem_stride * 2**stage] = x
    return maps


def _block(x: Tensor, normalize: Normalizer, width: int, step: int, stride: int, bottleneck: bool, name: str) -> Tensor:
    """A residual block that moves by `step`, and whose output has `stride`."""
    shapes = [(width, 1, 1), (width, 3, step), (4 * width, 1, 1)] if bottleneck else [(width, 3, step), (width, 3, 1)]
    y, here = x, stride // step
    for i, (channels, size, move) in enumerate(shapes, start=1):
        here *= move
        y = normalize(_convolution(y, channels, size, move, f"{name}_conv{i}"), f"{name}_bn{i}", here)
        y = layers.ReLU(name=f"{name}_relu{i}")(y) if i < len(shapes) else y
    if step > 1 or x.shape[-1] != y.shape[-1]:
        x = normalize(_convolution(x, y.shape[-1], 1, step, f"{name}_downsample_0"), f"{name}_downsample_1", stride)
    return layers.ReLU(name=f"{name}_out")(layers.Add(name=f"{name}_add")([x, y]))


def _convolution(x: Tensor, width: int, size: int, step: int, name: str) -> Tensor:
    # With a stride, Keras's "same" pads one side more than the other. PyTorch pads both alike.
    explicit = step > 1 and size > 1
    x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x) if explicit else x
    padding = "valid" if explicit else "same"
    return layers.Conv2D(width, size, step, padding, use_bias=False, kernel_initializer="he_normal", name=name)(x)


def _vector(pixels: Tensor, normalize: Normalizer, depth: int) -> Tensor:
    return layers.GlobalAveragePooling2D(name="pool")(resnet_maps(pixels, normalize, 4, depth)[32])


def _read(tensors: Mapping[str, Array], layer: str, variable: str) -> Array:
    return from_torch(tensors[f"{layer.replace('_', '.')}.{TORCH_NAMES[variable]}"])


def _resnet(depth: int, sha256: str) -> Backbone:
    """With torchvision's weights. timm's own score higher on ImageNet, and transfer less well."""
    return Backbone(
        maps=partial(resnet_maps, depth=depth),
        vector=partial(_vector, depth=depth),
        low_rank=r"layer\d_\d_conv\d",
        layers=r"(conv|bn)1|layer\d_.*",
        stem="stem_pool",
        read=_read,
        repository=f"timm/resnet{depth}.tv_in1k",
        sha256=sha256,
        family=f"timm/resnet{depth}.",
    )


RESNET18 = _resnet(18, "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81")
RESNET50 = _resnet(50, "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888")
