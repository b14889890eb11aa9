"""Making any model conditional, and asking a conditional model for its metadata."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Literal

import keras
from keras import layers
from numpy.typing import NDArray

from keras_condnets import layers as ours
from keras_condnets.errors import InputError, unknown
from keras_condnets.layers import AuxiliaryNetwork, ConditionalNormalization
from keras_condnets.layers.arguments import MAP_RANKS, MAX_WIDTH, whole
from keras_condnets.layers.metadata import Column, columns_of
from keras_condnets.models.blocks import WINDOW, Modulate, in_part
from keras_condnets.models.description import measured
from keras_condnets.models.graph import Rewriter, all_layers, copy_of, graph_of, image_among
from keras_condnets.models.pretrained import backbone_layers
from keras_condnets.models.receptive_field import calls, tiling
from keras_condnets.types import Tensor

type Metadata = Mapping[str, Any]
"""For each column: a list of categories, a `(low, high)` tuple, or all of its training values."""

HIDDEN = 64
AUXILIARY_SIZES = ("hidden", "widths", "pool", "window")
KINDS = {layers.BatchNormalization: "batch", layers.GroupNormalization: "group", layers.LayerNormalization: "layer"}
NORMALIZATIONS = (*KINDS, ConditionalNormalization, ours.LocalContextNormalization)
PREPROCESSING = (
    layers.Rescaling,
    layers.Normalization,
    layers.Resizing,
    layers.Cropping2D,
    ours.Described,
    ours.Resize,
    ours.PadToGrid,
)


def conditionalize(
    model: keras.Model,
    metadata: Metadata,
    *,
    kind: Literal["batch", "group", "layer"] | None = None,
    modulate: Modulate | Collection[str] = "all",
    hidden: int = HIDDEN,
    windowed: bool = True,
    **auxiliary: Any,
) -> keras.Model:
    """A copy of `model` whose normalisation layers are modulated by an auxiliary network that learns `metadata`.

    The copy starts out computing what `model` does. Train it through `training.with_metadata`.

    ```python
    model = kc.models.conditionalize(keras.applications.ResNet50(), metadata={"site": ["a", "b", "c"]})
    ```

    Args:
        model: A functional or Sequential model, 2-D or 3-D, with nested ones or without. Of several inputs, the
            auxiliary network sees the first that holds images, or else volumes. If it is conditional already, its
            auxiliary network gets a head for the new `metadata`, and only `kind` changes anything else.
        metadata: For each column: a list of categories, a `(low, high)` tuple, or all of its training values.
        kind: Give the layers these statistics, whichever they had. That does change the model's predictions.
        modulate: Which normalisation layers: `"all"`, a U-Net's `"encoder"` or `"decoder"`, or a list of names.
            A backbone built with `fine_tuning="frozen"` is left out, unless its layers are named.
        hidden: The width of the MLP between `z` and the modulation. The paper has 1024.
        windowed: For a dense model that `PadToGrid` begins and that tiles exactly, make the condition a map.
        **auxiliary: For `layers.AuxiliaryNetwork`: `widths`, `pool`, `window`, `direct`.
    """
    graph, columns = graph_of(model), columns_of(metadata)
    for key in auxiliary.keys() - {*AUXILIARY_SIZES, "direct"}:
        raise unknown("argument of conditionalize", key, ("kind", "modulate", "windowed", "direct", *AUXILIARY_SIZES))
    if kind not in (None, *KINDS.values()):
        raise unknown("kind of normalization", kind, KINDS.values())
    if any(isinstance(layer, AuxiliaryNetwork) for layer in all_layers(graph)):
        config = auxiliary_network(graph).get_config()
        if modulate != "all" or any(config.get(k) != v for k, v in auxiliary.items()):
            raise InputError(f"{model.name} is conditional already, so only its metadata and `kind` can change.")
        return _NewMetadata(columns).rewrite(with_statistics(graph, kind) if kind else graph)
    if any(getattr(layer, "scale_kernel", None) is not None for layer in all_layers(graph)):
        raise InputError(f"{model.name} is conditional already, with no head for metadata. Build it with `metadata=`.")
    if (rank := len(image_among(graph.inputs).shape)) not in MAP_RANKS:
        shapes = [x.shape for x in graph.inputs]
        raise InputError(f"Expected a model with an input of images or volumes. Received: {shapes}")
    chosen = _chosen(graph, modulate)
    pad, strides = _cells(graph, chosen) if windowed else (None, {})
    network = AuxiliaryNetwork(columns, cell=pad and pad.grid, dimensions=rank - 2, name="auxiliary", **auxiliary)
    return measured(_Conditioner(chosen, network, hidden, kind, pad, strides).rewrite(graph))


def with_statistics(model: keras.Model, kind: str) -> keras.Model:
    """A conditional model whose modulated layers have these statistics, as in CGN from CBN. The modulation is kept."""
    modulated = [layer for layer in all_layers(model) if getattr(layer, "scale_kernel", None) is not None]
    if not (chosen := {layer for layer in modulated if layer.kind != "none"}):
        raise InputError(f"The modulated layers of {model.name} have no statistics, so they cannot become {kind!r}.")
    chosen = {layer for layer in chosen if layer.kind != kind}
    return measured(_NewStatistics(chosen, kind).rewrite(model)) if chosen else model


def conditional_if(
    model: keras.Model,
    metadata: Metadata | None,
    modulate: Modulate,
    direct: bool,
    auxiliary: Mapping[str, Any] | None,
    windowed: bool = True,
) -> keras.Model:
    """How every factory ends. So a conditional model and its plain twin start from the same weights, seed for seed."""
    if isinstance(auxiliary, Mapping) and "backbone" in auxiliary:
        raise InputError("Only `unet` takes a pretrained auxiliary network. For labels, use `classifier`.")
    if metadata is None:
        return measured(model)
    if not isinstance(auxiliary, Mapping | None):
        raise InputError(f"`auxiliary` must be a dict with keys among {AUXILIARY_SIZES}. Received: {auxiliary!r}")
    for key in (auxiliary or {}).keys() - AUXILIARY_SIZES:
        raise unknown("size of the auxiliary network", key, AUXILIARY_SIZES)
    return conditionalize(model, metadata, modulate=modulate, direct=direct, windowed=windowed, **auxiliary or {})


def condition_from(z: Tensor, hidden: int) -> Tensor:
    """The hidden layer of the modulation MLP. Its last layer is the kernels of each `ConditionalNormalization`."""
    x = layers.Dense(whole("hidden", hidden, 1, MAX_WIDTH), activation="relu", name="modulation_hidden")(z)
    # Adam's steps have one size for every weight, so without this a wider MLP would change faster.
    return layers.Rescaling(1 / math.sqrt(hidden), name="condition")(x)


def auxiliary_network(model: keras.Model) -> AuxiliaryNetwork:
    """The layer whose `output` is `(z, predicted metadata)`."""
    found = [layer for layer in model.layers if isinstance(layer, AuxiliaryNetwork)]
    if not found:
        raise InputError(
            f"{model.name} has no auxiliary network among its own layers. Build it with `metadata=`, or pass it "
            "through `models.conditionalize`. To wrap it in another model, wrap the plain one and convert the whole."
        )
    return found[0]


def predict_metadata(model: keras.Model, images: Any, batch_size: int = 32) -> dict[str, NDArray[Any]]:
    """What a conditional model takes each image's metadata to be: category names, and numbers in their own units."""
    network = auxiliary_network(model)
    predicted = network.output[1]
    per_image = keras.ops.mean(predicted, axis=tuple(range(1, network.dimensions + 1))) if network.cell else predicted
    outputs = keras.Model(model.inputs[0], per_image).predict(images, batch_size=batch_size, verbose=0)
    return {column.name: column.decode(part) for column, part in network.by_column(outputs).items()}


