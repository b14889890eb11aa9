"""A served model, as a function on this side of the network."""

import re
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from keras_condnets.errors import InputError
from keras_condnets.serving import protocol
from keras_condnets.serving.transports import Address, Grpc, Rest
from keras_condnets.types import Array

_MODEL = r"(?P<name>[^/:]+)(?:/versions/(?P<version>\d+)|/labels/(?P<label>[^/:]+))?"
_URL = re.compile(
    rf"(?:(?P<rest>https?)|(?P<grpc>grpcs?))://(?P<host>[^/]+)"
    rf"(?P<path>(?(rest)(?:/.*)?/v1/models|(?:/v1/models)?)/{_MODEL})(?::predict)?/?",
    re.IGNORECASE,
)


def is_server_url(text: object) -> bool:
    """Whether `text` is meant as a model on a server, and not as a zoo name, a path or a published entry."""
    return isinstance(text, str) and bool(re.match(r"\s*(grpcs?://|https?://.*/v1/models\b)", text, re.IGNORECASE))


def connect(url: str, timeout: float = 60.0) -> "Client":
    """Reach a model that `export` wrote and TF Serving serves. `kc.predict` takes the result in place of a model.

    ```python
    with kc.serving.connect("http://localhost:8501/v1/models/vessels") as served:
        kc.predict(served, "scene.tif")
    ```

    Args:
        url: `http(s)://HOST:8501/v1/models/NAME` or `grpc(s)://HOST:8500/NAME`, with `/versions/N` or `/labels/L`
            after it to choose a version.
        timeout: The seconds to wait for each reply.
    """
    if not (match := _URL.fullmatch(url.strip())):
        raise InputError(f"Expected http://HOST:8501/v1/models/NAME or grpc://HOST:8500/NAME. Received: {url}")
    if not timeout > 0:
        raise InputError(f"`timeout` must be positive. Received: {timeout}")
    address = Address((match["rest"] or match["grpc"]).lower(), *match.group(*Address._fields[1:]))
    place = f"{address.scheme}://{address.host.rpartition('@')[2]}{address.path}"
    return Client((Rest if match["rest"] else Grpc)(address, timeout), place)


class Client:
    """Takes `(batch, height, width, channels)` pixels at working scale, and gives the model's probabilities.

    Attributes:
        description: The served model's task, class names, threshold, working scale, grid and halo.
        channels: Those that it takes.
        max_pixels: The most that it takes in one image or tile.
        fingerprint: A hash of its weights and description.
    """

    def __init__(self, transport: Rest | Grpc, url: str) -> None:
        self.url, self._transport = url, transport
        try:
            manifest = protocol.Manifest.parse(self._ask(protocol.DESCRIBE, b"")["manifest"])
        except BaseException:
            self.close()
            raise
        self.description, self.channels = manifest.description, manifest.channels
        self.max_pixels, self.fingerprint = manifest.max_tile_pixels, manifest.fingerprint

    def __call__(self, images: ArrayLike) -> Array:
        batch = np.asarray(images)
        if batch.ndim != 4 or batch.shape[-1] != self.channels:
            raise InputError(f"Expected images of shape (batch, height, width, {self.channels}), got {batch.shape}.")
        reply = self._ask(protocol.TILES, protocol.pack(batch))
        if reply["fingerprint"].decode() != self.fingerprint:
            raise InputError(
                f"{self.url}: The server has moved on to another version of the model, and one result must not mix "
                "two. Connect again, or add /versions/N to the URL."
            )
        return protocol.unpack(reply["probabilities_bytes"])

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _ask(self, signature: str, content: bytes) -> dict[str, bytes]:
        try:
            return self._transport(signature, content)
        except TimeoutError as error:
            raise InputError(f"{self.url}: No reply within {self._transport.timeout:g} seconds.") from error
        except ConnectionError as error:
            ports = "By default REST is on port 8501 and gRPC on 8500."
            raise InputError(f"{self.url}: Cannot reach the server: {error}. {ports}") from error
        except InputError as error:
            foreign = " Only a model exported by keras-condnets can be used." if f'"{signature}"' in str(error) else ""
            raise InputError(f"{self.url}: {error}{foreign}") from error
