"""Writers of one image's prediction: a label, a mask, objects or points."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_condnets.data import ImageSource, open_raster
from keras_condnets.data.images.regions import (
    Reader,
    Window,
    area,
    blocks,
    grown,
    hull,
    resampled,
    spans_of,
    support,
    whole,
    window_of,
    within,
)
from keras_condnets.data.images.stored import MAX_WHOLE_PIXELS
from keras_condnets.errors import InputError, import_extra
from keras_condnets.inference import formats, overlays, polygons, vectors
from keras_condnets.inference.diameters import Diameter, rescaled
from keras_condnets.inference.predictor import Predictor, Steps, then, working_image
from keras_condnets.inference.stitching import Stitcher
from keras_condnets.inference.vectors import Outlining, VectorFiles
from keras_condnets.tasks import IGNORE, Instances, watershed
from keras_condnets.tasks.detection import move_points
from keras_condnets.types import Array

MAX_VALUES = 2**31
"""The most values in a result that is kept in memory."""
_SUFFIXES = {
    "probabilities": ".probabilities.tif",
    "overlay": ".overlay.jpg",
    "geojson": ".geojson",
    "geopackage": ".gpkg",
}
BLOCK = 1024
"""The side, in the image's own pixels, of what is decided and written at once."""
SMALL = 2**24
"""Up to this many pixels, the provisional numbers of objects are kept in memory and not in a file."""
SECOND_PASS = 5
"""Writing the objects takes about one part in so many of the time."""


class Writer(ABC):
    """Only `steps` may read the source, since it runs in the reading thread. Each step finishes in the writing one.

    Args:
        extras: Which of "probabilities", "overlay", "geojson" and "geopackage" to make, where they apply.
        draft: Gives a path at which to make a file. Without it, the prediction stays in `arrays`.
        diameter: That of the image's objects, in its own pixels, if it is to decide the working scale.
    """

    offers: tuple[str, ...] = tuple(_SUFFIXES)

    def __init__(
        self,
        predictor: Predictor,
        source: ImageSource,
        extras: Collection[str],
        draft: Callable[[], Path] | None,
        outlining: Outlining | None = None,
        diameter: Diameter = None,
    ) -> None:
        self.outlining, self.diameter = outlining or Outlining(), diameter
        self.predictor, self.task, self.source, self.draft = predictor, predictor.task, source, draft
        self.class_names = self.task.description.class_names
        self.suffixes = self._main_files() | {kind: _SUFFIXES[kind] for kind in extras if kind in self.offers}
        """What the name of each kind of file ends in."""
        self.drafts = {kind: draft() for kind in self.suffixes} if draft else {}
        if "geopackage" in self.drafts:
            import_extra("pyogrio", "gis")  # Now, and not after hours on a slide.
            self.drafts["geopackage"] = Path(f"{self.drafts['geopackage']}.gpkg")  # GDAL insists on it.
        self._vectors = {kind: self.drafts[kind] for kind in vectors.KINDS if kind in self.drafts}
        self.arrays: dict[str, Any] = {}
        self.facts: dict[str, Any] = {}
        self.open_files = ExitStack()

    @abstractmethod
    def steps(self) -> Steps:
        """Finishing all of these steps completes `facts`, and `drafts` or `arrays`."""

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

    def _open_vectors(self, class_names: tuple[str, ...], are_objects: bool) -> VectorFiles:
        return self.open_files.enter_context(VectorFiles(self._vectors, self.source, class_names, are_objects).opened())

    def _save_overlay(self, picture: Image.Image) -> None:
        picture.save(self.drafts["overlay"], "JPEG", quality=90, subsampling=0)


class LabelWriter(Writer):
    """One class, or a few values, for the whole image."""

    offers = ()

    def steps(self) -> Steps:
        step = self.predictor.classify([working_image(self.task, self.source)], self._take)
        yield step._replace(pixels=self.source.size[0] * self.source.size[1])

    def _take(self, rows: Array) -> None:
        self.facts["label"], self.facts["probability"] = self.task.label(rows[0])
        self.facts["probabilities"] = rows[0].tolist()


