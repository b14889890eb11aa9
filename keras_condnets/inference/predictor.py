"""Running a model over images of any size, in steps, so that reading, the model and writing can overlap."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from keras_condnets import zoo
from keras_condnets.data.images.windows import (
    REACH,
    Reader,
    Window,
    area,
    at_size,
    filled,
    grown,
    has_nodata,
    hull,
    resampled,
    size_of,
    whole,
    within,
)
from keras_condnets.errors import InputError
from keras_condnets.inference.network import Network, as_network, bytes_per_pixel
from keras_condnets.inference.tiling import Flip, Tiling, choose_tiling
from keras_condnets.runtime import ahead
from keras_condnets.tasks import TASKS
from keras_condnets.types import Array, Size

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


COARSEST, FINEST = 8, 100
"""How many times larger or smaller than the model's an image's pixels may be."""


class Predictor:
    """A model's output for images of any size. It follows changing weights, and traces the model once.

    ```python
    predictor = Predictor(model)
    for probabilities in predictor.probabilities((image, None) for image in images):
        ...
    ```

    Args:
        model: A Keras model, a zoo name, a run folder, a `.keras` file or a `Network`.
        tile: For a dense model, the side at working scale of the part of each tile that is kept.
        flips: Average over the image and its three mirror images.
    """

    def __init__(self, model: zoo.ModelLike | Network, tile: int | None = None, flips: bool = False) -> None:
        if tile is not None and not (isinstance(tile, int | np.integer) and tile >= 16):
            raise InputError(f"`tile` must be a whole number of pixels, 16 or more. Received: {tile!r}")
        self.network = as_network(model)
        self.task = TASKS[self.network.description.task](self.network.description)
        if not self.task.dense and self.task.classes < 2:
            raise InputError("Expected a classifier with a softmax over two or more classes. This one has one output.")
        self.channels = self.network.channels
        self._tile = tile
        self._flips: list[Flip] = [(), (0,), (1,), (0, 1)] if flips else [()]

    @cached_property
    def tiling(self) -> Tiling:
        return choose_tiling(self.task.description, self._tile, self._flips, bytes_per_pixel(self.network))

    def probabilities(self, images: Iterable[tuple[Array, float | None]]) -> Iterator[Array]:
        """For each HWC image in 0..255 and its metres per pixel, if known, the output at working scale, in order."""
        done: deque[Array] = deque()
        steps = (step for image, pixel_size in images for step in self._steps(image, pixel_size, done.append))
        for _ in run(self.network, steps):
            while done:
                yield done.popleft()

    def check_scale(self, pixel_size: float | None) -> None:
        """Refuse pixels so unlike the model's that resampling could only give nonsense."""
        if not (wanted := self.task.description.pixel_size) or not pixel_size:
            return
        if (ratio := pixel_size / wanted) > COARSEST or ratio < 1 / FINEST:
            raise InputError(
                f"Its pixels of {pixel_size:.3g} m are {max(ratio, 1 / ratio):,.0f} times "
                f"{'larger' if ratio > 1 else 'smaller'} than the {wanted:.3g} m that the model works at. The limit is "
                f"{COARSEST if ratio > 1 else FINEST}. If their size is wrong, give the true one with --pixel-size."
            )

    def classify(self, images: Iterable[Array], take: Callable[[Array], None]) -> Step:
        """The step that hands `take` a classifier's `(images, classes)` probabilities."""
        views = [np.flip(image, flip) if flip else image for image in images for flip in self._flips]

        def finish(outputs: list[Array]) -> None:
            take(np.reshape(outputs, (-1, len(self._flips), self.task.classes)).mean(axis=1))

        return Step(views, finish)

    def scan(self, read: Reader, size: Size, wanted: Window, take: Callable[[Array], None]) -> Step:
        """The step that hands `take` a dense model's probabilities in `wanted`, of an image at working scale.

        Where `read` gives NaN for nodata, so do the probabilities.
        """
        cuts = self.tiling.cuts(wanted, size)
        seen = hull(cut.window for cut in cuts)
        pixels, missing = read(seen), None
        if has_nodata(pixels):
            missing = np.isnan(pixels[within(wanted, seen)][..., :1])
            if missing.all():
                nothing = np.broadcast_to(np.float32(np.nan), (*size_of(wanted), self.task.classes))
                return Step((), lambda _: take(nothing))
            if (wider := grown(seen, REACH, size)) != seen:
                pixels, seen = read(wider), wider
            pixels = filled(pixels)

        def finish(outputs: list[Array]) -> None:
            joined = self.tiling.join(cuts, outputs, wanted)
            take(joined if missing is None else np.where(missing, np.float32(np.nan), joined))

        return Step([np.flip(pixels[within(window, seen)], flip) for window, flip in cuts], finish)

    def _steps(self, image: Array, pixel_size: float | None, take: Callable[[Array], None]) -> Iterator[Step]:
        size = self.task.working_size(image.shape[:2], pixel_size)
        if not self.task.dense:
            yield self.classify([at_size(image, size)], lambda rows: take(rows[0]))
            return
        read = resampled(image.__getitem__, image.shape[:2], size)
        self.check_scale(pixel_size)
        result, remaining = np.empty((*size, self.task.classes), np.float32), area(whole(size))

        def put(tile: Window, probabilities: Array) -> None:
            nonlocal remaining
            result[tile] = probabilities
            if not (remaining := remaining - area(tile)):
                take(result)

        for tile in self.tiling.tiles(size):
            yield self.scan(read, size, tile, partial(put, tile))
