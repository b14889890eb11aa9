"""TF Serving's two ways in. Each sends one string to a signature, and gives back one string for each output."""

import base64
from typing import Any, NamedTuple
from urllib.parse import unquote

import grpc
import requests

from keras_condnets.errors import InputError, root_cause
from keras_condnets.serving import protocol


class Address(NamedTuple):
    scheme: str
    host: str
    path: str
    """Of the model over REST, after any prefix that a proxy adds."""
    name: str
    version: str | None
    label: str | None


class Rest:
    def __init__(self, address: Address, timeout: float) -> None:
        self.url, self.timeout = f"{address.scheme}://{address.host}{address.path}:predict", timeout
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
    def __init__(self, address: Address, timeout: float) -> None:
        options = [("grpc.max_receive_message_length", -1)]  # The default of 4 MB is less than one large tile.
        if address.scheme == "grpcs":
            self.channel = grpc.secure_channel(address.host, grpc.ssl_channel_credentials(), options)
        else:
            self.channel = grpc.insecure_channel(address.host, options)
        self.predict = self.channel.unary_unary(
            "/tensorflow.serving.PredictionService/Predict",
            protocol.PredictRequest.SerializeToString,
            protocol.PredictResponse.FromString,
        )
        self.timeout = timeout
        self.model_spec = {
            "name": unquote(address.name),
            "version": address.version and {"value": int(address.version)},
            "version_label": address.label and unquote(address.label),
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
