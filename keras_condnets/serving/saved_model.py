"""Writing a SavedModel that a stock TF Serving can run, and checking it."""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_condnets.data import read_image
from keras_condnets.inference.network import KerasNetwork
from keras_condnets.serving import protocol, verify
from keras_condnets.serving.protocol import BYTES, DESCRIBE, PIXELS, TILES, Manifest
from keras_condnets.serving.signatures import Signatures, central_crop
from keras_condnets.serving.verify import Fault, compare
from keras_condnets.storage import write_text
from keras_condnets.tasks.task import resample
from keras_condnets.types import Array

FILE, EXTRAS = "saved_model.pb", "assets.extra"
WARM_UP, SAMPLE_REQUEST = f"{EXTRAS}/tf_serving_warmup_requests", f"{EXTRAS}/request.json"
HALF_PRECISION = (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)


def write(model: keras.Model, manifest: Manifest, folder: Path) -> None:
    """Write the SavedModel, its warm-up records and a sample request. Then reload it and replay those records."""
    signatures = Signatures(KerasNetwork(model), manifest)
    with verify.naming_the_layer(model, _trial):
        scan(signatures.traced.graph.as_graph_def())
        archive = keras.export.ExportArchive()
        archive.track(model)
        for name, (run, spec) in signatures.endpoints().items():
            archive.add_endpoint(name, run, [spec])
        archive.write_out(str(folder), verbose=False)

        batches = _requests(signatures, verify.sample_requests(model), folder / "sample.png")
        batches[TILES] = [protocol.pack(verify.sample_images(model))]
        _verify(model, signatures, folder, batches)

    (folder / EXTRAS).mkdir()
    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as records:
        for name, batch in batches.items():
            log = protocol.PredictionLog(predict_log={"request": protocol.predict_request(name, batch)})
            records.write(log.SerializeToString())
    write_text(folder / SAMPLE_REQUEST, _sample_request(batches))


def scan(graph: Any) -> None:
    """Raise if a `GraphDef` has something that loads in Python and fails on a stock server."""
    functions = {function.signature.name: function for function in graph.library.function}
    nodes = [*graph.node, *(node for function in functions.values() for node in function.node_def)]
    for item in (*nodes, *functions.values()):
        if "_XlaMustCompile" in item.attr and item.attr["_XlaMustCompile"].b:
            raise Fault("forces XLA, as jit_compile=True does, and a stock server has it off")
    for node in nodes:
        if "PyFunc" in node.op:
            raise Fault("calls a Python function, and a server has no Python")
        if node.op.startswith("Xla") or not (node.op in functions or hasattr(tf.raw_ops, node.op)):
            raise Fault(f"uses the custom op {node.op}, which a stock server lacks")
        if "T" in node.attr and node.attr["T"].type in HALF_PRECISION:
            raise Fault("computes in half precision whatever its dtype policy, which a stock server may not run")


def _trial(model: keras.Model, inputs: Array) -> None:
    scan(tf.function(lambda x: model(x)).get_concrete_function(inputs).graph.as_graph_def())
    verify.compare_traced(model, inputs)


def _requests(signatures: Signatures, images: Array, scratch: Path) -> dict[str, Any]:
    """A batch for each signature that takes whole images, and for `describe`.

    The pixels are those that `predict` would read from the file.
    """
    bands, value_range = signatures.task.description.bands, signatures.task.description.value_range
    batches: dict[str, Any] = {}
    if BYTES in signatures.endpoints():
        black, white = np.clip(value_range or (0, 255), 0, 2**16 - 1)
        noise = np.random.default_rng(0).uniform(black, white, (*images.shape[1:3], 3))
        needs_16_bits = value_range and value_range[1] > 255
        batches[BYTES] = [tf.io.encode_png(noise.astype(np.uint16 if needs_16_bits else np.uint8)).numpy()]
        scratch.write_bytes(batches[BYTES][0])
        pixels = read_image(scratch, channels=signatures.channels, bands=bands, value_range=value_range)
        images = pixels[None].astype(np.float32)
        scratch.unlink()
    return batches | {PIXELS: images, DESCRIBE: [b""]}


def _verify(model: keras.Model, signatures: Signatures, folder: Path, batches: dict[str, Any]) -> None:
    loaded = tf.saved_model.load(str(folder))
    try:
        replies = {
            name: {key: value.numpy() for key, value in loaded.signatures[name](tf.constant(batch)).items()}
            for name, batch in batches.items()
        }
    except tf.errors.OpError as error:
        raise Fault(f"fails once exported: {error.message[-500:]}") from error

    tiles, images, crop = verify.sample_images(model), batches[PIXELS], signatures.task.description.crop
    verify.compare_traced(model, tiles)
    expected = signatures.predictor.network(tiles)
    compare(protocol.unpack(replies[TILES]["probabilities_bytes"][0]), expected)
    verify.check_last_layer(model, expected)
    image = central_crop(images, crop)[0].numpy() if crop else images[0]
    with signatures.predictor.tallying() as tallies:
        (predicted,) = signatures.predictor.probabilities([(image, None)])
    for score in filter(None, (tally.score for tally in tallies)):
        compare(replies[PIXELS]["novelty"], np.array([score.novelty]))
    at_full_size = np.asarray(resample(predicted, images.shape[1:3])) if signatures.task.dense else predicted
    compare(replies[PIXELS]["probabilities"][0], at_full_size)
    for name, found in replies.get(BYTES, {}).items():
        if name in (
            "probabilities",
            "coverage",
            "novelty",
        ):  # Unlike a label, these do not jump at a threshold.
            compare(found, replies[PIXELS][name])


def _sample_request(batches: dict[str, Any]) -> str:
    if BYTES in batches:
        request = protocol.rest_request(BYTES, batches[BYTES][0])
    else:
        request = {"signature_name": PIXELS, "instances": batches[PIXELS].astype(int).tolist()}
    return json.dumps(request) + "\n"
