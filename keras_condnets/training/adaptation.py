"""A model and unlabelled images go in, a run folder comes out. docs/adapt.md describes the method."""

import hashlib
import time
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from rich.progress import Progress

from keras_condnets import data, models, zoo
from keras_condnets.data import ReadOptions
from keras_condnets.data.leakage import tagged
from keras_condnets.errors import InputError, as_path, require_count, require_type
from keras_condnets.inference import Predictor
from keras_condnets.inference.inputs import Inputs, list_items
from keras_condnets.inference.network import KerasNetwork, assumptions, fingerprint
from keras_condnets.inference.novelty import NoveltyScore
from keras_condnets.inference.summarizing import fit_novelty_to_tiles
from keras_condnets.layers.sensor import ValueRange
from keras_condnets.models.adapt import has_lone_sigmoid
from keras_condnets.models.description import add_seen_images
from keras_condnets.storage import OutputFolder, writing
from keras_condnets.training.adapt_record import Parent, write_adapted
from keras_condnets.training.adapt_sample import Sample, draw_sample
from keras_condnets.training.adapt_teachers import TEACHERS, in_batches
from keras_condnets.training.loop import Checkpoint, Monitor
from keras_condnets.training.run import CHECKPOINT, Run, run_files, unfinished
from keras_condnets.training.self_training import Allowance, self_train
from keras_condnets.types import Array, PathLike
from keras_condnets.zoo.cards import CARD

MANY = 1 / 3
"""The share of unfamiliar images from which the user is told."""


