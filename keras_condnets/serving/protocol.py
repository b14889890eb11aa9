"""What an export and its client agree on, and the few messages of TF Serving's API that they need.

The messages are declared here because their own package, tensorflow-serving-api, pins the version of TensorFlow.
"""

import base64
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from numpy.typing import ArrayLike

from keras_condnets.layers import Description
from keras_condnets.storage import parse_record
from keras_condnets.types import Array

FORMAT = 2
"""Format 1 lacks some fields of `Description`, and their defaults say what it meant."""
MAX_VALUES = 2**29 - 2**10
"""As many float32 as fit a request: a protocol buffer ends at 2 GiB."""
PIXELS, BYTES, TILES, DESCRIBE = "serving_default", "serve_bytes", "serve_tiles", "describe"
INPUTS = {PIXELS: "image", BYTES: "image_bytes", TILES: "tiles_bytes", DESCRIBE: "anything"}
"""The name of each signature's one input."""


@dataclass(frozen=True)
class Manifest:
    """What an export says about itself.

    Attributes:
        max_pixels: The limit for an image as it is sent.
        max_tile_pixels: The limit for an image that is at working scale already.
        fingerprint: A hash of the weights and the description, by which a client notices a change of version.
        summary: A hash of its summary of training features, if it has one and so replies with a novelty.
    """

    description: Description
    channels: int
    max_pixels: int
    max_tile_pixels: int
    fingerprint: str
    summary: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def parse(cls, text: bytes, origin: object = "The manifest") -> Self:
        return parse_record(text, cls, origin, FORMAT)


def pack(images: Array) -> bytes:
    """An NHWC batch for `serve_tiles`: its shape as four int32, then its values as float32, all little-endian."""
    return np.array(images.shape, "<i4").tobytes() + np.asarray(images, "<f4").tobytes()


def rest_request(signature: str, content: bytes) -> dict[str, Any]:
    return {"signature_name": signature, "instances": [{"b64": base64.b64encode(content).decode()}]}


def unpack(tensor: bytes) -> Array:
    """A serialised `TensorProto` as an array."""
    return np.asarray(tf.make_ndarray(tf.make_tensor_proto(0).FromString(tensor)))  # The class has no public name.


# On the wire a map is a list of pairs, and a nested message is bytes: so tensors need no declaration here.
_MESSAGES = """
name: "serving.proto" syntax: "proto3"
message_type { name: "Version" field { name: "value" number: 1 type: TYPE_INT64 } }
message_type { name: "ModelSpec"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "version" number: 2 type_name: "Version" }
  field { name: "signature_name" number: 3 type: TYPE_STRING }
  field { name: "version_label" number: 4 type: TYPE_STRING } }
message_type { name: "Named"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "tensor" number: 2 type: TYPE_BYTES } }
message_type { name: "PredictRequest"
  field { name: "model_spec" number: 1 type_name: "ModelSpec" }
  field { name: "inputs" number: 2 type_name: "Named" label: LABEL_REPEATED } }
message_type { name: "PredictResponse" field { name: "outputs" number: 1 type_name: "Named" label: LABEL_REPEATED } }
message_type { name: "PredictLog" field { name: "request" number: 1 type_name: "PredictRequest" } }
message_type { name: "PredictionLog" field { name: "predict_log" number: 6 type_name: "PredictLog" } }
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_MESSAGES, descriptor_pb2.FileDescriptorProto()))
PredictRequest, PredictResponse, PredictionLog = (
    message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))
    for name in ("PredictRequest", "PredictResponse", "PredictionLog")
)


def predict_request(signature: str, batch: ArrayLike, **model_spec: Any) -> Any:
    named = {"name": INPUTS[signature], "tensor": tf.make_tensor_proto(batch).SerializeToString()}
    return PredictRequest(model_spec={"signature_name": signature, **model_spec}, inputs=[named])
