"""The U-Net, for segmentation and for detection."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from keras_condnets.errors import InputError, unknown
from keras_condnets.layers import AuxiliaryNetwork, ConditionalNormalization, CropLike, PadToGrid
from keras_condnets.layers.arguments import channel_counts
from keras_condnets.layers.described import TaskName
from keras_condnets.layers.metadata import columns_of
from keras_condnets.layers.resize import ResizeLike
from keras_condnets.layers.transformer import Linear
from keras_condnets.models.blocks import (
    CENTERING_WINDOW,
    Modulate,
    Normalization,
    Normalizer,
    factory,
    image_input,
    similarity,
    standardize,
)
from keras_condnets.models.conditioning import HIDDEN, Metadata, condition_from, conditional_if
from keras_condnets.models.description import measured
from keras_condnets.models.pretrained import FineTuning, Start
from keras_condnets.types import PathLike, Tensor

WIDTHS = {
    "original": (64, 128, 256, 512, 1024),
    "amll": (32, 64, 128, 256, 512),
    "small": (16, 32, 64, 128),
    "tiny": (8, 16, 32, 64),
    "light": (8, 16, 32),
}
PRETRAINED_AUXILIARY = ("backbone", "weights", "fine_tuning", "rank", "enlargement", "hidden")
TRANSFORMER_INPUT_SIZE = 224
"""Attention spans the image, so a larger one is predicted in tiles of this side, unless `input_size` gives another."""


@factory
def unet(
    num_classes: int = 2,
    *,
    channels: int = 3,
    input_size: int | None = None,
    widths: str | Sequence[int] | None = None,
    backbone: str | None = None,
    encoder: str | None = None,
    weights: PathLike | None = "auto",
    fine_tuning: FineTuning | None = None,
    rank: int = 8,
    enlargement: float = 1.0,
    windowed: bool = True,
    neighborhood: int | None = None,
    parallel: bool | None = None,
    normalization: Normalization | None = "batch",
    groups: int | None = None,
    metadata: Metadata | None = None,
    modulate: Modulate = "all",
    direct: bool = False,
    auxiliary: Mapping[str, Any] | None = None,
) -> keras.Model:
    """A U-Net (Ronneberger et al. 2015) whose output has its input's size. See `models` for the shared arguments.

    Args:
        num_classes: Two or more for segmentation. One gives a heat map, for detection.
        input_size: The side of the training crops. The model takes any size.
        widths: The channels at each level, or a name from `WIDTHS`. By default `"small"`, and `"light"` beside a
            transformer. With a transformer as `backbone`, `[]` leaves the convolutional path out.
        backbone: A convolutional one replaces the encoder below the first level, with as many of its stages as
            `widths` has room for. A transformer's features join the U-Net at its lowest level.
        encoder: Like `backbone`, but by default with random weights, and fully fine-tuned.
        enlargement: How much the image is enlarged for a transformer, so that each patch covers fewer pixels.
        windowed: Take NSL's mean, group statistics and the condition over windows, so that tiles, crops and whole
            images agree. `False` takes them over the whole image, as the papers do.
        auxiliary: With a `"backbone"`, that network's feature map is the condition, with or without `metadata`. The
            other keys are then `"weights"`, `"fine_tuning"`, `"rank"`, `"enlargement"` and `"hidden"`.
    """
    guide = dict(auxiliary) if isinstance(auxiliary, Mapping) and "backbone" in auxiliary else None
    start = _start(backbone, encoder, guide, weights, fine_tuning, rank, enlargement)
    transformer = bool(start and start.backbone.patch)
    pyramid = bool(start) and not transformer and not guide
    widths = _checked(widths, transformer, pyramid, may_be_empty=transformer and not guide)
    grid = 2 ** max(0, len(widths) - (not pyramid))
    grid = grid if transformer else max(16, grid)
    normalize = Normalizer(normalization, groups, metadata is not None, grid if windowed and not transformer else None)
    task: TaskName = "detection" if num_classes == 1 else "segmentation"
    input_size = input_size or (TRANSFORMER_INPUT_SIZE if transformer or guide else None)
    image, x = image_input(task, num_classes, start.channels(channels) if start else channels, input_size)
    # The frame is left out in training, so features that are computed once for both cannot have it.
    frame = grid if task == "detection" and not (transformer or (start and start.frozen)) else 0
    pixels = standardize(PadToGrid(grid, frame, name="pad")(x), imagenet=bool(start and start.tensors))
    window = CENTERING_WINDOW if windowed else None

    if start and guide:
        condition = _pretrained_condition(start, pixels, grid, metadata, direct, guide.get("hidden", HIDDEN))
        normalize = replace(normalize, conditional=False, condition=condition, cell=grid, modulate=modulate)

    skips = {}
    if widths:
        x = similarity(normalize.convolution(pixels, widths[0], 3, "encoder0_1"), neighborhood, parallel, False, window)
        x = skips[0] = normalize.convolution(x, widths[0], 3, "encoder0_2")
    if start and pyramid:
        skips |= {int(math.log2(stride)): y for stride, y in start.maps(pixels, normalize, len(widths) - 1).items()}
    else:
        for level, width in enumerate(widths[1:], start=1):
            x = layers.MaxPooling2D(name=f"encoder{level}_pool")(x)
            x = normalize.convolution(x, width, 3, f"encoder{level}_1", 2**level)
            x = skips[level] = normalize.convolution(x, width, 3, f"encoder{level}_2", 2**level)
    lowest = max(skips, default=0)
    if start and transformer and not guide:
        x = _projected(start.maps(pixels, normalize, 4), normalize, "decoder_tokens")
        x = x if widths else similarity(x, neighborhood, parallel)
        # Each token predicts a block of features, so that an edge can lie inside a patch.
        block = min(4, math.ceil((start.backbone.patch or 1) / start.enlargement / 2**lowest))
        x = layers.Conv2DTranspose(widths[-1] if widths else 16, block, block, name="decoder_tokens_up")(x)
        if widths:
            x = ResizeLike(name="decoder_tokens_resize")([x, skips[lowest]])
            x = layers.Concatenate(name=f"decoder{lowest}_skip")([x, skips[lowest]])
            x = normalize.convolution(x, widths[-1], 3, f"decoder{lowest}_1", 2**lowest)
        skips[lowest] = x

    x = layers.Identity(name="bottom")(skips[lowest])
    for level in reversed(range(lowest)):
        x = layers.Conv2DTranspose(widths[level], 2, 2, name=f"decoder{level}_up")(x)
        x = layers.Concatenate(name=f"decoder{level}_skip")([x, skips[level]]) if level in skips else x
        x = normalize.convolution(x, widths[level], 3, f"decoder{level}_1", 2**level)
        x = normalize.convolution(x, widths[level], 3, f"decoder{level}_2", 2**level)

    # Points are rare, so a heat map starts cold. Cropping comes before the activation, where losses find the logits.
    activation, bias = ("sigmoid", -3) if task == "detection" else ("softmax", 0)
    x = layers.Conv2D(num_classes, 1, bias_initializer=keras.initializers.Constant(bias), name="head")(x)
    x = (CropLike(frame, name="crop") if widths else ResizeLike(name="enlarge"))([x, image])
    model = keras.Model(image, layers.Activation(activation, dtype="float32", name="probabilities")(x), name="unet")
    model = start.finish(model, channels) if start else model
    return measured(model) if guide else conditional_if(model, metadata, modulate, direct, auxiliary, windowed)


def _projected(maps: dict[int, Tensor], normalize: Normalizer, name: str) -> Tensor:
    """A backbone's coarsest map, brought down to 64 channels."""
    x = layers.SpatialDropout2D(0.2, name=f"{name}_dropout")(maps[max(maps)])
    return normalize.convolution(Linear(96, "relu", name=f"{name}_projection")(x), 64, 3, name)


