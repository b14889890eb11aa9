"""Building on a backbone: its weights, how much of it learns, and computing its frozen features apart."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import keras
from keras import layers

from keras_condnets.errors import InputError, unknown
from keras_condnets.layers import BackboneInput
from keras_condnets.layers.arguments import number, whole
from keras_condnets.layers.grid import PackMaps, UnpackMap
from keras_condnets.layers.resize import ResizeToPatches
from keras_condnets.models.adapt import adapt
from keras_condnets.models.adapt import unfreeze as unfreeze_all
from keras_condnets.models.backbones import backbone_named
from keras_condnets.models.backbones.backbone import Backbone
from keras_condnets.models.blocks import Normalizer
from keras_condnets.models.graph import Rewriter, all_layers, copy_of
from keras_condnets.types import Array, PathLike, Tensor

FineTuning = Literal["frozen", "low_rank", "full"]

FEATURES = "backbone_features"
"""The layer whose output is all that the rest of a model takes from a frozen backbone."""


class Start:
    """The backbone that a factory builds on, and its weights. They are read first, so that a failure comes quickly."""

    def __init__(
        self,
        backbone: str,
        weights: PathLike | None = "pretrained",
        fine_tuning: FineTuning | None = None,
        rank: int = 8,
        enlargement: float = 1.0,
    ) -> None:
        from safetensors.numpy import load_file

        if fine_tuning not in (None, *get_args(FineTuning)):
            raise unknown("kind of fine-tuning", fine_tuning, get_args(FineTuning))
        self.backbone, self.rank = backbone_named(backbone), whole("rank", rank, 1, 256)
        self.enlargement = number("enlargement", enlargement, 0.125, 8)
        if enlargement != 1 and not self.backbone.patch:
            raise InputError(f"`enlargement` is for transformers, and {backbone} is none. Received: {enlargement}")
        self.tensors: Mapping[str, Array] = {} if weights is None else load_file(self.backbone.fetch(weights))
        self.fine_tuning = fine_tuning or ("frozen" if self.tensors else "full")
        self.frozen = self.fine_tuning == "frozen"
        self.marker = BackboneInput(backbone, (), bool(self.tensors), self.fine_tuning, name="backbone_input")

    def channels(self, wanted: int) -> int:
        """Published weights are for three channels. `finish` fits them to others."""
        return 3 if self.tensors else wanted

    def enter(self, pixels: Tensor) -> Tensor:
        if self.backbone.patch:
            pixels = ResizeToPatches(self.backbone.patch, self.enlargement, name="backbone_resize")(pixels)
        return self.marker(pixels)

    def vector(self, pixels: Tensor, normalize: Normalizer) -> Tensor:
        return layers.Identity(name=FEATURES)(self.backbone.vector(self.enter(pixels), self._own(normalize)))

    def maps(self, pixels: Tensor, normalize: Normalizer, stages: int) -> dict[int, Tensor]:
        """Feature maps by stride. A frozen backbone's pass through one tensor."""
        maps = self.backbone.maps(self.enter(pixels), self._own(normalize), stages)
        if len(maps) == 1:
            return {stride: layers.Identity(name=FEATURES)(x) for stride, x in maps.items()}
        if self.frozen:
            factors = {stride: max(maps) // stride for stride in maps}
            packed, start = PackMaps(list(factors.values()), name=FEATURES)(list(maps.values())), 0
            for stride, factor in factors.items():
                channels = maps[stride].shape[-1]
                maps[stride] = UnpackMap(start, channels, factor, name=f"backbone_stride{stride}")(packed)
                start += channels * factor**2
        return maps

    def published(self, layer: keras.Layer) -> list[Array]:
        """The weights of one of the backbone's layers."""
        return [self.backbone.read(self.tensors, layer.name, variable.name) for variable in layer.weights]

    def finish(self, model: keras.Model, channels: int) -> keras.Model:
        """Fill in the backbone's layers, fit the model to `channels`, and freeze what is not to learn."""
        own = [layer for layer in model.layers if re.fullmatch(self.backbone.layers, layer.name)]
        self.marker.layer_names = tuple(layer.name for layer in own)
        for layer in own if self.tensors else ():
            layer.set_weights(self.published(layer))
        if channels != model.inputs[0].shape[-1]:
            model = adapt(model, channels=channels)
        if self.fine_tuning == "low_rank":
            model = _LowRank(self.backbone.low_rank, self.rank).rewrite(model)
        _freeze_backbones(model)
        return model

    def _own(self, normalize: Normalizer) -> Normalizer:
        """Weights that cannot change need the batch statistics that they were trained with."""
        return normalize if self.fine_tuning == "full" else Normalizer("batch")


class _LowRank(Rewriter):
    """Adds a branch through `rank` channels beside each chosen layer (LoRA, Hu et al. 2021). It starts at zero."""

    def __init__(self, chosen: str, rank: int) -> None:
        super().__init__()
        self.chosen, self.rank = chosen, rank

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        x, name = super().apply(layer, *args, **kwargs), f"low_rank_{layer.name}"
        if not re.fullmatch(self.chosen, layer.name):
            return x
        size, pointwise = "units", {}
        if isinstance(layer, layers.Conv2D):
            size, pointwise = "filters", {"kernel_size": 1, "strides": 1}
        down = copy_of(layer, **{size: self.rank}, use_bias=False, name=f"{name}_down")
        up = copy_of(layer, **pointwise, use_bias=False, kernel_initializer="zeros", name=f"{name}_up")
        return layers.Add(name=f"{name}_add")([x, up(down(args[0]))])


def fetch_weights(backbone: str, weights: PathLike = "pretrained") -> Path:
    """The checked file of a backbone's weights, downloaded if need be. With no network, raises `WeightsUnavailable`."""
    return backbone_named(backbone).fetch(weights)


def backbone_layers(model: keras.Model, *fine_tuning: FineTuning) -> list[keras.Layer]:
    """The layers of a model's backbone, if it is fine-tuned in one of these ways."""
    return _layers_of(model, [marker for marker in _markers(model) if marker.fine_tuning in fine_tuning])


def pretrained_layers(model: keras.Model) -> Iterator[tuple[keras.Layer, Backbone]]:
    """The layers that started from published weights, each with its backbone."""
    for marker in _markers(model):
        for layer in _layers_of(model, [marker]) if marker.pretrained else ():
            yield layer, backbone_named(marker.backbone)


def unfreeze(model: keras.Model, backbone: bool = False) -> None:
    """Undo `freeze`, which `model.trainable = True` does not: Keras ignores it when the flag is already set.

    An auxiliary network stays frozen: `training.with_metadata` is the way to train it.

    Args:
        backbone: Also let a backbone learn that was built with `fine_tuning="frozen"` or `"low_rank"`, from now on.
    """
    for marker in _markers(model) if backbone else ():
        marker.fine_tuning = "full"
    unfreeze_all(model)
    _freeze_backbones(model)


def split_frozen(model: keras.Model, outputs: Any = None) -> tuple[keras.Model, keras.Model] | None:
    """A model with a frozen backbone as two that share its weights, so that features can be computed once.

    ```python
    extractor, rest = kc.models.split_frozen(model)
    rest.predict([images, extractor.predict(images)])  # The same as model.predict(images).
    ```

    Args:
        outputs: Tensors of `model` for the second part to give, in any structure. By default, the model's output.

    Returns:
        `None` if the model has no frozen backbone among its own layers, or if anything before its output learns.
    """
    last = next((layer for layer in model.layers if layer.name == FEATURES), None)
    if last is None or (extractor := keras.Model(model.input, last.output, name="extractor")).trainable_weights:
        return None
    image = keras.Input(batch_shape=model.inputs[0].shape, name="image")
    features, spare = (keras.Input(batch_shape=last.output.shape, dtype=last.output.dtype) for _ in range(2))

    def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        return _Given()([image, features]) if operation is last else operation(*args, **kwargs)

    # Keras wants every input used, so the features ride along as an output while the graph is cloned.
    carrier = keras.Model([model.inputs[0], spare], [model.output if outputs is None else outputs, spare])
    clone = keras.models.clone_model(carrier, [image, features], clone_function=lambda same: same, call_function=call)
    return extractor, keras.Model([image, features], clone.output[0], name="rest")


@keras.saving.register_keras_serializable(package="keras_condnets", name="GivenFeatures")
class _Given(keras.Layer):
    """Gives the second of `[images, features]`. A model may then take images that it has no other use for."""

    def __init__(self, name: str = "given_features", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs | {"autocast": False})

    def call(self, inputs: list[Tensor]) -> Tensor:
        return inputs[1]


def _markers(model: keras.Model) -> list[BackboneInput]:
    return [layer for layer in all_layers(model) if isinstance(layer, BackboneInput)]


def _layers_of(model: keras.Model, markers: list[BackboneInput]) -> list[keras.Layer]:
    names = {name for marker in markers for name in marker.layer_names}
    return [layer for layer in all_layers(model) if layer.name in names]


def _freeze_backbones(model: keras.Model) -> None:
    embedding = [layer for layer, backbone in pretrained_layers(model) if layer.name in backbone.embedding]
    for layer in (*backbone_layers(model, "frozen", "low_rank"), *embedding):
        layer.trainable = False
