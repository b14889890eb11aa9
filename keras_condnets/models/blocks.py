"""The pieces that every factory is made of."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from keras import Input, Model, layers

from keras_condnets.errors import InputError, unknown
from keras_condnets.layers import (
    ConditionalNormalization,
    Described,
    Description,
    LocalContextNormalization,
    NeighborhoodSimilarity,
    Resize,
)
from keras_condnets.layers.arguments import MAX_NEIGHBORHOOD, MAX_WIDTH, flag, whole
from keras_condnets.layers.described import TaskName, numbered
from keras_condnets.types import Tensor

Normalization = Literal["batch", "group", "local", "none"]
Modulate = Literal["all", "encoder", "decoder"]

PARALLEL_CHANNELS = 25
CENTERING_WINDOW = 25
"""Pixels across which a dense model's NSL takes its mean."""
WINDOW = 3
"""Cells across which a dense model takes its group statistics."""
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_PARAMETERS = 2**29
"""Of one layer. More would take over 8 GB to train."""
SHARED_ARGUMENTS: dict[str, Callable[[str, Any], Any]] = {
    "num_classes": functools.partial(whole, low=0, high=2**16),
    "channels": functools.partial(whole, low=0, high=MAX_WIDTH),
    "input_size": whole,
    "neighborhood": functools.partial(whole, low=3, high=MAX_NEIGHBORHOOD),
    "groups": whole,
    **dict.fromkeys(("parallel", "direct", "windowed"), flag),
}


def factory[**P](build: Callable[P, Model]) -> Callable[P, Model]:
    """Check the arguments that factories share, before anything is built or downloaded."""
    signature = inspect.signature(build)

    @functools.wraps(build)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Model:
        for name in kwargs.keys() - signature.parameters.keys():
            raise unknown(f"argument of {build.__name__}", name, signature.parameters)
        given = signature.bind(*args, **kwargs)
        for name, value in given.arguments.items():
            optional = "None" in str(signature.parameters[name].annotation)
            if name in SHARED_ARGUMENTS and not (value is None and optional):
                given.arguments[name] = SHARED_ARGUMENTS[name](name, value)
        return build(*given.args, **given.kwargs)

    return checked


def image_input(task: TaskName, num_classes: int, channels: int, input_size: int | None) -> tuple[Tensor, Tensor]:
    """An input for images of any size with pixels in 0..255, and the same images once the model's description is on."""
    if num_classes < (1 if task == "detection" else 2) or channels < 1:
        raise InputError(
            "Expected two or more classes (a yes/no task has two) and one or more channels. "
            f"Received: num_classes={num_classes}, channels={channels}"
        )
    image = Input((None, None, channels), name="image")
    return image, Described(Description(task, numbered(num_classes), input_size=input_size), name="described")(image)


def classifier_input(num_classes: int, channels: int, input_size: int) -> tuple[Tensor, Tensor]:
    image, x = image_input("classification", num_classes, channels, input_size)
    return image, Resize(input_size, name="resize")(x)


def standardize(x: Tensor, imagenet: bool = False) -> Tensor:
    """Bring pixels to about zero mean and unit variance, with ImageNet's constants if its weights are to follow."""
    if not imagenet:
        return layers.Rescaling(1 / 64, -2.0, name="rescale")(x)
    scale = [1 / (255 * std) for std in IMAGENET_STD]
    offset = [-mean / std for mean, std in zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)]
    return layers.Rescaling(scale, offset, name="rescale")(x)


def similarity(
    x: Tensor,
    neighborhood: int | None,
    parallel: bool | None,
    include_center: bool = False,
    centering_window: int | None = None,
) -> Tensor:
    """NSL, the parallel 1x1 stream that keeps the appearance NSL discards, both side by side, or neither."""
    streams = []
    if neighborhood is not None:
        streams.append(NeighborhoodSimilarity(neighborhood, include_center, centering_window, name="similarity")(x))
    if parallel or (parallel is None and streams):
        streams.append(layers.Conv2D(min(PARALLEL_CHANNELS, x.shape[-1]), 1, activation="relu", name="parallel")(x))
    if len(streams) == 2:
        return layers.Concatenate(name="streams")(streams)
    return streams[0] if streams else x


