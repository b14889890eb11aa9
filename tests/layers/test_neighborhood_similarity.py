import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_condnets.errors import InputError
from keras_condnets.layers import NeighborhoodSimilarity
from tests.ops import similarity_oracle as oracle

# One input for each method: all pairs, shifts and tiles.
METHODS = pytest.mark.parametrize(("shape", "size"), [((2, 6, 7, 8), 5), ((2, 13, 11, 4), 3), ((2, 13, 11, 9), 5)])
shapes = st.tuples(st.integers(1, 3), st.integers(1, 16), st.integers(1, 16), st.integers(2, 20))
settings = st.fixed_dictionaries(
    {
        "size": st.sampled_from([3, 5, 9]),
        "include_center": st.booleans(),
        "centering_window": st.none() | st.integers(2, 20),
    }
)


def features(shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def with_gradient(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x := tf.convert_to_tensor(x))
        y = layer(x)
    return y, tape.gradient(y, x)


def model_of(layer, shape):
    image = keras.Input(shape)
    return keras.Model(image, layer(image))


@given(shapes, settings)
def test_matches_the_definition(shape, settings):
    x, layer = features(shape), NeighborhoodSimilarity(**settings)
    y = layer(x)
    assert y.shape == layer.compute_output_shape(shape)
    np.testing.assert_allclose(y, oracle.similarity(x, **settings), atol=1e-4)


@given(shapes, settings, st.floats(-100, 100), st.floats(0.01, 100), st.sampled_from([-1, 1]))
def test_ignores_shifting_scaling_negating_and_rotating(shape, settings, shift, scale, sign):
    layer = NeighborhoodSimilarity(**settings, epsilon=1e-20, dtype="float64")
    x = features(shape).astype("float64")
    rotation, _ = np.linalg.qr(np.random.default_rng(1).normal(size=(shape[3], shape[3])))
    for changed in (x + shift * np.arange(shape[3]), sign * scale * x, x @ rotation):
        np.testing.assert_allclose(layer(changed), layer(x), atol=1e-8)


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("brightness", [0, 0.1, 254.7, 65535, -3e9])
def test_flat_image_gives_zero_and_a_finite_gradient(brightness, window):
    flat = np.full((1, 37, 41, 8), brightness, "float32")
    y, gradient = with_gradient(NeighborhoodSimilarity(5, centering_window=window), flat)
    assert not np.any(y)
    assert np.isfinite(gradient).all()


@METHODS
def test_a_nan_image_does_not_spoil_the_others_outputs(shape, size):
    x = features((3, *shape[1:]))
    x[1] = np.nan
    np.testing.assert_allclose(NeighborhoodSimilarity(size)(x)[::2], oracle.similarity(x[::2], size), atol=1e-5)


@pytest.mark.parametrize("window", [5, 6])
def test_reach_is_how_far_a_pixel_is_felt(window):
    layer, x = NeighborhoodSimilarity(3, centering_window=window), features((1, 21, 21, 4))
    poked = x.copy()
    poked[0, 10, 10] += 5
    felt = np.argwhere(np.abs(layer(poked) - layer(x)).max(axis=(0, 3)) > 1e-5)
    assert np.abs(felt - 10).max() == layer.reach
    assert NeighborhoodSimilarity(3).reach is None


@METHODS
@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [("float64", 1e-12), ("float16", 1e-3), ("mixed_float16", 1e-3), ("bfloat16", 8e-3), ("mixed_bfloat16", 8e-3)],
)
def test_follows_the_dtype_policy(shape, size, policy, tolerance):
    layer = NeighborhoodSimilarity(size, dtype=policy)
    x = tf.cast(1000 * features(shape), layer.compute_dtype)  # The squares of these overflow float16.
    y, gradient = with_gradient(layer, x)
    assert y.dtype == gradient.dtype == layer(keras.Input(shape[1:])).dtype == layer.compute_dtype
    np.testing.assert_allclose(tf.cast(y, "float64"), oracle.similarity(tf.cast(x, "float64"), size), atol=tolerance)
    assert np.isfinite(tf.cast(gradient, "float64")).all()


