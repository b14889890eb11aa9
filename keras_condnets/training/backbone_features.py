"""Two uses of a pretrained backbone's features as they are: a linear probe, and batches that are computed once."""

from collections.abc import Generator
from contextlib import closing

import keras
import numpy as np
import tensorflow as tf

from keras_condnets import models
from keras_condnets.errors import InputError
from keras_condnets.inference.predictor import working_image
from keras_condnets.models.adapt import head
from keras_condnets.tasks import task_of
from keras_condnets.training.batches import VIEWS, WHOLE, Batch, batches
from keras_condnets.training.plan import Plan
from keras_condnets.training.traits import sample

PROBE_REGULARISATION = 50
"""Scikit-learn's `alpha`, for standardised features."""
UNSUITED, LEAST_SHARE = 0.3, 0.2
"""A backbone learns at its full rate if the probe makes this share of the errors of chance, and never under 1/5."""
LEAST_TRUST = 0.05
"""The probe's logits are scaled by the share of the errors of chance that it avoids, and by at least this."""


def probe(model: keras.Model, plan: Plan) -> tuple[float, float]:
    """Fit the head to the features of some training images (Kumar et al. 2022).

    A random head sends large gradients into the backbone, which then loses what made it transfer.

    Returns:
        The head's cross-validated balanced accuracy, and the share of its rate at which the backbone should learn:
        features that suit the task already are best changed little.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import recall_score
    from sklearn.model_selection import KFold

    task, last, train = task_of(model), head(model), plan.splits.train
    if task.dense or last not in model.layers:
        raise InputError("training.probe is for a classifier whose head is one of its own layers. Set it to 0.")
    part = sample(train, plan.recipe.training.probe or 0, train.labels).read_as(task.description)
    extractor = keras.Model(model.input, last.input)
    extract = tf.function(lambda images: extractor(images, training=False), autograph=False, reduce_retracing=True)
    chunks = (part.select(slice(start, start + plan.batch_size)) for start in range(0, len(part), plan.batch_size))
    images = (np.stack([working_image(task, image) for image in chunk.sources()], dtype=np.float32) for chunk in chunks)
    features, labels = np.concatenate([extract(batch) for batch in images]), part.labels
    mean, scale = features.mean(axis=0), features.std(axis=0) + 1e-3 * features.std()
    features = (features - mean) / np.maximum(scale, 1e-6)

    def fitted(rows: np.ndarray) -> LogisticRegression:
        return LogisticRegression(alpha=PROBE_REGULARISATION, class_weight="balanced").fit(features[rows], labels[rows])

    guesses = np.full(len(labels), -1)
    for known, held_out in KFold(min(5, len(labels)), shuffle=True, random_state=0).split(features):
        if len(set(labels[known])) > 1:
            guesses[held_out] = fitted(known).predict(features[held_out])
    present = np.unique(labels)
    if len(present) < 2:
        raise InputError(f"Expected two or more classes to train on. Received only {train.class_names[present[0]]!r}.")
    accuracy = float(recall_score(labels, guesses, labels=present, average="macro"))

    linear = fitted(np.arange(len(labels)))
    weights, biases = linear.coef_ / np.maximum(scale, 1e-6), linear.intercept_
    if len(present) == 2:  # It gives only the log-odds of the second.
        weights, biases = np.concatenate([-weights, weights]) / 2, np.concatenate([-biases, biases]) / 2
    # A head that is sure without being right makes the backbone unlearn its features to quieten it.
    errors = (1 - accuracy) / (1 - 1 / len(present))
    weights, biases = (x * max(1 - errors, LEAST_TRUST) for x in (weights, biases))
    kernel, bias = np.zeros(last.kernel.shape, np.float32), np.full(task.classes, -20, np.float32)
    kernel[:, present], bias[present] = weights.T, biases - weights @ mean
    last.set_weights([kernel, bias])
    return accuracy, float(np.clip(errors / UNSUITED, LEAST_SHARE, 1))


def reused_batches(plan: Plan, model: keras.Model, first_epoch: int, share: slice = WHOLE) -> Generator[Batch]:
    """The run's batches with a frozen backbone's features, which cost far more than the step that uses them.

    An epoch begins with fresh batches. It then goes through their examples again, in new orders, until it is over.
    An example keeps its place in the batch, so that a worker needs the features of its own share alone.
    """
    if (split := models.split_frozen(model)) is None:
        raise InputError("training.reuse needs a model with a frozen backbone. Set it to 1.")
    extract = tf.function(lambda images: tf.cast(split[0](images, training=False), "float16"), autograph=False)
    fresh, size = plan.fresh_steps, len(range(plan.batch_size)[share])
    with closing(batches(plan, model, first_epoch * fresh, share)) as stream:
        for epoch in range(first_epoch, plan.epochs):
            kept: dict[str, np.ndarray] = {}
            for step in range(fresh):
                batch = next(stream)
                batch |= {f"{view}_features": extract(batch[view]) for view in VIEWS if view in batch}
                kept = kept or {
                    key: np.empty((fresh * size, *x.shape[1:]), x.numpy().dtype) for key, x in batch.items()
                }
                for key, x in batch.items():
                    kept[key][step * size : (step + 1) * size] = x
                yield batch
            random = np.random.default_rng((plan.recipe.seed, 2, epoch))
            steps = random.random((plan.reuse, fresh, plan.batch_size)).argsort(axis=1)[..., share]
            order = steps.reshape(-1, size) * size + np.arange(size)
            for rows in order[: plan.steps_per_epoch - fresh]:
                yield {key: tf.constant(x[rows]) for key, x in kept.items()}