def adapt_to(
    model: zoo.ModelLike,
    inputs: Inputs,
    out: PathLike,
    *,
    pixel_size: float | str | None = None,
    bands: Sequence[int] | None = None,
    value_range: ValueRange | None = None,
    steps: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    verbose: bool = True,
) -> Run:
    """Adapt a model to images from a new source, without labels and without its training data.

    ```python
    run = kc.adapt_to("digits_robust", "new_camera/", out="runs/new")
    print(run.card["adaptation"]["verdict"])
    ```

    If checks on images that it did not learn from show no gain, or signs of collapse, the run holds the original
    weights, and `card["adaptation"]["adapted"]` is false. The same call resumes a run that was interrupted.

    Args:
        model: A classifier, segmenter or detector: a zoo name, a run folder, a `.keras` file, or a Keras model, which
            is left as it is. Layers that are frozen stay so.
        inputs: As for `predict`. Of many or large images, a random sample is used.
        pixel_size: As for `predict`, like `bands` and `value_range`.
        steps: By default, as many as two cores take in a few minutes, counted from the model's operations.
        seed: Decides the sample and its augmentation.
        overwrite: Replace the run in `out` once the new one is finished.
    """
    began, out = time.monotonic(), as_path("out", out).absolute()
    require_count("steps", 1 if steps is None else steps, 10**6)
    require_count("seed", seed, 2**32 - 1, least=0)
    require_type("overwrite", overwrite, bool | np.bool_, "True or False")
    metres = None if pixel_size is None else data.parse_pixel_size(pixel_size)
    parent, original = Parent.of(model), zoo.as_model(model)
    if parent.folder and parent.folder.resolve() == out.resolve():
        raise InputError(f"{out} holds the model to adapt. Choose another folder, so that the original is kept.")
    predictor, monitor = Predictor(original), Monitor(verbose=verbose)
    allowance, known = _allowance(original), predictor.task.description
    reading = ReadOptions.for_model(known, predictor.channels, bands=bands, value_range=value_range, pixel_size=metres)
    partial = out.with_name(f"{out.name}.partial")
    OutputFolder(out, "run", {}, run_files).check(overwrite=True)  # Before the images are read.

    items = list_items(inputs, lambda path: path.absolute().parent in (out, partial), known)
    with Progress(console=monitor.console, transient=True, disable=not verbose) as bar:
        reading_task = bar.add_task("reading", total=allowance.sample_size)
        sample = draw_sample(
            items,
            predictor,
            reading,
            side=allowance.tile,
            least_side=allowance.side,
            count=allowance.sample_size,
            seed=seed,
            advance=lambda tiles: bar.advance(reading_task, tiles),
        )
    predictor.task.check(predictor.network(sample.images[:1].astype(np.float32))[0].round(6))
    identity: dict[str, Any] = {
        "the model to adapt": fingerprint(predictor.network),
        "its frozen layers": [i for i, weight in enumerate(original.weights) if not weight.trainable],
        "the images": hashlib.sha256(sample.images.data).hexdigest(),
        "steps": steps and int(steps),
        "seed": int(seed),
    }
    final = OutputFolder(out, "run", identity, run_files)
    final.check(overwrite)
    if (out / CARD).exists() and not overwrite:
        return Run(out, zoo.card(out))

    flags = _unfamiliar(predictor, sample.images[: allowance.teacher.checked // 2])
    unfamiliar = None if flags is None else float(flags.mean())
    notes = [*assumptions(predictor.network), *sorted(predictor.warnings), *_notes(sample, unfamiliar)]
    for note in notes:
        monitor.console.print(note) if verbose else warnings.warn(note, stacklevel=2)
    with unfinished(final, partial, overwrite) as folder:
        state = Checkpoint.read(folder / CHECKPOINT)
        adapted = models.adapt(original, num_classes=2 if has_lone_sigmoid(original) else None)
        began -= state.seconds
        outcome = self_train(
            adapted,
            sample,
            allowance,
            steps=steps,
            seed=int(seed),
            state=state,
            monitor=monitor,
            save=lambda checkpoint: checkpoint.write(folder / CHECKPOINT),
        )
        if outcome.adapted:
            add_seen_images(adapted, tagged(sample.digests, "adapted"))
            if flags is not None:  # A few images of another kind are not to become familiar.
                fit_novelty_to_tiles(
                    adapted, sample.images[: len(flags)][~flags | (flags.mean() > 0.5)].astype(np.float32), int(seed)
                )
        with writing(folder):
            card = write_adapted(
                folder,
                out.name,
                adapted,
                parent,
                {
                    "parent": parent.name,
                    "parent_sha256": parent.sha256,
                    "adapted": outcome.adapted,
                    "verdict": outcome.verdict,
                    "steps": outcome.steps,
                    "checks": outcome.checks,
                    "images": sample.sources,
                    "unfamiliar": unfamiliar,
                    "notes": notes,
                },
                seed=int(seed),
                seconds=time.monotonic() - began,
                history=state.history,
            )
    return Run(out, card)


def _allowance(model: keras.Model) -> Allowance:
    known = models.describe(model)
    known.require_raw_images()
    if known.task not in TEACHERS:
        raise InputError(
            f"This model is for {known.task}, and only those for {', '.join(TEACHERS)} adapt without labels. "
            "Label some of the new images, and fine-tune it with `keras-condnets train --from`."
        )
    if known.task == "classification" and not known.input_size:
        raise InputError("To adapt, the model needs an image size: kc.models.redescribe(model, input_size=...).")
    if not model.trainable_weights:
        raise InputError("Every layer of this model is frozen. Call `kc.models.unfreeze(model)` first.")
    return Allowance.of(model, TEACHERS[known.task])


def _unfamiliar(predictor: Predictor, images: Array) -> Array | None:
    """Which of them are, if the model knows its training data."""
    if not (predictor.summary_digest and isinstance(network := predictor.network, KerasNetwork)):
        return None
    levels = in_batches(lambda batch: network.with_novelty(batch)[1], images)
    return np.array([NoveltyScore.at(float(level.mean())).unfamiliar for level in levels])


def _notes(sample: Sample, unfamiliar: float | None) -> list[str]:
    notes = []
    if sample.failures:
        notes.append(f"Left out {len(sample.failures):,} image(s) that could not be read, such as {sample.failures[0]}")
    if unfamiliar and unfamiliar >= MANY:
        notes.append(
            f"{unfamiliar:.0%} of these images are unfamiliar to the model: they look like another kind of image, and "
            "not only another camera. Adapting cannot teach it a new subject. Check the inputs and the model."
        )
    return notes
