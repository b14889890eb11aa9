"""Writers of one image's prediction: what they share, and a classifier's label."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from keras_condnets.data import ImageSource
from keras_condnets.data.images.windows import whole
from keras_condnets.errors import InputError
from keras_condnets.inference.predictor import Predictor, Steps, working_image
from keras_condnets.inference.writers import overlays
from keras_condnets.types import Array

MAX_VALUES = 2**31
"""Of a result that is kept in memory."""
_SUFFIXES = {"probabilities": ".probabilities.tif", "overlay": ".overlay.jpg", "geojson": ".geojson"}


class Writer(ABC):
    """`steps` runs in the reading thread, and alone may read the source. What the steps do runs in the writing one.

    Args:
        extras: Which of "probabilities", "overlay" and "geojson" to make, where they apply.
        draft: Gives a path at which to make a file. Without it, the prediction stays in `arrays`.
    """

    offers: ClassVar[tuple[str, ...]] = tuple(_SUFFIXES)

    def __init__(
        self, predictor: Predictor, source: ImageSource, extras: Collection[str], draft: Callable[[], Path] | None
    ) -> None:
        self.predictor, self.task, self.source, self.draft = predictor, predictor.task, source, draft
        self.class_names = self.task.description.class_names
        self.suffixes = self._main_files() | {kind: _SUFFIXES[kind] for kind in extras if kind in self.offers}
        """What the name of each kind of file ends in."""
        self.drafts = {kind: draft() for kind in self.suffixes} if draft else {}
        self.arrays: dict[str, Any] = {}
        self.facts: dict[str, Any] = {}
        self.open_files = ExitStack()

    @abstractmethod
    def steps(self) -> Steps:
        """Once they are all finished, so are `drafts` or `arrays`, and `facts`."""

    def _main_files(self) -> dict[str, str]:
        return {}

    def _in_memory(self, kind: str, shape: tuple[int, ...], dtype: type) -> Array:
        if np.prod(shape, dtype=float) > MAX_VALUES:
            raise InputError(f"Its {kind} would have shape {shape}, which is too large to keep. Pass `out`.")
        array: Array = np.empty(shape, dtype)
        if not self.draft:
            self.arrays[kind] = array
        return array

    def _thumbnail(self) -> Array:
        size = overlays.fitted(self.source.size, min(overlays.SIDE, max(self.source.size)))
        return self.source.at(size)(whole(size))

    def _save_overlay(self, picture: Image.Image) -> None:
        picture.save(self.drafts["overlay"], "JPEG", quality=90, subsampling=0)


class LabelWriter(Writer):
    """One class for the whole image."""

    offers = ()

    def steps(self) -> Steps:
        step = self.predictor.classify([working_image(self.task, self.source)], self._take)
        yield step._replace(pixels=self.source.size[0] * self.source.size[1])

    def _take(self, rows: Array) -> None:
        best = int(self.task.decide(rows[0]))
        self.facts = {"label": self.class_names[best], "probability": float(rows[0, best])}
        self.facts["probabilities"] = rows[0].tolist()
