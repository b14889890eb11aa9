"""The CIFAR-10 network of the NSL paper."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import layers

from keras_condnets.layers.arguments import channel_counts, whole
from keras_condnets.models.blocks import (
    Modulate,
    Normalization,
    Normalizer,
    classifier_head,
    classifier_input,
    factory,
    hidden_layer,
    similarity,
    standardize,
)
from keras_condnets.models.conditioning import Metadata, conditional_if


@factory
def cifar_net(
    num_classes: int = 10,
    *,
    channels: int = 3,
    input_size: int = 32,
    widths: Sequence[int] = (32, 32, 64),
    depth: int = 1,
    kernel_size: int = 5,
    neighborhood: int | None = None,
    parallel: bool | None = None,
    normalization: Normalization | None = None,
    groups: int | None = None,
    metadata: Metadata | None = None,
    modulate: Modulate = "all",
    direct: bool = False,
    auxiliary: Mapping[str, Any] | None = None,
) -> keras.Model:
    """Three 5x5 convolutions, each with overlapping pooling (Tasdizen et al., 5.2). See `models` for the arguments.

    The paper's best has `neighborhood=15`, with the parallel stream.

    Args:
        widths: The channels of each block.
        depth: The number of convolutions in each block after the first.
        kernel_size: Their side, and the first one's.
    """
    widths, depth = channel_counts("widths", widths), whole("depth", depth, 1, 32)
    kernel_size = whole("kernel_size", kernel_size, 1, 31)
    normalize = Normalizer(normalization, groups, conditional=metadata is not None)
    image, x = classifier_input(num_classes, channels, input_size)
    x = standardize(x)
    for block, width in enumerate(widths, start=1):
        x = normalize.convolution(x, width, kernel_size, f"block{block}")
        for extra in range(2, depth + 1) if block > 1 else ():
            x = normalize.convolution(x, width, kernel_size, f"block{block}_{extra}")
        x = layers.MaxPooling2D(3, 2, "same", name=f"block{block}_pool")(x)
        if block == 1:
            x = similarity(x, neighborhood, parallel)
    x = hidden_layer(layers.Flatten(name="flatten")(x), widths[-1], "dense")
    model = keras.Model(image, classifier_head(x, num_classes), name="cifar_net")
    return conditional_if(model, metadata, modulate, direct, auxiliary)
