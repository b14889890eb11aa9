"""Run by the Python that has tensorflow-serving-api, which cannot be installed beside this package's TensorFlow.

Reads an export's files with the official messages and prints what it found, then answers gRPC on loopback through the
official service definition until its input closes. It checks our side of the wire, and says nothing of TF Serving's.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

version = Path(sys.argv[1])
model = tf.saved_model.load(str(version))


def run(request):
    inputs = {name: tf.constant(tf.make_ndarray(tensor)) for name, tensor in request.inputs.items()}
    return model.signatures[request.model_spec.signature_name](**inputs)


class Service(prediction_service_pb2_grpc.PredictionServiceServicer):
    def Predict(self, request, context):
        spec = request.model_spec
        if spec.name == "slow":
            time.sleep(1)
        if spec.name != version.parent.name or spec.WhichOneof("version_choice"):
            context.abort(grpc.StatusCode.NOT_FOUND, f"No {text_format.MessageToString(spec, as_one_line=True)}")
        return predict_pb2.PredictResponse(outputs={k: tf.make_tensor_proto(v) for k, v in run(request).items()})


records = tf.data.TFRecordDataset(str(version / "assets.extra/tf_serving_warmup_requests"))
requests = [prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
config = text_format.Parse((version.parent / "models.config").read_text(), ModelServerConfig())
server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.max_receive_message_length", -1)])
prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Service(), server)
found = {
    "port": server.add_insecure_port("127.0.0.1:0"),
    "warmed": {request.model_spec.signature_name: sorted(run(request)) for request in requests},
    "models": [[entry.name, entry.base_path, entry.model_platform] for entry in config.model_config_list.config],
    "versions": [entry.model_version_policy.latest.num_versions for entry in config.model_config_list.config],
}
server.start()
print(json.dumps(found), flush=True)
sys.stdin.read()
