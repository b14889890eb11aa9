"""A classifier on any backbone."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import layers

from keras_condnets.layers.arguments import number, whole
from keras_condnets.models.backbones import backbone_named
from keras_condnets.models.blocks import (
    Modulate,
    Normalization,
    Normalizer,
    classifier_head,
    classifier_input,
    factory,
    similarity,
    standardize,
)
from keras_condnets.models.conditioning import Metadata, conditional_if
from keras_condnets.models.insertion import insert_similarity
from keras_condnets.models.pretrained import FineTuning, Start
from keras_condnets.types import PathLike, Tensor


@factory
def classifier(
    num_classes: int = 2,
    *,
    backbone: str = "dinov2_small",
    weights: PathLike | None = "pretrained",
    fine_tuning: FineTuning | None = None,
    rank: int = 8,
    channels: int = 3,
    input_size: int = 224,
    centre: float = 1.0,
    neighborhood: int | None = None,
    parallel: bool | None = None,
    normalization: Normalization | None = "batch",
    groups: int | None = None,
    metadata: Metadata | None = None,
    modulate: Modulate = "all",
    direct: bool = False,
    auxiliary: Mapping[str, Any] | None = None,
) -> keras.Model:
    """A linear head on a backbone's pooled features. See `models` for the arguments.

    A transformer gives its class token and the mean of its patch tokens, and rounds `input_size` to whole patches.
    NSL is added to the stem's features, and conditioning modulates the backbone's normalisation. A frozen backbone is
    left as it is: NSL gets a small convolutional path of its own, and only what follows the backbone is modulated.

    Args:
        centre: The share of each side that the backbone sees, for patches that are cut around the object to classify.
    """
    smallest = backbone_named(backbone).patch or 32
    whole("input_size", input_size, smallest, 2048)
    margin = int(input_size * (1 - number("centre", centre, smallest / input_size, 1)) / 2)
    normalize = Normalizer(normalization, groups, conditional=metadata is not None)
    start = Start(backbone, weights, fine_tuning, rank)
    image, x = classifier_input(num_classes, start.channels(channels), input_size)
    x = layers.Cropping2D(margin, name="centre")(x) if margin else x
    pixels = standardize(x, imagenet=bool(start.tensors))
    x = start.vector(pixels, normalize)
    if start.frozen:
        if neighborhood is not None:
            x = layers.Concatenate(name="paths")([x, _similarity_path(pixels, normalize, neighborhood, parallel)])
        x = Normalizer(None, conditional=metadata is not None)(x, "pooled_norm")
    model = start.finish(keras.Model(image, classifier_head(x, num_classes), name=backbone), channels)
    if neighborhood is not None and not start.frozen:
        model = insert_similarity(model, start.backbone.stem, neighborhood)
    return conditional_if(model, metadata, modulate, direct, auxiliary)


def _similarity_path(pixels: Tensor, normalize: Normalizer, neighborhood: int, parallel: bool | None) -> Tensor:
    x = layers.MaxPooling2D(name="side1_pool")(normalize.convolution(pixels, 16, 3, "side1"))
    x = normalize.convolution(similarity(x, neighborhood, parallel), 32, 3, "side2")
    x = normalize.convolution(layers.MaxPooling2D(name="side2_pool")(x), 64, 3, "side3")
    return layers.GlobalAveragePooling2D(name="side3_pool")(x)
