"""A recipe goes in, a run folder comes out."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import keras

from keras_condnets import models, zoo
from keras_condnets.data import Dataset
from keras_condnets.runtime import has_bfloat16
from keras_condnets.storage import refuse_to_overwrite
from keras_condnets.training.build import build_model
from keras_condnets.training.distribute import join_cluster
from keras_condnets.training.exposure import domains_seen_before
from keras_condnets.training.folder import CHECKPOINT, holds, identity_of, put_in_place, refuse_if_not_a_run, unfinished
from keras_condnets.training.loop import Checkpoint, Monitor, draw_curves, fit
from keras_condnets.training.plan import Plan, make_plan
from keras_condnets.training.recipe import Recipe, RecipeLike
from keras_condnets.training.record import write_record
from keras_condnets.types import PathLike
from keras_condnets.zoo.cards import CARD, Card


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
    recipe: RecipeLike,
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
    plan = make_plan(Recipe.of(recipe, changes), dataset)
    model, partial = build_model(plan), out.with_name(f"{out.name}.partial")
    identity = identity_of(plan, model)
    if holds(out, identity) and not overwrite:
        return Run(out, zoo.card(out))
    refuse_if_not_a_run(out, CARD)
    refuse_to_overwrite(out, overwrite=overwrite)

    with unfinished(partial, identity, overwrite) if cluster.is_chief else tempfile.TemporaryDirectory() as place:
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
            put_in_place(folder, out)
    cluster.agree(0)
    return Run(out, card)


def _announce(plan: Plan, model: keras.Model) -> str:
    splits, augment = plan.splits, plan.augment.model_dump(exclude_defaults=True)
    lines = [
        f"{splits.train.task.capitalize()} of {splits.train.name}: {len(splits.train)} images to train on, "
        f"{len(splits.validation)} to validate on, {len(splits.test)} to test on. {splits.rule}",
        f"{plan.recipe.model.start}, {model.count_params():,} weights, {plan.epochs} epochs, {plan.steps} steps.",
        f"Augmentation: {', '.join(f'{key} {value}' for key, value in augment.items()) or 'none'}.",
    ]
    if plan.recipe.training.precision == "bfloat16" and not has_bfloat16():
        lines.append("This hardware has no bfloat16, so the steps are taken in float32.")
    if seen := sorted(set(plan.recipe.data.hold_out) & set(domains_seen_before(plan.recipe))):
        lines.append(f"Warning: the starting weights were trained on {', '.join(seen)}, which is therefore not unseen.")
    return "\n".join(lines)
