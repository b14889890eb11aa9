"""Exporting a model as the next numbered version in a folder, with the config files and commands that serve it."""

import math
import os
import re
import shlex
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_condnets import zoo
from keras_condnets.errors import InputError, as_path, naming, require_count, require_type, unknown
from keras_condnets.inference.network import KerasNetwork
from keras_condnets.models import WeightsUnavailable, fetch_weights
from keras_condnets.models.adapt import taking_pixels, with_both_classes
from keras_condnets.models.features import carry_summary, current_summary
from keras_condnets.models.graph import in_float32
from keras_condnets.models.portable import portable
from keras_condnets.serving import saved_model
from keras_condnets.serving.converters import LiteRT, Onnx
from keras_condnets.serving.protocol import Manifest
from keras_condnets.serving.publishing import README, render_card
from keras_condnets.serving.signatures import RAGGED
from keras_condnets.serving.verify import sample_requests
from keras_condnets.storage import SCRATCH, model_fingerprint, refuse_to_overwrite, write_json, write_text
from keras_condnets.tasks import TASKS, task_of
from keras_condnets.types import PathLike
from keras_condnets.zoo.cards import CARD

MAX_PIXELS = 2**26
"""The limit for a model that resizes every image, where decoding takes most of the memory."""
MAX_NETWORK_PIXELS = 2**23
"""The limit for an image that goes through the network at full size, where each pixel takes hundreds of bytes."""
MANIFEST = f"{saved_model.EXTRAS}/manifest.json"

MODELS_CONFIG, BATCHING_CONFIG, MOUNT = "models.config", "batching.config", "/models"
POLICY = " model_version_policy { latest { num_versions: 3 } }"
"""By default a server unloads a version as soon as the next one appears, and /versions/N then gives 404."""

# The server queues requests by signature, whatever their shapes, and fails a whole batch whose shapes differ.
BATCHING = """\
# For --enable_batching --batching_parameters_file=... As written, each image runs by itself, so that requests of any
# sizes work. Change the 1 below to 64 to merge requests, if no client sends images of mixed sizes to serving_default.
{}
batch_timeout_micros {{ value: 2000 }}
max_enqueued_batches {{ value: 16384 }}
# Padding would change the statistics of an image, and so its prediction.
pad_variable_length_inputs: false
"""
SPLIT_REQUESTS = """\
max_execution_batch_size { value: 1 }
max_batch_size { value: 64 }
enable_large_batch_splitting { value: true }"""
WHOLE_REQUESTS = "max_batch_size { value: 1 }"
"""For outputs in `RAGGED`: the server cannot join the replies to a split request if their lengths differ."""


class ExportFormat(NamedTuple):
    file: str
    write: Callable[[keras.Model, Manifest, Path], None]


FORMATS = {
    "savedmodel": ExportFormat(saved_model.FILE, saved_model.write),
    "onnx": ExportFormat(Onnx.file, Onnx().write),
    "litert": ExportFormat(LiteRT.file, LiteRT().write),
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
    require_type("model", model, keras.Model | str | os.PathLike, "a Keras model, a zoo name or a path")
    require_type("format", format, str, "text")
    if max_pixels is not None:
        require_count("max_pixels", max_pixels, most=2**31 - 1)  # The graph counts pixels in int32.
    if format.lower() not in FORMATS:
        raise unknown("format", format, FORMATS)
    chosen, folder = FORMATS[format.lower()], as_path("folder", folder)
    _check_folder(folder, chosen)
    source = None if isinstance(model, keras.Model) else zoo.locate(model)
    card = zoo.card(source) if source and source.is_dir() else None
    network = with_both_classes(zoo.as_model(source or model))
    manifest = _manifest(network, max_pixels)

    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "version")
        draft.mkdir()
        try:
            chosen.write(_converted(network, manifest), manifest, draft)
        except tf.errors.OpError as error:  # TensorFlow reports a full disk in its own classes.
            raise InputError(f"Cannot export {network.name}: {error.message[-300:]}. Nothing was written.") from error
        extras = draft / saved_model.EXTRAS
        write_json(draft / MANIFEST, manifest.to_json())
        write_text(extras / README, render_card(folder.resolve().name, manifest.description, manifest.channels, card))
        if card:
            write_json(extras / CARD, card)
        if chosen.file == saved_model.FILE:  # First, so that a failure here leaves no version.
            _write_configs(folder, [_served_name(folder)], [draft, *versions(folder)])
        return add_version(draft, folder)