class DenseWriter(Writer):
    """Runs the model on tiles at working scale, and brings each tile's prediction back to the image block by block."""

    _probabilities: Reader
    """The current tile's probabilities, resampled to the image's size."""
    _canvas: Any = None

    def steps(self) -> Steps:
        size = self.source.size
        if self.diameter:
            self.facts["diameter"], working = rescaled(self.predictor, self.source, self.diameter)
        else:
            working = self.task.working_size(size, self.source.pixel_size)
        self.working = working
        self._shown = self._thumbnail() if "overlay" in self.drafts else None
        read = self.source.at(working)
        yield then(self._open)
        for tile in self.predictor.tiling.tiles(working):
            scales = zip(spans_of(tile), size, working, strict=True)
            # The image's pixels whose centres lie in the tile.
            own = window_of(watershed.covering(span, old, new) for span, old, new in scales)
            wanted = grown(hull([tile, support(own, working, size)]) if area(own) else tile, self._margin(), working)
            yield self.predictor.scan(read, working, wanted, partial(self._take_tile, tile, wanted))
            for block in blocks(own, (BLOCK, BLOCK)):
                yield then(partial(self._take_block, block, self.source.valid(block)), self._progress(block))
        yield then(self._close)

    def _progress(self, block: Window) -> int:
        """How many pixels count as done with this block."""
        return area(block)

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

    def _take_tile(self, tile: Window, wanted: Window, values: Array) -> None:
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