def _chosen(model: keras.Model, modulate: str | Collection[str]) -> set[keras.Layer]:
    """The layers to modulate, once it is certain that each can be, and that none is hidden in a subclassed layer."""
    found = [layer for layer in all_layers(model) if isinstance(layer, NORMALIZATIONS)]
    if isinstance(modulate, Collection) and not isinstance(modulate, str):
        for name in set(modulate) - {layer.name for layer in found}:
            raise unknown("normalisation layer", name, [layer.name for layer in found])
        found = [layer for layer in found if layer.name in modulate]
    elif modulate not in ("all", "encoder", "decoder"):
        raise unknown("part to modulate", modulate, ("all", "encoder", "decoder"))
    else:
        for layer in all_layers(model):
            if layer not in found and _hides_normalization(layer):
                raise InputError(
                    f"Layer {layer.name!r} is subclassed and has normalisation inside, which cannot be rewritten. "
                    "Rebuild it as a functional model, or name the layers to convert with `modulate=[...]`."
                )
        frozen = set(backbone_layers(model, "frozen"))
        found = [layer for layer in found if in_part(layer.name, modulate) and layer not in frozen]
    if not found:
        part = "" if modulate == "all" else f" for modulate={modulate!r}"
        raise InputError(f"{model.name} has no normalisation layers{part}, so there is nothing to modulate.")
    for layer in found:
        rank, axes = len(layer.output.shape), keras.tree.flatten(getattr(layer, "axis", -1))
        if rank not in (2, 3, *MAP_RANKS) or axes not in ([-1], [rank - 1]):
            raise InputError(
                f"Layer {layer.name!r} normalises axis {axes} of shape {layer.output.shape}. Only the last axis of "
                "vectors, tokens and channels-last maps can be modulated. Leave it out with `modulate=[...]`."
            )
    return set(found)


def _hides_normalization(layer: keras.Layer) -> bool:
    """A lone `gamma` of the layer's own is only a scale, as in LayerScale."""
    inner = (weight.name == "gamma" and weight.path.split("/")[-2:-1] != [layer.name] for weight in layer.weights)
    names = {weight.name for weight in layer.weights}
    return any(inner) or "moving_mean" in names or names >= {"gamma", "beta"}


