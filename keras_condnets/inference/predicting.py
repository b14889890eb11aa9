"""`predict` and what it returns. A file that cannot be read does not stop the other images."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import compress, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from keras_condnets import data, zoo
from keras_condnets.data import ImageSource, ReadOptions
from keras_condnets.data.dataset import digest
from keras_condnets.data.images.nifti import is_nifti
from keras_condnets.data.images.raster import small_block_cache
from keras_condnets.data.images.stored import ArrayImage
from keras_condnets.data.images.volume import Slice
from keras_condnets.errors import InputError, as_path, naming, require_type
from keras_condnets.inference import formats, team
from keras_condnets.inference.diameters import Diameter, as_diameter
from keras_condnets.inference.inputs import NOVELTY, TABLE, Inputs, Item, is_single, list_items
from keras_condnets.inference.ledger import Entry, Folder, job_settings
from keras_condnets.inference.network import Network, assumptions, fingerprint, has_stale_summary
from keras_condnets.inference.novelty import LARGE, NoveltyTally, as_cells, read_tiles, write_tiles
from keras_condnets.inference.patch_maps import PatchMapWriter, needs_map
from keras_condnets.inference.predictor import InferenceStep, Predictor, Steps, run_overlapped, then
from keras_condnets.inference.vectors import Outlining
from keras_condnets.inference.volumes import volume_writer
from keras_condnets.inference.writers import (
    InstancesWriter,
    LabelWriter,
    MaskWriter,
    PointsWriter,
    Writer,
)
from keras_condnets.layers.sensor import ValueRange
from keras_condnets.storage import sha256
from keras_condnets.types import Array, PathLike
from keras_condnets.workers import configured_workers

WRITERS: dict[str, type[Writer]] = {
    "label": LabelWriter,
    "mask": MaskWriter,
    "points": PointsWriter,
    "instances": InstancesWriter,
    "values": LabelWriter,
}
"""By `Task.output`."""
SAMPLING = 7
"""The stride at which a map is checked for being probabilities. Checking every pixel would slow a small model."""
SIDECARS = (".aux.xml", ".msk")
WORLD_FILES = (".tfw", ".tifw", ".wld")


@dataclass(frozen=True, eq=False)
class Prediction:
    """The prediction for one image. Where it was written to files, arrays are read from them when asked for.

    Attributes:
        name: What its files are called in the output folder, without their suffixes.
        path: The image's file, or None for an array.
        page: Which page of a TIFF stack it is, counted from 0.
        class_names: The classes, in the order of `probabilities` and of the values in `mask`.
        files: Its files, by kind: "mask", "instances", "points", "probabilities", "patches", "overlay", "geojson",
            "geopackage", "novelty".
        kept: Whether an earlier run had already made this very result.
        label: A classifier's class for the image, or other values as text. None for a map of patches.
        probability: That class's probability.
        count: How many instances it has.
        diameter: That of its objects in pixels, as it was given or estimated.
        patch_size: For a map of patches, the height and width of one, in the image's pixels.
        modality: For a volume, whether it was read as "ct" or as "mri". Its arrays have the axes of its file.
        novelty: How unlike the training data it is, where 1 is the edge of that. None if the model does not know its
            training data (see `fit_novelty`), or the image is all nodata.
        unfamiliar: Whether the novelty is above 2, so that this seems to be another kind of image altogether.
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
    modality: str | None = None
    count: int | None = None
    diameter: float | None = None
    novelty: float | None = None
    unfamiliar: bool | None = None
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
    def values(self) -> Array:
        """`probabilities`, under the name that suits a regression."""
        return self.probabilities

    @property
    def instances(self) -> Array:
        """`(height, width)` int32 at the image's size: 0 outside the objects, and each one's number inside it."""
        return self._array("instances", formats.read_numbers, "Only a model for instances gives them.")

    @property
    def points(self) -> Array:
        """`(n, 3)` rows of x, y and score. The centre of the image's top left pixel is (0, 0)."""
        return self._array("points", formats.read_points, "Only a detection model gives them.")

    @property
    def novelty_tiles(self) -> Array | None:
        """For a large image or a map of patches, `(n, 5)` rows of x, y, width, height and novelty."""
        return read_tiles(self.files[NOVELTY]) if NOVELTY in self.files else self._arrays.get(NOVELTY)

    def _array(self, kind: str, read: Callable[[Path], Array], advice: str) -> Array:
        if kind in self._arrays:
            return np.asarray(self._arrays[kind])
        if kind not in self.files:
            raise AttributeError(f"This result has no {kind}. {advice}")
        if is_nifti(self.files[kind]):
            values = data.read_volume(self.files[kind]).stored.copy()
            return values[..., 0] if kind == "mask" else values
        return read(self.files[kind])


