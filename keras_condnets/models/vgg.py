"""VGG16, the Conditional Networks paper's classifier."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import layers

from keras_condnets.layers.arguments import whole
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

BLOCKS = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))
"""Each block's width as a multiple of the first's, and its number of convolutions."""


@factory
def vgg16(
    num_classes: int = 2,
    *,
    channels: int = 3,
    input_size: int = 100,
    width: int = 64,
    neighborhood: int | None = None,
    parallel: bool | None = None,
    normalization: Normalization | None = "batch",
    groups: int | None = None,
    metadata: Metadata | None = None,
    modulate: Modulate = "all",
    direct: bool = False,
    auxiliary: Mapping[str, Any] | None = None,
) -> keras.Model:
    """VGG16 with a normalisation layer after every convolution. See `models` for the arguments.

    `width` is the first block's, and scales all the others. NSL follows the first block.
    """
    width = whole("width", width, 1, 256)
    normalize = Normalizer(normalization, groups, conditional=metadata is not None)
    image, x = classifier_input(num_classes, channels, input_size)
    x = standardize(x)
    for block, (multiple, depth) in enumerate(BLOCKS, start=1):
        for i in range(1, depth + 1):
            x = normalize.convolution(x, width * multiple, 3, f"block{block}_{i}")
        x = layers.MaxPooling2D(padding="same", name=f"block{block}_pool")(x)
        if block == 1:
            x = similarity(x, neighborhood, parallel)
    x = layers.Flatten(name="flatten")(x)
    for i in (1, 2):
        x = hidden_layer(x, 64 * width, f"dense{i}")
        x = layers.Dropout(0.5, name=f"dropout{i}")(x)
    model = keras.Model(image, classifier_head(x, num_classes), name="vgg16")
    return conditional_if(model, metadata, modulate, direct, auxiliary)
