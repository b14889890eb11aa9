"""A point for each object: Gaussian blobs in, local maxima out."""

from collections.abc import Iterable
from functools import partial

import keras
import numpy as np
from keras import ops
from scipy import ndimage

from keras_condnets.models.adapt import Head
from keras_condnets.tasks import losses, metrics
from keras_condnets.tasks.task import IGNORE, Tally, Task
from keras_condnets.types import Array, Size, Tensor

THRESHOLDS = np.arange(1, 20) / 20


class Detection(Task):
    """Points are x, y in pixels, with (0, 0) the centre of the top-left pixel."""

    name = "detection"
    target = output = "points"
    roles = ("points", "instances", "mask")
    head = Head("sigmoid", 1, 1)
    dense = framed = True
    losses = ("cross_entropy",)
    rankings = ("f_score",)

    @property
    def metric(self) -> str:
        return "f_score"

    @property
    def diameter(self) -> float:
        """Points have no size. Unless the model states one, its objects are taken to fill three radii."""
        return self.description.diameter or 3 * self.description.point_radius

    def encode(self, target: Array, size: Size, working: Size) -> Array:
        """Gaussians of height 1 and standard deviation `point_radius / 2`. Overlaps take the maximum, to keep peaks."""
        heat = np.zeros(working, np.float32)
        radius, sigma = 2 * self.description.point_radius, self.description.point_radius / 2
        for x, y in move_points(target, size, working):
            rows, columns = (slice(max(0, round(at) - radius), max(0, round(at) + radius + 1)) for at in (y, x))
            patch = heat[rows, columns]
            dy, dx = np.arange(patch.shape[0]) + rows.start - y, np.arange(patch.shape[1]) + columns.start - x
            np.maximum(patch, np.exp(-(dy[:, None] ** 2 + dx**2) / (2 * sigma**2)), out=patch)
        return heat[..., None]

    def loss(self, name: str, targets: Tensor, probabilities: Tensor, class_weights: Tensor) -> Tensor:
        counted = ops.cast(targets < IGNORE, "float32")
        return losses.weighted_mean(keras.losses.binary_crossentropy(targets * counted, probabilities), counted[..., 0])

    def decide(self, probabilities: Tensor) -> Tensor:
        return self._peaks(probabilities, self.description.threshold)

    def decode(self, probabilities: Array, size: Size) -> Array:
        points = self._points(probabilities, self.description.threshold)
        points[:, :2] = move_points(points[:, :2], probabilities.shape[:2], size)
        return points

    def measure(self, probabilities: Array, pixels: Array) -> tuple[float, Array]:
        points = self._points(probabilities, self.description.threshold)
        diameters = self.diameter * 2 ** np.arange(-1.75, 1.8, 0.25)
        return float(max(diameters, key=partial(contrast, pixels, points))) if len(points) else 0, points

    def example_stats(self, probabilities: Array, target: Array, size: Size) -> Tally:
        thresholds = [self.description.threshold, *THRESHOLDS]
        peaks, truth = self._points(probabilities, min(thresholds)), move_points(target, size, probabilities.shape[:2])
        kept = [peaks[peaks[:, 2] >= threshold, :2] for threshold in thresholds]
        counts = np.array([(count_matches(x, truth, self.description.point_radius), len(x), len(truth)) for x in kept])
        return {"counts": counts[0], "counts_by_threshold": counts[1:]}

    def scores(self, stats: Tally) -> dict[str, float | None]:
        matched, found, true = stats["counts"].sum(axis=0)
        return {
            "f_score": metrics.ratio(2 * matched, found + true),
            "precision": metrics.ratio(matched, found),
            "recall": metrics.ratio(matched, true),
        }

    def class_counts(self, targets: Iterable[Array]) -> Array:
        return np.array([sum(map(len, targets))])

    def best_threshold(self, stats: Tally) -> float:
        matched, found, true = stats["counts_by_threshold"].sum(axis=0).T
        return metrics.best_of(THRESHOLDS, 2 * matched / np.maximum(found + true, 1))

    def recalls(self, stats: Tally) -> tuple[Array, Array]:
        matched, _, true = stats["counts_by_threshold"].sum(axis=0).T
        return np.append(THRESHOLDS[0], THRESHOLDS), np.append(true[0], matched)

    def _peaks(self, heat: Tensor, threshold: float) -> Tensor:
        """`(batch, height, width)`: pixels that reach the threshold and are the highest within `point_radius`."""
        side = 2 * self.description.point_radius + 1

        def highest(x: Tensor) -> Tensor:
            return ops.max_pool(ops.max_pool(x, (side, 1), 1, "same"), (1, side), 1, "same")

        peaks = ops.logical_and(heat >= threshold, heat == highest(heat))
        # Peaks within that radius of each other are equally high. Keep the last by row, then by column.
        for axis, shape in ((1, (-1, 1, 1)), (2, (-1, 1))):
            position = ops.reshape(ops.cast(ops.arange(ops.shape(heat)[axis], dtype="int32"), "float32"), shape)
            peaks = ops.logical_and(peaks, position == highest(ops.where(peaks, position, -1.0)))
        return peaks[..., 0]

    def _points(self, heat: Array, threshold: float) -> Array:
        heat = np.nan_to_num(heat)  # Nodata.
        y, x = np.nonzero(np.asarray(self._peaks(ops.convert_to_tensor(heat[None]), threshold))[0])
        return np.stack([x, y, heat[y, x, 0]], axis=1).astype(np.float32)


def contrast(pixels: Array, points: Array, diameter: float) -> float:
    """How well discs at `points` stand out. A Laplacian of a Gaussian answers most to those of √8 deviations."""
    grey, sigma, (x, y) = pixels.mean(axis=-1), diameter / np.sqrt(8), points[:, :2].astype(int).T
    return float(abs(sigma**2 * ndimage.gaussian_laplace(grey - grey.mean(), sigma)[y, x].mean()))


def move_points(points: Tensor, size: tuple[int, ...], new_size: tuple[int, ...]) -> Tensor:
    """Where `(n, 2)` points lie once their image is resized."""
    return (points + 0.5) * (new_size[1] / size[1], new_size[0] / size[0]) - 0.5


def count_matches(found: Array, truth: Array, radius: float) -> int:
    """The most one-to-one pairs within `radius`: the Hungarian method's count, without its square cost matrix."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_bipartite_matching
    from scipy.spatial import KDTree

    pairs = KDTree(found).sparse_distance_matrix(KDTree(truth), radius, output_type="ndarray")
    graph = csr_array((np.ones(len(pairs), bool), (pairs["i"], pairs["j"])), shape=(len(found), len(truth)))
    return int((maximum_bipartite_matching(graph) >= 0).sum())
