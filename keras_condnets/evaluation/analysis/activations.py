"""What a layer does on a dataset, as a matrix with a row for each patch and a column for each feature."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice, product
from typing import Self

import keras
import numpy as np
from keras import ops

from keras_condnets import models, zoo
from keras_condnets.data import DataOptions, Dataset, load_unlabelled
from keras_condnets.data.images.regions import fill_nodata
from keras_condnets.data.splits import interleaved
from keras_condnets.errors import InputError, require_count, require_type, unknown
from keras_condnets.evaluation.provenance import (
    Origin,
    inherited_options,
    read_for,
    require_model_and_data,
    with_metadata_domains,
)
from keras_condnets.inference.predictor import working_image
from keras_condnets.models.graph import all_layers, tap
from keras_condnets.tasks import Task, task_of
from keras_condnets.types import Array, PathLike, Tensor

BATCH_SIZE, PATCH = 32, 128


@dataclass(frozen=True)
class Activations:
    """`values` is `(patches, features)`. `domains` and `names` say from which image each patch came."""

    layer: str
    values: Array
    domains: Array
    names: Array

    def select(self, rows: Array) -> Self:
        """The patches at these positions, or where this boolean mask is true."""
        return type(self)(self.layer, self.values[rows], self.domains[rows], self.names[rows])


def activations(
    model: zoo.ModelLike,
    data: PathLike | Dataset,
    layer: str | None = None,
    *,
    patch: int | None = None,
    limit: int = 2000,
    seed: int = 0,
) -> Activations:
    """How strongly each feature of a layer responds to each patch. The plots of `evaluation` start from this.

    A feature map becomes its root mean square: its norm, made independent of its size. A vector stays as it is. `z` is
    signed, so a map of it is averaged instead.

    ```python
    found = kc.evaluation.activations("runs/a", "tiles.csv", layer="z")
    kc.evaluation.tsne(found, out="z.png")
    ```

    Args:
        data: A `Dataset`, a manifest, a `.npz` file, a folder of images or one image. It needs no labels.
        layer: The name of a layer, or "z" for the auxiliary network's features. By default the bottom of a U-Net,
            and the last feature map of any other model.
        patch: The side of a dense model's patches at working scale, by default that of its training crops. To a
            classifier, each image is one patch.
        limit: The most patches to take, drawn evenly over domains and images.
    """
    require_model_and_data(model, data)
    require_type("layer", layer, str | None, "the name of a layer")
    require_count("limit", limit, 10**7)
    require_count("seed", seed, 2**64, least=0)
    if patch is not None:
        require_count("patch", patch, 2**14)
    network = zoo.as_model(model)
    dataset = data if isinstance(data, Dataset) else _read(network, Origin.of(model), data)
    if dataset.channels != (channels := network.inputs[0].shape[-1]):
        raise InputError(f"The model takes {channels} channels, and the dataset has {dataset.channels}.")
    layer = layer or _default_layer(network)
    reader, task = _feature_reader(network, layer), task_of(network)
    side = (patch or task.description.input_size or PATCH) if task.dense else None
    corners = _chosen_patches(task, dataset, side, limit, np.random.default_rng(seed))
    values = []
    for _, alike in groupby(_patches(task, dataset, corners, side), np.shape):
        while batch := list(islice(alike, BATCH_SIZE)):
            values.append(ops.convert_to_numpy(reader(np.stack(batch, dtype=np.float32), training=False)))
    table = dataset.table.iloc[corners[:, 0]]
    return Activations(layer, np.concatenate(values), table["domain"].to_numpy(str), table["name"].to_numpy(str))


def layer_named(model: keras.Model, name: str) -> keras.Layer:
    layers = {layer.name: layer for layer in all_layers(model) if not isinstance(layer, keras.layers.InputLayer)}
    if name not in layers:
        raise unknown("layer", name, layers)
    return layers[name]


def _default_layer(model: keras.Model) -> str:
    outputs = {layer.name: keras.tree.flatten(layer.output)[0] for layer in all_layers(model)}
    maps = [name for name, output in outputs.items() if len(output.shape) == 4]
    if "bottom" not in maps and task_of(model).dense:
        raise InputError(f"{model.name} has no layer called 'bottom'. Name the one to look at with `layer`.")
    return "bottom" if "bottom" in maps else maps[-1]


def _feature_reader(model: keras.Model, name: str) -> keras.Model:
    tapped = tap(model, models.auxiliary_network(model) if name == "z" else layer_named(model, name))
    x: Tensor = ops.cast(tapped.outputs[1], "float32")
    if positions := tuple(range(1, len(x.shape) - 1)):
        x = ops.mean(x, positions) if name == "z" else ops.sqrt(ops.mean(ops.square(x), positions))
    return keras.Model(tapped.input, x)


def _read(model: keras.Model, origin: Origin | None, source: PathLike) -> Dataset:
    if origin and origin.table_for(source):
        return read_for(model, origin, source, {})[0]
    options = DataOptions.model_validate(inherited_options(model, origin, source))
    dataset = load_unlabelled(source, options, channels=model.inputs[0].shape[-1])
    return with_metadata_domains(dataset, origin.trained_on.get("metadata", ()) if origin else ())


def _chosen_patches(task: Task, dataset: Dataset, side: int | None, limit: int, random: np.random.Generator) -> Array:
    """`(patches, 3)`: row, top and left, in the order of the rows. Patches of one image do not overlap."""
    table, domains = dataset.table, dataset.table["domain"].to_numpy()
    rows = random.permutation(len(table))
    corners = []
    for row in rows[interleaved(domains[rows])[:limit]]:
        size = task.working_size((table["height"][row], table["width"][row]), table["pixel_size"][row])
        starts = [range(0, max(1, length - side + 1), side) if side else [0] for length in size]
        corners.append(random.permutation(list(product([row], *starts)))[:limit])
    chosen = np.concatenate(corners)
    chosen = chosen[interleaved(chosen[:, 0])]
    chosen = chosen[interleaved(domains[chosen[:, 0]])[:limit]]
    return chosen[np.lexsort(chosen.T[::-1])]


def _patches(task: Task, dataset: Dataset, corners: Array, side: int | None) -> Iterator[Array]:
    for row, places in groupby(corners.tolist(), lambda corner: corner[0]):
        with dataset.read_as(task.description).open(row) as source:
            image = fill_nodata(working_image(task, source)).astype(np.float32)
        for _, top, left in places:
            yield image[top:, left:][:side, :side]
