import itertools
from functools import partial

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from numpy.testing import assert_allclose

from keras_condnets.ops.windows import full_window_mean, window_mean


def clipped(at, length, size):
    return slice(max(at - (size - 1) // 2, 0), at + size // 2 + 1)


def nearest_full(at, length, size):
    start = min(range(max(length - size, 0) + 1), key=lambda start: abs(start + (size - 1) // 2 - at))
    return slice(start, start + size)


means = pytest.mark.parametrize(("mean", "span"), [(window_mean, clipped), (full_window_mean, nearest_full)])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def oracle(x, size, span):
    _, height, width, _ = x.shape
    y = np.empty(x.shape)
    for i, j in itertools.product(range(height), range(width)):
        y[:, i, j] = x[:, span(i, height, size), span(j, width, size)].mean((1, 2), dtype="float64")
    return y


@means
@given(height=st.sampled_from([1, 2, 15, 16, 17, 32, 50]), width=st.integers(1, 20), size=st.integers(1, 60))
def test_follows_the_definition(mean, span, height, width, size):
    x = noise(2, height, width, 3)
    assert_allclose(mean(ops.convert_to_tensor(x), size), oracle(x, size, span), atol=2e-6)


@means
@pytest.mark.parametrize("size", [4, 5, 25])
@pytest.mark.parametrize("xla", [False, True])
def test_gradient_is_the_transpose_at_any_run_time_size(mean, span, size, xla):
    x, upstream, direction = (noise(2, 19, 8, 3, seed=seed) for seed in range(3))
    if keras.backend.backend() == "jax":
        jax = pytest.importorskip("jax")
        function = partial(mean, size=size)
        y, pull_back = jax.vjp(jax.jit(function) if xla else function, x)
        (gradient,) = pull_back(upstream)
    else:
        tf = pytest.importorskip("tensorflow")

        @tf.function(input_signature=[tf.TensorSpec((None, None, None, 3))], jit_compile=xla, autograph=False)
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = mean(x, size)
            assert y.shape[-1] == 3
            return y, tape.gradient(y, x, tf.constant(upstream))

        y, gradient = step(x)
    assert_allclose(y, oracle(x, size, span), atol=2e-6)
    assert_allclose(np.sum(gradient * direction), np.sum(upstream * oracle(direction, size, span)), atol=2e-5)


@pytest.mark.parametrize("mean", [window_mean, full_window_mean])
def test_far_end_of_a_long_bright_map_is_as_accurate_as_a_tile(mean):
    x = ops.convert_to_tensor(10 + noise(1, 3000, 40, 2))
    assert_allclose(mean(x[:, 2903:], 25)[:, 12:], mean(x, 25)[:, 2915:], rtol=0, atol=1e-5)
