"""Training a conditional model on its task and its metadata at once."""

from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_condnets.errors import InputError
from keras_condnets.layers import AuxiliaryNetwork
from keras_condnets.models import auxiliary_network
from keras_condnets.ops.replicas import sum_over_replicas
from keras_condnets.tasks.losses import weighted_mean
from keras_condnets.types import Array, Tensor

ENCODED = {"task", "encoded_metadata"}


def with_metadata(model: keras.Model, alpha: float = 0.8) -> WithMetadata:
    """A view of a conditional model that shares its weights and trains with `loss = task + alpha * metadata`.

    ```python
    trainer = kc.training.with_metadata(model, alpha=0.8)
    trainer.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    trainer.fit(images, (labels, {"site": sites}))
    model.save("mine.keras")  # Image in, probabilities out.
    ```

    Metadata is given as it is written: names, or numbers in their own units. A row in which it is `None` or NaN
    trains the main task alone.
    """
    return WithMetadata(model, alpha)


@keras.saving.register_keras_serializable(package="keras_condnets")
class WithMetadata(keras.Model):
    """See `with_metadata`. The loss and metrics of `compile` are the main task's."""

    def __init__(self, model: keras.Model, alpha: float = 0.8, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 <= alpha < np.inf:
            raise InputError(f"`alpha` must be zero or positive. Received: {alpha}")
        if len(model.outputs) != 1:
            raise InputError(f"Expected a model with one output. {model.name} has {len(model.outputs)}.")
        self.model, self.alpha, self.auxiliary = model, alpha, auxiliary_network(model)
        self.auxiliary.trainable = True
        self.both = keras.Model(model.input, {"task": model.outputs[0], "metadata": self.auxiliary.output[1]})
        self.trackers = {name: keras.metrics.Mean(name=f"{name}_loss") for name in ("task", "metadata")}
        self.built = True

    @property
    def image_model(self) -> keras.Model:
        """What `zoo.load` gives for a saved view, such as `ModelCheckpoint` writes."""
        return self.model

    def call(self, images: Tensor, training: bool | None = None) -> dict[str, Tensor]:
        return dict(self.both(images, training=training))

    def targets(self, y: Any, training: bool = True) -> dict[str, Any]:
        """Encode `(labels, metadata)`, or a dict of the metadata columns and one more entry, the labels.

        `fit` and `evaluate` do this for arrays and for a `tf.data.Dataset`. A generator yields `(x, targets(y))`.
        Outside `training`, a category that the model does not know, such as an unseen site, counts as missing.
        """
        if isinstance(y, Mapping) and y.keys() == ENCODED:
            return dict(y)
        labels, metadata = self._parts(y)
        return {"task": labels, "encoded_metadata": encode_metadata(self.auxiliary, metadata, training)}

    def fit(self, x: Any = None, y: Any = None, *args: Any, validation_data: Any = None, **kwargs: Any) -> Any:
        if isinstance(validation_data, tuple | list):
            validation_data = (*self._encoded(validation_data[0], validation_data[1], False), *validation_data[2:])
        elif validation_data is not None:
            validation_data, _ = self._encoded(validation_data, None, False)
        x, y = self._encoded(x, y, True)
        if weights := kwargs.pop("class_weight", None):  # Keras takes it only for a lone target.
            if y is None or np.ndim(y["task"]) != 1 or kwargs.get("sample_weight") is not None:
                raise InputError("`class_weight` needs an array of class indices. Otherwise give sample weights.")
            kwargs["sample_weight"] = np.array([weights.get(label, 1.0) for label in np.asarray(y["task"])])
        return super().fit(x, y, *args, validation_data=validation_data, **kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(*self._encoded(x, y, False), *args, **kwargs)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        if not isinstance(y, Mapping) or y.keys() != ENCODED:
            raise InputError("Expected targets with metadata. Pass `(labels, metadata)` through `trainer.targets`.")
        # Keras wants each replica's share of a loss, and reports the whole.
        replicas = sum_over_replicas(ops.ones(()))
        task = super().compute_loss(x, y["task"], y_pred["task"], _task_part(sample_weight), training)
        metadata = metadata_loss(self.auxiliary, y["encoded_metadata"], y_pred["metadata"])
        self.trackers["task"].update_state(task * replicas)
        self.trackers["metadata"].update_state(metadata)
        return task + self.alpha * metadata / replicas

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return super().compute_metrics(x, y["task"], y_pred["task"], _task_part(sample_weight))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "alpha": self.alpha, "model": keras.saving.serialize_keras_object(self.model)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"model": keras.saving.deserialize_keras_object(config["model"])})

    def _parts(self, y: Any) -> tuple[Any, Mapping[str, Any]]:
        names = [column.name for column in self.auxiliary.columns]
        if isinstance(y, Mapping) and len(others := y.keys() - names) == 1:
            return y[others.pop()], {name: y[name] for name in y.keys() & names}
        if isinstance(y, tuple | list) and len(y) == 2 and (hasattr(y[1], "keys") or len(names) == 1):
            return y[0], y[1] if isinstance(y[1], Mapping) or hasattr(y[1], "columns") else {names[0]: y[1]}
        raise InputError(f"Expected targets as `(labels, metadata)`, where metadata has the columns {names}.")

    def _encoded(self, x: Any, y: Any, training: bool) -> tuple[Any, Any]:
        if y is not None:
            return x, self.targets(y, training)
        if not hasattr(x, "element_spec") or getattr(x.element_spec[1], "keys", set)() == ENCODED:
            return x, None
        import tensorflow as tf

        def encode(images: Tensor, y: Any, *weights: Tensor) -> tuple[Any, ...]:
            labels, metadata = self._parts(y)
            encoded = tf.numpy_function(
                lambda *values: encode_metadata(self.auxiliary, dict(zip(metadata, values, strict=True)), training),
                list(metadata.values()),
                "float32",
            )
            encoded.set_shape((None, len(self.auxiliary.columns)))
            return images, {"task": labels, "encoded_metadata": encoded}, *weights

        return x.map(encode), None


def encode_metadata(network: AuxiliaryNetwork, metadata: Mapping[str, Any], strict: bool = True) -> Array:
    """`(rows, columns)` float32, with NaN where a value is missing."""
    if absent := [column.name for column in network.columns if column.name not in metadata]:
        raise InputError(f"The model needs the metadata columns {absent}. Received: {list(metadata.keys())}")
    return np.stack([column.encode(metadata[column.name], strict) for column in network.columns], axis=1)


def metadata_loss(network: AuxiliaryNetwork, encoded: Tensor, predicted: Tensor) -> Tensor:
    """The mean over columns of cross-entropy or squared error, each over the rows that have a value."""
    losses = []
    for i, (column, outputs) in enumerate(network.by_column(predicted).items()):
        # Every cell of a map of conditions predicts its image's metadata.
        outputs = ops.reshape(outputs, (ops.shape(outputs)[0], -1, column.width))
        known = ops.logical_not(ops.isnan(encoded[:, i]))
        truth = ops.where(known, encoded[:, i], 0)[:, None]  # A weight of zero would not stop a NaN.
        if column.categories:
            errors = -ops.one_hot(ops.cast(truth, "int32"), column.width) * ops.log_softmax(outputs)
        else:
            errors = ops.square(outputs - truth[..., None])
        losses.append(weighted_mean(ops.mean(ops.sum(errors, axis=2), axis=1), ops.cast(known, "float32")))
    return sum(losses) / len(losses)


def _task_part(sample_weight: Any) -> Any:
    """Keras hands out one array of weights to every target."""
    return sample_weight["task"] if isinstance(sample_weight, Mapping) else sample_weight
