"""Exporting a model as the next numbered version in a folder."""

import hashlib
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras

from keras_condnets import zoo
from keras_condnets.errors import InputError, unknown
from keras_condnets.models.graph import in_float32
from keras_condnets.serving import deployment, saved_model
from keras_condnets.serving.checking import sample_images
from keras_condnets.serving.converting import LiteRT, Onnx
from keras_condnets.serving.model_card import README, render_card
from keras_condnets.serving.protocol import Manifest
from keras_condnets.serving.versions import add_version, versions
from keras_condnets.storage import refuse_to_overwrite, write_json, write_text
from keras_condnets.tasks import task_of
from keras_condnets.types import PathLike
from keras_condnets.zoo.cards import CARD

MAX_PIXELS = 2**26
"""For a model that brings every image to a size of its own: memory goes to decoding."""
MAX_NETWORK_PIXELS = 2**23
"""For an image that goes through the network as it is, where each pixel takes hundreds of bytes."""


class Format(NamedTuple):
    file: str
    write: Callable[[keras.Model, Manifest, Path], None]


FORMATS = {
    "savedmodel": Format(saved_model.FILE, saved_model.write),
    "onnx": Format(Onnx.file, Onnx().write),
    "litert": Format(LiteRT.file, LiteRT().write),
}


def export(
    model: zoo.ModelLike, folder: PathLike, *, format: str = "savedmodel", max_pixels: int | None = None
) -> Path:
    """Write `model` as the next version in `folder`, and return that version's path.

    ```python
    version = kc.serving.export("digits_nsl", "models/digits")  # models/digits/1, then /2, ...
    print(kc.serving.instructions(version))
    ```

    The export is reloaded and compared with Keras first. If that fails, the error names the layer and nothing is
    written. Otherwise the version appears all at once, so `folder` may be one that a server is watching.

    Args:
        model: A Keras model, a zoo name, a run folder or a `.keras` file.
        format: `"savedmodel"` for TF Serving, `"onnx"` or `"litert"`.
        max_pixels: The server refuses a larger image. By default 2**26 if the model shrinks it, and otherwise 2**23.
    """
    if format.lower() not in FORMATS:
        raise unknown("format", format, FORMATS)
    chosen, folder = FORMATS[format.lower()], Path(folder).expanduser()
    _check_folder(folder, chosen)
    source = None if isinstance(model, keras.Model) else zoo.locate(model)
    card = zoo.card(source) if source and source.is_dir() else None
    network = zoo.as_model(source or model)
    manifest = _manifest(network, max_pixels)

    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "version")
        draft.mkdir()
        # REST has no half precision, and a stock server lacks some of its ops.
        chosen.write(in_float32(network), manifest, draft)
        extras = draft / saved_model.EXTRAS
        write_json(extras / "manifest.json", manifest.to_json())
        write_text(extras / README, render_card(folder.resolve().name, manifest.description, manifest.channels, card))
        if card:
            write_json(extras / CARD, card)
        version = add_version(draft, folder)
    if chosen.file == saved_model.FILE:
        deployment.write_configs(folder, [deployment.served_name(folder)])
    return version


def export_zoo(folder: PathLike, *, max_pixels: int | None = None, overwrite: bool = False) -> Path:
    """Export every pretrained model into `folder`, with one `models.config` that serves them all. Returns `folder`.

    Args:
        overwrite: Replace a `models.config` that says something else.
    """
    folder, names = Path(folder).expanduser(), zoo.list_models()
    config, text = folder / deployment.MODELS_CONFIG, deployment.models_config(names)
    if config.exists() and config.read_text(encoding="utf-8") != text:
        refuse_to_overwrite(config, overwrite=overwrite)
    for name in names:
        export(zoo.loading.ROOT / name, folder / name, max_pixels=max_pixels)
    write_text(config, text)
    deployment.write_configs(folder, names)
    return folder


def _check_folder(folder: Path, chosen: Format) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file. Expected a folder, in which to make numbered versions.")
    if any((folder / other.file).exists() for other in FORMATS.values()):
        raise InputError(f"{folder} is a version already. Expected the folder above it, which holds all versions.")
    for version in versions(folder)[-1:]:
        for name, other in FORMATS.items():
            if other is not chosen and (version / other.file).exists():
                raise InputError(f"{folder} holds {name} versions, and a server cannot mix formats. Choose another.")


def _manifest(model: keras.Model, max_pixels: int | None) -> Manifest:
    _, height, width, channels = sample_images(model).shape
    if max_pixels is not None and max_pixels < height * width:
        raise InputError(f"`max_pixels` must allow the {width} x {height} warm-up image. Received: {max_pixels}")
    task = task_of(model)
    task.description.require_raw_images()
    digest = hashlib.sha256(repr(task.description).encode())
    for variable in model.weights:
        digest.update(variable.numpy().tobytes())
    shrinks = task.working_size((MAX_PIXELS, MAX_PIXELS)) != (MAX_PIXELS, MAX_PIXELS)
    limit = max_pixels or (MAX_PIXELS if shrinks else MAX_NETWORK_PIXELS)
    # Whatever the server would make of an image itself, a client may send it too.
    tile_limit = max(MAX_NETWORK_PIXELS, math.prod(task.working_size((1, 1)))) if shrinks else limit
    return Manifest(task.description, channels, limit, tile_limit, digest.hexdigest())
