"""The graphs that a server runs. docs/serving.md lists their inputs and outputs."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from keras_condnets.inference import Predictor
from keras_condnets.inference.network import KerasNetwork
from keras_condnets.inference.tiling import Blended
from keras_condnets.serving import decoding
from keras_condnets.serving.answers import ANSWERS, RAGGED, Answer, Outputs, resized, size_of
from keras_condnets.serving.blending import blended
from keras_condnets.serving.protocol import BYTES, DESCRIBE, INPUTS, PIXELS, TILES, Manifest
from keras_condnets.serving.refusals import only_if, within_limit
from keras_condnets.tasks.task import fit_side
from keras_condnets.types import Tensor


class Signatures:
    """All of them call one trace of the model, and every output has the batch as its first dimension."""

    def __init__(self, network: KerasNetwork, manifest: Manifest) -> None:
        self.predictor, self.manifest = Predictor(network), manifest
        self.task, self.channels = self.predictor.task, network.channels
        self.spec, self.forward = network.spec, network.forward

    def endpoints(self) -> dict[str, tuple[Callable[[Tensor], Outputs], tf.TensorSpec]]:
        on_strings = {TILES: self.tiles, DESCRIBE: self.describe}
        if decoding.reads_files(self.manifest):
            on_strings[BYTES] = self.files
        return {
            PIXELS: (self.pixels, tf.TensorSpec((None, None, None, self.channels), "float32", INPUTS[PIXELS])),
            **{name: (run, tf.TensorSpec((None,), "string", INPUTS[name])) for name, run in on_strings.items()},
        }

    def pixels(self, images: Tensor) -> Outputs:
        # A server feeds whatever it is sent, whatever the declared shape, and `tf.rank` would answer from the latter.
        shape = tf.raw_ops.Shape(input=images)
        fits = (tf.raw_ops.Rank(input=images) == 4) & (shape[-1] == self.channels) & (shape[0] > 0)
        images = only_if(fits, images, f"Expected a shape of [batch height width {self.channels}], got {{}}.", shape)
        images = within_limit(images, *size_of(images[0]), self.manifest.max_pixels)
        return self._respond(images, lambda image: image, lambda answer: answer.brief | answer.maps)

    def files(self, files: Tensor) -> Outputs:
        read = partial(decoding.decode, manifest=self.manifest)
        return self._respond(files, read, lambda answer: answer.brief)

    def tiles(self, batches: Tensor) -> Outputs:
        """The bare model, on arrays packed by `protocol.pack`: far smaller and quicker to read than JSON numbers."""

        def run(packed: Tensor) -> Outputs:
            words = tf.io.decode_raw(packed, "int32")
            values = within_limit(words[4:], words[1], words[2], self.manifest.max_tile_pixels)
            images = tf.ensure_shape(tf.reshape(tf.bitcast(values, "float32"), words[:4]), self.spec.shape)
            reply = tf.io.serialize_tensor(self.forward(images))
            return {"probabilities_bytes": reply, "fingerprint": tf.constant(self.manifest.fingerprint)}

        return each(run, batches)

    def describe(self, anything: Tensor) -> Outputs:
        facts = {"manifest": json.dumps(self.manifest.to_json()), "fingerprint": self.manifest.fingerprint}
        return {name: tf.fill(tf.shape(anything), text) for name, text in facts.items()}

    def _respond(self, items: Tensor, read: Callable[[Tensor], Tensor], pick: Callable[[Answer], Outputs]) -> Outputs:
        def answer(probabilities: Tensor, size: Any) -> Outputs:
            return pick(ANSWERS[self.task.name](self.task, probabilities, size))

        def alone(item: Tensor) -> Outputs:
            image = read(item)
            return answer(self._probabilities(self._at_working_scale(image)), size_of(image))

        if not self.spec.shape[1:].is_fully_defined():
            return each(alone, items)
        batch = each(lambda item: {"image": self._at_working_scale(read(item))}, items)["image"]
        return each(lambda probabilities: answer(probabilities, self.spec.shape[1:3]), self.forward(batch))

    def _probabilities(self, image: Tensor) -> Tensor:
        if self.task.dense and isinstance(tiling := self.predictor.tiling, Blended):
            return tf.ensure_shape(blended(self.forward, image, tiling.side), (None, None, self.task.classes))
        return self.forward(image[None])[0]

    def _at_working_scale(self, image: Tensor) -> Tensor:
        size, image_size = size_of(image), self.task.description.image_size
        if side := self.spec.shape[1]:
            image = resized(image, (side, side))
        elif self.task.dense and image_size:
            longer = tf.cast(tf.maximum(*size), "int64")
            height, width = (tf.cast(fit_side(tf.cast(n, "int64"), longer, image_size), "int32") for n in size)
            image = resized(image, (height, width))
        return tf.ensure_shape(image, self.spec.shape[1:])


def each(run: Callable[[Tensor], Outputs], items: Tensor) -> Outputs:
    """`run` on one item at a time, so that memory does not grow with the batch, and its outputs stacked."""
    once = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec(items.shape[1:], items.dtype))
    specs = {
        name: tf.RaggedTensorSpec(output.shape, output.dtype, ragged_rank=0) if name in RAGGED else output.dtype
        for name, output in once.structured_outputs.items()
    }
    stacked = tf.map_fn(once, items, fn_output_signature=specs, parallel_iterations=1)
    return {name: value.to_tensor() if name in RAGGED else value for name, value in stacked.items()}
