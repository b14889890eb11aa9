"""A recipe goes in, a run folder comes out."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_condnets import models, zoo
from keras_condnets.data import Dataset
from keras_condnets.errors import InputError, as_path, require_type
from keras_condnets.runtime import has_bfloat16, stalls_on_one_image
from keras_condnets.storage import IDENTITY, Identity, OutputFolder, locked, read_record, writing
from keras_condnets.tasks import TASKS
from keras_condnets.training.build import build_model
from keras_condnets.training.defaults import BACKBONE
from keras_condnets.training.distribute import join_cluster
from keras_condnets.training.exposure import domains_seen_before
from keras_condnets.training.loop import LOGS, Checkpoint, Diverged, Monitor, draw_curves, fit
from keras_condnets.training.plan import Plan, make_plan
from keras_condnets.training.recipe import Recipe
from keras_condnets.training.record import write_record
from keras_condnets.training.sources import Arguments, RecipeOrData
from keras_condnets.types import PathLike
from keras_condnets.zoo.cards import CARD, MODEL, RECIPE, Card

CHECKPOINT, CURVES = "checkpoint.npz", "curves.png"
FIRST_IDENTITY = "identity.txt"
"""Where release 0.1.0 kept a run's identity, as one digest."""


@dataclass
class Run:
    """A finished run. It can be given wherever a path or a model is wanted."""

    path: Path
    card: Card

    @cached_property
    def model(self) -> keras.Model:
        return zoo.load(self.path)

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    recipe: RecipeOrData,
    out: PathLike,
    *,
    changes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    mirrored: bool = False,
    verbose: bool = True,
    dataset: Dataset | None = None,
) -> Run:
    """Train a model and write `recipe.toml`, `model.keras`, `card.json`, curves and logs into `out`.

    ```python
    run = kc.train("patches.csv", "runs/a", changes={"data.metadata": "site", "data.hold_out": "site-D"})
    run = kc.train((images, labels), "runs/b", changes={"model.from": model})
    ```

    The work goes on in `<out>.partial`, which becomes `out` at the end. The same call carries on from the last epoch
    if it was interrupted, and returns at once if it was finished.

    Args:
        recipe: A recipe, as a TOML file, a dict or a `Recipe`; or just data, for the default recipe. Data is a
            path or anything else that `data.as_dataset` takes.
        changes: Values that replace the recipe's, by dotted key. `data.source` may be data in memory, and `model.from`
            a Keras model, which is left as it is.
        overwrite: Replace the run in `out` once the new one is finished. Files that you added to it are kept.
        mirrored: Use every GPU of this machine. With `TF_CONFIG` set, every machine in it is used.
        dataset: What `read_data` gave for this recipe, to save checking the files again.
    """
    given = Arguments(recipe, changes, overwrite)
    require_type("dataset", dataset, Dataset | None, "a `kc.data.Dataset`")
    with given.active():
        wanted = Recipe.of(given.recipe, given.changes)
        return _train(wanted, as_path("out", out).absolute(), overwrite, mirrored, verbose, dataset)


def _train(recipe: Recipe, out: Path, overwrite: bool, mirrored: bool, verbose: bool, dataset: Dataset | None) -> Run:
    cluster, partial = join_cluster(mirrored), out.with_name(f"{out.name}.partial")
    plan = _plan_as_before(recipe, dataset, [partial] if overwrite else [partial, out])
    if not cluster.agree(str(plan.recipe.model.start).endswith(BACKBONE)):
        raise InputError(
            "Only some workers have the pretrained weights. Give them to all, or name a start with --from."
        )
    model = build_model(plan)
    final = _run_folder(out, plan, model)
    final.check(overwrite)
    if (out / CARD).exists() and not overwrite:
        return Run(out, zoo.card(out))

    with unfinished(final, partial, overwrite) if cluster.is_chief else tempfile.TemporaryDirectory() as place:
        folder, monitor = Path(place), Monitor(Path(place), verbose and cluster.is_chief)
        monitor.console.print(_announce(plan, model, cluster.replicas))
        cluster.agree(0)  # The chief has cleared away any checkpoint of another run.
        outcome = fit(
            model,
            plan,
            monitor=monitor,
            cluster=cluster,
            resume=Checkpoint.read(partial / CHECKPOINT),
            save=lambda checkpoint: checkpoint.write(folder / CHECKPOINT),
        )
        models.unfreeze(model)
        with writing(folder):
            card = write_record(folder, out.name, model, plan, outcome)
        draw_curves(outcome.history, plan.metric, folder / CURVES)
    cluster.agree(0)
    return Run(out, card)


