"""Work as a stream of steps, so that reading, the model and writing can overlap and images can share a batch."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, TypeAlias

import numpy as np

from keras_condnets.ahead import ahead
from keras_condnets.inference.networks import Network
from keras_condnets.tasks.task import Array

BATCH_PIXELS = 2**18
LEAST_PIXELS = 2**10
"""What the smallest step counts for, which bounds the length of a group."""


class Step(NamedTuple):
    """Images for the model, and what to do with its outputs. Steps are finished in order, all in one thread."""

    images: Sequence[Array]
    finish: Callable[[list[Array]], None]
    pixels: int = 0
    """Of the input, that are done after this step."""


Steps: TypeAlias = Generator[Step, None, None]


def then(action: Callable[[], object], pixels: int = 0) -> Step:
    """A step that only waits for its turn."""

    def finish(_: list[Array]) -> None:
        action()

    return Step((), finish, pixels)


def run(network: Network, steps: Iterable[Step]) -> Iterator[None]:
    """Finish the steps in this thread, pausing after each group of them."""
    for group in _grouped(steps):
        _finish(group, _outputs(network, group))
        yield


def run_overlapped(network: Network, steps: Steps) -> None:
    """Finish the steps in this thread, while a second runs the model on the next ones and a third reads ahead."""

    def read() -> Generator[list[Step], None, None]:
        with closing(steps):
            yield from _grouped(steps)

    def compute() -> Generator[tuple[list[Step], list[Array]], None, None]:
        with closing(ahead(read())) as groups:
            for group in groups:
                yield group, _outputs(network, group)

    with closing(ahead(compute())) as computed:
        for group, outputs in computed:
            _finish(group, outputs)


def _grouped(steps: Iterable[Step]) -> Iterator[list[Step]]:
    group, pixels = [], 0
    for step in steps:
        group.append(step)
        pixels += max(sum(image.shape[0] * image.shape[1] for image in step.images), step.pixels // 16, LEAST_PIXELS)
        if pixels >= BATCH_PIXELS:
            yield group
            group, pixels = [], 0
    if group:
        yield group


def _outputs(network: Network, group: list[Step]) -> list[Array]:
    """The output for each image of a group. Those of one shape share a batch: padding would change the answer."""
    images = [image for step in group for image in step.images]
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for i, image in enumerate(images):
        by_shape.setdefault(image.shape, []).append(i)
    outputs: dict[int, Array] = {}
    for (height, width, _), alike in by_shape.items():
        length = -(-BATCH_PIXELS // (height * width))
        for batch in (alike[start : start + length] for start in range(0, len(alike), length)):
            outputs.update(zip(batch, network(np.stack([images[i] for i in batch], dtype=np.float32)), strict=True))
    return [outputs[i] for i in range(len(images))]


def _finish(group: list[Step], outputs: list[Array]) -> None:
    remaining = iter(outputs)
    for step in group:
        step.finish([next(remaining) for _ in step.images])
