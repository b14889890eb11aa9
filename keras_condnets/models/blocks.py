"""The pieces that every factory is made of."""

from keras import Input, layers

from keras_condnets.errors import InputError
from keras_condnets.layers import Described, Description, NeighborhoodSimilarity, Resize
from keras_condnets.layers.described import numbered
from keras_condnets.ops.types import Tensor

PARALLEL_CHANNELS = 25


def classifier_input(num_classes: int, channels: int, input_size: int) -> tuple[Tensor, Tensor]:
    """An input for images of any size with pixels in 0..255, and those images at `input_size` in 0..1."""
    if num_classes < 2:
        raise InputError(f"`num_classes` must be 2 or more: a yes/no task has two. Received: {num_classes}")
    image = Input((None, None, channels), name="image")
    x = Described(Description("classification", numbered(num_classes), input_size=input_size), name="described")(image)
    x = Resize(input_size, name="resize")(x)
    return image, layers.Rescaling(1 / 256, name="rescale")(x)


def similarity(x: Tensor, neighborhood: int | None, parallel: bool, include_center: bool = False) -> Tensor:
    """NSL, the parallel 1x1 stream that keeps the appearance NSL discards, both side by side, or neither."""
    streams = []
    if neighborhood is not None:
        streams.append(NeighborhoodSimilarity(neighborhood, include_center=include_center, name="similarity")(x))
    if parallel:
        streams.append(layers.Conv2D(PARALLEL_CHANNELS, 1, activation="relu", name="parallel")(x))
    if len(streams) == 2:
        return layers.Concatenate(name="streams")(streams)
    return streams[0] if streams else x


def classifier_head(x: Tensor, num_classes: int) -> Tensor:
    x = layers.Dense(num_classes, name="head")(x)
    return layers.Activation("softmax", dtype="float32", name="probabilities")(x)
