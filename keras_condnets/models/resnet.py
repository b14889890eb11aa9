"""ResNet-18 and ResNet-50, with the layer names and padding of the weights that timm publishes."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import keras
from keras import layers

from keras_condnets.errors import InputError
from keras_condnets.models import imagenet
from keras_condnets.models.blocks import (
    Normalization,
    Normalizer,
    classifier_head,
    classifier_input,
    similarity,
    standardize,
)
from keras_condnets.models.conditioning import Metadata, Modulate, conditional_if
from keras_condnets.models.insertion import insert_similarity
from keras_condnets.types import Tensor

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


def resnet(
    num_classes: int = 1000,
    *,
    depth: Literal[18, 50] = 18,
    weights: str | None = None,
    channels: int = 3,
    input_size: int = 224,
    width: int = 64,
    stages: int = 4,
    stem_stride: Literal[1, 4] = 4,
    neighborhood: int | None = None,
    parallel: bool | None = None,
    normalization: Normalization | None = "batch",
    groups: int | None = None,
    metadata: Metadata | None = None,
    modulate: Modulate = "all",
    direct: bool = False,
    auxiliary: Mapping[str, Any] | None = None,
) -> keras.Model:
    """A residual network (He et al. 2016). See `models` for the shared arguments.

    Args:
        weights: `"imagenet"`, or others of timm's for this ResNet, such as `"timm/resnet18.a1_in1k"`. They come from
            Hugging Face. NSL is then added beside the stem's features, as by `insert_similarity`, because the trained
            layers need those. With 1000 classes the head is kept too.
        width: The channels of the first stage.
        stages: Use only the first so many of the four stages.
        stem_stride: 1 replaces the 7x7 convolution and the pooling by a 3x3 convolution, for images of about 32 px.
    """
    if weights and (width, stem_stride, parallel) not in ((64, 4, None), (64, 4, True)):
        raise InputError("ImageNet weights need width=64, stem_stride=4 and, with NSL, the parallel stream.")
    normalize = Normalizer(normalization, groups, conditional=metadata is not None)
    image, x = classifier_input(num_classes, 3 if weights else channels, input_size)
    x = standardize(x, imagenet=bool(weights))
    after_stem = None if weights else lambda x: similarity(x, neighborhood, parallel)
    *_, x = resnet_features(x, normalize, depth, stages, width, stem_stride, after_stem)
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    model = keras.Model(image, classifier_head(x, num_classes), name=f"resnet{depth}")
    if weights:
        model = imagenet.with_weights(model, weights, depth, channels, keep_head=(num_classes, stages) == (1000, 4))
        if neighborhood is not None:
            model = insert_similarity(model, "stem_pool", neighborhood)
    return conditional_if(model, metadata, modulate, direct, auxiliary)


def resnet_features(
    x: Tensor,
    normalize: Normalizer,
    depth: int,
    stages: int,
    width: int = 64,
    stem_stride: int = 4,
    after_stem: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """The outputs of the stem's convolution and of each stage, at strides 2, 4, 8, 16 and 32."""
    if depth not in BLOCKS or stages not in (1, 2, 3, 4) or stem_stride not in (1, 4):
        raise InputError(
            "Expected a depth of 18 or 50, 1 to 4 stages and a stem stride of 1 or 4. "
            f"Received: depth={depth}, stages={stages}, stem_stride={stem_stride}"
        )
    small = stem_stride == 1
    x = _convolution(x, width, 3 if small else 7, 1 if small else 2, "conv1")
    x = layers.ReLU(name="stem_relu")(normalize(x, "bn1", 1 if small else 2))
    features = [x]
    if not small:
        x = layers.MaxPooling2D(3, 2, name="stem_pool")(layers.ZeroPadding2D(1, name="stem_pool_pad")(x))
    x = after_stem(x) if after_stem else x
    for stage, blocks in enumerate(BLOCKS[depth][:stages]):
        for i in range(blocks):
            step, stride = 2 if stage and not i else 1, stem_stride * 2**stage
            x = _block(x, normalize, width * 2**stage, step, stride, depth == 50, f"layer{stage + 1}_{i}")
        features.append(x)
    return features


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
