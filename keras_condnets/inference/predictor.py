"""Running a model over images of any size, in steps, so that reading, the model and writing can overlap."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from keras_condnets import zoo
from keras_condnets.data.images.regions import (
    FILL_MARGIN,
    Reader,
    Window,
    area,
    fill_nodata,
    grown,
    has_nodata,
    hull,
    size_of,
    whole,
    within,
)
from keras_condnets.data.images.source import ImageSource, from_pixels
from keras_condnets.errors import InputError, require_count
from keras_condnets.inference.network import TYPICAL_BYTES_PER_PIXEL, Network, as_network
from keras_condnets.inference.novelty import NoveltyScore, NoveltyTally, by_pixel
from keras_condnets.inference.tiling import NO_MARGINS, Flip, Margins, Tiling, choose_tiling
from keras_condnets.runtime import mapped, prefetch
from keras_condnets.tasks import TASKS, Task
from keras_condnets.types import Array, Size

BATCH_PIXELS = 2**18
LEAST_PIXELS = 2**10
"""Every step counts as at least this many pixels, which limits the number of steps in a group."""


class InferenceStep(NamedTuple):
    """Images for the model, and what to do with its outputs. Steps are finished in order, all in one thread."""

    images: Sequence[Array]
    finish: Callable[[list[Array]], object]
    pixels: int = 0
    """How many of the input's pixels this step completes, for the progress bar."""
    enter: Callable[[NoveltyTally, list[Array]], object] | None = None
    """Enters the images' novelty levels in a tally."""
    tally: NoveltyTally | None = None
    """That of the image which the step belongs to, if its novelty is wanted."""
    margins: Margins = NO_MARGINS
    """In which the outputs are of no use."""


type Steps = Generator[InferenceStep]
type ImageLike = ImageSource | tuple[Array, float | None]
"""An open image, or HWC pixels in 0..255 and their metres per pixel."""
type Computed = list[tuple[Array, ...]]
"""For each image its probabilities and, if they were asked for, its novelty levels."""


def then(action: Callable[[], object], pixels: int = 0) -> InferenceStep:
    """A step with no model input, which runs after the steps before it."""
    return InferenceStep((), lambda _: action(), pixels)


def run_overlapped(networks: Sequence[Network], steps: Steps) -> None:
    """Finish the steps in this thread, while another reads ahead and each copy of the model runs on the next ones."""
    idle = SimpleQueue[Network]()
    for network in networks:
        idle.put(network)

    def read() -> Generator[list[InferenceStep]]:
        with closing(steps):
            yield from _grouped(steps)

    def compute(group: list[InferenceStep]) -> tuple[list[InferenceStep], Computed]:
        network = idle.get()
        try:
            return group, _outputs(network, group)
        finally:
            idle.put(network)

    with closing(prefetch(read())) as groups, closing(mapped(compute, groups, len(networks))) as computed:
        for group, outputs in computed:
            _finish(group, outputs)