class FailedImagesError(InputError):
    """Some images could not be done. `results` holds the others, and `failures` a message for each of these."""

    def __init__(self, results: list[Prediction], failures: list[str]) -> None:
        total = len(results) + len(failures)
        heading = [f"{len(failures):,} of {total:,} images failed:"] if total > 1 else []
        super().__init__("\n  ".join([*heading, *failures]))
        self.results, self.failures = results, failures


@dataclass
class PredictionJob:
    """See `predict` for the fields. `run` fills `results` and `failures`, in the order of the images."""

    predictor: Predictor
    reading: ReadOptions
    extras: list[str]
    patches: bool | None
    folder: Folder | None
    advance: Callable[[float], None]
    """Called with the fraction of an image that has just been completed."""
    outlining: Outlining = field(default_factory=Outlining)
    diameter: Diameter = None
    others: Sequence[Network] = ()
    """The same model on other machines."""
    results: dict[Item, Prediction] = field(default_factory=dict, init=False)
    failures: dict[Item, str] = field(default_factory=dict, init=False)
    leftovers: list[Path] = field(default_factory=list, init=False)
    _unfinished: ExitStack = field(default_factory=ExitStack, init=False)
    _keys: dict[Item, str] = field(default_factory=dict, init=False)
    _summary: str | None = field(default=None, init=False)

    def run(self, items: Sequence[Item]) -> None:
        self._summary = self.predictor.summary_digest
        if (folder := self.folder) is None:
            self._run(items)
            return
        self._keys = {item: folder.key(item.path) if item.path else item.name for item in items}
        claims = {item.name: [key] for item, key in self._keys.items()}
        tables = {} if self.predictor.task.dense else {TABLE: list(self._keys.values())}
        with folder.claimed(claims | tables):
            folder.check_free(f"{name}.csv" for name in [*tables, *([NOVELTY] if self._summary else [])])
            self._run(items)
            if tables:
                self._tabulate(folder)
            self._tabulate_novelty(folder)
            self.leftovers = folder.leftovers({*claims, *tables, NOVELTY})

    def _run(self, items: Sequence[Item]) -> None:
        content = lru_cache(maxsize=1)(_content)  # The pages of a stack follow each other.

        def steps() -> Steps:
            for item in items:
                yield from self._guarded(item, content)

        with self._unfinished:
            run_overlapped([self.predictor.network, *self.others], steps())

    def _tabulate(self, folder: Folder) -> None:
        if labels := {item: result for item, result in self.results.items() if result.label is not None}:
            cells = {item: self.predictor.task.columns(result.probabilities) for item, result in labels.items()}
            header = ("path", *(name for name, _ in next(iter(cells.values()))))
            rows = ((item, *(text for _, text in row)) for item, row in cells.items())
            formats.write_table(draft := folder.draft(), header, rows)
            entry = Entry(TABLE, folder.settings, [self._keys[item] for item in labels])
            folder.commit(entry, {"table": (f"{TABLE}.csv", draft)})
        elif (earlier := folder.entries.get(TABLE)) and set(earlier.inputs) <= set(map(self._keys.get, self.results)):
            folder.commit(Entry(TABLE, "", []), {})  # Every image that it labels now has a map instead.

    def _tabulate_novelty(self, folder: Folder) -> None:
        """A row for every image that has results in the folder, also from earlier jobs."""
        own = {item.name: (item, result.novelty) for item, result in self.results.items()}
        found = {
            name: (entry.facts["path"], entry.facts[NOVELTY])
            for name, entry in folder.entries.items()
            if name not in own and NOVELTY in entry.facts and folder.present(entry)
        }
        rows = [(path, *as_cells(novelty)) for path, novelty in (found | own).values() if novelty is not None]
        if self._summary or (NOVELTY in folder.entries and folder.is_untouched(f"{NOVELTY}.csv")):
            drafts = {"table": (f"{NOVELTY}.csv", folder.draft())} if rows or self._summary else {}
            for _, draft in drafts.values():
                formats.write_table(draft, ("path", "novelty", "unfamiliar"), rows)
            folder.commit(Entry(NOVELTY, folder.settings if drafts else "", []), drafts)

    def _guarded(self, item: Item, content: Callable[[Path], str]) -> Steps:
        """The steps of one image. The first `InputError` in reading or finishing them ends it."""

        def fail(message: str) -> None:
            self.failures.setdefault(item, message)
            self._unfinished.close()

        def finish(step: InferenceStep, outputs: list[Array]) -> None:
            is_finite = all(np.isfinite(output.sum()) for output in outputs)
            for output in outputs if is_finite else ():  # The model's fault, so it ends the job.
                sample = output[::SAMPLING, ::SAMPLING] if output.ndim == 3 else output
                self.predictor.task.check(sample.round(6))  # 1 - p can fall a rounding error below 0.
            try:
                if item not in self.failures:
                    if not is_finite:
                        raise InputError("The model's output for it is not finite. Its weights may have diverged.")
                    step.finish(outputs)
            except InputError as error:
                fail(f"{item}: {error}")

        try:
            with closing(self._steps(item, content)) as steps:
                for step in takewhile(lambda _: item not in self.failures, steps):
                    yield step._replace(finish=partial(finish, step))
        except InputError as error:
            yield then(partial(fail, str(error)))

    def _steps(self, item: Item, content: Callable[[Path], str]) -> Steps:
        folder, entry = self.folder, None
        if folder:
            with naming(str(item)):
                stamp = _array_content(item.array, self.reading) if item.array else " ".join(map(content, item.files))
            stamp += f" {item.page} {self._summary}" if self._summary else f" {item.page}"
            entry = Entry(item.name, folder.settings, [self._keys[item]], stamp, self.extras)
            if earlier := folder.current(entry):
                yield then(partial(self._keep, item, earlier))
                return
        with item.open(self.reading) as source:
            self.predictor.notice(source)
            draft = folder.draft if folder else None
            writer = self._kind(source)(self.predictor, source, self.extras, draft, self.outlining, self.diameter)
            if folder:
                folder.check_free(item.name + suffix for suffix in writer.suffixes.values())
            yield then(partial(self._unfinished.enter_context, writer.open_files))
            tiled = max(source.size) > LARGE and not isinstance(source.stored, Slice)
            tally, pixels = NoveltyTally(tiled) if self._summary else None, source.size[0] * source.size[1]
            for step in writer.steps():
                yield step._replace(finish=partial(self._counted, step, pixels), tally=tally)
        yield then(partial(self._conclude, item, writer, entry, tally))

    def _kind(self, source: ImageSource) -> type[Writer]:
        task = self.predictor.task
        if isinstance(source.stored, Slice):
            return volume_writer(task)
        if not task.dense and (needs_map(task.description, source) if self.patches is None else self.patches):
            return PatchMapWriter
        return WRITERS[task.output]

    def _counted(self, step: InferenceStep, pixels: int, outputs: list[Array]) -> None:
        step.finish(outputs)
        if step.pixels:
            self.advance(step.pixels / pixels)

    def _keep(self, item: Item, entry: Entry) -> None:
        self._record(item, entry, {}, kept=True)
        self.advance(1)

    def _conclude(self, item: Item, writer: Writer, entry: Entry | None, tally: NoveltyTally | None) -> None:
        self._unfinished.close()
        if tally and (score := tally.score):
            writer.facts |= {NOVELTY: score.novelty, "unfamiliar": score.unfamiliar, "path": str(item)}
            if (tiles := tally.tiles(writer.source.size)) is not None:
                self._add_tiles(writer, tiles)
        entry = replace(entry or Entry(item.name, "", []), facts=writer.facts)
        if self.folder:
            drafts = {kind: (item.name + writer.suffixes[kind], draft) for kind, draft in writer.drafts.items()}
            entry = self.folder.commit(entry, drafts)
        self._record(item, entry, writer.arrays)

    def _add_tiles(self, writer: Writer, tiles: Array) -> None:
        if self.folder:
            writer.suffixes[NOVELTY], writer.drafts[NOVELTY] = f".{NOVELTY}.csv", self.folder.draft()
            write_tiles(writer.drafts[NOVELTY], tiles, writer.source.georeference)
        else:
            writer.arrays[NOVELTY] = tiles

    def _record(self, item: Item, entry: Entry, arrays: dict[str, Array], kept: bool = False) -> None:
        facts = dict(entry.facts)
        facts.pop("path", None)
        if "probabilities" in facts:
            arrays = {"probabilities": np.array(facts.pop("probabilities"), np.float32)}
        if "patch_size" in facts:
            facts["patch_size"] = tuple(facts["patch_size"])
        files = {kind: self.folder.root / name for kind, (name, _) in entry.files.items()} if self.folder else {}
        names = self.predictor.task.description.class_names
        self.results[item] = Prediction(item.name, item.path, item.page, names, files, kept, _arrays=arrays, **facts)


