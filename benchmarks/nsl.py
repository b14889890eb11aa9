"""Speed and memory of NeighborhoodSimilarity beside its peers, as Markdown tables.

    python benchmarks/nsl.py [speed] [limits] [profile] [memory] [sweep]

With no argument it prints them all. KERAS_CONDNETS_TF215_PYTHON names an interpreter with TensorFlow Addons; without
it, that peer is left out.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import nsl_peers
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2
from timing import Rows, milliseconds, print_tables

from keras_condnets.layers import NeighborhoodSimilarity

Shape = tuple[int, int, int, int]
Addons = Callable[[Shape, int, bool], None] | None

CASES = {"digits": ((64, 12, 12, 121), 11), "wide": ((2, 128, 128, 64), 11), "thin": ((4, 256, 256, 16), 5)}
KINDS = {"Matrix products": "MatMul", "Gathers": "Gather", "Other copies": "Pad|Concat|Slice|Transpose"}
LARGE = [((1, 1024, 1024, 3), 3), ((1, 1024, 1024, 16), 3), ((1, 1024, 1024, 16), 5), ((1, 512, 512, 64), 11)]
LARGE += [((1, 512, 512, 3), 15), ((1, 512, 512, 256), 3), ((1, 512, 512, 256), 15)]
SWEEP = [
    ((1, 7, 7, 3), 3),
    ((256, 7, 7, 256), 3),
    ((1, 1024, 1024, 3), 3),
    ((8, 127, 127, 16), 3),
    ((1, 129, 129, 256), 3),
    ((1, 33, 33, 32), 5),
    ((256, 15, 15, 8), 5),
    ((1, 511, 511, 3), 5),
    ((8, 128, 128, 32), 5),
    ((16, 31, 31, 128), 7),
    ((1, 255, 255, 8), 9),
    ((1, 7, 7, 256), 15),
    ((32, 16, 16, 32), 15),
    ((1, 101, 101, 3), 15),
]


def fastest(shape: Shape, size: int, addons: Addons, backward: bool, xla: list[bool], free: bool = False) -> list[str]:
    """Table cells for the layer's and the peers' best times among the `xla` modes, and their ratio."""
    ways = {"layer": NeighborhoodSimilarity(size)}
    ways |= {peer.__name__: functools.partial(peer, size=size) for peer in (nsl_peers.shifts, nsl_peers.patches)}
    runs = {}
    for name, way in ways.items():
        traced = (None, None, None, shape[3]) if free and name == "layer" else None
        runs |= {(name, mode): nsl_peers.prepare(way, shape, size, backward, mode, traced) for mode in xla}
    if addons:
        runs["addons", False] = functools.partial(addons, shape, size, backward)
    # A first round drops those that are far behind, some of which take seconds.
    rough = milliseconds(runs, rounds=1)
    sides = [[key for key in runs if (key[0] == "layer") is ours] for ours in (True, False)]
    close = [key for side in sides for key in side if rough[key] <= 2 * min(map(rough.get, side))]
    times = milliseconds({key: runs[key] for key in close})
    layer, peer = (min(times.keys() & side, key=times.get) for side in sides)
    return [
        f"{times[layer]:.1f}{' (XLA)' * layer[1]}",
        f"{times[peer]:.1f} ({peer[0]}{', XLA' * peer[1]})",
        f"{times[peer] / times[layer]:.1f}x",
    ]


def speed(addons: Addons) -> Rows:
    yield ["Pass", "Case", "Layer, ms", "Fastest peer, ms", "Speed-up"]
    for title, backward, xla in (
        ("Forward and backward, faster XLA mode", True, [False, True]),
        ("Forward and backward, XLA off", True, [False]),
        ("Forward as served, XLA off", False, [False]),
    ):
        for case, (shape, size) in CASES.items():
            yield [title, case, *fastest(shape, size, addons, backward, xla, free=not backward and case != "digits")]


def sweep(addons: Addons) -> Rows:
    yield ["Input", "Size", "Layer, ms", "Fastest peer, ms", "Speed-up"]
    for shape, size in SWEEP:
        yield [describe(shape), size, *fastest(shape, size, addons, backward=True, xla=[False, True])]


def limits(_: Addons) -> Rows:
    """The time that only the bytes in and out, or only the wanted products, would take at the machine's best rates."""
    yield ["Case", "Layer, ms", "At memory bandwidth, ms", "At matrix-product rate, ms", "Layer / the larger"]
    stream, matrix = tf.random.normal([2**26]), tf.random.normal([2048, 2048])
    for case, (shape, size) in CASES.items():
        layer = nsl_peers.prepare(NeighborhoodSimilarity(size), shape, size, backward=True, xla=False)
        times = milliseconds({"layer": layer, "stream": lambda: -stream, "matrix": lambda: matrix @ matrix})
        moving = 2 * input_and_output(shape, size) / (2 * 4 * 2**26) * times["stream"]
        multiplying = 2 * math.prod(shape) * (size**2 - 1) / 2048**3 * times["matrix"]
        ratio = times["layer"] / max(moving, multiplying)
        yield [case, f"{times['layer']:.1f}", f"{moving:.1f}", f"{multiplying:.1f}", f"{ratio:.0f}x"]