def _plan_as_before(recipe: Recipe, dataset: Dataset | None, folders: list[Path]) -> Plan:
    """The plan, with the default start that a run in one of `folders` began with, whatever can be downloaded now."""
    for folder in folders:
        if (folder / FIRST_IDENTITY).is_file():
            return make_plan(recipe.updated({"format": 1}), dataset)
        if (folder / IDENTITY).is_file() and any((folder / name).is_file() for name in (CHECKPOINT, CARD)):
            began = read_record(folder / IDENTITY, dict[str, Any]).get("model.from")
            return make_plan(recipe, dataset, pretrained=str(began).endswith(BACKBONE))
    return make_plan(recipe, dataset)


def run_files(folder: Path) -> list[Path]:
    """All that training writes into `folder`, apart from the identity. The card marks a run as finished."""
    names = (CARD, CHECKPOINT, MODEL, RECIPE, CURVES, "seen_images.npy")
    return [*(folder / name for name in names), *folder.glob(LOGS)]


def _run_folder(out: Path, plan: Plan, model: keras.Model) -> OutputFolder:
    """A run is decided by its recipe, its starting weights, and which examples play which part."""
    choices, weights, data = plan.recipe.choices(), hashlib.sha256(), hashlib.sha256()
    whole = hashlib.sha256(repr(choices).encode())  # As in `FIRST_IDENTITY`.
    parts = (*plan.splits[:3], *plan.tests, *([] if plan.unlabelled is None else [plan.unlabelled]))
    texts = [part.fingerprint() + part.table[["domain", "pixel_size"]].to_csv() for part in parts]
    texts += [repr(values.tolist()) for values in plan.splits.train.metadata(plan.recipe.data.metadata).values()]
    for state, pieces in ((weights, map(np.ndarray.tobytes, model.get_weights())), (data, map(str.encode, texts))):
        for piece in pieces:
            state.update(piece)
            whole.update(piece)
    identity = {**choices, "the data": data.hexdigest(), "the starting weights": weights.hexdigest()}

    def migrate(folder: Path, recorded: Identity) -> Identity:
        first = folder / FIRST_IDENTITY
        if recorded or not (first.is_file() or (folder / CARD).is_file()):
            return recorded
        is_same = first.is_file() and first.read_bytes() == whole.hexdigest().encode()
        return {"kind": "run", **identity, **({} if is_same else {"the digest of its inputs": "another"})}

    return OutputFolder(out, "run", identity, run_files, migrate=migrate)


@contextmanager
def unfinished(final: OutputFolder, path: Path, overwrite: bool) -> Iterator[Path]:
    """Keep `path` to this process, with no other run's checkpoint in it. It becomes `final` if the block succeeds."""
    partial, checkpoint = replace(final, path=path), path / CHECKPOINT
    with locked(path.with_name(f".{path.name}.lock"), path):
        final.check(overwrite)  # Another process may have finished meanwhile.
        partial.check(overwrite or not checkpoint.exists(), "an unfinished run")
        partial.begin(discard=bool(partial.differences()) or not checkpoint.exists())
        (path / FIRST_IDENTITY).unlink(missing_ok=True)
        try:
            yield path
        except Diverged:
            checkpoint.unlink(missing_ok=True)  # Resuming would only repeat the failure.
            raise
        final.replace_with(path, last=(CARD, CHECKPOINT))
        for name in (CHECKPOINT, FIRST_IDENTITY):
            (final.path / name).unlink(missing_ok=True)


def _announce(plan: Plan, model: keras.Model, replicas: int) -> str:
    splits, augment = plan.splits, plan.augment.model_dump(exclude_defaults=True)
    lines = [
        f"{splits.train.task.capitalize()} of {splits.train.name}: {len(splits.train)} images to train on, "
        f"{len(splits.validation)} to validate on, {len(splits.test)} to test on. {splits.rule}",
        f"{plan.recipe.model.start}, {model.count_params():,} parameters, {plan.epochs} epochs, {plan.steps} steps.",
        *plan.reasons,
        f"Augmentation: {', '.join(f'{key} {value}' for key, value in augment.items()) or 'none'}.",
    ]
    if len(names := plan.description.class_names) == 2 and TASKS[plan.description.task].target == "label":
        lines.append(f"The positive class is {names[1]!r}. --positive names the other.")
    if plan.recipe.training.precision == "bfloat16" and not has_bfloat16():
        lines.append("This hardware has no bfloat16, so the steps are taken in float32.")
    if plan.batch_size == replicas and stalls_on_one_image():
        lines.append(
            "Warning: batches of one are very slow on this processor. Set TF_ENABLE_ONEDNN_OPTS=0 to avoid that."
        )
    if seen := sorted(set(plan.recipe.data.hold_out) & set(domains_seen_before(plan.recipe))):
        lines.append(f"Warning: the starting weights were trained on {', '.join(seen)}, which is therefore not unseen.")
    return "\n".join(lines)
