"""The graphs that a server runs, and what they reply. docs/serving.md lists their inputs and outputs."""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from keras_condnets.inference import Predictor
from keras_condnets.inference.network import KerasNetwork
from keras_condnets.inference.novelty import CELL, UNFAMILIAR
from keras_condnets.inference.tiling import Blended
from keras_condnets.serving.decoding import decode, only_if, reads_files, within_limit
from keras_condnets.serving.protocol import BYTES, DESCRIBE, INPUTS, PIXELS, TILES, Manifest
from keras_condnets.tasks import Task
from keras_condnets.tasks.detection import move_points
from keras_condnets.tasks.task import fit_side, resample
from keras_condnets.types import Tensor

type Outputs = dict[str, Tensor]
type GraphSize = tuple[Tensor, Tensor]

RAGGED = frozenset({"points"})
"""The outputs whose length differs from image to image. In a batch they are padded with zeros."""


class Reply(NamedTuple):
    brief: Outputs
    maps: Outputs
    """Outputs of the image's size. A REST request cannot choose among outputs, so only `serving_default` has them."""


def _label(task: Task, probabilities: Tensor, size: GraphSize) -> Reply:
    index = task.decide(probabilities)
    label = tf.gather(task.description.class_names, index)
    return Reply({"label": label, "probability": tf.gather(probabilities, index), "probabilities": probabilities}, {})


def _mask(task: Task, probabilities: Tensor, size: GraphSize) -> Reply:
    probabilities = resized(probabilities, size)
    classes = tf.cast(task.decide(probabilities), "int32")
    counts = tf.math.bincount(classes, minlength=task.classes, maxlength=task.classes, dtype="int32")
    picture = tf.io.encode_png(tf.cast(classes * (255 if task.classes == 2 else 1), "uint8")[..., None])
    # REST encodes a string as base64 only if its name ends in `_bytes`.
    brief = {"mask_png_bytes": picture, "coverage": tf.cast(counts / tf.size(classes), "float32")}
    return Reply(brief, {"mask": tf.cast(classes, "uint8"), "probabilities": probabilities})


def _points(task: Task, heat: Tensor, size: GraphSize) -> Reply:
    peaks = tf.where(task.decide(heat[None])[0])
    working, full = (tuple(tf.cast(side, "float32") for side in sides) for sides in (size_of(heat), size))
    xy = move_points(tf.cast(tf.reverse(peaks, [1]), "float32"), working, full)
    points = tf.concat([xy, tf.gather_nd(heat, peaks)], axis=1)
    return Reply({"points": points, "count": tf.shape(points)[0]}, {"probabilities": resized(heat, size)})


def _values(task: Task, values: Tensor, size: GraphSize) -> Reply:
    return Reply({"values": tf.cast(task.decide(values), "float32"), "probabilities": values}, {})


REPLIES: dict[str, Callable[[Task, Tensor, GraphSize], Reply]] = {
    "label": _label,
    "mask": _mask,
    "points": _points,
    "instances": _mask,
    "values": _values,
}
"""By `Task.output`: the reply for one image of a given size, from its probabilities at working scale."""


def size_of(image: Tensor) -> GraphSize:
    shape = tf.shape(image)
    return shape[0], shape[1]


def resized(image: Tensor, size: GraphSize) -> Tensor:
    """`resample`, skipped when the size turns out to be right already."""
    is_right = tf.reduce_all(tf.stack(size_of(image)) == tf.stack(size))
    result = tf.cond(is_right, lambda: image, lambda: resample(image, size))
    return tf.ensure_shape(result, (None, None, image.shape[-1]))


