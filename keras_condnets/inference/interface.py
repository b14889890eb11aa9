"""`predict`: from the user's arguments to a job, and from the job to results."""

import hashlib
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from keras_condnets import __version__, data, zoo
from keras_condnets.data.pixels import ValueRange
from keras_condnets.errors import InputError
from keras_condnets.files import PathLike
from keras_condnets.inference.folder import Folder
from keras_condnets.inference.inputs import Inputs, is_single, list_items
from keras_condnets.inference.job import Job
from keras_condnets.inference.networks import Network, assumptions, fingerprint
from keras_condnets.inference.predictor import Predictor
from keras_condnets.inference.reading import Reading
from keras_condnets.inference.results import FailedImagesError
from keras_condnets.inference.sources import small_block_cache


def predict(
    model: zoo.ModelLike | Network,
    inputs: Inputs,
    out: PathLike | None = None,
    *,
    tile: int | None = None,
    pixel_size: float | str | None = None,
    bands: Sequence[int] | None = None,
    value_range: ValueRange | None = None,
    flips: bool = False,
    patches: bool | None = None,
    probabilities: bool = False,
    overlay: bool = False,
    geojson: bool = False,
    overwrite: bool = False,
    verbose: bool = False,
) -> Any:
    """Run a model on images of any size, at its working scale, and answer at each image's own size.

    ```python
    mask = kc.predict(model, "scene.tif").mask
    for result in kc.predict("digits_nsl", "scans/", out="results"):
        print(result.path, result.label, result.probability)
    ```

    Args:
        model: A Keras model, a zoo name, a run folder, a `.keras` file, or a `Network` such as a served model.
        inputs: A file, folder, glob pattern or array, or several. An array is HW, HWC or NHWC.
        out: A folder for the results. Large rasters are then written window by window, and a rerun carries on.
        tile: The side, at working scale, of the part of each tile that is kept. It changes memory, not the answer.
        pixel_size: Metres per pixel, or text such as "30cm", "0.5um" or "40x". It overrides the files'.
        bands: The bands to use, counted from 1. By default those that the model was trained with, or all but alpha.
        value_range: The values for black and white. By default those of training, or each image's own.
        flips: Average over the image and its three mirror images.
        patches: Whether a classifier maps an image patch by patch. By default it does for slides and large rasters.
        probabilities: Keep a dense model's probabilities too.
        overlay: Write a picture of each mask or list of points on its image.
        geojson: Write outlines or points as GeoJSON.
        overwrite: Replace the results of another model or input, and files that `predict` did not write.
        verbose: Show a progress bar.

    Returns:
        A `Prediction` for one file or one HW or HWC array. A list of them for anything else, a TIFF stack included.

    Raises:
        FailedImagesError: At the end, if some images could not be done. The others are written, and in its `results`.
    """
    metres = None if pixel_size is None else data.parse_pixel_size(pixel_size)
    wishes = {"probabilities": probabilities, "overlay": overlay, "geojson": geojson}
    if out is None and (overlay or geojson):
        raise InputError("`overlay` and `geojson` are files. Pass `out` to say where they go.")
    if value_range is not None and not (len(value_range) == 2 and -inf < value_range[0] < value_range[1] < inf):
        raise InputError(f"Expected `value_range` as (black, white) with black below white. Received: {value_range}")
    predictor = Predictor(model, tile, flips)
    if patches and predictor.task.dense:
        raise InputError(f"Only a classifier maps patches, and this model is for {predictor.task.name}.")
    given = value_range and (float(value_range[0]), float(value_range[1]))
    trained = predictor.task.description
    trained.require_raw_images()
    reading = Reading(predictor.channels, metres, tuple(bands or trained.bands or ()), given, trained.value_range)

    folder = None
    if out is not None:
        settings = repr((__version__, fingerprint(predictor.network), reading, flips, patches))
        folder = Folder(Path(out).expanduser(), hashlib.sha256(settings.encode()).hexdigest(), overwrite)
    items = list_items(inputs, folder.holds_result if folder else lambda _: False)

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not verbose, refresh_per_second=2)
    advance = partial(bar.advance, bar.add_task("predicting", total=len(items)))
    job = Job(predictor, reading, [kind for kind, wanted in wishes.items() if wanted], patches, folder, advance)
    with bar, small_block_cache():
        job.run(items)
    notes = assumptions(predictor.network)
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
    results = list(job.results.values())
    if job.failures:
        raise FailedImagesError(results, list(job.failures.values()))
    return results[0] if is_single(inputs) and len(items) == 1 else results