def _content(path: Path) -> str:
    """Digests of a file and, for a TIFF, of the files beside it from which GDAL reads its georeference and nodata."""
    beside = []
    if path.suffix.lower() in (".tif", ".tiff"):
        beside = [*(Path(f"{path}{suffix}") for suffix in SIDECARS), *map(path.with_suffix, WORLD_FILES)]
    return " ".join(map(sha256, [path, *filter(Path.is_file, beside)]))


def _array_content(image: ArrayImage, reading: ReadOptions) -> str:
    """A digest of an array, with its value range, which may depend on the other images of its batch."""
    code = digest(np.ma.getdata(image.array), np.asarray(np.ma.getmask(image.array)))
    return f"{code:x} {image.dtype} {ImageSource(image, reading).value_range}"


def predict(
    model: zoo.ModelLike | Network,
    inputs: Inputs,
    out: PathLike | None = None,
    *,
    tile: int | None = None,
    pixel_size: float | str | None = None,
    bands: Sequence[int] | None = None,
    value_range: ValueRange | None = None,
    modality: str | None = None,
    flips: bool = False,
    patches: bool | None = None,
    probabilities: bool = False,
    overlay: bool = False,
    geojson: bool = False,
    geopackage: bool = False,
    simplify: float | None = None,
    min_area: float | None = None,
    square: bool = False,
    diameter: float | str | None = None,
    distributed: bool = False,
    overwrite: bool = False,
    verbose: bool = False,
) -> Any:
    """Run a model on images of any size, at its working scale, and predict at each image's own size.

    ```python
    mask = kc.predict(model, "scene.tif").mask
    for result in kc.predict("digits_nsl", "scans/", out="results"):
        print(result.path, result.label, result.probability)
    ```

    Args:
        model: A Keras model, a zoo name, a run folder, a `.keras` file, or a `Network` such as a served model.
        inputs: A file, folder, glob pattern or array, or several. An array is HW, HWC or NHWC.
        out: A folder for the results. Large rasters are then written window by window, and a rerun carries on.
        tile: The side, at working scale, of the part of each tile that is kept. It changes memory, not the prediction.
        pixel_size: Metres per pixel, or text such as "30cm", "0.5um" or "40x". It overrides the files'.
        bands: The bands to use, counted from 1. By default those that the model was trained with, or all but alpha.
        value_range: The values for black and white. By default the model's, for images that fit them.
        modality: Of volumes: "ct" keeps its absolute scale, and "mri" is scaled by volume. By default the model's.
        flips: Average over the image and its three mirror images.
        patches: Whether a classifier maps an image patch by patch. By default it does for slides and large rasters.
        probabilities: Keep a dense model's probabilities too.
        overlay: Write a picture of each mask or list of points on its image.
        geojson: Write outlines or points as GeoJSON. For instances that is always done.
        geopackage: Write them as a GeoPackage, in the raster's own CRS.
        simplify: How many pixels an outline may stray from the pixels' edges. By default 1 for instances, else 0.
        min_area: The fewest pixels of an instance, or of a region that gets an outline.
        square: Give outlines right angles wherever that fits, as for buildings.
        diameter: That of the objects in pixels, or "auto". Each image is resized until they have the model's.
        distributed: Divide the work among the processes in `TF_CONFIG`, which all make this call. The chief reads and
            writes the files, and returns the results. The others return an empty list.
        overwrite: Replace the results of another model or input, and files that `predict` did not write.
        verbose: Show a progress bar.

    Returns:
        A `Prediction` for one file or one HW or HWC array. A list of them for anything else, a TIFF stack included.

    Raises:
        FailedImagesError: At the end, if some images could not be done. The others are written, and in its `results`.
    """
    metres = None if pixel_size is None else data.parse_pixel_size(pixel_size)
    outlining = Outlining(simplify, min_area, square)
    wanted = {"probabilities": probabilities, "overlay": overlay, "geojson": geojson, "geopackage": geopackage}
    for name, flag in (
        wanted | {"flips": flips, "patches": patches, "distributed": distributed, "overwrite": overwrite}
    ).items():
        require_type(name, flag, int | np.bool_ | None, "True or False")
    if out is None and (overlay or geojson or geopackage):
        raise InputError("`overlay`, `geojson` and `geopackage` are files. Pass `out` to say where they go.")
    wanted["geojson"] = geojson or (outlining != Outlining() and not geopackage)
    extras = list(compress(wanted, wanted.values()))
    predictor = Predictor(model, tile, flips)
    scale = as_diameter(diameter, predictor.task)
    if patches and predictor.task.dense:
        raise InputError(f"Only a classifier maps patches, and this model is for {predictor.task.name}.")
    description = predictor.task.description
    description.require_raw_images()
    reading = ReadOptions.for_model(
        description, predictor.channels, bands=bands, value_range=value_range, pixel_size=metres, modality=modality
    )

    workers = configured_workers() if distributed else None
    if workers and workers.own:
        count = team.serve(predictor.network, workers)
        if verbose:
            print(f"Worker {workers.own} ran the model on {count:,} image(s) or tile(s).", file=sys.stderr)
        return []

    folder = None
    if out is not None:
        shaping = f" {outlining} {scale}" if scale or outlining != Outlining() else ""
        settings = job_settings(fingerprint(predictor.network) + shaping, reading, flips, patches)
        folder = Folder(as_path("out", out), settings, overwrite)
    listed = list_items(inputs, folder.holds_result if folder else lambda _: False, description)
    items = list(dict.fromkeys(listed))

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not verbose, refresh_per_second=2)
    advance = partial(bar.advance, bar.add_task("predicting", total=len(items)))
    with team.joined(predictor.network, workers) as others, bar, small_block_cache():
        job = PredictionJob(predictor, reading, extras, patches, folder, advance, outlining, scale, others)
        job.run(items)
    notes = [*assumptions(predictor.network), *sorted(predictor.warnings), *(w.absence for w in others if w.absence)]
    if verbose and has_stale_summary(predictor.network):
        notes.append("The model has changed since it was trained, so it gives no novelty. kc.fit_novelty renews that.")
    if job.leftovers:
        notes.append(
            f"{out} also holds {len(job.leftovers):,} file(s) that an earlier job made with another model, other "
            f"options or other names, such as {job.leftovers[0]}."
        )
    for note in notes:
        if verbose:
            print(note, file=sys.stderr)
        else:
            warnings.warn(note, stacklevel=2)
    results = [job.results[item] for item in listed if item in job.results]
    if job.failures:
        raise FailedImagesError(results, list(job.failures.values()))
    return results[0] if is_single(inputs) and len(items) == 1 else results
