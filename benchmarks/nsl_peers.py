"""The other ways to compute neighborhood similarity: two that people write by hand, and TensorFlow Addons' C++ kernel.

Addons needs TensorFlow 2.15, so `addons_process` runs this file in that interpreter. Nothing here imports the package.
"""

import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

Layer = Callable[[tf.Tensor], tf.Tensor]


def unit_features(x: tf.Tensor) -> tf.Tensor:
    centered = x - tf.reduce_mean(x, axis=(1, 2), keepdims=True)
    return centered * tf.math.rsqrt(tf.reduce_sum(tf.square(centered), axis=-1, keepdims=True) + 1e-6)


def without_center(y: tf.Tensor) -> tf.Tensor:
    center = y.shape[-1] // 2
    return tf.concat([y[..., :center], y[..., center + 1 :]], axis=-1)


def shifts(x: tf.Tensor, size: int) -> tf.Tensor:
    u, radius, (_, height, width, _) = unit_features(x), size // 2, x.shape
    padded = tf.pad(u, [(0, 0), (radius, radius), (radius, radius), (0, 0)])
    corners = [corner for corner in itertools.product(range(size), repeat=2) if corner != (radius, radius)]
    neighbours = (padded[:, top : top + height, left : left + width] for top, left in corners)
    return tf.stack([tf.reduce_sum(u * neighbour, axis=-1) for neighbour in neighbours], axis=-1)


def patches(x: tf.Tensor, size: int) -> tf.Tensor:
    u = unit_features(x)
    around = tf.image.extract_patches(u, (1, size, size, 1), strides=(1, 1, 1, 1), rates=(1, 1, 1, 1), padding="SAME")
    return without_center(tf.einsum("byxc,byxvc->byxv", u, tf.reshape(around, (*x.shape[:3], size**2, -1))))


def addons(x: tf.Tensor, size: int) -> tf.Tensor:
    from tensorflow_addons.layers import CorrelationCost

    u, radius = unit_features(x), size // 2
    return without_center(CorrelationCost(1, radius, 1, 1, radius, "channels_last")([u, u]) * x.shape[-1])


def prepare(
    layer: Layer, shape: Sequence[int], size: int, backward: bool, xla: bool, traced: Sequence[int | None] | None = None
) -> Callable[[], object]:
    """One pass through `layer` on random input of `shape`, in a graph traced for that shape or for `traced`."""

    def step(x: tf.Tensor, upstream: tf.Tensor) -> object:
        if not backward:
            return layer(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return y, tape.gradient(y, x, upstream)

    traced = traced or shape
    signature = [tf.TensorSpec(traced), tf.TensorSpec((*traced[:3], size**2 - 1))]
    graph = tf.function(step, input_signature=signature, jit_compile=xla, autograph=False)
    return functools.partial(graph, tf.random.normal(shape), tf.random.normal((*shape[:3], size**2 - 1)))


@contextlib.contextmanager
def addons_process(python: str) -> Iterator[Callable[[Sequence[int], int, bool], None]]:
    """A function of (shape, size, backward) that runs Addons once in `python`, so that it takes turns with the rest."""
    quiet = {**os.environ, "PYTHONWARNINGS": "ignore", "TF_CPP_MIN_LOG_LEVEL": "3"}
    pipe = subprocess.PIPE
    with subprocess.Popen([python, __file__], stdin=pipe, stdout=pipe, text=True, env=quiet) as process:

        def run(shape: Sequence[int], size: int, backward: bool) -> None:
            print(json.dumps([shape, size, backward]), file=process.stdin, flush=True)
            if not process.stdout.readline():
                raise RuntimeError(f"TensorFlow Addons stopped in {python}")

        yield run


def serve() -> None:
    @functools.lru_cache(maxsize=1)
    def prepared(request: str) -> Callable[[], object]:
        shape, size, backward = json.loads(request)
        return prepare(functools.partial(addons, size=size), shape, size, backward, xla=False)

    for request in sys.stdin:
        prepared(request)()
        print("done", flush=True)


if __name__ == "__main__":
    serve()