def _grouped(steps: Iterable[InferenceStep]) -> Iterator[list[InferenceStep]]:
    group, pixels = [], 0
    for step in steps:
        group.append(step)
        pixels += max(sum(image.shape[0] * image.shape[1] for image in step.images), step.pixels // 16, LEAST_PIXELS)
        if pixels >= BATCH_PIXELS:
            yield group
            group, pixels = [], 0
    if group:
        yield group


def _outputs(network: Network, group: list[InferenceStep]) -> Computed:
    """The output for each image of a group. Those of one shape share a batch: padding would change the prediction."""
    images = [image for step in group for image in step.images]
    by_shape: dict[tuple[tuple[int, ...], Margins], list[int]] = {}
    for i, kind in enumerate((image.shape, step.margins) for step in group for image in step.images):
        by_shape.setdefault(kind, []).append(i)
    outputs: dict[int, tuple[Array, ...]] = {}
    scored = getattr(network, "with_novelty", None) if any(step.tally for step in group) else None
    for ((height, width, _), margins), alike in by_shape.items():
        length = -(-BATCH_PIXELS // (height * width))
        for batch in (alike[start : start + length] for start in range(0, len(alike), length)):
            pixels = np.stack([images[i] for i in batch], dtype=np.float32)
            given = [pixels, margins] if getattr(network, "trims", False) else [pixels]
            found = scored(*given) if scored else (network(*given),)
            outputs.update(zip(batch, zip(*found, strict=True), strict=True))
    return [outputs[i] for i in range(len(images))]


def _finish(group: list[InferenceStep], outputs: Computed) -> None:
    remaining = iter(outputs)
    for step in group:
        own = [next(remaining) for _ in step.images]
        if own and step.tally and step.enter:
            step.enter(step.tally, [levels for _, levels in own])
        step.finish([output[0] for output in own])


def working_image(task: Task, source: ImageSource) -> Array:
    """A whole image as the task's model is given it. For a dense model, nodata is NaN until `fill_nodata` hides it."""
    source = source.cropped(task.description.crop)
    size = task.working_size(source.size, source.pixel_size if task.dense else None)
    return source.at(size, nodata=task.dense)(whole(size))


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
        if tile is not None:
            require_count("tile", tile, most=2**20, least=16)
        self.network = as_network(model)
        self.task = TASKS[self.network.description.task](self.network.description)
        if self.task.classes < self.task.head.least and not self.task.dense:
            raise InputError(
                "Expected a classifier that ends in a softmax or a sigmoid. This one has one output, and neither. If "
                'that is a measurement, use kc.models.adapt(model, task="regression").'
            )
        self.channels = self.network.channels
        self.warnings: set[str] = set()
        self._tile = tile
        self._tallies: list[NoveltyTally] | None = None
        self._flips: list[Flip] = [(), (0,), (1,), (0, 1)] if flips else [()]

    @cached_property
    def tiling(self) -> Tiling:
        memory = getattr(self.network, "bytes_per_pixel", TYPICAL_BYTES_PER_PIXEL)
        description = self.task.description
        if description.halo and (needed := getattr(self.network, "halo", None)):
            description = replace(description, halo=min(needed, description.halo))
        return choose_tiling(description, self._tile, self._flips, memory)

    @property
    def summary_digest(self) -> str | None:
        """`None` unless the model knows its training data, and so gives a novelty."""
        return getattr(self.network, "summary_digest", None)

    def probabilities(self, images: Iterable[ImageLike]) -> Iterator[Array]:
        """The output at working scale for each open image, or HWC pixels in 0..255 and their metres per pixel."""
        done: deque[Array] = deque()
        steps = (step for image in images for step in self._tallied(self.steps(image, done.append)))
        for group in _grouped(steps):
            _finish(group, _outputs(self.network, group))
            while done:
                yield done.popleft()

    def novelties(self, images: Iterable[ImageLike]) -> list[NoveltyScore | None]:
        """For each of the images that `probabilities` takes. `None` if the model does not know its training data."""
        with self.tallying() as tallies:
            count = sum(1 for _ in self.probabilities(images))
        return [tally.score for tally in tallies] or [None] * count

    @contextmanager
    def tallying(self) -> Iterator[list[NoveltyTally]]:
        """A list that gains a tally for each image that `probabilities` is given, if the model gives a novelty."""
        tallies: list[NoveltyTally] = []
        self._tallies = tallies if self.summary_digest else None
        try:
            yield tallies
        finally:
            self._tallies = None

    def _tallied(self, steps: Iterator[InferenceStep]) -> Iterator[InferenceStep]:
        if self._tallies is None:
            return steps
        self._tallies.append(tally := NoveltyTally())
        return (step._replace(tally=tally) for step in steps)

    def notice(self, source: ImageSource) -> None:
        """Add to `warnings` if the image's scale or value range may not be the one that the model was trained on."""
        known = self.task.description
        if known.pixel_size and not known.image_size and not source.pixel_size:
            self.warnings.add(
                f"The model works at {known.pixel_size:.3g} m per pixel. Images that do not state their pixel size "
                "were taken to be at that scale. If they are not, give their pixel size."
            )
        if known.sensors and source.extent and not (source.sensor or source.stated_range):
            ranges = " or ".join(f"{sensor.black:g} to {sensor.white:g}" for sensor in known.sensors)
            self.warnings.add(
                f"The model was trained on values from {ranges}. Images that do not fit that were each scaled by a "
                "range of their own. If they are from the same sensor, give that value range."
            )

    def classify(
        self, images: Iterable[Array], take: Callable[[Array], None], patches: tuple[Array, Size] | None = None
    ) -> InferenceStep:
        """The step that hands `take` a classifier's `(images, classes)` probabilities.

        Args:
            patches: If the images are patches of one image: the row and column of each, and its size at working scale.
        """
        views = [np.flip(image, flip) if flip else image for image in images for flip in self._flips]

        def finish(outputs: list[Array]) -> None:
            take(np.reshape(outputs, (-1, len(self._flips), self.task.classes)).mean(axis=1))

        def enter(tally: NoveltyTally, levels: list[Array]) -> None:
            unflipped = levels[:: len(self._flips)]
            if patches:
                tally.add_patches(np.array(unflipped), *patches, len(views[0]))
            else:
                tally.add(unflipped)

        return InferenceStep(views, finish, 0, enter)

    def scan(self, read: Reader, size: Size, wanted: Window, take: Callable[[Array], None]) -> InferenceStep:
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
                return InferenceStep((), lambda _: take(nothing))
            if (wider := grown(seen, FILL_MARGIN, size)) != seen:
                pixels, seen = read(wider), wider
            pixels = fill_nodata(pixels)

        def finish(outputs: list[Array]) -> None:
            joined = self.tiling.join(cuts, outputs, wanted)
            take(joined if missing is None else np.where(missing, np.float32(np.nan), joined))

        def enter(tally: NoveltyTally, levels: list[Array]) -> None:
            unflipped = cuts[: len(cuts) // len(self._flips)]
            maps = [by_pixel(cells, size_of(cut.window)) for cut, cells in zip(unflipped, levels, strict=False)]
            joined = self.tiling.join(unflipped, maps, wanted)
            tally.add_map((joined if missing is None else np.where(missing, np.nan, joined))[..., 0], wanted, size)

        images = [np.flip(pixels[within(window, seen)], flip) for window, flip in cuts]
        return InferenceStep(images, finish, 0, enter, margins=self.tiling.margins(cuts, wanted))

    def steps(self, image: ImageLike, take: Callable[[Array], None]) -> Iterator[InferenceStep]:
        """The steps that hand `take` one image's output at working scale."""
        self.notice(source := image if isinstance(image, ImageSource) else from_pixels(*image))
        if not self.task.dense:
            yield self.classify([working_image(self.task, source)], lambda rows: take(rows[0]))
            return
        size = self.task.working_size(source.size, source.pixel_size)
        read = source.at(size)
        result, remaining = np.empty((*size, self.task.classes), np.float32), area(whole(size))

        def put(tile: Window, probabilities: Array) -> None:
            nonlocal remaining
            result[tile] = probabilities
            if not (remaining := remaining - area(tile)):
                take(result)

        for tile in self.tiling.tiles(size):
            yield self.scan(read, size, tile, partial(put, tile))
