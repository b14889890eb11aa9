"""A classifier's map of a slide or a large raster, patch by patch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from keras_condnets.data import ImageSource
from keras_condnets.data.images.regions import (
    Window,
    area,
    blocks,
    fill_nodata,
    hull,
    overlap,
    whole,
    window_of,
    within,
)
from keras_condnets.data.images.stored import MAX_WHOLE_PIXELS
from keras_condnets.errors import InputError
from keras_condnets.inference import formats, overlays, polygons, vectors
from keras_condnets.inference.predictor import Steps, then
from keras_condnets.inference.stitching import Stitcher
from keras_condnets.inference.writers import Writer
from keras_condnets.layers import Description
from keras_condnets.tasks.task import working_size
from keras_condnets.types import Array, Size

LARGE_MAP = 2048
"""The side from which a geo-referenced image is mapped by a classifier that knows no pixel size."""
READ_SIDE = 1024
LEAST_DATA = 0.25
"""The share of a patch that must lie on the image and not be nodata."""
SAMPLES = 8
"""Along each side of a patch, in the thumbnail of a slide from which its background is found."""
GLASS, FLAT, LEAST_TISSUE = 220, 12, 0.25
"""A sample is background if no band is darker than `GLASS`. So is a patch whose values span `FLAT` or less."""


def needs_map(description: Description, source: ImageSource) -> bool:
    """Whether the image is far larger than the patches that the classifier was trained on."""
    if source.stored.is_slide or area(whole(source.size)) > MAX_WHOLE_PIXELS:
        return True
    if description.crop:  # It was trained on images that are larger than what it sees.
        return False
    if description.pixel_size and description.input_size and source.pixel_size:
        return max(source.size) * source.pixel_size >= 2 * description.input_size * description.pixel_size
    return source.georeference is not None and max(source.size) >= LARGE_MAP


class PatchMapWriter(Writer):
    """Patches start at the top left corner. The last row and column may extend past the image."""

    offers: tuple[str, ...] = vectors.KINDS

    def _main_files(self) -> dict[str, str]:
        files = {"probabilities": ".tif", "patches": ".csv"}
        if self.task.output != "label":  # Only classes make regions, and have colours.
            self.offers = ()
            return files
        return files | {"overlay": ".overlay.jpg"}

    def steps(self) -> Steps:
        description, source = self.task.description, self.source
        if not (side := description.input_size):
            raise InputError("To map it, the model needs a patch size: kc.models.redescribe(model, input_size=...).")
        if description.pixel_size and not source.pixel_size:
            raise InputError("Its file does not say how large its pixels are. Give --pixel-size, as in 0.5um or 40x.")
        working = working_size(replace(description, image_size=None), source.size, source.pixel_size)
        self._grid = -(-working[0] // side), -(-working[1] // side)
        self._patch = side * source.size[0] / working[0], side * source.size[1] / working[1]
        self._map = self._in_memory("probabilities", (*self._grid, self.task.classes), np.float32)
        self._map[:] = np.nan
        wanted = np.ones(self._grid, bool) if source.profile else self._tissue(working, side)

        read, across = source.at(working), max(1, READ_SIDE // side)
        for block in blocks(whole(self._grid), (across, across)):
            cells = np.argwhere(wanted[block]) + [span.start for span in block]
            windows = [window_of((at * side, (at + 1) * side) for at in cell) for cell in cells.tolist()]
            if windows:
                seen = hull(windows)
                pixels = _extended(read(overlap(seen, whole(working))), seen)
                patches = [pixels[within(window, seen)] for window in windows]
                kept = [np.isnan(patch[..., 0]).mean() <= 1 - LEAST_DATA for patch in patches]
                images = [fill_nodata(patch) for patch, keep in zip(patches, kept, strict=True) if keep]
                take = partial(self._map.__setitem__, tuple(cells[kept].T))
                yield self.predictor.classify(images, take, (cells[kept], working))
            yield then(lambda: None, area(block) * area(whole(source.size)) // area(whole(self._grid)))
        yield then(partial(self._close, self._thumbnail() if self.draft else None))

    def _tissue(self, working: Size, side: int) -> Array:
        """Which patches hold tissue, and not only background."""
        size = -(-working[0] * SAMPLES // side), -(-working[1] * SAMPLES // side)
        read, tissue = self.source.at(size), np.empty(self._grid, bool)
        for block in blocks(whole(self._grid), (READ_SIDE // SAMPLES,) * 2):
            window = window_of((span.start * SAMPLES, span.stop * SAMPLES) for span in block)
            samples = np.nan_to_num(_extended(read(overlap(window, whole(size))), window), nan=255)
            samples = samples.reshape(-1, SAMPLES, samples.shape[1] // SAMPLES, SAMPLES, samples.shape[-1])
            stained = (samples.min(axis=-1) < GLASS).mean(axis=(1, 3)) > LEAST_TISSUE
            tissue[block] = stained & (np.ptp(samples, axis=(1, 3, 4)) > FLAT)
        return tissue

    def _close(self, thumbnail: Array | None) -> None:
        self.facts = {"patch_size": self._patch}
        if thumbnail is None:
            return
        file = formats.probability_tiff(self.drafts["probabilities"], self._grid, self.class_names, self._profile())
        with file as tiff:
            tiff[whole(self._grid)] = self._map
        header = ("x", "y", "width", "height", *(name for name, _ in self.task.columns(self._map[0, 0])))
        formats.write_table(self.drafts["patches"], header, self._rows())
        if "overlay" not in self.drafts:
            return
        classes = np.where(np.isnan(self._map[..., 0]), -1, self.task.decide(self._map))
        axes = zip(thumbnail.shape[:2], self.source.size, self._patch, strict=True)
        under = np.ix_(*(((np.arange(small) + 0.5) * side / small / patch).astype(int) for small, side, patch in axes))
        self._save_overlay(
            overlays.with_patches(thumbnail, self._map[..., -1][under], classes[under], self.task.classes)
        )
        if self._vectors:
            stitcher, grid = Stitcher(self._grid), whole(self._grid)
            pieces = stitcher.add_regions(grid, classes + 1, self._map)
            final, measures = stitcher.finish((self.outlining.min_area or 0) / np.prod(self._patch))
            numbers, shapes = polygons.Outliner(measures.areas).add(grid, final[pieces])
            with self.open_files:
                files = self._open_vectors(self.class_names, are_objects=False)
                files.add_polygons(numbers, polygons.scaled(shapes, self._patch[::-1]), measures, self.outlining)

    def _profile(self) -> dict[str, Any] | None:
        from rasterio import Affine

        if "transform" not in (profile := self.source.profile or {}):
            return None
        (a, b, c, d, e, f), (height, width) = profile["transform"][:6], self._patch
        return profile | {"transform": Affine(a * width, b * height, c, d * width, e * height, f)}

    def _rows(self) -> Iterator[tuple[object, ...]]:
        for cell in np.argwhere(~np.isnan(self._map[..., 0])).tolist():
            (top, left), (bottom, right) = (
                np.minimum(np.rint(np.add(cell, end) * self._patch), self.source.size).astype(int) for end in (0, 1)
            )
            yield left, top, right - left, bottom - top, *(text for _, text in self.task.columns(self._map[*cell]))


def _extended(pixels: Array, window: Window) -> Array:
    """The part of `window` that lies on the image, made up to the whole of it with NaN."""
    beyond = [(0, span.stop - span.start - side) for span, side in zip(window, pixels.shape[:2], strict=True)]
    return np.pad(pixels.astype(np.float32), [*beyond, (0, 0)], constant_values=np.nan)
