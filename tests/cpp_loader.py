"""Running SavedModels the way a stock TF Serving does: in TensorFlow's C++ loader, with XLA off. Linux only.

The work happens in a child process that runs this file on the standard library alone. It imports neither
TensorFlow's Python nor this package, so whatever a graph needs from either is missing there, as on a server.
"""

import ctypes
import importlib.util
import math
import os
import pickle
import subprocess
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

STRING, STRING_SIZE = 7, 24  # TF_STRING, and sizeof(TF_TString).


class LoaderError(RuntimeError):
    """TensorFlow's own message, from loading or from running."""


def run_in_cpp_loader(*requests, python=sys.executable, return_errors=False):
    """For each `(saved_model, signature, batch)`, a dict of the signature's outputs as arrays.

    `batch` is an array, or a list of bytes. Strings come back as object arrays of bytes. All requests share one
    process, whose TensorFlow is that of the interpreter `python`. A failure raises `LoaderError` or, with
    `return_errors`, takes the place of its request's outputs.
    """
    import numpy as np
    import tensorflow as tf
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    def job(folder, signature, batch):
        (graph,) = SavedModel.FromString(Path(folder, "saved_model.pb").read_bytes()).meta_graphs
        assert signature in graph.signature_def, list(graph.signature_def)
        (source,) = graph.signature_def[signature].inputs.values()
        array = np.asarray(batch, tf.as_dtype(source.dtype).as_numpy_dtype)
        content = array.ravel().tolist() if source.dtype == STRING else array.tobytes()
        fetches = {name: info.name for name, info in graph.signature_def[signature].outputs.items()}
        return os.fspath(folder), source.name, (source.dtype, array.shape, content), fetches

    def as_array(dtype, shape, content):
        flat = np.array(content, object) if dtype == STRING else np.frombuffer(content, tf.as_dtype(dtype).name)
        return flat.reshape(shape)

    jobs = pickle.dumps([job(*request) for request in requests])
    child = subprocess.run([python, "-I", __file__], input=jobs, capture_output=True)
    if child.returncode:
        raise LoaderError(f"The loader's process ended with {child.returncode}: {child.stderr.decode()[-2000:]}")
    results = [
        LoaderError(reply) if isinstance(reply, str) else {name: as_array(*tensor) for name, tensor in reply.items()}
        for reply in pickle.loads(child.stdout)
    ]
    for result in results:
        if isinstance(result, LoaderError) and not return_errors:
            raise result
    return results


class Endpoint(ctypes.Structure):
    """TF_Output: one output of one operation."""

    _fields_ = (("operation", c_void_p), ("index", c_int))


class Runtime:
    """The part of tensorflow/c/c_api.h that loads and runs a model."""

    def __init__(self):
        package = Path(importlib.util.find_spec("tensorflow").origin).parent
        for name in ("framework", "cc"):
            self.library = ctypes.CDLL(str(package / f"libtensorflow_{name}.so.2"), ctypes.RTLD_GLOBAL)
        self.library["_ZN10tensorflow21DisableXlaCompilationEv"]()  # tensorflow::DisableXlaCompilation()
        self.status, self.loaded = self.new("TF_NewStatus"), {}

    def call(self, name, *arguments, returns=None):
        function = self.library[name]
        function.restype = returns
        return function(*arguments)

    def new(self, name, *arguments):
        return c_void_p(self.call(name, *arguments, returns=c_void_p))

    def raise_on_failure(self):
        if self.call("TF_GetCode", self.status, returns=c_int):
            raise LoaderError(self.call("TF_Message", self.status, returns=c_char_p).decode(errors="replace"))

    def load(self, folder):
        if folder not in self.loaded:
            graph, options, tags = self.new("TF_NewGraph"), self.new("TF_NewSessionOptions"), (c_char_p * 1)(b"serve")
            arguments = (options, None, os.fsencode(folder), tags, 1, graph, None, self.status)
            session = self.new("TF_LoadSessionFromSavedModel", *arguments)
            self.raise_on_failure()
            self.loaded[folder] = graph, session
        return self.loaded[folder]

    def endpoints(self, graph, names):
        found = [
            Endpoint(self.new("TF_GraphOperationByName", graph, operation.encode()), int(index))
            for operation, index in (name.split(":") for name in names)
        ]
        return (Endpoint * len(found))(*found)

    def strings_in(self, tensor, count):
        start = self.new("TF_TensorData", tensor).value
        return [c_void_p(start + STRING_SIZE * i) for i in range(count)]

    def write(self, dtype, shape, content):
        size = c_size_t(len(content) * (STRING_SIZE if dtype == STRING else 1))
        tensor = self.new("TF_AllocateTensor", dtype, (c_int64 * len(shape))(*shape), len(shape), size)
        if dtype == STRING:
            for string, text in zip(self.strings_in(tensor, len(content)), content, strict=True):
                self.call("TF_StringInit", string)
                self.call("TF_StringCopy", string, text, c_size_t(len(text)))
        else:
            ctypes.memmove(self.new("TF_TensorData", tensor), content, len(content))
        return tensor

    def read(self, tensor):
        dtype, rank = (self.call(name, tensor, returns=c_int) for name in ("TF_TensorType", "TF_NumDims"))
        shape = [self.call("TF_Dim", tensor, axis, returns=c_int64) for axis in range(rank)]

        def content(holder, start, size):
            return ctypes.string_at(self.new(start, holder), self.call(size, holder, returns=c_size_t))

        if dtype != STRING:
            return dtype, shape, content(tensor, "TF_TensorData", "TF_TensorByteSize")
        strings = self.strings_in(tensor, math.prod(shape))
        return dtype, shape, [content(string, "TF_StringGetDataPointer", "TF_StringGetSize") for string in strings]

    def run(self, folder, feed, tensor, fetches):
        graph, session = self.load(folder)
        results = (c_void_p * len(fetches))()
        inputs = self.endpoints(graph, [feed]), (c_void_p * 1)(self.write(*tensor)), 1
        outputs = self.endpoints(graph, fetches.values()), results, len(fetches)
        self.call("TF_SessionRun", session, None, *inputs, *outputs, None, 0, None, self.status)
        self.raise_on_failure()
        return {name: self.read(c_void_p(result)) for name, result in zip(fetches, results, strict=True)}


if __name__ == "__main__":
    runtime, replies = Runtime(), []
    for arguments in pickle.load(sys.stdin.buffer):
        try:
            replies.append(runtime.run(*arguments))
        except LoaderError as error:
            replies.append(str(error))
    pickle.dump(replies, sys.stdout.buffer)
