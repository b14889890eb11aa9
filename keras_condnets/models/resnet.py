"""The ResNet classifiers."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

import keras
from keras import layers

from keras_condnets.errors import InputError
from keras_condnets.layers.arguments import whole
from keras_condnets.models.backbones.backbone import download
from keras_condnets.models.backbones.residual import resnet_maps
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
from keras_condnets.models.description import redescribe
from keras_condnets.models.insertion import insert_similarity
from keras_condnets.models.pretrained import Start
from keras_condnets.types import PathLike


@factory
def resnet(
    num_classes: int = 1000,
    *,
    depth: Literal[18, 50] = 18,
    weights: PathLike | None = None,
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
        weights: `"imagenet"`, the path of a copy of that file, or others of timm's for this ResNet, such as
            `"timm/resnet18.a1_in1k"`. NSL is then added beside the stem's features, as by `insert_similarity`, because
            the trained layers need those. With 1000 classes the head is kept too.
        width: The channels of the first stage.
        stages: Use only the first so many of the four stages.
        stem_stride: 1 replaces the 7x7 convolution and the pooling by a 3x3 convolution, for images of about 32 px.
    """
    if depth not in (18, 50) or stem_stride not in (1, 4):
        raise InputError(
            f"Expected a depth of 18 or 50 and a stem stride of 1 or 4. Received: {depth=}, {stem_stride=}"
        )
    width, stages = whole("width", width, 1, 256), whole("stages", stages, 1, 4)
    if weights and (width, stem_stride, parallel) not in ((64, 4, None), (64, 4, True)):
        raise InputError("ImageNet weights need width=64, stem_stride=4 and, with NSL, the parallel stream.")
    normalize = Normalizer(normalization, groups, conditional=metadata is not None)
    start = Start(f"resnet{depth}", weights, "full") if weights else None
    image, x = classifier_input(num_classes, 3 if start else channels, input_size)
    x = start.enter(standardize(x, imagenet=True)) if start else standardize(x)
    after_stem = None if start else lambda x: similarity(x, neighborhood, parallel)
    *_, x = resnet_maps(x, normalize, stages, depth, width, stem_stride, after_stem).values()
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    model = keras.Model(image, classifier_head(x, num_classes), name=f"resnet{depth}")
    if start:
        if (num_classes, stages) == (1000, 4):
            model.get_layer("head").set_weights([start.tensors["fc.weight"].T, start.tensors["fc.bias"]])
            redescribe(model, class_names=_imagenet_classes())
        model = start.finish(model, channels)
        if neighborhood is not None:
            model = insert_similarity(model, start.backbone.stem, neighborhood)
    return conditional_if(model, metadata, modulate, direct, auxiliary)


def _imagenet_classes() -> list[str]:
    """timm's files have no names, and Microsoft's ResNet has the same classes in the same order."""
    labels = json.loads(download("microsoft/resnet-50", "config.json").read_bytes())["id2label"]
    names = [labels[str(i)] for i in range(len(labels))]
    counts = Counter(names)  # One crane is a bird, and the other is a machine.
    return [name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names)]
