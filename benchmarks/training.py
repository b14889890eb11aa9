"""What the methods cost in a training step, and what `train`'s input pipeline adds: python benchmarks/training.py"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

import numpy as np
from timing import milliseconds, print_table

import keras_condnets as kc
from keras_condnets.runtime import has_bfloat16
from keras_condnets.training.batches import batches
from keras_condnets.training.build import build_model
from keras_condnets.training.distribute import join_cluster
from keras_condnets.training.plan import make_plan
from keras_condnets.training.step import Step

random = np.random.default_rng(0)
DIGITS = {"image": random.integers(256, size=(640, 28, 28, 3), dtype="uint8"), "label": np.arange(640) % 10}
PATCHES = {"image": random.integers(256, size=(320, 100, 100, 3), dtype="uint8"), "label": np.arange(320) % 2}
SCENES = {
    "image": random.integers(256, size=(20, 256, 256, 3), dtype="uint8"),
    "mask": random.random((20, 256, 256)) > 0.5,
}
CONDITIONAL, GROUP = {"data.metadata": "ward"}, {"model.normalization": "group"}
BFLOAT16 = {"plain, bfloat16": {"training.precision": "bfloat16"}} if has_bfloat16() else {}
SETTINGS = {"plain, XLA": {"training.xla": True}, **BFLOAT16}
IMAGE_WIDE = {"model.options.windowed": False}

# Each family's first case is the plain model to which the others are compared.
FAMILIES = {
    "Digit network, 64 x 28 x 28": (
        DIGITS,
        {"model.from": "digit_net", "training.batch_size": 64},
        {"plain": {}, "NSL 11": {"model.neighborhood": 11}},
    ),
    "`resnet_small`, 32 x 100 x 100": (
        PATCHES,
        {"model.from": "resnet_small"},
        {"plain": {}, "NSL 5": {"model.neighborhood": 5}, "CBN": CONDITIONAL},
    ),
    "Small U-Net, 8 x 128 x 128": (
        SCENES,
        {"model.from": "unet"},
        {
            "plain": {},
            "CBN": CONDITIONAL | IMAGE_WIDE,
            "CGN": CONDITIONAL | GROUP | IMAGE_WIDE,
            "CBN, windowed": CONDITIONAL,
            "CGN, windowed": CONDITIONAL | GROUP,
            "NSL 5, windowed": {"model.neighborhood": 5},
        },
    ),
}


def steps(arrays: dict, changes: dict, streams: ExitStack) -> tuple[Callable[[], object], Callable[[], object]]:
    """A step on one batch that is in memory, and a step as `train` takes it, with reading and augmentation."""
    dataset = kc.data.from_arrays("noise", arrays | {"ward": np.resize(list("abc"), len(arrays["image"]))})
    recipe = kc.training.Recipe.parse({"data": {"source": "noise"}}).updated(changes | {"training.epochs": 10**4})
    plan = make_plan(recipe, dataset)
    model = build_model(plan)
    step, stream, count = Step(model, plan, join_cluster()), batches(plan, model), itertools.count()
    batch = next(streams.enter_context(closing(stream)))
    return lambda: step(batch, next(count)), lambda: step(next(stream), next(count))


def rows(streams: ExitStack) -> Iterator[list[str]]:
    for family, (arrays, shared, cases) in FAMILIES.items():
        built = {case: steps(arrays, shared | changes, streams) for case, changes in (cases | SETTINGS).items()}
        runs = {case: in_memory for case, (in_memory, _) in built.items()} | {"piped": built["plain"][1]}
        # Turns are long enough for the pipeline's prefetched batches to be used up.
        times = milliseconds(runs, rounds=4, turn=0.8)
        for case, time in times.items():
            name = "plain, through the input pipeline" if case == "piped" else case
            yield [family, name, f"{time:.1f}", f"{time / times['plain']:.2f}x"]


if __name__ == "__main__":
    with ExitStack() as streams:
        print_table(["Model and batch", "Variant", "Step, ms", "Relative to plain"], rows(streams))
