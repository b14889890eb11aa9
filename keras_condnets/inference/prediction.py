"""What `predict` gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from keras_condnets.errors import InputError
from keras_condnets.inference.writers import formats
from keras_condnets.types import Array


@dataclass(frozen=True, eq=False)
class Prediction:
    """The prediction for one image. Where it was written to files, arrays are read from them when asked for.

    Attributes:
        name: What its files are called in the output folder, without their suffixes.
        path: The image's file, or None for an array.
        page: Which page of a TIFF stack it is, counted from 0.
        class_names: The classes, in the order of `probabilities` and of the values in `mask`.
        files: Its files, by kind: "mask", "points", "probabilities", "patches", "overlay", "geojson".
        kept: Whether an earlier run had already made this very result.
        label: A classifier's class for the image. None for a map of patches.
        probability: That class's probability.
        patch_size: For a map of patches, the height and width of one, in the image's pixels.
    """

    name: str
    path: Path | None
    page: int | None
    class_names: tuple[str, ...]
    files: Mapping[str, Path]
    kept: bool = False
    label: str | None = None
    probability: float | None = None
    patch_size: tuple[float, float] | None = None
    _arrays: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def probabilities(self) -> Array:
        """`(classes,)` for a label, `(rows, columns, classes)` for patches, or `(height, width, classes)`.

        Nodata and skipped patches are NaN. A dense model's are kept only with `probabilities=True`.
        """
        return self._array("probabilities", formats.read_bands, "Pass probabilities=True to keep them.")

    @property
    def mask(self) -> Array:
        """`(height, width)` class indices at the image's size, with 255 for nodata."""
        return self._array("mask", formats.read_mask, "Only a segmentation model gives one.")

    @property
    def points(self) -> Array:
        """`(n, 3)` rows of x, y and score. The centre of the image's top left pixel is (0, 0)."""
        return self._array("points", formats.read_points, "Only a detection model gives them.")

    def _array(self, kind: str, read: Callable[[Path], Array], advice: str) -> Array:
        if kind in self._arrays:
            return np.asarray(self._arrays[kind])
        if kind not in self.files:
            raise AttributeError(f"This result has no {kind}. {advice}")
        return read(self.files[kind])


class FailedImagesError(InputError):
    """Some images could not be done. `results` holds the others, and `failures` a message for each of these."""

    def __init__(self, results: list[Prediction], failures: list[str]) -> None:
        total = len(results) + len(failures)
        heading = [f"{len(failures):,} of {total:,} images failed:"] if total > 1 else []
        super().__init__("\n  ".join([*heading, *failures]))
        self.results, self.failures = results, failures
