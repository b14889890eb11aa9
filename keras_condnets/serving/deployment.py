"""The config files beside an export, and the commands that start and call its server."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from keras_condnets.errors import InputError
from keras_condnets.serving import saved_model
from keras_condnets.serving.versions import versions
from keras_condnets.storage import write_text
from keras_condnets.types import PathLike

MODELS_CONFIG, BATCHING_CONFIG = "models.config", "batching.config"
MOUNT = "/models"
PORTS = ("-p", "127.0.0.1:8500:8500", "-p", "127.0.0.1:8501:8501")

BATCHING = """\
# For --enable_batching --batching_parameters_file=... Merged requests fail together, and serving_default
# can merge only images of one size. A request may not have more than max_batch_size images.
max_batch_size { value: 64 }
batch_timeout_micros { value: 2000 }
max_enqueued_batches { value: 256 }
# Padding would change the statistics of an image, and so its answer.
pad_variable_length_inputs: false
"""


def served_name(folder: Path) -> str:
    """The folder's name, without what a URL or the server's start-up script would trip over."""
    return re.sub(r"[^\w.-]", "_", folder.resolve().name, flags=re.ASCII)


def models_config(names: Iterable[str]) -> str:
    """A `ModelServerConfig`. Its paths must be absolute, so they are those inside the container."""
    entries = (
        f'  config {{ name: "{name}" base_path: "{MOUNT}/{name}" model_platform: "tensorflow" }}\n' for name in names
    )
    return f"model_config_list {{\n{''.join(entries)}}}\n"


def write_configs(folder: Path, names: Iterable[str]) -> None:
    """Files that are there already stay, since the user may have edited them."""
    for file, text in {MODELS_CONFIG: models_config(names), BATCHING_CONFIG: BATCHING}.items():
        if not (folder / file).exists():
            write_text(folder / file, text)


def instructions(path: PathLike) -> str:
    """The shell commands that serve and call what `export` or `export_zoo` returned.

    The ports open on this machine only, because TF Serving has no authentication.
    """
    path = Path(path).expanduser().resolve()
    if (path / saved_model.FILE).exists():
        version, name = path, served_name(path.parent)
        server = ["-v", f"{path.parent}:{MOUNT}/{name}:ro", "-e", f"MODEL_NAME={name}", "tensorflow/serving"]
    elif found := sorted(path.glob(f"*/*/{saved_model.FILE}")):
        version, name = versions(found[0].parents[1])[-1], found[0].parents[1].name
        server = ["-v", f"{path}:{MOUNT}:ro", "tensorflow/serving", f"--model_config_file={MOUNT}/{MODELS_CONFIG}"]
    else:
        raise InputError(f"Expected a SavedModel version or an exported zoo. {path} is neither.")
    url = f"http://localhost:8501/v1/models/{name}"
    commands = {
        "Start the server": ["docker", "run", "--rm", *PORTS, *server],
        "Send it a sample request": ["curl", "-d", f"@{version / saved_model.SAMPLE_REQUEST}", f"{url}:predict"],
        "Or your own images": ["keras-condnets", "predict", url, "IMAGES", "--out", "results"],
    }
    return "\n".join(f"{title}:\n  {shlex.join(words)}" for title, words in commands.items())
