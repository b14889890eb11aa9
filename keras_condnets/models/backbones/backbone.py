"""What the factories need to know about a backbone, and where its published weights come from."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from keras_condnets.errors import InputError, as_path, naming
from keras_condnets.models.blocks import Normalizer
from keras_condnets.types import Array, PathLike, Tensor

WEIGHTS_FILE = "model.safetensors"
LONGEST_TIMEOUT = 24 * 3600


class WeightsUnavailable(InputError):
    """Pretrained weights are not on this machine, and cannot be downloaded."""


@dataclass(frozen=True)
class Backbone:
    """A network that takes pixels standardised by ImageNet's mean and standard deviation.

    Attributes:
        maps: Builds its first so many stages on the pixels, and gives their feature maps by stride.
        vector: Builds all of it, and gives one feature vector for each image.
        layers: A regular expression for the names of its layers that have weights or normalise.
        low_rank: One for the dense and convolutional layers, without activation, that low-rank fine-tuning changes.
        stem: The layer that NSL follows.
        read: Gives the value of a variable, from the published tensors, its layer's name and its own name.
        repository: On Hugging Face.
        sha256: Of that repository's weights.
        family: How the names of other repositories with the same tensors begin, if there are any.
        patch: For a transformer, the side of its patches. It gives one map, whatever the number of stages.
        blocks_above: For a transformer, gives the number of blocks that follow a layer, from its name.
        embedding: A transformer's layers that turn patches into tokens. Pretrained, they stay frozen: their weights
            are so small that Adam's first steps on them erase the features (Chen et al. 2021).
    """

    maps: Callable[[Tensor, Normalizer, int], dict[int, Tensor]]
    vector: Callable[[Tensor, Normalizer], Tensor]
    layers: str
    low_rank: str
    stem: str
    read: Callable[[Mapping[str, Array], str, str], Array]
    repository: str
    sha256: str
    family: str | None = None
    patch: int | None = None
    blocks_above: Callable[[str], int] = lambda layer: 0
    embedding: tuple[str, ...] = ()

    def fetch(self, weights: PathLike = "pretrained") -> Path:
        """The file that a factory's `weights` names. The published one is checked against its SHA-256."""
        if weights in ("pretrained", "imagenet", self.repository):
            file = download(self.repository, WEIGHTS_FILE)
        elif self.family and isinstance(weights, str) and weights.startswith(self.family):
            return download(weights, WEIGHTS_FILE)
        elif not (file := as_path("weights", weights)).is_file():
            others = f", a name such as '{self.family}a1_in1k'" if self.family else ""
            raise InputError(
                f"Expected `weights` as 'pretrained', None{others} or the path of a copy of {WEIGHTS_FILE} from "
                f"{self.repository}. Received: {weights!r}"
            )
        with naming(file), file.open("rb") as stream:
            if (found := hashlib.file_digest(stream, "sha256").hexdigest()) != self.sha256:
                raise InputError(
                    f"Expected {WEIGHTS_FILE} of {self.repository}, whose SHA-256 is {self.sha256}. Received: {found}. "
                    "Delete the file and download it again."
                )
        return file


def hub_timeout() -> float:
    """Cap `HF_HUB_ETAG_TIMEOUT`, and give it. Some mirrors ask for decades, which overflows in the HTTP client."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)
    return constants.HF_HUB_ETAG_TIMEOUT


def download(repository: str, name: str) -> Path:
    """A file from Hugging Face. A cached one needs no network."""
    import huggingface_hub as hub

    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
            return Path(cached)
        # One request with no retries. With no network, the download itself would keep trying for minutes.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=hub_timeout())
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # Its HTTP client, and so the class of these errors, depends on its version.
        raise WeightsUnavailable(
            f"Cannot download {name} of {repository} from Hugging Face: {str(error).strip().rstrip('.')}. With no "
            "network, copy the weights file from another machine and pass its path as `weights`."
        ) from error


def from_torch(value: Array) -> Array:
    """PyTorch's kernels are (out, in, ...), and Keras's are (..., in, out)."""
    return value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T


TORCH_NAMES = {
    "kernel": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
