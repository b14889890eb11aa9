"""Functional model factories, and functions that convert a model you already have.

Every factory's model takes pixels in 0..255, at any size, and gives probabilities. They share these arguments:

    num_classes     Two for a yes/no task.
    channels        Of the images.
    input_size      The side to which a classifier resizes.
    neighborhood    The size of the neighborhood similarity layer, or None for no such layer.
    parallel        Keep a 1x1 convolution of the features beside NSL. By default, wherever there is NSL.
    normalization   "batch", "group", "local" (local context) or None.
    groups          For group normalisation. A layer whose channels it does not divide takes a divisor of both.
    metadata        Make the model conditional on these columns. See `conditionalize`, which has more options.
    modulate        "all", or only a U-Net's "encoder" or "decoder".
    direct          Modulate by the predicted metadata instead of the auxiliary network's features.
    auxiliary       Its sizes, as `conditionalize` takes them. The paper's are `{"pool": 9, "hidden": 1024}`.

`classifier` and `unet` also take these:

    backbone        A name from `list_backbones()`.
    weights         "pretrained", the path of a copy of the published file, or None for random weights.
    fine_tuning     "frozen", "low_rank" or "full". By default a pretrained backbone is frozen.
    rank            Of low-rank fine-tuning.
"""

from collections.abc import Callable
from functools import partial

import keras

from keras_condnets.models.adapt import adapt, freeze
from keras_condnets.models.backbones import list_backbones
from keras_condnets.models.backbones.backbone import WeightsUnavailable
from keras_condnets.models.cifar_net import cifar_net
from keras_condnets.models.classifier import classifier
from keras_condnets.models.conditioning import auxiliary_network, conditionalize, predict_metadata
from keras_condnets.models.description import describe, redescribe
from keras_condnets.models.digit_net import digit_net
from keras_condnets.models.insertion import insert_similarity, resize_similarity
from keras_condnets.models.portable import portable
from keras_condnets.models.pretrained import fetch_weights, split_frozen, unfreeze
from keras_condnets.models.resnet import resnet
from keras_condnets.models.unet import unet
from keras_condnets.models.vgg import vgg16

NAMED_BY_BACKBONE = [name for name in list_backbones() if not name.startswith("resnet")]
"""The ResNets' own names are taken by the architectures with random weights."""
ARCHITECTURES: dict[str, Callable[..., keras.Model]] = {
    "digit_net": digit_net,
    "cifar_net": cifar_net,
    "vgg16": vgg16,
    "resnet_small": partial(resnet, width=16, stages=3),
    "resnet18": resnet,
    "resnet50": partial(resnet, depth=50),
    "resnet18_imagenet": partial(resnet, weights="imagenet"),
    "resnet50_imagenet": partial(resnet, depth=50, weights="imagenet"),
    **{name: partial(classifier, backbone=name) for name in NAMED_BY_BACKBONE},
    "classifier": classifier,
    "unet": unet,
    "unet_resnet18_imagenet": partial(unet, encoder="resnet18", weights="imagenet"),
    "unet_resnet50_imagenet": partial(unet, encoder="resnet50", weights="imagenet"),
    **{f"unet_{name}": partial(unet, backbone=name) for name in NAMED_BY_BACKBONE},
}
"""The names that a recipe can start from."""

__all__ = [
    "ARCHITECTURES",
    "WeightsUnavailable",
    "adapt",
    "auxiliary_network",
    "cifar_net",
    "classifier",
    "conditionalize",
    "describe",
    "digit_net",
    "fetch_weights",
    "freeze",
    "insert_similarity",
    "list_backbones",
    "portable",
    "predict_metadata",
    "redescribe",
    "resize_similarity",
    "resnet",
    "split_frozen",
    "unet",
    "unfreeze",
    "vgg16",
]
