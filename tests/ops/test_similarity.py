import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_condnets.ops.similarity import neighborhood_similarity, pair_products, shift_products, tile_products
from tests.ops import similarity_oracle as oracle

shapes = st.tuples(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19), st.integers(1, 20))
sizes = st.sampled_from([3, 5, 7, 11])


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def check_products(run, shape, size, include_center):
    """`run(u, g)` gives the products of `u`, and the gradient at `u` when `g` arrives at them."""
    u, g = normal(shape), normal((*shape[:-1], size ** len(shape[1:-1]) - (not include_center)), seed=1)
    y, d = run(tf.constant(u), tf.constant(g))
    np.testing.assert_allclose(y, oracle.neighbour_products(u, size, include_center), atol=1e-11)
    np.testing.assert_allclose(d, oracle.neighbour_products_gradient(u, g, size, include_center), atol=1e-11)


def both_ways(products, size, include_center):
    def run(u, g):
        y, pull_back = products(u, size, include_center)
        return y, pull_back(g)

    return run


@pytest.mark.parametrize("products", [pair_products, shift_products, tile_products])
@given(shape=shapes, size=sizes, include_center=st.booleans())
def test_every_method_gives_the_products_and_their_gradient(products, shape, size, include_center):
    check_products(both_ways(products, size, include_center), shape, size, include_center)


@pytest.mark.parametrize("products", [pair_products, shift_products, tile_products])
@pytest.mark.parametrize(
    ("shape", "size", "include_center"),
    [
        ((3, 13, 5), 5, False),
        ((2, 4, 5, 7, 3), 3, False),
        ((1, 7, 3, 6, 17), 5, True),
        ((3, 1, 9, 2, 9), 5, False),
        ((2, 6, 1, 1, 2), 3, True),
        ((2, 3, 2, 4, 5, 4), 3, False),
    ],
)
def test_every_method_takes_a_grid_of_any_dimension(products, shape, size, include_center):
    check_products(both_ways(products, size, include_center), shape, size, include_center)


@pytest.mark.parametrize("products", [shift_products, tile_products])
def test_one_graph_takes_any_volume_and_its_bands_may_cut_through_slices(products):
    signature = [tf.TensorSpec((None, None, None, None, depth), "float64") for depth in (9, 26)]
    graph = tf.function(both_ways(products, 3, False), input_signature=signature, autograph=False)
    for shape in [(2, 9, 7, 5), (1, 1, 1, 1), (3, 2, 11, 4), (1, 12, 1, 7), (0, 3, 3, 3)]:
        check_products(graph, (*shape, 9), 3, False)


@pytest.mark.parametrize("numbers", [1, 20_000, 50_000])
@pytest.mark.parametrize(("products", "channels"), [(shift_products, 9), (shift_products, 17), (tile_products, 9)])
def test_bands_leave_no_seams(monkeypatch, products, channels, numbers):
    monkeypatch.setattr("keras_condnets.ops.similarity._BAND_NUMBERS", numbers)
    check_products(both_ways(products, 5, False), (3, 23, 17, channels), 5, False)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(
    ("products", "size", "channels"), [(shift_products, 3, 4), (shift_products, 3, 17), (tile_products, 5, 4)]
)
def test_one_graph_takes_any_batch_and_image_size(products, size, channels, xla):
    signature = [tf.TensorSpec((None, None, None, depth), "float64") for depth in (channels, size**2 - 1)]
    graph = tf.function(both_ways(products, size, False), input_signature=signature, jit_compile=xla)
    for shape in [(2, 21, 10), (1, 1, 1)] + ([] if xla else [(5, 2, 31), (1, 40, 1), (0, 6, 6)]):
        check_products(graph, (*shape, channels), size, False)


@pytest.mark.parametrize("window", [None, 3, 4])
@pytest.mark.parametrize("epsilon", [1e-6, 0.5])
@pytest.mark.parametrize(
    ("shape", "size"), [((2, 4, 5, 3), 5), ((1, 9, 8, 2), 3), ((1, 11, 10, 7), 5), ((2, 4, 5, 6, 33), 3)]
)
def test_gradient_matches_finite_differences(shape, size, epsilon, window):
    x, g = normal(shape), normal((*shape[:-1], size ** len(shape[1:-1])), seed=1)
    with tf.GradientTape() as tape:
        tape.watch(tensor := tf.constant(x))
        y = neighborhood_similarity(tensor, size, True, window, epsilon)
    gradient = tape.gradient(y, tensor, tf.constant(g)).numpy()

    np.testing.assert_allclose(y, oracle.similarity(x, size, True, window, epsilon), atol=1e-11)
    for seed in range(2, 6):
        step = 1e-7 * normal(shape, seed)
        ahead, behind = (oracle.similarity(z, size, True, window, epsilon) for z in (x + step, x - step))
        assert np.vdot(gradient, 2 * step) == pytest.approx(np.vdot(g, ahead - behind), rel=1e-5)


@pytest.mark.parametrize("graph", [False, True])
def test_a_penalty_on_the_gradient_has_the_right_gradient(graph):
    def penalty(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(neighborhood_similarity(x, 3) ** 3)
            value = tf.reduce_sum(inner.gradient(loss, x) ** 2)
        return value, outer.gradient(value, x)

    run = tf.function(penalty) if graph else penalty
    x, step = tf.constant(normal((1, 4, 4, 3))), 1e-6 * normal((1, 4, 4, 3), seed=1)
    assert np.vdot(run(x)[1], 2 * step) == pytest.approx(float(run(x + step)[0] - run(x - step)[0]), rel=1e-5)
