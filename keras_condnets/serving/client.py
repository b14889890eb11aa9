"""The client of a served model, over TF Serving's REST or gRPC API."""

import base64
import re
from numbers import Real
from typing import Any, Self
from urllib.parse import unquote

import grpc
import numpy as np
import requests
from numpy.typing import ArrayLike

from keras_condnets.errors import InputError, require_type, root_cause
from keras_condnets.serving import protocol
from keras_condnets.types import Array

MAX_TIMEOUT = 86_400
_MODEL = r"(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
_URL = re.compile(
    rf"(?P<scheme>(?P<rest>https?)|grpcs?)://(?P<host>[^/]+)"
    rf"(?P<path>(?(rest)(?:/.*)?/v1/models|(?:/v1/models)?)/{_MODEL})(?::predict)?/?",
    re.IGNORECASE,
)


def is_server_url(text: object) -> bool:
    """Whether `text` is meant as a model on a server, and not as a zoo name, a path or a published entry."""
    return isinstance(text, str) and bool(re.match(r"\s*(grpcs?://|https?://.*/v1/models\b)", text, re.IGNORECASE))


def connect(url: str, timeout: float = 60.0) -> Client:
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
    require_type("url", url, str, "text")
    require_type("timeout", timeout, Real, "a number of seconds")
    if not (address := _URL.fullmatch(url.strip())):
        raise InputError(f"Expected http://HOST:8501/v1/models/NAME or grpc://HOST:8500/NAME. Received: {url}")
    if isinstance(timeout, bool) or not 0 < timeout <= MAX_TIMEOUT:
        raise InputError(f"`timeout` must be positive, and at most {MAX_TIMEOUT:,} seconds. Received: {timeout}")
    shown = f"{address['scheme'].lower()}://{address['host'].rpartition('@')[2]}{address['path']}"
    return Client((Rest if address["rest"] else Grpc)(address, float(timeout)), shown)


class Client:
    """Takes `(batch, height, width, channels)` pixels at working scale, and gives the model's probabilities.

    Attributes:
        description: The served model's task, class names, threshold, working scale, grid and halo.
        channels: The number of channels that it takes.
        max_pixels: The most pixels that it takes in one image or tile.
        fingerprint: A hash of its weights and description.
        summary_digest: A hash of its summary of training features. Without one it gives no novelty.
    """

    def __init__(self, transport: Rest | Grpc, url: str) -> None:
        self.url, self._transport = url, transport
        try:
            manifest = protocol.Manifest.parse(self._ask(protocol.DESCRIBE, b"").get("manifest", b""), url)
        except BaseException:
            self.close()
            raise
        self.description, self.channels = manifest.description, manifest.channels
        self.max_pixels, self.fingerprint = manifest.max_tile_pixels, manifest.fingerprint
        self.summary_digest = manifest.summary

    def __call__(self, images: ArrayLike) -> Array:
        return protocol.unpack(self._run(images)["probabilities_bytes"])

    def with_novelty(self, images: ArrayLike) -> tuple[Array, Array]:
        """The probabilities, and the `novelty.levels` of each image or of each of its cells."""
        if not self.summary_digest:
            raise InputError(f"{self.url} gives no novelty. Call kc.fit_novelty on the model, and export it again.")
        reply = self._run(images)
        return protocol.unpack(reply["probabilities_bytes"]), protocol.unpack(reply["novelty_levels_bytes"])

    def _run(self, images: ArrayLike) -> dict[str, bytes]:
        expected = f"Expected images as numbers of shape (batch, height, width, {self.channels})."
        try:
            batch = np.asarray(images)
        except ValueError as error:
            raise InputError(f"{expected} Received: images of different sizes") from error
        if batch.ndim != 4 or batch.shape[-1] != self.channels or not batch.size or batch.dtype.kind not in "buif":
            raise InputError(f"{expected} Received: {batch.dtype} of shape {batch.shape}")
        if batch.size > protocol.MAX_VALUES:
            raise InputError(f"A request holds at most {protocol.MAX_VALUES:,} values. Received: shape {batch.shape}")
        reply = self._ask(protocol.TILES, protocol.pack(batch))
        if reply["fingerprint"].decode() != self.fingerprint:
            raise InputError(
                f"{self.url}: The server has moved on to another version of the model, and one result must not mix "
                "two. Connect again, or add /versions/N to the URL."
            )
        return reply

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


class Rest:
    """Sends one string to a signature, and returns one string for each output. So does `Grpc`."""

    def __init__(self, address: re.Match[str], timeout: float) -> None:
        self.url, self.timeout = f"{address['scheme'].lower()}://{address['host']}{address['path']}:predict", timeout
        self.session = requests.Session()

    def __call__(self, signature: str, content: bytes) -> dict[str, bytes]:
        body = protocol.rest_request(signature, content)
        try:
            # The images go where the user said, and nowhere else.
            response = self.session.post(self.url, json=body, timeout=self.timeout, allow_redirects=False)
        except requests.Timeout as error:
            raise TimeoutError from error
        except requests.RequestException as error:
            raise ConnectionError(root_cause(error)) from error
        try:
            reply = response.json()
            if "error" in reply:
                raise InputError(f"The server says: {reply['error']}")
            (outputs,) = reply["predictions"]
            return {name: _as_bytes(value) for name, value in outputs.items()}
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"Not TF Serving's reply: HTTP {response.status_code}, {response.text[:200]!r}") from error

    def close(self) -> None:
        self.session.close()


def _as_bytes(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else base64.b64decode(value["b64"])


class Grpc:
    def __init__(self, address: re.Match[str], timeout: float) -> None:
        options = [("grpc.max_receive_message_length", -1)]  # The default of 4 MB is less than one large tile.
        if address["scheme"].lower() == "grpcs":
            self.channel = grpc.secure_channel(address["host"], grpc.ssl_channel_credentials(), options)
        else:
            self.channel = grpc.insecure_channel(address["host"], options)
        self.predict = self.channel.unary_unary(
            "/tensorflow.serving.PredictionService/Predict",
            protocol.PredictRequest.SerializeToString,
            protocol.PredictResponse.FromString,
        )
        self.timeout = timeout
        self.model_spec = {
            "name": unquote(address["name"]),
            "version": address["version"] and {"value": int(address["version"])},
            "version_label": address["label"] and unquote(address["label"]),
        }

    def __call__(self, signature: str, content: bytes) -> dict[str, bytes]:
        try:
            reply = self.predict(protocol.predict_request(signature, [content], **self.model_spec), self.timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError from error
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise ConnectionError(error.details()) from error
            raise InputError(f"The server says: {error.details()}") from error
        return {output.name: protocol.unpack(output.tensor)[0] for output in reply.outputs}

    def close(self) -> None:
        self.channel.close()
