"""The loop over epochs: its checkpoint, its progress, and the choice of which weights to keep."""

import json
import math
import time
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from keras_condnets import models
from keras_condnets.errors import InputError
from keras_condnets.evaluation.scoring import dataset_stats, scores_by_domain
from keras_condnets.inference import Predictor
from keras_condnets.models.graph import round_kernels
from keras_condnets.storage import WriteError, staged
from keras_condnets.tasks import Tally
from keras_condnets.training.backbone_features import probe, reused_batches
from keras_condnets.training.batches import batches
from keras_condnets.training.distribute import Cluster, join_cluster
from keras_condnets.training.plan import Plan
from keras_condnets.training.step import Step
from keras_condnets.types import Array

type Epoch = dict[str, float | None]
ARRAYS = ("variables", "best", "average")
LOGS = "logs/events.out.tfevents.*.v2"
"""The names that TensorFlow gives to a run's TensorBoard logs."""


@dataclass
class Checkpoint:
    history: list[Epoch] = field(default_factory=list)
    seconds: float = 0
    best_epoch: int = 0
    averaged: int = 0
    """How many sets of weights are in `average`."""
    backbone_share: float = 1
    """Of its rate, at which the linear probe lets the backbone learn."""
    variables: list[Array] = field(default_factory=list)
    best: list[Array] = field(default_factory=list)
    average: list[Array] = field(default_factory=list)

    def add_to_average(self, weights: list[Array]) -> None:
        self.averaged += 1
        pairs = zip(self.average or weights, weights, strict=True)
        self.average = [mean + (weight - mean) / self.averaged for mean, weight in pairs]

    def write(self, path: Path) -> None:
        plain = json.dumps({key: value for key, value in vars(self).items() if key not in ARRAYS})
        arrays = {f"{key}/{i}": array for key in ARRAYS for i, array in enumerate(getattr(self, key))}
        with staged(path) as draft:
            np.savez(draft, plain=plain, **arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        """The checkpoint at `path`, or the state before the first step if there is none."""
        if not path.exists():
            return cls()
        try:
            with path.open("rb") as raw, np.load(raw) as file:
                arrays: dict[str, Any] = {
                    key: [file[name] for name in file if name.startswith(f"{key}/")] for key in ARRAYS
                }
                return cls(**json.loads(str(file["plain"])), **arrays)
        except (ValueError, KeyError, TypeError, EOFError, RecursionError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is damaged. Delete it to train from the first step.") from error


class Monitor:
    """Silent unless `verbose`. Writes `logs/` into `folder`, if there is one."""

    def __init__(self, folder: Path | None = None, verbose: bool = False) -> None:
        self.console = Console(stderr=True, quiet=not verbose, markup=False, highlight=False, soft_wrap=True)
        self._folder = folder
        self._logs: Any = None
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bar = Progress(*columns, console=self.console, transient=True, disable=not verbose, refresh_per_second=2)

    @contextmanager
    def training(self, history: list[Epoch], epochs: int, steps_per_epoch: int, metric: str) -> Iterator[None]:
        """The logs are written again from `history`, since a kill or a full disk may have cut them short."""
        if done := len(history) * steps_per_epoch:
            self.console.print(f"Resuming after step {done} of {epochs * steps_per_epoch}.")
        self._task = self._bar.add_task("training", total=epochs * steps_per_epoch, completed=done)
        if self._folder:
            for path in self._folder.glob(LOGS):
                path.unlink()
            with self._writing_logs():
                self._logs = tf.summary.create_file_writer(str((self._folder / LOGS).parent))
        try:
            for epoch in history:
                self._log(epoch, metric)
            with self._bar:
                yield
        finally:
            if self._logs:
                with suppress(tf.errors.OpError):  # Every epoch was flushed, so this would only repeat an error.
                    self._logs.close()

    def step(self, loss: float) -> None:
        self._bar.update(self._task, advance=1, description=f"loss {loss:.3f}")

    def epoch(self, history: list[Epoch], epochs: int, metric: str) -> None:
        last = history[-1]
        score = "undefined" if last["validation"] is None else f"{last['validation']:.2%}"
        self.console.print(f"epoch {len(history)}/{epochs}  loss {last['loss']:.4f}  validation {metric} {score}")
        self._log(last, metric)

    def _log(self, epoch: Epoch, metric: str) -> None:
        if self._logs:
            with self._writing_logs(), self._logs.as_default(step=int(epoch["epoch"] or 0)):
                for name, value in epoch.items():
                    if name != "epoch" and value is not None:
                        tf.summary.scalar(f"validation/{metric}" if name == "validation" else f"training/{name}", value)
                self._logs.flush()

    @contextmanager
    def _writing_logs(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise WriteError(f"Cannot write the logs in {self._folder}. The disk may be full.") from error


def draw_curves(history: list[Epoch], metric: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    curves = {name: [epoch[name] for epoch in history] for name in history[0]}
    epochs = curves.pop("epoch")
    scores.plot(epochs, curves.pop("validation"), marker=".")
    for name in curves.keys() - {"loss"}:
        losses.plot(epochs, curves[name], marker=".", label=name)
    losses.legend(frameon=False)
    for axes, title in ((losses, "Training loss"), (scores, f"Validation {metric}")):
        axes.set(title=title, xlabel="epoch")
        axes.locator_params("x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    with staged(path) as draft:
        figure.savefig(draft, dpi=110)


AVERAGE_EVERY = 10


class Diverged(InputError):
    """The loss stopped being a number."""


@dataclass(frozen=True)
class Fit:
    history: list[Epoch]
    selection_rule: str
    seconds: float


def fit(
    model: keras.Model,
    plan: Plan,
    *,
    monitor: Monitor | None = None,
    cluster: Cluster | None = None,
    resume: Checkpoint | None = None,
    save: Callable[[Checkpoint], None] = lambda checkpoint: None,
) -> Fit:
    """Train `model` in place. It ends with the weights and threshold chosen on the validation data of the sources."""
    monitor, cluster, state = monitor or Monitor(), cluster or join_cluster(), resume or Checkpoint()
    began, first_step = time.monotonic() - state.seconds, len(state.history) * plan.steps_per_epoch
    if not cluster.agree(first_step):
        raise InputError(
            "The workers found different checkpoints. To resume, all of them must see the same run folder."
        )
    settings = plan.recipe.training
    if settings.probe and not state.history:
        accuracy, state.backbone_share = probe(model, plan)
        monitor.console.print(
            f"A linear probe has a balanced accuracy of {accuracy:.0%}, so the backbone learns at "
            f"{state.backbone_share:.0%} of its rate."
        )
    step, predictor = Step(model, plan, cluster, state.backbone_share), Predictor(model)
    for variable, value in zip(step.variables if state.variables else [], state.variables, strict=True):
        variable.assign(value)

    def validate(weights: list[np.ndarray]) -> tuple[float | None, Tally]:
        model.set_weights(weights)
        stats = dataset_stats(predictor, plan.splits.validation)
        return selection_score(plan, predictor, stats), stats

    share = cluster.share(plan.batch_size)
    if plan.reuse > 1:
        stream = reused_batches(plan, step.model, len(state.history), share)
    else:
        stream = batches(plan, model, first_step, share)
    best = None
    progress = monitor.training(state.history, plan.epochs, plan.steps_per_epoch, plan.metric)
    with closing(stream), progress, _in_memory(plan):
        for epoch in range(len(state.history), plan.epochs):
            sums: dict[str, float] = defaultdict(float)
            for number in range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch):
                terms = step(next(stream), number)
                _check_finite(terms, number, plan)
                for name, term in terms.items():
                    sums[name] += term / plan.steps_per_epoch
                left = plan.steps - 1 - number
                if left < settings.average * plan.steps and left % AVERAGE_EVERY == 0:
                    state.add_to_average(step.model.get_weights())
                monitor.step(terms["loss"])

            weights = step.model.get_weights()
            score, stats = validate(weights)
            state.history.append({"epoch": epoch + 1, **sums, "validation": score})
            if settings.select == "last" or _at_least(score, state.history[state.best_epoch]["validation"]):
                state.best, state.best_epoch, best = weights, epoch, (score, stats)
            state.variables, state.seconds = [v.numpy() for v in step.variables], time.monotonic() - began
            save(state)
            monitor.epoch(state.history, plan.epochs, plan.metric)

    kept, (score, stats) = f"epoch {state.best_epoch + 1} of {plan.epochs}", best or validate(state.best)
    model.set_weights(state.best)
    if state.average:
        average_score, average_stats = validate(state.average)
        if settings.select == "last" or _at_least(average_score, score):
            kept, stats = f"the average of the weights over the last {settings.average:.0%} of steps", average_stats
        else:
            model.set_weights(state.best)
    if settings.precision == "bfloat16":
        round_kernels(model)
        stats = validate(model.get_weights())[1] if settings.sensitivity else stats  # That is a promise to the digit.
    if settings.sensitivity:
        models.redescribe(model, threshold=predictor.task.threshold_at(stats, settings.sensitivity))
    elif predictor.task.dense or plan.recipe.format > 1:  # In format 1, a classifier keeps the threshold of a half.
        models.redescribe(model, threshold=predictor.task.best_threshold(stats))
    reason = {
        "validation": f"for the best {plan.metric} on the validation data of the source domains",
        "worst_domain": f"for the best {plan.metric} on the validation data of the worst source domain",
        "last": "as fixed beforehand",
    }[settings.select]
    if score is None and settings.select != "last":
        reason = f"because the validation data leaves {plan.metric} undefined"
    return Fit(state.history, f"Kept {kept}, {reason}.", time.monotonic() - began)


def selection_score(plan: Plan, predictor: Predictor, stats: Tally) -> float | None:
    if plan.recipe.training.select != "worst_domain":
        return predictor.task.scores(stats)[plan.metric]
    by_domain = scores_by_domain(predictor.task, stats, plan.splits.validation.table["domain"])
    return min((score for scores in by_domain.values() if (score := scores[plan.metric]) is not None), default=None)


def _at_least(score: float | None, other: float | None) -> bool:
    """Of equal scores the later wins, since its loss has had longer to settle."""
    return other is None or (score is not None and score >= other)


@contextmanager
def _in_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise InputError(
            f"Training ran out of memory on batches of {plan.batch_size} images of {plan.input_size} px. "
            "Lower training.batch_size or model.input_size."
        ) from error


def _check_finite(terms: dict[str, float], number: int, plan: Plan) -> None:
    if not math.isfinite(terms["loss"]):
        raise Diverged(
            f"The loss became {terms['loss']} at step {number + 1} of {plan.steps}, so training has stopped. "
            f"Try a training.learning_rate below {plan.recipe.training.learning_rate:g}."
        )
