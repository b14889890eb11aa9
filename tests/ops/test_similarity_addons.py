"""The layer against an independent C++ kernel: TensorFlow Addons' CorrelationCost, in its own environment."""

import os
import subprocess

import numpy as np
import pytest
import tensorflow as tf

from keras_condnets.layers import NeighborhoodSimilarity

PYTHON = os.environ.get("KERAS_CONDNETS_TF215_PYTHON")
CASES = [((2, 12, 12, 121), 11), ((2, 37, 26, 16), 5), ((1, 30, 41, 64), 11), ((3, 17, 9, 3), 3), ((1, 3, 2, 8), 7)]
ADDONS = """
import pathlib, sys
import numpy as np, tensorflow as tf
from benchmarks.nsl_peers import addons

# On several threads, Addons' gradient differs from run to run.
tf.config.threading.set_intra_op_parallelism_threads(1)
for path in list(pathlib.Path(sys.argv[1]).iterdir()):
    case = dict(np.load(path))
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(case["x"]))
        y = addons(x, int(case["size"]))
    np.savez(path, y=y, gradient=tape.gradient(y, x, tf.constant(case["g"])))
"""


@pytest.mark.skipif(not PYTHON, reason="needs TensorFlow Addons: set KERAS_CONDNETS_TF215_PYTHON to its interpreter")
def test_values_and_gradient_match_correlation_cost(tmp_path, pytestconfig):
    ours = {}
    for number, (shape, size) in enumerate(CASES):
        x, g = tf.random.normal(shape), tf.random.normal((*shape[:3], size**2 - 1))
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = NeighborhoodSimilarity(size)(x)
        path = tmp_path / f"{number}.npz"
        np.savez(path, x=x, g=g, size=size)
        ours[path] = y, tape.gradient(y, x, g)

    subprocess.run([PYTHON, "-c", ADDONS, tmp_path], cwd=pytestconfig.rootpath, check=True)

    for path, (y, gradient) in ours.items():
        with np.load(path) as theirs:
            np.testing.assert_allclose(y, theirs["y"], atol=1e-5)
            np.testing.assert_allclose(gradient, theirs["gradient"], atol=1e-4, rtol=1e-4)
