"""The bare model as ONNX or LiteRT, through Keras's own exporters, checked in each one's own runtime."""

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
from keras_condnets.serving.checking import Fault, blaming, check_last_layer, compare, keras_answer, sample_images
from keras_condnets.serving.protocol import INPUTS, PIXELS, Manifest
from keras_condnets.types import Array


class Converter(ABC):
    file: ClassVar[str]
    runtime: ClassVar[str]

    @abstractmethod
    def convert(self, model: keras.Model, spec: tf.TensorSpec, path: Path) -> None: ...

    @abstractmethod
    def run(self, path: Path, batch: Array) -> Array: ...

    def write(self, model: keras.Model, manifest: Manifest, folder: Path) -> None:
        # Two sizes, since a converter may freeze a shape that was meant to be free.
        batches = [sample_images(model), sample_images(model, 2, larger=True)]
        with tempfile.TemporaryDirectory() as scratch, blaming(model, partial(self._trial, Path(scratch))):
            self._write_checked(model, (None, *model.inputs[0].shape[1:]), batches, folder)
        check_last_layer(model, keras_answer(model, batches[0]))

    def _trial(self, folder: Path, model: keras.Model, inputs: Array) -> None:
        self._write_checked(model, inputs.shape, [inputs], folder)

    def _write_checked(
        self, model: keras.Model, shape: tuple[int | None, ...], batches: list[Array], folder: Path
    ) -> None:
        try:
            self.convert(model, tf.TensorSpec(shape, "float32", INPUTS[PIXELS]), folder / self.file)
            answers = [self.run(folder / self.file, batch) for batch in batches]
        except (InputError, OSError):
            raise
        except Exception as error:  # The converters and runtimes share no narrower class.
            raise Fault(f"does not run in {self.runtime}: {' '.join(str(error).split())[-500:]}") from error
        for batch, found in zip(batches, answers, strict=True):
            compare(found, keras_answer(model, batch))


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
