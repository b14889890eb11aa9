"""Masks and points, tile by tile."""

from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np

from keras_condnets import data
from keras_condnets.data.images.stored import MAX_WHOLE_PIXELS
from keras_condnets.data.images.windows import (
    Reader,
    Window,
    area,
    blocks,
    grown,
    resampled,
    spans_of,
    support,
    window_of,
    within,
)
from keras_condnets.inference.predictor import Steps, then
from keras_condnets.inference.writers import formats, overlays, vectors
from keras_condnets.inference.writers.base import Writer
from keras_condnets.tasks import IGNORE
from keras_condnets.tasks.detection import move_points
from keras_condnets.types import Array

BLOCK = 1024
"""The side, in the image's own pixels, of what is decided and written at once."""


class DenseWriter(Writer):
    """Runs the model on tiles at working scale, and brings each tile's prediction back to the image block by block."""

    _probabilities: Reader
    """Of the tile at hand, at the image's size."""
    _canvas: Any = None

    def steps(self) -> Steps:
        size = self.source.size
        self.working = working = self.task.working_size(size, self.source.pixel_size)
        self._shown = self._thumbnail() if "overlay" in self.drafts else None
        read = self.source.at(working)
        yield then(self._open)
        for tile in self.predictor.tiling.tiles(working):
            scales = zip(spans_of(tile), size, working, strict=True)
            own = window_of((start * old // new, stop * old // new) for (start, stop), old, new in scales)
            if not area(own):
                continue
            wanted = grown(support(own, working, size), self._margin(), working)
            yield self.predictor.scan(read, working, wanted, partial(self._take_tile, wanted))
            for block in blocks(own, (BLOCK, BLOCK)):
                yield then(partial(self._take_block, block, self.source.valid(block)), area(block))
        yield then(self._close)

    def _margin(self) -> int:
        """How far around a pixel, at working scale, its decision looks."""
        return 0

    def _open(self) -> None:
        size = self.source.size
        if "probabilities" in self.drafts:
            file = formats.probability_tiff(self.drafts["probabilities"], size, self.class_names, self.source.profile)
            self._canvas = self.open_files.enter_context(file)
        elif "probabilities" in self.suffixes:
            self._canvas = self._in_memory("probabilities", (*size, self.task.classes), np.float32)

    def _take_tile(self, wanted: Window, values: Array) -> None:
        self._probabilities = resampled(lambda window: values[within(window, wanted)], self.working, self.source.size)

    def _take_block(self, block: Window, valid: Array | None) -> None:
        if self._canvas is not None:
            values = self._probabilities(block)
            self._canvas[block] = values if valid is None else np.where(valid[..., None], values, np.float32(np.nan))
        self._decide(block, valid)

    @abstractmethod
    def _decide(self, block: Window, valid: Array | None) -> None: ...

    def _close(self) -> None:
        self.open_files.close()
        del self._probabilities


class MaskWriter(DenseWriter):
    def _main_files(self) -> dict[str, str]:
        # A PNG is written whole, and few programs open one of this size.
        as_tiff = self.source.profile or self.source.size[0] * self.source.size[1] > MAX_WHOLE_PIXELS
        return {"mask": ".tif" if as_tiff else ".png"}

    def _open(self) -> None:
        super()._open()
        size = self.source.size
        self._mask: Any
        if self.draft and self.suffixes["mask"] == ".tif":
            file = formats.mask_tiff(self.drafts["mask"], size, self.class_names, self.source.profile)
            self._mask = self.open_files.enter_context(file)
        else:
            self._mask = self._in_memory("mask", size, np.uint8)
        if self.draft and "geojson" in self.drafts:
            # GDAL traces a file line by line. In this one all that is not to be traced is 0, and units are pixels.
            self._objects_path = self.draft()
            self._objects = self.open_files.enter_context(formats.mask_tiff(self._objects_path, size, ()))
        if self._shown is not None:
            self._small_mask: Array = np.empty(self._shown.shape[:2], np.uint8)

    def _decide(self, block: Window, valid: Array | None) -> None:
        mask = self.task.decide(self._probabilities(block)).astype(np.uint8)
        if valid is not None:
            mask[~valid] = IGNORE
        self._mask[block] = mask
        if "geojson" in self.drafts:
            self._objects[block] = mask * (mask != IGNORE)
        if self._shown is not None:
            self._sample(block, mask)

    def _sample(self, block: Window, mask: Array) -> None:
        """Copy the pixels of `block` that the overlay shows."""
        shown, taken = [], []
        for span, side, small in zip(block, self.source.size, self._small_mask.shape, strict=True):
            nearest = ((np.arange(small) + 0.5) * side / small).astype(int)
            shown.append(np.flatnonzero((nearest >= span.start) & (nearest < span.stop)))
            taken.append(nearest[shown[-1]] - span.start)
        self._small_mask[np.ix_(*shown)] = mask[np.ix_(*taken)]

    def _close(self) -> None:
        super()._close()
        if self.draft and self.suffixes["mask"] == ".png":
            formats.write_mask_png(self.drafts["mask"], self._mask, self.task.classes)
        if self._shown is not None:
            self._save_overlay(overlays.with_mask(self._shown, self._small_mask))
        if "geojson" in self.drafts:
            import rasterio

            with data.open_raster(self._objects_path) as raster:
                traced = vectors.outlines(rasterio.band(raster, 1), self.class_names[1:], self.source.pixel_size)
                vectors.write_features(self.drafts["geojson"], traced, self.source.georeference)
            self._objects_path.unlink()


class PointsWriter(DenseWriter):
    def _main_files(self) -> dict[str, str]:
        return {"points": ".csv"}

    def _margin(self) -> int:
        # A peak is compared with its neighbours three times over: by height, then by row and by column.
        return 3 * self.task.description.point_radius

    def _open(self) -> None:
        super()._open()
        self._found: list[Array] = []

    def _take_tile(self, wanted: Window, values: Array) -> None:
        super()._take_tile(wanted, values)
        self._peaks = self.task.decode(values, values.shape[:2]).astype(float)
        at_working_scale = self._peaks[:, :2] + (wanted[1].start, wanted[0].start)
        self._peaks[:, :2] = move_points(at_working_scale, self.working, self.source.size)

    def _decide(self, block: Window, valid: Array | None) -> None:
        pixels = np.floor(self._peaks[:, 1::-1] + 0.5).astype(int) - [span.start for span in block]
        kept = ((pixels >= 0) & (pixels < [span.stop - span.start for span in block])).all(axis=1)
        if valid is not None:
            kept[kept] = valid[*pixels[kept].T]
        self._found.append(self._peaks[kept])

    def _close(self) -> None:
        super()._close()
        points = np.concatenate(self._found)
        points = points[np.lexsort((points[:, 0], points[:, 1]))]
        if self.draft:
            formats.write_points(self.drafts["points"], points)
        else:
            self.arrays["points"] = points
        if self._shown is not None:
            self._save_overlay(overlays.with_points(self._shown, points, self.source.size))
        if "geojson" in self.drafts:
            vectors.write_features(self.drafts["geojson"], vectors.point_features(points), self.source.georeference)