def _pretrained_condition(
    start: Start, pixels: Tensor, cell: int, metadata: Metadata | None, direct: bool, hidden: int
) -> Tensor:
    """A map of conditions with an entry for each cell. Metadata only adds a head, and so a term of the loss."""
    if direct and metadata is None:
        raise InputError("`direct` modulates by the predicted metadata, so it needs `metadata`.")
    z = _projected(start.maps(pixels, Normalizer("batch"), 3), Normalizer(None), "auxiliary_features")
    if metadata is None:
        z = ConditionalNormalization("layer", epsilon=1e-6, center=False, scale=False, name="auxiliary_norm")(z)
    else:
        z, _ = AuxiliaryNetwork(columns_of(metadata), (), cell=1, window=1, direct=direct, name="auxiliary")(z)
    return ResizeLike(cell, name="condition_cells")([condition_from(z, hidden), pixels])


def _start(
    backbone: str | None,
    encoder: str | None,
    guide: Mapping[str, Any] | None,
    weights: PathLike | None,
    fine_tuning: FineTuning | None,
    rank: int,
    enlargement: float,
) -> Start | None:
    if sum(choice is not None for choice in (backbone, encoder, guide)) > 1:
        raise InputError("Expected only one of `backbone`, `encoder` and an auxiliary network with a backbone.")
    if backbone is not None:
        return Start(backbone, "pretrained" if weights == "auto" else weights, fine_tuning, rank, enlargement)
    if encoder is not None:
        return Start(encoder, None if weights in ("auto", "") else weights, fine_tuning or "full", rank, enlargement)
    if weights not in ("auto", "", None) or fine_tuning or enlargement != 1:
        remedy = "Put them into `auxiliary`" if guide else "Pass `backbone` too"
        raise InputError(f"`weights`, `fine_tuning` and `enlargement` belong to a backbone. {remedy}.")
    if guide is None:
        return None
    for key in guide.keys() - PRETRAINED_AUXILIARY:
        raise unknown("setting of a pretrained auxiliary network", key, PRETRAINED_AUXILIARY)
    settings = {key: value for key, value in guide.items() if key != "hidden"}
    return Start(**{"weights": "pretrained" if weights else None, **settings})


def _checked(widths: str | Sequence[int] | None, transformer: bool, pyramid: bool, may_be_empty: bool) -> Sequence[int]:
    if widths is None:
        widths = "light" if transformer else "small"
    if isinstance(widths, str) and widths not in WIDTHS:
        raise unknown("set of widths", widths, WIDTHS)
    levels = channel_counts("widths", WIDTHS[widths] if isinstance(widths, str) else widths, 0 if may_be_empty else 2)
    if pyramid and len(levels) > 5:
        raise InputError(f"A backbone has four stages, so `widths` can have five levels at most. Received: {widths}")
    return levels