@dataclass(frozen=True)
class Normalizer:
    """Puts the same kind of normalisation wherever a factory calls it. With a `grid`, statistics are windowed."""

    kind: Normalization | None
    groups: int | None = None
    conditional: bool = False
    grid: int | None = None
    condition: Tensor | None = None
    """A map with an entry for each `cell` x `cell` pixels of the image, to modulate the layers with at once."""
    cell: int = 1
    modulate: Modulate = "all"

    def __post_init__(self) -> None:
        if self.kind not in (None, *get_args(Normalization)):
            raise unknown("normalization", self.kind, get_args(Normalization))
        if self.modulate not in get_args(Modulate):
            raise unknown("part to modulate", self.modulate, get_args(Modulate))

    @property
    def removes_bias(self) -> bool:
        return self.kind == "batch"

    def __call__(self, x: Tensor, name: str, stride: int = 1) -> Tensor:
        """`stride` is how many pixels of the image each pixel of `x` stands for."""
        if self.condition is None or not in_part(name, self.modulate):
            return self._plain(x, name, stride)
        settings: dict[str, Any] = {"kind": "batch", "momentum": 0.9, "epsilon": 1e-5}
        if self.kind == "group":
            groups = self.groups and math.gcd(self.groups, x.shape[-1])
            settings = {"kind": "group", "groups": groups, "window": self.grid and WINDOW}
        elif self.kind != "batch":
            x, name = self._plain(x, name, stride), f"{name}_modulation"
            settings = {"kind": "none", "center": False, "scale": False}
        return ConditionalNormalization(**settings, cell=self.cell // stride, name=name)([x, self.condition])

    def _plain(self, x: Tensor, name: str, stride: int) -> Tensor:
        cell = self.grid and self.grid // stride
        if self.kind == "batch":  # Keras's momentum of 0.99 leaves the statistics of a short run far behind.
            return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name)(x)
        if self.kind == "group":
            groups = self.groups and math.gcd(self.groups, x.shape[-1])
            return ConditionalNormalization("group", groups=groups, window=cell and WINDOW, cell=cell, name=name)(x)
        if self.kind == "local":
            window = {"window": WINDOW * cell} if cell else {}
            return LocalContextNormalization(**window, channels_per_group=2 - x.shape[-1] % 2, name=name)(x)
        return ConditionalNormalization("none", center=False, scale=False, name=name)(x) if self.conditional else x

    def convolution(self, x: Tensor, width: int, size: int, name: str, stride: int = 1) -> Tensor:
        """A padded convolution, this normalisation and a ReLU."""
        settings = {"padding": "same", "use_bias": not self.removes_bias, "kernel_initializer": "he_normal"}
        x = layers.Conv2D(width, size, **settings, name=f"{name}_conv")(x)
        return layers.ReLU(name=f"{name}_relu")(self(x, f"{name}_norm", stride))


def in_part(name: str, modulate: str) -> bool:
    """Whether the layer of this name lies in the part of a model that is to be modulated."""
    return modulate == "all" or name.startswith("decoder") == (modulate == "decoder")


def hidden_layer(x: Tensor, units: int, name: str) -> Tensor:
    """A dense layer with a ReLU. After `Flatten`, its size grows with the image's area."""
    if (count := x.shape[-1] * units) > MAX_PARAMETERS:
        raise InputError(f"Layer {name!r} would have {count:,} parameters. Choose a smaller `input_size` or width.")
    return layers.Dense(units, activation="relu", name=name)(x)


def classifier_head(x: Tensor, num_classes: int) -> Tensor:
    x = layers.Dense(num_classes, name="head")(x)
    return layers.Activation("softmax", dtype="float32", name="probabilities")(x)
