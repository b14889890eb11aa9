import subprocess
import sys
import weakref
from importlib import import_module

import numpy as np
import pytest
import tensorflow as tf

import keras_condnets as kc
from keras_condnets import runtime

PRIVATE = {
    "numpy._core._multiarray_umath": "__cpu_features__",
    "tensorflow.python.util._pywrap_util_port": "IsMklEnabled",
    "tensorflow.python.framework.ops": "gradient_registry",
}


@pytest.mark.parametrize("module", PRIVATE)
@pytest.mark.parametrize("stand_in", ["no_such_module", "string"], ids=["module_gone", "name_gone"])
def test_prediction_works_when_a_private_name_has_moved(monkeypatch, module, stand_in):
    model, image = kc.models.cifar_net(widths=(4,), input_size=8), np.full((8, 8, 3), 90, "uint8")
    expected = model(image[None])[0]
    assert runtime._private(module, PRIVATE[module], None) is not None, "it has moved: look up its new place"
    # Hidden from us alone, since its own library needs it.
    monkeypatch.setattr(runtime, "import_module", lambda name: import_module(stand_in if name == module else name))
    assert runtime._private(module, PRIVATE[module], None) is None
    assert {runtime.has_bfloat16(), runtime.stalls_on_one_image()} <= {True, False}
    with runtime.disposable_graphs():
        np.testing.assert_allclose(kc.predict(model, image).probabilities, expected, atol=1e-6)


def test_graphs_with_a_custom_gradient_are_freed():
    square = tf.custom_gradient(lambda x: (x * x, lambda upstream: 2 * x * upstream))

    def trace():
        return weakref.ref(tf.function(lambda x: square(x)).get_concrete_function(tf.TensorSpec(())).graph)

    outside = trace()
    with runtime.disposable_graphs():
        inside = trace()
    assert (outside() is None, inside() is None) == (False, True)


def test_it_loads_without_tensorflow():
    code = "import runpy, sys; sys.modules['tensorflow'] = None; runpy.run_path(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, runtime.__file__], check=True)