def test_sixteen_bit_pixels_survive_mixed_precision():
    x = 65535 - np.abs(100 * features((1, 6, 6, 3)))
    np.testing.assert_allclose(NeighborhoodSimilarity(3, dtype="mixed_float16")(x), oracle.similarity(x, 3), atol=1e-3)


@METHODS
@pytest.mark.parametrize("xla", [False, True])
def test_a_graph_of_any_batch_size_agrees_with_eager(shape, size, xla):
    x, layer = features(shape), NeighborhoodSimilarity(size)
    signature = [tf.TensorSpec((None, *shape[1:]))]
    graph = tf.function(lambda x: with_gradient(layer, x), input_signature=signature, jit_compile=xla)
    assert graph.get_concrete_function().output_shapes[0].as_list() == list(layer(keras.Input(shape[1:])).shape)
    for traced, eager in zip(graph(x), with_gradient(layer, x), strict=True):
        np.testing.assert_allclose(traced, eager, atol=1e-4)


def test_saved_model_reloads_and_trains_the_layer_below(tmp_path):
    layer = NeighborhoodSimilarity(np.int64(3), include_center=True, centering_window=5, epsilon=1e-3)
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(4, 1), layer])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    x = features((4, 9, 9, 3))
    assert loaded.layers[-1].get_config() == layer.get_config()
    np.testing.assert_array_equal(loaded(x), model(x))

    loaded.compile(keras.optimizers.Adam(0.05), "mse")
    losses = loaded.fit(x, oracle.similarity(x, 3, True, 5), epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    "bad",
    [{"size": size} for size in (4, 1, -3, 5.0, "5", (5, 5))]
    + [{"centering_window": window} for window in (0, 1, 2.5, True)]
    + [{"epsilon": epsilon} for epsilon in (0, -1, float("nan"), "small")],
)
def test_bad_argument_is_named(bad):
    with pytest.raises(InputError, match=f"Received: {next(iter(bad))}="):
        NeighborhoodSimilarity(**{"size": 5, **bad})


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, None), (4, 8, 8, None), (2, 4, 8, 8, 3)])
def test_input_must_be_images_or_volumes_with_known_channels(shape):
    with pytest.raises(InputError, match="batch, height, width, channels"):
        NeighborhoodSimilarity(3)(keras.Input(shape))


@pytest.mark.parametrize(("size", "window"), [(3, None), (5, 4)])
def test_in_a_volume_the_neighborhood_is_a_cube(size, window):
    x, layer = features((2, 9, 8, 7, 4)), NeighborhoodSimilarity(size, centering_window=window)
    assert layer(keras.Input(x.shape[1:])).shape == (None, 9, 8, 7, size**3 - 1)
    np.testing.assert_allclose(layer(x), oracle.similarity(x, size, centering_window=window), atol=1e-4)
    assert not np.any(layer(np.full_like(x, 254.7)))


def test_a_cube_may_have_no_more_neighbours_than_the_largest_square():
    with pytest.raises(InputError, match=r"from 3 to 21\. Received: size=23"):
        NeighborhoodSimilarity(23)(keras.Input((8, 8, 8, 3)))


@pytest.mark.parametrize(("sides", "size"), [((6, 7), 5), ((None, None), 3), ((None, None), 5)])
def test_converts_to_onnx_and_litert_builtins(sides, size):
    tf2onnx, onnxruntime = pytest.importorskip("tf2onnx"), pytest.importorskip("onnxruntime")
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    model, signature = model_of(NeighborhoodSimilarity(size), (*sides, 9)), [tf.TensorSpec((None, *sides, 9), name="x")]
    graph = tf.function(model, input_signature=signature)
    session = onnxruntime.InferenceSession(tf2onnx.convert.from_function(graph, signature)[0].SerializeToString())
    flatbuffer = tf.lite.TFLiteConverter.from_concrete_functions([graph.get_concrete_function()], model).convert()
    lite = litert.Interpreter(model_content=flatbuffer).get_signature_runner()
    for batch, free in ((2, (13, 22)), (1, (2, 3))):
        x = features((batch, *(sides if all(sides) else free), 9))
        for (y,) in (session.run(None, {"x": x}), lite(x=x).values()):
            np.testing.assert_allclose(y, oracle.similarity(x, size), atol=1e-5)
