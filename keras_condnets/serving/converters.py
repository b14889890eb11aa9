"""A model as ONNX or LiteRT, through Keras's own exporters, checked in each one's own runtime."""

import os
import tempfile
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import ClassVar

import keras
import numpy as np
import tensorflow as tf

from keras_condnets.errors import InputError, import_extra
from keras_condnets.inference.network import KerasNetwork
from keras_condnets.ops.bilinear import resize
from keras_condnets.serving import verify
from keras_condnets.serving.protocol import INPUTS, PIXELS, Manifest
from keras_condnets.serving.signatures import central_crop
from keras_condnets.serving.verify import Fault, compare, keras_output
from keras_condnets.types import Array, Tensor


class _AsPredicted(keras.Model):
    """What `predict` runs, with the model's crop and input range, so that no caller of the file can forget them."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name=model.name)
        network = KerasNetwork(model)
        self.model, self.built = model, True
        self.forward, self.crop, self.side = network.forward, network.description.crop, network.spec.shape[1]

    def call(self, images: Tensor) -> Tensor:
        images = central_crop(images, self.crop) if self.crop else images
        return self.forward(resize(images, self.side, self.side) if self.side else images)


class Converter(ABC):
    file: ClassVar[str]
    runtime: ClassVar[str]

    @abstractmethod
    def convert(self, model: keras.Model, spec: tf.TensorSpec, path: Path) -> None: ...

    @abstractmethod
    def run(self, path: Path, batch: Array) -> Array: ...

    def write(self, model: keras.Model, manifest: Manifest, folder: Path) -> None:
        # Two sizes, since a converter may freeze a shape that was meant to be free.
        batches = [verify.sample_requests(model), verify.sample_requests(model, 2, larger=True)]
        description, (_, height, width, _) = manifest.description, model.inputs[0].shape
        size = (None, None) if description.crop else (height, width)
        # `predict` takes no model with a fixed oblong input. One that needs nothing added is exported as it is.
        exported = _AsPredicted(model) if height == width or description.crop or description.input_range else model
        with (
            tempfile.TemporaryDirectory() as scratch,
            verify.naming_the_layer(model, partial(self._trial, Path(scratch))),
        ):
            self._write_checked(exported, (None, *size, manifest.channels), batches, folder)
            verify.compare_traced(model, verify.sample_images(model))
        verify.check_last_layer(model, keras_output(exported, batches[0]))

    def _trial(self, folder: Path, model: keras.Model, inputs: Array) -> None:
        self._write_checked(model, inputs.shape, [inputs], folder)

    def _write_checked(
        self, model: keras.Model, shape: tuple[int | None, ...], batches: list[Array], folder: Path
    ) -> None:
        try:
            self.convert(model, tf.TensorSpec(shape, "float32", INPUTS[PIXELS]), folder / self.file)
            outputs = [self.run(folder / self.file, batch) for batch in batches]
        except InputError, OSError, tf.errors.ResourceExhaustedError, tf.errors.OutOfRangeError:  # A full disk.
            raise
        except Exception as error:  # The converters and runtimes share no narrower class.
            raise Fault(f"does not run in {self.runtime}: {' '.join(str(error).split())[-500:]}") from error
        for batch, found in zip(batches, outputs, strict=True):
            compare(found, keras_output(model, batch))


class Onnx(Converter):
    file, runtime = "model.onnx", "ONNX Runtime"

    def convert(self, model: keras.Model, spec: tf.TensorSpec, path: Path) -> None:
        import_extra("tf2onnx", "onnx")
        model.export(str(path), format="onnx", verbose=False, input_signature=[spec])

    def run(self, path: Path, batch: Array) -> Array:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        session = import_extra("onnxruntime", "onnx").InferenceSession(path, providers=["CPUExecutionProvider"])
        return np.asarray(session.run(None, {session.get_inputs()[0].name: batch})[0])


class LiteRT(Converter):
    file, runtime = "model.tflite", "LiteRT"

    def convert(self, model: keras.Model, spec: tf.TensorSpec, path: Path) -> None:
        import_extra("ai_edge_litert", "litert")
        # By default Keras also allows TensorFlow's own ops, which the stock runtime lacks.
        builtins = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}
        model.export(str(path), format="litert", verbose=False, input_signature=[spec], target_spec=builtins)

    def run(self, path: Path, batch: Array) -> Array:
        interpreter = import_extra("ai_edge_litert.interpreter", "litert").Interpreter(model_content=path.read_bytes())
        (output,) = interpreter.get_signature_runner("serving_default")(**{INPUTS[PIXELS]: batch}).values()
        return np.asarray(output)