class Signatures:
    """All of them call one trace of the model, and every output has the batch as its first dimension."""

    def __init__(self, network: KerasNetwork, manifest: Manifest) -> None:
        self.predictor, self.manifest = Predictor(network), manifest
        self.task, self.channels = self.predictor.task, network.channels
        self.spec, self.scored = network.spec, bool(network.scored)
        self.traced = network.scored or network.forward

    def endpoints(self) -> dict[str, tuple[Callable[[Tensor], Outputs], tf.TensorSpec]]:
        on_strings = {TILES: self.tiles, DESCRIBE: self.describe}
        if reads_files(self.manifest):
            on_strings[BYTES] = self.files
        return {
            PIXELS: (self.pixels, tf.TensorSpec((None, None, None, self.channels), "float32", INPUTS[PIXELS])),
            **{name: (run, tf.TensorSpec((None,), "string", INPUTS[name])) for name, run in on_strings.items()},
        }

    def pixels(self, images: Tensor) -> Outputs:
        # A server feeds whatever it is sent, whatever the declared shape, and `tf.rank` would trust the declaration.
        shape = tf.raw_ops.Shape(input=images)
        fits = (tf.raw_ops.Rank(input=images) == 4) & (shape[-1] == self.channels) & (shape[0] > 0)
        message = f"Expected a shape of [batch height width {self.channels}]. Received: {{}}"
        images = only_if(fits, images, message, shape)
        images = within_limit(images, *size_of(images[0]), self.manifest.max_pixels)
        return self._respond(images, lambda image: image, lambda reply: reply.brief | reply.maps)

    def files(self, files: Tensor) -> Outputs:
        read = partial(decode, manifest=self.manifest)
        return self._respond(files, read, lambda reply: reply.brief)

    def tiles(self, batches: Tensor) -> Outputs:
        """The network alone, with no crop or resizing, on arrays from `protocol.pack`: far smaller than JSON."""

        def run(packed: Tensor) -> Outputs:
            words = tf.io.decode_raw(packed, "int32")
            values = within_limit(words[4:], words[1], words[2], self.manifest.max_tile_pixels)
            images = tf.ensure_shape(tf.reshape(tf.bitcast(values, "float32"), words[:4]), self.spec.shape)
            outputs = map(tf.io.serialize_tensor, tf.nest.flatten(self.traced(images)))
            reply = dict(zip(("probabilities_bytes", "novelty_levels_bytes"), outputs, strict=False))
            return reply | {"fingerprint": tf.constant(self.manifest.fingerprint)}

        return each(run, batches)

    def describe(self, anything: Tensor) -> Outputs:
        facts = {"manifest": json.dumps(self.manifest.to_json()), "fingerprint": self.manifest.fingerprint}
        return {name: tf.fill(tf.shape(anything), text) for name, text in facts.items()}

    def _respond(self, items: Tensor, read: Callable[[Tensor], Tensor], pick: Callable[[Reply], Outputs]) -> Outputs:
        def reply(output: Tensor, size: GraphSize) -> Outputs:
            outputs = pick(REPLIES[self.task.output](self.task, output[..., :-1] if self.scored else output, size))
            if not self.scored:
                return outputs
            novelty = 2 ** tf.cast(tf.reduce_mean(tf.cast(output[..., -1], "float64")), "float32")
            return outputs | {"novelty": novelty, "unfamiliar": novelty > UNFAMILIAR}

        def alone(item: Tensor) -> Outputs:
            image = read(item)
            return reply(self._output(self._at_working_scale(image)), size_of(image))

        if not self.spec.shape[1:].is_fully_defined():
            return each(alone, items)
        batch = each(lambda item: {"image": self._at_working_scale(read(item))}, items)["image"]
        return each(lambda output: reply(output, self.spec.shape[1:3]), self._forward(batch))

    def _forward(self, images: Tensor) -> Tensor:
        """The probabilities, with the novelty level as one more channel if there is one."""
        if not self.scored:
            return self.traced(images)
        probabilities, levels, _ = self.traced(images)
        for axis in (1, 2) if self.task.dense else ():
            levels = tf.gather(levels, tf.range(tf.shape(images)[axis]) // CELL, axis=axis)
        return tf.concat([probabilities, levels[..., None]], axis=-1)

    def _output(self, image: Tensor) -> Tensor:
        if self.task.dense and isinstance(tiling := self.predictor.tiling, Blended):
            channels = self.task.classes + self.scored
            return tf.ensure_shape(blended(self._forward, image, tiling.side), (None, None, channels))
        return self._forward(image[None])[0]

    def _at_working_scale(self, image: Tensor) -> Tensor:
        if crop := self.task.description.crop:
            message = f"The image has {{}} x {{}} pixels, and the model takes its central {crop} x {crop}."
            height, width = size_of(image)
            image = only_if(tf.minimum(height, width) >= crop, image, message, width, height)
            image = central_crop(image[None], crop)[0]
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


def central_crop(images: Tensor, side: int) -> Tensor:
    """The central square of each image in a batch. A smaller image is an error in any runtime."""
    shape = tf.shape(images)
    top, left = (tf.maximum(0, (shape[axis] - side) // 2) for axis in (1, 2))
    # The size stays unknown to the graph, because LiteRT's converter crashes on resizing a known size.
    rows, columns = tf.range(top, top + side), tf.range(left, left + side)
    square = tf.gather(tf.gather(images, rows, axis=1), columns, axis=2)
    # ONNX Runtime turns those into slices, which would stop at the edge in silence.
    return tf.reshape(square, [shape[0], tf.size(rows), tf.size(columns), images.shape[-1]])


def blended(forward: Callable[[Tensor], Tensor], image: Tensor, side: int) -> Tensor:
    """`tiling.Blended` as a graph: tiles of `side` that overlap by half and fade out, one axis at a time."""

    def flip(x: Tensor) -> Tensor:
        return tf.transpose(x, (1, 0, 2))

    def strip(rows: Tensor) -> Tensor:
        return flip(_along_rows(lambda tile: flip(forward(flip(tile)[None])[0]), flip(rows), side))

    return _along_rows(strip, image, side)


def _along_rows(run: Callable[[Tensor], Tensor], image: Tensor, side: Tensor) -> Tensor:
    length = tf.shape(image)[0]
    side = tf.minimum(side, length)
    starts = tf.concat([tf.range(0, length - side, tf.maximum(1, side // 2)), [length - side]], axis=0)
    rows = starts[:, None] + tf.range(side)
    outputs = tf.map_fn(
        lambda tile: run(tf.gather(image, tile)), rows, fn_output_signature="float32", parallel_iterations=1
    )
    fade = tf.sin((tf.cast(tf.range(side), "float32") + 0.5) * math.pi / tf.cast(side, "float32")) ** 2
    weights = tf.broadcast_to(fade, tf.shape(rows))[..., None, None]
    total, weight = (tf.math.unsorted_segment_sum(x, rows, length) for x in (outputs * weights, weights))
    return total / weight
