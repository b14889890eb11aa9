"""Running a model over images of any size."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import numpy as np

from keras_condnets import zoo
from keras_condnets.errors import InputError
from keras_condnets.inference import nodata
from keras_condnets.inference.networks import Network, as_network, bytes_per_pixel
from keras_condnets.inference.resampling import at_size, has_nodata, resampled
from keras_condnets.inference.steps import Step, run
from keras_condnets.inference.tiling import Flip, Tiling, choose_tiling
from keras_condnets.inference.windows import Reader, Window, area, grown, hull, size_of, whole, within
from keras_condnets.tasks import TASKS
from keras_condnets.tasks.scale import Size
from keras_condnets.tasks.task import Array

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
            if (wider := grown(seen, nodata.REACH, size)) != seen:
                pixels, seen = read(wider), wider
            pixels = nodata.filled(pixels)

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