def export_zoo(folder: PathLike, *, max_pixels: int | None = None, overwrite: bool = False) -> Path:
    """Export every pretrained model into `folder`, with one `models.config` that serves them all. Returns `folder`.

    An entry whose backbone cannot be fetched is left out, with a warning.

    Args:
        overwrite: Add them to a `models.config` that was edited and lacks some. What it holds already stays.
    """
    folder, names = as_path("folder", folder), list(filter(_can_load, zoo.list_models()))
    require_type("overwrite", overwrite, bool, "True or False")
    config = folder / MODELS_CONFIG
    text = _read(config)
    listed = _listed_models(text)
    missing = [name for name in names if name not in listed]
    extends = missing and not (_is_generated(text) and set(listed) <= set(names))
    if extends:
        refuse_to_overwrite(config, overwrite=overwrite)
    for name in names:
        export(zoo.entries.ROOT / name, folder / name, max_pixels=max_pixels)
    if extends:
        added, found = re.subn(r"(?m)^\s*model_config_list\s*:?\s*\{", rf"\g<0>\n{_entries(missing)}", text, count=1)
        write_text(config, added if found else f"{text}\n{_models_config(names)}")
    _write_configs(folder, names, [version for name in {*names, *listed} for version in versions(folder / name)])
    return folder


def _can_load(name: str) -> bool:
    try:
        if backbone := zoo.card(zoo.entries.ROOT / name).get("fetches"):
            fetch_weights(backbone)
    except WeightsUnavailable as error:
        warnings.warn(f"{name} is left out. {error}", stacklevel=3)
        return False
    return True


def instructions(path: PathLike) -> str:
    """The shell commands that serve and call what `export` or `export_zoo` returned.

    The ports open on this machine only, because TF Serving has no authentication.
    """
    path = as_path("path", path).resolve()
    if (path / saved_model.FILE).exists():
        version, folder = path, path.parent
        listed = _listed_models(_read(folder / MODELS_CONFIG))  # The folder may have been renamed since.
        name = listed[0] if len(listed) == 1 else _served_name(folder)
        mount = f"{MOUNT}/{name}"
    elif found := sorted(path.glob(f"*/[0-9]*/{saved_model.FILE}")):
        version, folder, name, mount = versions(found[0].parents[1])[-1], path, found[0].parents[1].name, MOUNT
    else:
        raise InputError(f"Expected a SavedModel version or an exported zoo. {path} is neither.")
    if not (folder / MODELS_CONFIG).is_file():
        raise InputError(f"{folder} has no {MODELS_CONFIG}. Copy it with the versions, or export there again.")
    url, container = f"http://localhost:8501/v1/models/{name}", f"serving-{_served_name(folder)}"
    # The image's own entry point is a shell that passes no signal on, and as process 1 the server would ignore them.
    server = ["docker", "run", "--rm", "--init", "--name", container, "--platform", "linux/amd64"]
    server += ["-p", "127.0.0.1:8500:8500", "-p", "127.0.0.1:8501:8501", "-v", f"{folder}:{mount}:ro"]
    server += ["--entrypoint", "tensorflow_model_server", "tensorflow/serving", "--port=8500", "--rest_api_port=8501"]
    commands = {
        "Start the server": [*server, f"--model_config_file={mount}/{MODELS_CONFIG}"],
        "Send it a sample request": ["curl", "-d", f"@{version / saved_model.SAMPLE_REQUEST}", f"{url}:predict"],
        "Or your own images": ["keras-condnets", "predict", url, "IMAGES", "--out", "results"],
    }
    lines = [f"{title}:\n  {shlex.join(words)}" for title, words in commands.items()]
    lines.append(f"Stop it with Ctrl-C, or docker stop {container}.")
    return "\n".join([*lines, "For an NVIDIA GPU, add --gpus all after run, and use tensorflow/serving:latest-gpu."])


def _check_folder(folder: Path, chosen: ExportFormat) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file. Expected a folder, in which to make numbered versions.")
    if any((folder / other.file).exists() for other in FORMATS.values()):
        raise InputError(f"{folder} is a version already. Expected the folder above it, which holds all versions.")
    for version in versions(folder)[-1:]:
        for name, other in FORMATS.items():
            if other is not chosen and (version / other.file).exists():
                raise InputError(f"{folder} holds {name} versions, and a server cannot mix formats. Choose another.")


