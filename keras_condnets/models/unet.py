"""The U-Net, for segmentation and for detection."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import layers

from keras_condnets.errors import InputError, unknown
from keras_condnets.layers import CropLike, PadToGrid
from keras_condnets.layers.arguments import channel_counts
from keras_condnets.layers.described import TaskName
from keras_condnets.models.blocks import (
    CENTERING_WINDOW,
    Normalization,
    Normalizer,
    factory,
    image_input,
    similarity,
    standardize,
)
from keras_condnets.models.conditioning import Metadata, Modulate, conditional_if
from keras_condnets.models.pretrained import Start
from keras_condnets.types import PathLike

WIDTHS = {
    "original": (64, 128, 256, 512, 1024),
    "amll": (32, 64, 128, 256, 512),
    "small": (16, 32, 64, 128),
    "tiny": (8, 16, 32, 64),
}


@factory
def unet(
    num_classes: int = 2,
    *,
    channels: int = 3,
    input_size: int | None = None,
    widths: str | Sequence[int] = "small",
    encoder: str | None = None,
    weights: PathLike | None = None,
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
        input_size: The side of the training crops. It is only recorded: the model takes any size.
        widths: The channels at each level, or `"original"`, `"amll"`, `"small"` or `"tiny"`.
        encoder: Below the first level, use this backbone's stem and as many of its stages as `widths` has room for.
        weights: That encoder's, as for `resnet`.
        windowed: Take NSL's mean, group statistics and the condition over windows, so that tiles, crops and whole
            images agree. `False` takes them over the whole image, as the papers do.
    """
    widths = _checked(widths, encoder, weights)
    start = Start(encoder, weights or None) if encoder else None
    grid = max(16, 2 ** len(widths) if encoder else 2 ** (len(widths) - 1))
    normalize = Normalizer(normalization, groups, conditional=metadata is not None, grid=grid if windowed else None)
    task: TaskName = "detection" if num_classes == 1 else "segmentation"
    image, x = image_input(task, num_classes, start.channels(channels) if start else channels, input_size)
    frame = grid if task == "detection" else 0
    pixels = standardize(PadToGrid(grid, frame, name="pad")(x), imagenet=bool(weights))

    x = normalize.convolution(pixels, widths[0], 3, "encoder0_1")
    x = similarity(x, neighborhood, parallel, centering_window=CENTERING_WINDOW if windowed else None)
    skips = [normalize.convolution(x, widths[0], 3, "encoder0_2")]
    if start:
        skips += start.backbone.maps(start.enter(pixels), normalize, len(widths) - 1).values()
    else:
        for level, width in enumerate(widths[1:], start=1):
            x = layers.MaxPooling2D(name=f"encoder{level}_pool")(skips[-1])
            x = normalize.convolution(x, width, 3, f"encoder{level}_1", 2**level)
            skips.append(normalize.convolution(x, width, 3, f"encoder{level}_2", 2**level))

    x = layers.Identity(name="bottom")(skips.pop())
    for level in reversed(range(len(skips))):
        x = layers.Conv2DTranspose(widths[level], 2, 2, name=f"decoder{level}_up")(x)
        x = layers.Concatenate(name=f"decoder{level}_skip")([x, skips[level]])
        x = normalize.convolution(x, widths[level], 3, f"decoder{level}_1", 2**level)
        x = normalize.convolution(x, widths[level], 3, f"decoder{level}_2", 2**level)

    # Points are rare, so a heat map starts cold. Cropping comes before the activation, where losses find the logits.
    activation, bias = ("sigmoid", -3) if task == "detection" else ("softmax", 0)
    x = layers.Conv2D(num_classes, 1, bias_initializer=keras.initializers.Constant(bias), name="head")(x)
    x = layers.Activation(activation, dtype="float32", name="probabilities")(CropLike(frame, name="crop")([x, image]))
    model = keras.Model(image, x, name="unet")
    model = start.finish(model, channels) if start else model
    return conditional_if(model, metadata, modulate, direct, auxiliary, windowed)


def _checked(widths: str | Sequence[int], encoder: str | None, weights: PathLike | None) -> Sequence[int]:
    if isinstance(widths, str) and widths not in WIDTHS:
        raise unknown("set of widths", widths, WIDTHS)
    if weights and not encoder:
        raise InputError("`weights` belong to an encoder. Pass encoder='resnet18' or 'resnet50' too.")
    levels = channel_counts("widths", WIDTHS[widths] if isinstance(widths, str) else widths, fewest=2)
    if encoder and len(levels) > 5:
        raise InputError(f"An encoder has four stages, so `widths` can have five levels at most. Received: {widths}")
    return levels
