"""The digit network of the NSL paper."""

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
)
from keras_condnets.models.conditioning import Metadata, conditional_if


@factory
def digit_net(
    num_classes: int = 10,
    *,
    channels: int = 3,
    input_size: int = 28,
    neighborhood: int | None = None,
    parallel: bool | None = False,
    normalization: Normalization | None = None,
    groups: int | None = None,
    metadata: Metadata | None = None,
    modulate: Modulate = "all",
    direct: bool = False,
    auxiliary: Mapping[str, Any] | None = None,
) -> keras.Model:
    """Two convolutions and three dense layers (Tasdizen et al., Figure 2). See `models` for the arguments.

    With `neighborhood=11`, NSL gives as many maps as it takes, so the network has as many parameters as without it.
    """
    normalize = Normalizer(normalization, groups, conditional=metadata is not None)
    image, x = classifier_input(num_classes, channels, whole("input_size", input_size, 16))
    x = layers.Rescaling(1 / 256, name="rescale")(x)
    # Pooling before the ReLU gives the same numbers for a quarter of the work.
    x = layers.Conv2D(121, 5, name="conv1")(x)
    x = layers.MaxPooling2D(name="pool1")(x)
    x = layers.ReLU(name="relu1")(normalize(x, "norm1"))
    x = similarity(x, neighborhood, parallel, include_center=True)
    x = layers.Conv2D(48, 5, name="conv2")(x)
    x = layers.MaxPooling2D(name="pool2")(x)
    x = layers.ReLU(name="relu2")(normalize(x, "norm2"))
    x = layers.Flatten(name="flatten")(x)
    x = hidden_layer(x, 100, "dense1")
    x = hidden_layer(x, 100, "dense2")
    model = keras.Model(image, classifier_head(x, num_classes), name="digit_net")
    return conditional_if(model, metadata, modulate, direct, auxiliary)
