"""Self-training: a model learns, through augmentation, the targets that a teacher makes from its own predictions."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_condnets.models import describe
from keras_condnets.models.adapt import taking_pixels
from keras_condnets.models.description import carriers, carry
from keras_condnets.models.graph import Rewriter
from keras_condnets.runtime import prefetch
from keras_condnets.tasks import IGNORE, task_of
from keras_condnets.training.adapt_check import DIVERGED, Judge
from keras_condnets.training.adapt_sample import Sample
from keras_condnets.training.adapt_teachers import Symmetries, Teacher
from keras_condnets.training.augment import Draws, change_appearance, warp
from keras_condnets.training.batches import Batch
from keras_condnets.training.distribute import Cluster
from keras_condnets.training.loop import Checkpoint, Monitor
from keras_condnets.training.recipe import Training
from keras_condnets.training.step import Descent
from keras_condnets.types import Array, Tensor

WORK = 7e13
"""Operations for a whole adaptation, as `forward_work` counts them. Two cores do 3e13 a minute."""
PER_VALUE = 120
"""Writing one value of a feature map takes as long as this many operations of a convolution."""
STEP_COST, CHECK_COST = 3.5, 4
"""In forward passes over an image: a training step, and all the checks."""
SMALL_MODEL = 500_000
"""Beyond this many weights the learning rate falls with their square root, as the size of each weight does."""
FEWEST_STEPS, FEWEST_ROUNDS = 100, 3
SMALLEST_SAMPLE, LARGEST_SAMPLE = 16, 20_000
CROP = 128
"""For a dense model that does not say what it was trained on."""
_VIEWS = ("Reshape", "Identity", "IdentityN", "ReadVariableOp", "ExpandDims", "Squeeze")


def forward_work(model: keras.Model, side: int) -> float:
    """The operations that one image takes, counted in the traced graph, so that any model can be measured."""
    spec = tf.TensorSpec((1, side, side, model.inputs[0].shape[-1]))
    graph = tf.function(lambda x: model(x, training=False), autograph=False).get_concrete_function(spec).graph
    work = 0.0
    for operation in graph.get_operations():
        if operation.inputs and operation.outputs and operation.type not in _VIEWS:
            *inputs, output = (x.shape.num_elements() or 0 for x in (*operation.inputs, operation.outputs[0]))
            work += PER_VALUE * output
            if operation.type == "Conv2D":
                work += 2 * output * inputs[1] / operation.inputs[1].shape[-1]
            elif operation.type == "Conv2DBackpropInput":
                work += 2 * inputs[2] * inputs[1] / operation.inputs[1].shape[-1]
            elif operation.type in ("MatMul", "BatchMatMulV2", "Einsum"):
                work += 2 * math.sqrt(math.prod(inputs) * output)
    return work


@dataclass(frozen=True)
class Allowance:
    """What fits into `WORK` for one model. It depends on no clock, so every machine takes the same steps.

    Attributes:
        side: Of the images or crops that the model learns on.
        tile: Of those in the sample.
        forward_passes: Over one such image or crop, in all.
        weights: How many learn.
    """

    teacher: type[Teacher]
    side: int
    tile: int
    forward_passes: float
    weights: int

    @classmethod
    def of(cls, model: keras.Model, teacher: type[Teacher]) -> Self:
        known = describe(model)
        side = known.input_size or known.grid * math.ceil(CROP / known.grid)
        tile = side if model.inputs[0].shape[1] else max(side, min(teacher.tile * side, known.image_size or 2**16))
        weights = sum(math.prod(weight.shape) for weight in model.trainable_weights)
        return cls(teacher, side, tile, teacher.work * WORK / forward_work(model, side), weights)

    @property
    def rounds(self) -> int:
        """A costly model gets fewer, so that its sample stays large."""
        return int(np.clip(math.sqrt(self.forward_passes) / 50, FEWEST_ROUNDS, self.teacher.rounds))

    @property
    def sample_size(self) -> int:
        teaching = self.teacher.cost * (self.rounds if self.teacher.renews else 1)
        each = (self.rounds * STEP_COST + teaching + CHECK_COST) * (self.tile / self.side) ** 2
        return int(np.clip(self.forward_passes / each, SMALLEST_SAMPLE, LARGEST_SAMPLE))

    def settings(self, images: Array, steps: int | None) -> Training:
        """One pass over `images` in each round. Few images get smaller batches, and then more passes."""
        usual, crops = self.teacher.batch_size, len(images) * (images.shape[1] / self.side) ** 2
        size = int(np.clip(self.rounds * crops // FEWEST_STEPS // 4 * 4, usual // 4, usual))
        most = self.rounds * self.sample_size * (self.tile / self.side) ** 2 / size
        steps = steps or math.ceil(min(max(self.rounds * crops / size, FEWEST_STEPS), most))
        rate = self.teacher.learning_rate * math.sqrt(size / usual * min(1, SMALL_MODEL / self.weights))
        rounds = min(self.rounds, steps)
        return Training.parse(
            {
                "epochs": rounds,
                "steps_per_epoch": math.ceil(steps / rounds),
                "batch_size": size,
                "learning_rate": rate,
                "weight_decay": 0,
                "freeze_statistics": 1,  # A site's own statistics would make its commonest class the average.
                "precision": "bfloat16",
            }
        )


class _TaskLoss:
    """The task's default loss, with the teacher's targets for labels."""

    def __init__(self, model: keras.Model) -> None:
        self.model, self.task = model, task_of(model)
        self.parts: list[Any] = [model]

    def __call__(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        output, weights = self.model(batch["images"], training=True), np.ones(self.task.classes, np.float32)
        if "prior" in batch:
            output = keras.ops.softmax(keras.ops.log(output * batch["prior"] + 1e-30))
        return {"loss": self.task.loss(self.task.losses[0], batch["targets"], output, weights)}


@dataclass(frozen=True)
class Adapted:
    adapted: bool
    verdict: str
    steps: int
    checks: dict[str, float]


def self_train(
    model: keras.Model,
    sample: Sample,
    allowance: Allowance,
    *,
    steps: int | None,
    seed: int,
    state: Checkpoint,
    monitor: Monitor,
    save: Callable[[Checkpoint], None],
) -> Adapted:
    """Train a copy of `model` from where `state` stopped. `model` takes its weights only if they pass the checks."""
    keras.utils.set_random_seed(seed)
    held_out = min(len(sample.images) // 6 + 1, allowance.teacher.checked // 4)
    images, valid = sample.images[held_out:], sample.valid[held_out:]
    settings, student = allowance.settings(images, steps), Rewriter().rewrite(taking_pixels(model))
    for carrier in carriers(student):
        carrier.watching = False
    rounds, length = settings.epochs or 1, settings.steps_per_epoch or 1
    step = Descent(student, _TaskLoss, settings, rounds * length, Cluster(tf.distribute.get_strategy()))
    teacher = allowance.teacher(step.model)
    judge = Judge(teacher, sample.images[: teacher.checked], held_out)

    def kept(reason: str, taken: int) -> Adapted:
        return Adapted(False, f"Kept the original weights: {reason}", taken, judge.checks)

    if reason := judge.reason_not_to_start():
        return kept(reason, 0)

    tiles = f"{len(sample.images):,} tiles of " * (len(sample.images) > sample.sources)
    monitor.console.print(f"Adapting to {tiles}{sample.sources:,} image(s) in {rounds * length:,} steps.")
    batches = _Batches(teacher, judge.symmetries, images, allowance.side, settings, seed)
    began = time.monotonic() - state.seconds
    with monitor.training(state.history, rounds, length, "loss"):
        fixed = None
        if not teacher.renews:
            fixed = np.where(valid[..., None], teacher.targets(images, judge.symmetries, 0), IGNORE)
        for variable, value in zip(step.variables if state.variables else [], state.variables, strict=True):
            variable.assign(value)
        for number in range(len(state.history), rounds):
            done = number / max(rounds - 1, 1)
            targets, total = teacher.targets(images, judge.symmetries, done) if fixed is None else fixed, 0.0
            with closing(prefetch(batches(number, targets))) as stream:
                for i, batch in enumerate(stream, start=number * length):
                    total += (loss := step(batch, i)["loss"])
                    monitor.step(loss)
            if not math.isfinite(total):
                return kept(DIVERGED, (number + 1) * length)
            state.history.append({"epoch": number + 1, "loss": total / length})
            state.variables, state.seconds = [v.numpy() for v in step.variables], time.monotonic() - began
            save(state)
            monitor.console.print(f"round {number + 1}/{rounds}  loss {total / length:.4f}")

    if reason := judge.reason_to_undo():
        return kept(reason, rounds * length)
    model.set_weights(step.model.get_weights())
    carry(model, threshold=judge.threshold)
    return Adapted(
        True, f"Adapted, with no sign of collapse or drift. {judge.summary()}", rounds * length, judge.checks
    )


class _Batches:
    """A round's augmented batches, as a function of the seed, the round and its targets alone."""

    def __init__(
        self, teacher: Teacher, symmetries: Symmetries, images: Array, side: int, settings: Training, seed: int
    ) -> None:
        self.teacher, self.images, self.seed = teacher, images, seed
        self.shape = settings.steps_per_epoch or 1, (size := settings.batch_size or 1)
        augment, dense = teacher.augment(symmetries), teacher.task.dense
        if dense:  # The shift chooses a crop of the tile.
            augment = augment.updated({"shift": (images.shape[1] - side) / side / 2})

        def augmented(step: Tensor, pixels: Tensor, targets: Tensor) -> Batch:
            draw = Draws(seed, step, size)
            pixels, maps = warp(pixels, targets if dense else None, side, augment, draw)
            return {"images": change_appearance(pixels, augment, draw), "targets": maps if dense else targets}

        self._augmented = tf.function(augmented, autograph=False)

    def __call__(self, number: int, targets: Array) -> Generator[Batch]:
        rows = np.flatnonzero(~np.isnan(targets.reshape(len(targets), -1)[:, 0]))
        order = np.resize(np.random.default_rng((self.seed, 1, number)).permutation(rows), self.shape)
        prior = self.teacher.prior(targets)
        for step, chosen in enumerate(order, start=number * len(order)):
            with tf.device("CPU"):
                pair = (x[chosen].astype(np.float32) for x in (self.images, targets))
                batch = self._augmented(np.array(step, np.int64), *pair)
            yield batch if prior is None else batch | {"prior": prior}
