"""A recipe goes in, a run folder comes out."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
import keras

from keras_condnets import models, zoo
from keras_condnets.data import Dataset
from keras_condnets.errors import InputError
from keras_condnets.files import PathLike, refuse_to_overwrite, write_text
from keras_condnets.training.building import build_model
from keras_condnets.training.checkpoint import Checkpoint
from keras_condnets.training.cluster import join_cluster
from keras_condnets.training.fitting import Diverged, fit
from keras_condnets.training.monitor import Monitor, draw_curves
from keras_condnets.training.plan import Plan, make_plan
from keras_condnets.training.recipe import Recipe
from keras_condnets.training.record import domains_seen_before, write_record
from keras_condnets.zoo.cards import CARD, RECIPE, Card

CHECKPOINT, IDENTITY = "checkpoint.npz", "identity.txt"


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
    recipe: Recipe | PathLike | Mapping[str, Any],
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
    ```

    The work goes on in `<out>.partial`, which becomes `out` at the end. The same call carries on from the last epoch
    if it was interrupted, and returns at once if it was finished.

    Args:
        recipe: A recipe, as a TOML file, a dict or a `Recipe`; or just data, for the default recipe.
        changes: Values that replace the recipe's, by dotted key.
        overwrite: Replace a run in `out` that had another recipe or other data, once the new one is finished.
        mirrored: Use every GPU of this machine. With `TF_CONFIG` set, every machine in it is used.
        dataset: What `read_data` gave for this recipe, to save checking the files again.
    """
    cluster, out = join_cluster(mirrored), Path(out).expanduser().absolute()
    plan = make_plan(as_recipe(recipe).updated(changes or {}), dataset)
    if not overwrite and _is_finished(out, plan):
        return Run(out, zoo.card(out))
    _refuse_if_not_a_run(out, CARD)
    refuse_to_overwrite(out, overwrite=overwrite)
    model, partial = build_model(plan), out.with_name(f"{out.name}.partial")

    with _workshop(partial, plan, overwrite) if cluster.is_chief else tempfile.TemporaryDirectory() as place:
        folder, monitor = Path(place), Monitor(Path(place), verbose and cluster.is_chief)
        monitor.console.print(_announce(plan, model))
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
        card = write_record(folder, out.name, model, plan, outcome)
        draw_curves(outcome.history, plan.metric, folder / "curves.png")
        if cluster.is_chief:
            _put_in_place(folder, out)
    cluster.agree(0)
    return Run(out, card)


def as_recipe(recipe: Recipe | PathLike | Mapping[str, Any]) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Mapping):
        return Recipe.parse(recipe)
    is_file = Path(recipe).suffix.lower() == ".toml"
    return Recipe.read(recipe) if is_file else Recipe.parse({"data": {"source": recipe}})


def _is_finished(out: Path, plan: Plan) -> bool:
    return (
        (out / CARD).exists()
        and zoo.card(out)["data"]["fingerprint"] == plan.fingerprint
        and Recipe.read(out / RECIPE) == plan.recipe
    )


def _refuse_if_not_a_run(folder: Path, sign: str) -> None:
    """Not even `overwrite` deletes what training did not write."""
    if folder.exists() and not (folder / sign).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} holds something that is not a run. Choose a new or empty folder.")


@contextmanager
def _workshop(folder: Path, plan: Plan, overwrite: bool) -> Iterator[Path]:
    """The folder of an unfinished run: this process's alone, and holding no other run's checkpoint."""
    identity = f"# Data {plan.fingerprint}\n{plan.recipe.to_toml()}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another process is training in {folder}.") from None
    try:
        _refuse_if_not_a_run(folder, IDENTITY)
        if (folder / IDENTITY).exists() and (folder / IDENTITY).read_text(encoding="utf-8") != identity:
            if (folder / CHECKPOINT).exists() and not overwrite:
                raise InputError(
                    f"{folder} holds an unfinished run with another recipe or other data. "
                    "Resume it with the command that began it, or pass --overwrite to start again."
                )
            shutil.rmtree(folder)
        write_text(folder / IDENTITY, identity)
        yield folder
    except Diverged:
        (folder / CHECKPOINT).unlink(missing_ok=True)  # Resuming would only repeat the failure.
        raise
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def _put_in_place(folder: Path, out: Path) -> None:
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".replaced-") as replaced:
        if out.exists():
            out.rename(Path(replaced, out.name))
        folder.rename(out)
    for name in (CHECKPOINT, IDENTITY):
        (out / name).unlink()


def _announce(plan: Plan, model: keras.Model) -> str:
    splits = plan.splits
    lines = [
        f"{splits.train.task.capitalize()} of {splits.train.name}: {len(splits.train)} images to train on, "
        f"{len(splits.validation)} to validate on, {len(splits.test)} to test on. {splits.rule}",
        f"{plan.recipe.model.start}, {model.count_params():,} weights, {plan.epochs} epochs, {plan.steps} steps.",
    ]
    if seen := sorted(set(plan.recipe.data.hold_out) & set(domains_seen_before(plan))):
        lines.append(f"Warning: the starting weights were trained on {', '.join(seen)}, which is therefore not unseen.")
    return "\n".join(lines)
