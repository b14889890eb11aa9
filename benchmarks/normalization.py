"""Time ConditionalNormalization beside Keras's own normalisation layers, and the window means."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from timing import milliseconds, print_table

from keras_condnets.layers.conditional_normalization import ConditionalNormalization
from keras_condnets.ops.windows import full_window_mean, window_mean

# The levels of a small U-Net on a 16 px grid, then an early layer of a ResNet: shape and cell.
LEVELS = [((8, 128 >> level, 128 >> level, 16 << level), 16 >> level) for level in range(5)]
CASES = [*LEVELS, ((32, 56, 56, 64), 8)]
CONDITION_DEPTH = 32


def step(function: Any, inputs: list[Any], xla: bool = False, backward: bool = True) -> Callable[[], object]:
    """One compiled pass of `function`, with the gradients of all its inputs and weights if `backward`."""

    @tf.function(jit_compile=xla, autograph=False)
    def run(inputs: list[Any], upstream: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = function(inputs if len(inputs) > 1 else inputs[0])
        return outputs, tape.gradient(outputs, [*inputs, *tape.watched_variables()], upstream) if backward else ()

    return partial(run, inputs, tf.random.normal(inputs[0].shape))


def layer_rows(xla: bool, training: bool) -> Iterator[list[str]]:
    for shape, cell in CASES:
        batch, height, width, channels = shape
        x = tf.random.normal(shape)
        vector = tf.random.normal((batch, CONDITION_DEPTH))
        grid = tf.random.normal((batch, height // cell, width // cell, CONDITION_DEPTH))
        groups = min(32, channels // 4)
        layers = [
            (keras.layers.BatchNormalization(), [x]),
            (keras.layers.GroupNormalization(groups), [x]),
            (ConditionalNormalization("batch"), [x, vector]),
            (ConditionalNormalization("group", groups=groups), [x, vector]),
            (ConditionalNormalization("group", groups=groups, window=3, cell=cell), [x, grid]),
        ]
        runs = [step(partial(layer, training=training), inputs, xla, training) for layer, inputs in layers]
        baseline, *others = milliseconds(dict(enumerate(runs))).values()
        yield ["x".join(map(str, shape)), str(cell), f"{baseline:.2f} ms", *(f"{t / baseline:.2f}x" for t in others)]


def window_rows() -> Iterator[list[str]]:
    x = tf.random.normal(LEVELS[0][0])
    for size in (5, 25, 127):
        runs = {mean: step(partial(mean, size=size), [x]) for mean in (window_mean, full_window_mean)}
        yield [str(size), *(f"{t:.1f} ms" for t in milliseconds(runs).values())]


def main() -> None:
    tf.get_logger().setLevel("ERROR")  # Each case is traced once on purpose.
    header = ["Features", "Cell", "Keras batch", "Keras group", "Batch", "Group", "Windowed"]
    tables = {
        "layers": (header, layer_rows(xla=False, training=True)),
        "xla": (header, layer_rows(xla=True, training=True)),
        "inference": (header, layer_rows(xla=False, training=False)),
        "windows": (["Window", "`window_mean`", "`full_window_mean`"], window_rows()),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=tables, help="print only this one")
    chosen = parser.parse_args().table
    for name in [chosen] if chosen else tables:
        print(f"{name}:\n")
        print_table(*tables[name])


if __name__ == "__main__":
    main()