def profile(_: Addons) -> Rows:
    """The share of each kind of operator in a pass with its gradient, XLA off."""
    yield ["Case", *KINDS, "Other arithmetic"]
    for case, (shape, size) in CASES.items():
        layer = nsl_peers.prepare(NeighborhoodSimilarity(size), shape, size, backward=True, xla=False)
        times = operator_times(layer)
        shares = [sum(t for op, t in times.items() if re.search(kind, op)) / times.total() for kind in KINDS.values()]
        yield [case, *(f"{share:.0%}" for share in (*shares, 1 - sum(shares)))]


def operator_times(run: Callable[[], object]) -> Counter[str]:
    run()
    with tempfile.TemporaryDirectory() as logs:
        with tf.profiler.experimental.Profile(logs):
            for _ in range(10):
                run()
        trace = xplane_pb2.XSpace.FromString(next(Path(logs).rglob("*.xplane.pb")).read_bytes())
    times = Counter[str]()
    for plane in trace.planes:
        for event in (event for line in plane.lines for event in line.events):
            if named := re.fullmatch(r"[^:]+:(\w+)", plane.event_metadata[event.metadata_id].name):
                times[named[1]] += event.duration_ps
    return times


def memory(_: Addons) -> Rows:
    yield ["Input", "Size", "Input + output, MB", "Peak, MB", "Ratio"]
    for shape, size in LARGE:
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            peak, least = fresh.apply(peak_bytes, (shape, size)), input_and_output(shape, size)
        yield [describe(shape), size, f"{least / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{peak / least:.1f}x"]


def peak_bytes(shape: Shape, size: int) -> int:
    """How far a pass with its gradient raises the process's peak, counting the input and the gradient that comes in."""
    free = (None, None, None, shape[3])
    small = nsl_peers.prepare(NeighborhoodSimilarity(size), (1, 8, 8, shape[3]), size, True, False, free)
    small()
    before = high_water_mark()
    small.func(tf.random.normal(shape), tf.random.normal((*shape[:3], size**2 - 1)))
    return high_water_mark() - before


def high_water_mark() -> int:
    """This process's peak in bytes, on Linux. `getrusage` would give the parent's, if that is higher."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def input_and_output(shape: Shape, size: int) -> int:
    return 4 * math.prod(shape[:3]) * (shape[3] + size**2 - 1)


def describe(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def main() -> None:
    python = os.environ.get("KERAS_CONDNETS_TF215_PYTHON")
    if not python:
        print("Without TensorFlow Addons: KERAS_CONDNETS_TF215_PYTHON is not set.\n")
    with nsl_peers.addons_process(python) if python else contextlib.nullcontext() as addons:
        print_tables([speed, limits, profile, memory, sweep], addons)


if __name__ == "__main__":
    main()
