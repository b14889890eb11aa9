"""Writers of a volume's prediction, which is made slice by slice."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from keras_condnets.data import ImageSource
from keras_condnets.data.images.nifti import write_nifti
from keras_condnets.data.images.regions import area, at_size, whole
from keras_condnets.data.images.volume import Slice, Slices, fullest
from keras_condnets.errors import InputError
from keras_condnets.inference import overlays
from keras_condnets.inference.predictor import Steps, then
from keras_condnets.inference.writers import LabelWriter, Writer
from keras_condnets.tasks import Task
from keras_condnets.types import Array

OVERLAY_SIDE = 512


class SliceWriter(Writer):
    """Its source is any one slice of the volume."""

    @property
    def _slices(self) -> Slices:
        assert isinstance(self.source.stored, Slice)
        return self.source.stored.slices

    def _each_slice(self, take: Callable[[int, Array], None]) -> Steps:
        """The steps that hand `take` each slice's number and probabilities."""
        slices, pixels = self._slices, area(whole(self.source.size))
        if slices.modality != slices.volume.modality and not self.source.options.modality:
            self.predictor.warnings.add(
                f"Volumes that look like {slices.volume.modality.upper()} were read as {slices.modality.upper()}, "
                "which the model was trained on. --modality overrides that."
            )
        for number, image in enumerate(slices):
            yield from self.predictor.steps(ImageSource(image, self.source.options), partial(take, number))
            yield then(lambda: None, pixels * (number + 1) // len(slices) - pixels * number // len(slices))


class VolumeLabelWriter(SliceWriter, LabelWriter):
    """One class for the volume, by the mean of its slices' probabilities."""

    def steps(self) -> Steps:
        rows = np.empty((len(self._slices), self.task.classes), np.float32)
        yield from self._each_slice(rows.__setitem__)
        yield then(partial(self._conclude, rows))

    def _conclude(self, rows: Array) -> None:
        self._take(rows.mean(axis=0, keepdims=True))
        self.facts["modality"] = self._slices.modality


class VolumeMaskWriter(SliceWriter):
    """Results lie on the volume's own grid, in its file's order. The overlay shows the slice with the most in it."""

    offers = ("probabilities", "overlay")

    def _main_files(self) -> dict[str, str]:
        return {"mask": ".nii.gz"}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if "probabilities" in self.suffixes:
            self.suffixes["probabilities"] = ".probabilities.nii.gz"

    def steps(self) -> Steps:
        shape = self._slices.volume.stored.shape[:3]
        self._results = {"mask": self._in_memory("mask", shape[::-1], np.uint8).T}
        if "probabilities" in self.suffixes:
            self._results["probabilities"] = self._in_memory("probabilities", (*shape, self.task.classes), np.float32)
        yield from self._each_slice(self._take)
        yield then(self._close)

    def _take(self, number: int, probabilities: Array) -> None:
        slices = self._slices
        slices.of(self._results["mask"])[number] = self.task.decode(probabilities, slices.grid)
        if "probabilities" in self._results:
            slices.of(self._results["probabilities"])[number] = at_size(probabilities, slices.grid)

    def _close(self) -> None:
        slices = self._slices
        self.facts["modality"] = slices.modality
        if not self.draft:
            self.arrays |= self._results
            return
        for kind, values in self._results.items():
            write_nifti(self.drafts[kind], values, slices.volume)
        if "overlay" in self.drafts:
            masks = slices.of(self._results["mask"])
            size = overlays.fitted(slices.size, max(OVERLAY_SIDE, *slices.size))
            mask = self.task.encode(masks[number := fullest(masks)], slices.grid, size)[..., 0]
            self._save_overlay(overlays.with_mask(at_size(slices.picture(number), size), mask))


def volume_writer(task: Task) -> type[Writer]:
    writers: dict[str, type[Writer]] = {"classification": VolumeLabelWriter, "segmentation": VolumeMaskWriter}
    if task.name not in writers:
        raise InputError(f"Volumes can be segmented or classified, and this model is for {task.name}.")
    return writers[task.name]