def _converted(model: keras.Model, manifest: Manifest) -> keras.Model:
    """REST has no half precision, and a stock server lacks some ops. The features stay, though the weights may not."""
    converted = portable(in_float32(taking_pixels(model)))
    if converted is not model and manifest.summary and (summary := current_summary(model)):
        carry_summary(converted, summary)
    return converted


def _manifest(model: keras.Model, max_pixels: int | None) -> Manifest:
    _, height, width, channels = sample_requests(model).shape
    if max_pixels is not None and max_pixels < height * width:
        raise InputError(f"`max_pixels` must allow the {width} x {height} warm-up image. Received: {max_pixels}")
    task = task_of(model)
    task.description.require_raw_images()
    shrinks = task.working_size((MAX_PIXELS, MAX_PIXELS)) != (MAX_PIXELS, MAX_PIXELS)
    limit = int(max_pixels or 0) or (MAX_PIXELS if shrinks else MAX_NETWORK_PIXELS)
    # Whatever the server would make of an image itself, a client may send it too.
    tile_limit = max(MAX_NETWORK_PIXELS, math.prod(task.working_size((1, 1)))) if shrinks else limit
    digest = KerasNetwork(model).summary_digest if current_summary(model) else None
    fingerprint = model_fingerprint(task.description, model.get_weights(), digest)
    return Manifest(task.description, channels, limit, tile_limit, fingerprint, digest)


def versions(folder: Path) -> list[Path]:
    """The versions in a model's folder, oldest first."""
    return sorted((path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name))


def add_version(finished: Path, folder: Path) -> Path:
    """Move `finished` into `folder` under the next number, all at once: a server loads any numbered folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=SCRATCH) as scratch:
        draft = Path(shutil.move(finished, scratch))  # Between file systems, this is a slow copy.
        while True:
            target = folder / str(max((int(path.name) for path in versions(folder)), default=0) + 1)
            try:
                return draft.rename(target)
            except OSError:
                # A rename never replaces a folder with something in it: another export took this number first.
                if not target.exists():
                    raise


def _served_name(folder: Path) -> str:
    """The folder's name, without the characters that a URL or a container's name may not have."""
    return re.sub(r"[^\w.-]", "_", folder.resolve().name, flags=re.ASCII)


def _entries(names: Iterable[str]) -> str:
    """A server needs absolute paths, so these are the paths inside the container."""
    return "".join(
        f'  config {{ name: "{name}" base_path: "{MOUNT}/{name}" model_platform: "tensorflow"{POLICY} }}\n'
        for name in names
    )


def _models_config(names: Iterable[str]) -> str:
    return f"model_config_list {{\n{_entries(names)}}}\n"


def _read(config: Path) -> str:
    with naming(config):
        return config.read_text(encoding="utf-8") if config.exists() else ""


def _listed_models(config: str) -> list[str]:
    return re.findall(r"""(?m)^[^#\n]*?\bname\s*:\s*["']([^"']+)""", config)


def _is_generated(config: str) -> bool:
    """Whether a `models.config` is empty, or is as an export wrote it. Earlier releases wrote no `POLICY`."""
    generated = _models_config(_listed_models(config))
    return config in ("", generated, generated.replace(POLICY, ""))


def _write_configs(folder: Path, names: list[str], served: Iterable[Path]) -> None:
    """Write the config files for the versions in `served`. A file that the user has edited stays as it is."""
    models, batching = folder / MODELS_CONFIG, folder / BATCHING_CONFIG
    if _is_generated(text := _read(models)):
        listed = _listed_models(text)  # A single name follows a rename of the folder. Several are all kept.
        if text != (wanted := _models_config(listed if len(listed) > len(names) else names)):
            write_text(models, wanted)
    if (text := _read(batching)) in ("", BATCHING.format(SPLIT_REQUESTS)):
        manifests = (Manifest.parse(path.read_bytes(), path) for version in served for path in version.glob(MANIFEST))
        is_ragged = any(TASKS[manifest.description.task].output in RAGGED for manifest in manifests)
        if text != (wanted := BATCHING.format(WHOLE_REQUESTS if is_ragged else SPLIT_REQUESTS)):
            write_text(batching, wanted)