def _cells(model: keras.Model, chosen: set[keras.Layer]) -> tuple[ours.PadToGrid | None, dict[keras.Layer, float]]:
    """If a map of conditions fits the model: the layer that pads the image to its cells, and each layer's stride."""
    uses = list(calls(model))
    pads = [use for use in uses if isinstance(use.layer, ours.PadToGrid)]
    strides = {(use.layer, use.field.stride) for use in uses if use.layer in chosen}
    pads_the_image = len(pads) == 1 and all(
        field.stride == 1 and field.grid == pad.grid and not field.halo() for pad, _, field in pads
    )
    # A layer that is shared between two resolutions would need two sizes of cell.
    if pads_the_image and len(strides) == len(chosen) and tiling(model)["halo"] is not None:
        return pads[0].layer, dict(strides)
    return None, {}


class _Conditioner(Rewriter):
    def __init__(
        self,
        chosen: set[keras.Layer],
        network: AuxiliaryNetwork,
        hidden: int,
        kind: str | None,
        pad: ours.PadToGrid | None,
        strides: Mapping[keras.Layer, float],
    ) -> None:
        super().__init__()
        self.chosen, self.network, self.hidden, self.kind = chosen, network, hidden, kind
        self.pad, self.strides = pad, strides
        self.modulations: dict[keras.Layer, keras.Layer] = {}

    def needs_context(self, nested: keras.Model) -> bool:
        needed = not self.chosen.isdisjoint(all_layers(nested))
        if needed:
            self._make_condition()
        return needed

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if layer not in self.chosen:
            outputs = super().apply(layer, *args, **kwargs)
            if isinstance(layer, PREPROCESSING) and args[0] is self.image:
                self.image = outputs  # The auxiliary network sees what the main one sees.
                self.pad = None if layer is self.pad else self.pad
            return outputs
        self._make_condition()
        if settings := self._replacement(layer):
            training = {key: kwargs[key] for key in kwargs.keys() & {"training"}}
            return self.call_copy(
                layer, [[args[0], self.context]], training, lambda: ConditionalNormalization(**settings)
            )
        # A layer with no stand-in keeps its own behaviour, and the modulation follows it.
        modulation = ConditionalNormalization("none", center=False, scale=False, name=f"{layer.name}_modulation")
        return self.modulations.setdefault(layer, modulation)([super().apply(layer, *args, **kwargs), self.context])

    def _make_condition(self) -> None:
        if self.context is None:
            # A nested model pads the image out of the auxiliary network's sight.
            z, _ = self.network(copy_of(self.pad, name="auxiliary_pad")(self.image) if self.pad else self.image)
            self.context = condition_from(z, self.hidden)

    def _replacement(self, layer: keras.Layer) -> dict[str, Any] | None:
        """The settings of a `ConditionalNormalization` that can stand in for `layer`, if one can."""
        config = layer.get_config()
        kind = config.get("kind") if type(layer) is ConditionalNormalization else KINDS.get(type(layer))
        extras = ("_regularizer", "_constraint", "renorm", "rms_scaling")
        unusual = any(value for key, value in config.items() if key.endswith(extras))
        if kind is None or unusual or not layer.trainable:
            if self.kind not in (None, kind):
                raise InputError(
                    f"`kind` cannot change the statistics of layer {layer.name!r}. It is frozen, has a regulariser, a "
                    "constraint or renorm, or is not a batch, group or layer normalisation."
                )
            return None
        keys = {"name", "dtype", "epsilon", "momentum", "center", "scale", "synchronized"}
        keys |= {"groups", "window", "cell"} if self.kind in (None, kind) else set()
        settings = {key: config[key] for key in config.keys() & keys} | {"kind": self.kind or kind}
        if settings.get("groups") == -1:  # Keras's way of asking for a group for each channel.
            settings["groups"] = layer.output.shape[-1]
        if self.network.cell:
            settings["cell"] = round(self.network.cell / self.strides[layer])
            if settings["kind"] == "group":
                settings.setdefault("window", WINDOW)
        return settings


class _NewStatistics(Rewriter):
    def __init__(self, chosen: set[keras.Layer], kind: str) -> None:
        super().__init__()
        self.chosen, self.kind = chosen, kind

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if layer not in self.chosen:
            return super().apply(layer, *args, **kwargs)
        window = WINDOW if self.kind == "group" and layer.cell else None
        changes = {"kind": self.kind, "groups": None, "window": window, "trainable": True}
        return self.call_copy(layer, args, kwargs, lambda: copy_of(layer, **changes))


class _NewMetadata(Rewriter):
    def __init__(self, columns: tuple[Column, ...]) -> None:
        super().__init__()
        self.columns = columns

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(layer, AuxiliaryNetwork) or layer.columns == self.columns:
            return super().apply(layer, *args, **kwargs)
        if layer.direct:
            raise InputError("This model is modulated by its predicted metadata directly, so that cannot change.")
        twin = copy_of(layer, columns=[vars(column) for column in self.columns])
        outputs = twin(*args, **kwargs)
        for new, old in zip(twin.convolutions, layer.convolutions, strict=True):
            new.set_weights(old.get_weights())
        return outputs