class RegionWriter(DenseWriter):
    """For predictions that cover areas. A first pass numbers their pieces, and a second writes the whole objects."""

    _scratch: Path | None = None
    _files: VectorFiles
    _first_pass = 0

    @property
    def _is_numbered(self) -> bool:
        return bool(self._vectors)

    def steps(self) -> Steps:
        yield from super().steps()
        if self._is_numbered:
            size = self.source.size
            left = area(whole(size)) - self._first_pass
            yield then(self._join_pieces)
            for block in blocks(whole(size), (BLOCK, BLOCK)):  # They do not depend on the tile, so nor do the files.
                left -= (share := area(block) // SECOND_PASS)
                yield then(partial(self._take_pieces, block), share)
            yield then(self._conclude, left)

    def _progress(self, block: Window) -> int:
        self._first_pass += (share := area(block) * (SECOND_PASS - self._is_numbered) // SECOND_PASS)
        return share

    def _open(self) -> None:
        super()._open()
        size = self.source.size
        if self._shown is not None:
            self._small: Array = np.empty(self._shown.shape[:2], np.int32)
        if not self._is_numbered:
            return
        self._stitcher = Stitcher(size)
        self._pieces: Any
        if self.draft and area(whole(size)) > SMALL:
            self._scratch = self.draft()
            self._pieces = self.open_files.enter_context(formats.numbers_tiff(self._scratch, size, 2**31))
        else:
            self._pieces = self._in_memory("instances", size, np.int32)

    def _join_pieces(self) -> None:
        self._final, self._measures = self._stitcher.finish(self.outlining.min_area or 0)
        self._tracer = polygons.Outliner(self._measures.areas)
        if self._scratch:
            self._pieces = self.open_files.enter_context(open_raster(self._scratch))
        self._open_results()

    @abstractmethod
    def _open_results(self) -> None:
        """Open the files of the second pass, `_files` among them."""

    def _take_pieces(self, block: Window) -> None:
        pieces = self._pieces.read(1, window=spans_of(block)) if self._scratch else self._pieces[block]
        self._take_numbers(block, self._final[pieces])

    def _take_numbers(self, block: Window, numbers: Array) -> None:
        if self._vectors:
            self._files.add_polygons(*self._tracer.add(block, numbers), self._measures, self.outlining)

    def _conclude(self) -> None:
        self.open_files.close()
        del self._pieces, self._stitcher
        if self._scratch:
            self._scratch.unlink()

    def _sample(self, block: Window, values: Array) -> None:
        """Copy the pixels of `block` that the overlay shows."""
        if self._shown is None:
            return
        shown, taken = [], []
        for span, side, small in zip(block, self.source.size, self._small.shape, strict=True):
            nearest = watershed.nearest(side, small)
            shown.append(np.flatnonzero((nearest >= span.start) & (nearest < span.stop)))
            taken.append(nearest[shown[-1]] - span.start)
        self._small[np.ix_(*shown)] = values[np.ix_(*taken)]


class MaskWriter(RegionWriter):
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

    def _decide(self, block: Window, valid: Array | None) -> None:
        mask = self.task.decide(probabilities := self._probabilities(block)).astype(np.uint8)
        if valid is not None:
            mask[~valid] = IGNORE
        self._mask[block] = mask
        self._sample(block, mask)
        if self._vectors:
            self._pieces[block] = self._stitcher.add_regions(block, mask * (mask != IGNORE), probabilities[..., 1:])

    def _close(self) -> None:
        super()._close()
        if self.draft and self.suffixes["mask"] == ".png":
            formats.write_mask_png(self.drafts["mask"], self._mask, self.task.classes)
        if self._shown is not None:
            self._save_overlay(overlays.with_mask(self._shown, self._small))

    def _open_results(self) -> None:
        self._files = self._open_vectors(self.class_names[1:], are_objects=False)


class InstancesWriter(RegionWriter):
    task: Instances
    _is_numbered = True

    def _main_files(self) -> dict[str, str]:
        return {"instances": ".instances.tif", "geojson": ".geojson"}

    def _margin(self) -> int:
        return watershed.REACH + 1

    def _open(self) -> None:
        super()._open()
        size, wanted = self.source.size, self.outlining
        self.outlining = replace(
            wanted,
            simplify=max(1, size[0] / self.working[0]) if wanted.simplify is None else wanted.simplify,
            min_area=self.task.least_area(size, self.working) if wanted.min_area is None else wanted.min_area,
        )

    def _take_tile(self, tile: Window, wanted: Window, values: Array) -> None:
        super()._take_tile(tile, wanted, values)
        self._wanted, self._flooded = wanted, self._stitcher.fresh(self.task.flood(values))
        # Both tiles at a seam number the first line of the later one.
        rows, columns = within(tile, wanted)
        for axis, lines in enumerate((self._flooded[:, columns], self._flooded[rows].T)):
            for place in set(spans_of(tile)[axis]) - {0, self.working[axis]}:
                self._stitcher.link((axis, place, tile[1 - axis].start), lines[place - wanted[axis].start])

    def _decide(self, block: Window, valid: Array | None) -> None:
        axes = zip(self.working, self.source.size, block, self._wanted, strict=True)
        rows, columns = (watershed.nearest(working, side, span) - seen.start for working, side, span, seen in axes)
        probabilities = self._probabilities(block)
        inside = self.task.is_foreground(probabilities) & (valid is None or valid)
        self._pieces[block] = numbers = self._flooded.take(rows, axis=0).take(columns, axis=1) * inside
        chosen = probabilities.reshape(-1, self.task.classes).take(np.flatnonzero(numbers), axis=0)
        self._stitcher.measure(block, numbers, self.task.votes(chosen), 1 - chosen[:, 0])

    def _open_results(self) -> None:
        self.facts["count"] = count = len(self._measures.areas)
        self._numbers = self._pieces  # In memory, the final numbers take the place of the provisional ones.
        if self.draft:
            file = formats.numbers_tiff(self.drafts["instances"], self.source.size, count, self.source.profile)
            self._numbers = self.open_files.enter_context(file)
            self._files = self._open_vectors(self.task.kinds, are_objects=True)

    def _take_numbers(self, block: Window, numbers: Array) -> None:
        super()._take_numbers(block, numbers)
        self._numbers[block] = numbers
        self._sample(block, numbers)

    def _conclude(self) -> None:
        super()._conclude()
        if self._shown is not None:
            self._save_overlay(overlays.with_objects(self._shown, self._small))


class PointsWriter(DenseWriter):
    def _main_files(self) -> dict[str, str]:
        return {"points": ".csv"}

    def _margin(self) -> int:
        # A peak is compared with its neighbours three times over: by height, then by row and by column.
        return 3 * self.task.description.point_radius

    def _open(self) -> None:
        super()._open()
        self._found: list[Array] = []

    def _take_tile(self, tile: Window, wanted: Window, values: Array) -> None:
        super()._take_tile(tile, wanted, values)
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
        if self._vectors:
            with self.open_files:
                self._open_vectors(self.class_names, are_objects=True).add_points(points)
