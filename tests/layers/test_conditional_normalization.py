import subprocess
import sys

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

from keras_condnets.errors import InputError
from keras_condnets.layers.conditional_normalization import ConditionalNormalization

on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs the TensorFlow backend")

# Settings, and the shape of the condition, for features of (3, 6, 10, 8) or of the shape that "features" gives.
VOLUME = {"features": (2, 5, 6, 8, 8)}
VARIANTS = {
    "batch": ({"kind": "batch"}, None),
    "batch-vector": ({"kind": "batch"}, (3, 2)),
    "batch-ragged-map": ({"kind": "batch", "cell": 4}, (3, 2, 3, 2)),
    "none-ragged-map": ({"kind": "none", "cell": 4}, (3, 2, 3, 2)),
    "group-vector": ({"groups": 2}, (3, 2)),
    "group-full-map": ({"groups": 2}, (3, 6, 10, 2)),
    "group-coarse-map": ({"groups": 2}, (3, 3, 2, 2)),
    "window": ({"groups": 4, "window": 3, "cell": 2}, None),
    "window-ragged-map": ({"groups": 2, "window": 3, "cell": 4}, (3, 2, 3, 2)),
    "window-of-pixels-coarse-map": ({"groups": 2, "window": 5}, (3, 3, 2, 2)),
    "volume-batch-ragged-map": ({**VOLUME, "kind": "batch", "cell": 3}, (2, 2, 2, 3, 2)),
    "volume-group-coarse-map": ({**VOLUME, "groups": 2}, (2, 1, 3, 2, 2)),
    "volume-window-vector": ({**VOLUME, "groups": 2, "window": 3, "cell": 2}, (2, 2)),
}
variants = pytest.mark.parametrize(("settings", "condition_shape"), VARIANTS.values(), ids=VARIANTS)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def pack(x, z=None):
    return x if z is None else [x, z]


def run(layer, x, z=None, **kwargs):
    return ops.convert_to_numpy(layer(pack(x, z), **kwargs))


def trained(x, z=None, **settings):
    """A layer with none of its weights at their starting values."""
    layer = ConditionalNormalization(**settings)
    layer.build(x.shape if z is None else [x.shape, z.shape])
    layer.set_weights([0.3 + np.abs(noise(*w.shape, seed=i)) / 3 for i, w in enumerate(layer.weights)])
    return layer


def example(settings, condition_shape):
    settings = dict(settings)
    x, z = noise(*settings.pop("features", (3, 6, 10, 8))), condition_shape and noise(*condition_shape)
    return trained(x, z, **settings), x, z


def oracle(layer, x, z=None):
    """The definition in training mode, pixel by pixel, in float64."""
    x = x.astype("float64")
    weights = {w.name: w.numpy().astype("float64") for w in layer.weights}
    batch, *sides, channels = x.shape
    y = np.empty_like(x)
    for pixel in np.ndindex(*sides):
        if layer.kind == "none":
            mean, variance = 0, 1 - layer.epsilon
        elif layer.kind == "batch":
            mean, variance = (f(x.reshape(-1, channels), 0) for f in (np.mean, np.var))
        else:
            cell, reach = layer.cell or 1, layer.window // 2 if layer.window else max(sides)
            near = (np.abs(np.arange(n) // cell - at // cell) <= reach for n, at in zip(sides, pixel, strict=True))
            grouped = x[:, *np.ix_(*near)].reshape(batch, -1, layer.groups, channels // layer.groups)
            mean, variance = (f(grouped, (1, 3)).repeat(channels // layer.groups, 1) for f in (np.mean, np.var))
        scale, shift = weights.get("gamma", 1), weights.get("beta", 0)
        if z is not None:
            here = z if z.ndim == 2 else z[:, *np.array(pixel) // (layer.cell or np.array(sides) // z.shape[1:-1])]
            scale, shift = scale + here @ weights["scale_kernel"], shift + here @ weights["shift_kernel"]
        y[:, *pixel] = (x[:, *pixel] - mean) / np.sqrt(variance + layer.epsilon) * scale + shift
    return y


def free_size_model(layer, x, z):
    inputs = [keras.Input((None,) * (t.ndim - 2) + t.shape[-1:]) for t in (x, z) if t is not None]
    return keras.Model(pack(*inputs), layer(pack(*inputs)))


def gradients(layer, inputs, upstream):
    """Of the training output's product with `upstream`, with respect to each input."""
    inputs = [ops.convert_to_tensor(t) for t in inputs]

    def loss(inputs):
        outputs, _ = layer.stateless_call(
            layer.trainable_variables, layer.non_trainable_variables, pack(*inputs), training=True
        )
        return ops.sum(outputs * upstream)

    if keras.backend.backend() == "jax":
        return pytest.importorskip("jax").grad(loss)(inputs)
    tf = pytest.importorskip("tensorflow")
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        value = loss(inputs)
    return [tf.convert_to_tensor(g) for g in tape.gradient(value, inputs)]


@variants
def test_follows_the_definition(settings, condition_shape):
    layer, x, z = example(settings, condition_shape)
    assert_allclose(run(layer, x, z, training=True), oracle(layer, x, z), atol=1e-5)


@given(
    size=st.tuples(st.integers(1, 11), st.integers(1, 11)),
    cell=st.integers(1, 5),
    window=st.sampled_from([None, 1, 3, 7]),
    groups=st.sampled_from([1, 2, 6]),
    affine=st.booleans(),
)
def test_any_size_and_ragged_cells_are_exact(size, cell, window, groups, affine):
    x, z = noise(2, *size, 6), noise(2, *(-(-n // cell) for n in size), 3)
    layer = trained(x, z, groups=groups, window=window, cell=cell, center=affine, scale=affine)
    assert_allclose(run(layer, x, z), oracle(layer, x, z), atol=1e-5)


@variants
def test_gradients_match_finite_differences_of_the_definition(settings, condition_shape):
    layer, x, z = example(settings, condition_shape)
    inputs, upstream = [t for t in (x, z) if t is not None], noise(*x.shape, seed=1)
    for index, gradient in enumerate(gradients(layer, inputs, upstream)):
        step = 1e-6 * noise(*inputs[index].shape, seed=2).astype("float64")
        up, down = ([t + sign * step if i == index else t for i, t in enumerate(inputs)] for sign in (1, -1))
        expected = np.sum((oracle(layer, *up) - oracle(layer, *down)) * upstream) / 2
        assert_allclose(np.sum(np.array(gradient) * step), expected, rtol=2e-4)


@pytest.mark.parametrize("shape", [(5, 12), (3, 5, 7, 12), (3, 2, 5, 7, 12)])
@pytest.mark.parametrize("kind", ["batch", "group"])
def test_fresh_layer_with_copied_weights_is_the_keras_layer(kind, shape):
    x, z = 2 + 3 * noise(*shape), noise(shape[0], 4)
    stock = keras.layers.BatchNormalization() if kind == "batch" else keras.layers.GroupNormalization(3)
    layer = ConditionalNormalization(kind)
    stock(x), layer([x, z])
    for index, weight in enumerate(stock.weights):
        weight.assign(0.5 + np.abs(noise(12, seed=index)))
        getattr(layer, weight.name).assign(weight)
    for training in (False, True, False):
        mode = {"training": training} if kind == "batch" else {}
        assert_allclose(run(layer, x, z, training=training), stock(x, **mode), atol=1e-5)
    for weight in stock.weights:
        assert_allclose(getattr(layer, weight.name).numpy(), weight.numpy(), atol=1e-6)


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (3, 1), (16, 4), (24, 6), (121, 11), (512, 32)])
def test_default_groups_divide_any_channel_count(channels, groups):
    x = noise(2, 2, 2, channels)
    assert_allclose(run(ConditionalNormalization(), x), keras.layers.GroupNormalization(groups)(x), atol=1e-5)


@pytest.mark.parametrize("condition_shape", [None, (3, 2), (3, 3, 5, 2)])
def test_fresh_layer_without_statistics_is_the_identity(condition_shape):
    x, z = noise(3, 6, 10, 8), condition_shape and noise(*condition_shape)
    assert_array_equal(run(ConditionalNormalization("none", center=False, scale=False), x, z, training=True), x)


def test_tile_with_a_margin_gives_what_the_whole_image_gives():
    x, z = noise(1, 70, 90, 8), noise(1, 9, 12, 3)
    x[:, :16] += 1e4
    layer = trained(x, z, window=3, cell=8)
    tile = run(layer, x[:, 16:56, 40:], z[:, 2:7, 5:])
    assert_allclose(tile[:, 8:-8, 8:], run(layer, x, z)[:, 24:48, 48:], atol=1e-6)


@variants
def test_large_means_cost_no_accuracy(settings, condition_shape):
    layer, x, z = example(settings, condition_shape)
    assert_allclose(run(layer, x + 1e5, z, training=True), oracle(layer, x + 1e5, z), rtol=2e-6, atol=1e-4)


@pytest.mark.parametrize("settings", [{"kind": "batch"}, {}, {"window": 3, "cell": 8}])
@pytest.mark.parametrize("level", [0, 65535.3])
def test_flat_image_gives_zero_and_a_finite_gradient(settings, level):
    x = np.full((2, 37, 41, 8), level, "float32")
    layer = ConditionalNormalization(**settings)
    assert_allclose(run(layer, x, training=True), 0, atol=1e-5)
    assert np.isfinite(gradients(layer, [x], noise(*x.shape))[0]).all()


@pytest.mark.parametrize("settings", [{"kind": "batch"}, {"groups": 2, "window": 3, "cell": 4}])
@pytest.mark.parametrize(
    ("policy", "tolerance"), [("mixed_float16", 1e-3), ("mixed_bfloat16", 8e-3), ("float16", 1e-3), ("float64", 1e-11)]
)
def test_precision_is_that_of_the_output_alone(settings, policy, tolerance):
    if policy == "float64" and keras.backend.backend() == "jax":
        pytest.skip("JAX has float64 off by default")
    x, z = 1e5 + 100 * noise(3, 6, 10, 8), noise(3, 2)
    layer = trained(x, z, dtype=policy, **settings)
    y = layer([x, z], training=True)
    assert keras.backend.standardize_dtype(y.dtype) == policy.removeprefix("mixed_")
    assert_allclose(np.asarray(y).astype("float64"), oracle(layer, x, z), rtol=tolerance, atol=tolerance)


@on_tensorflow
@variants
@pytest.mark.parametrize("xla", [False, True])
def test_sizes_may_be_known_only_at_run_time(settings, condition_shape, xla):
    import tensorflow as tf

    layer, x, z = example(settings, condition_shape)
    inputs, upstream = [t for t in (x, z) if t is not None], noise(*x.shape, seed=1)
    signature = [tf.TensorSpec((None,) * (t.ndim - 1) + t.shape[-1:]) for t in inputs]

    @tf.function(input_signature=signature, jit_compile=xla, autograph=False)
    def step(*inputs):
        return layer(pack(*inputs), training=True), gradients(layer, inputs, upstream)

    y, found = step(*inputs)
    assert step.get_concrete_function().structured_outputs[0].shape[-1] == 8
    assert_allclose(y, oracle(layer, x, z), atol=1e-5)
    for gradient, expected in zip(found, gradients(layer, inputs, upstream), strict=True):
        assert_allclose(gradient, expected, atol=1e-4)


@on_tensorflow
@pytest.mark.parametrize(("cell", "grid"), [(4, (3, 2)), (4, (1, 1)), (4, (2, 4)), (None, (4, 5)), (None, (3, 3))])
def test_misfit_map_is_refused_at_run_time_too(cell, grid):
    import tensorflow as tf

    layer = ConditionalNormalization(cell=cell)
    layer.build([(None, None, None, 8), (None, None, None, 2)])
    signature = [tf.TensorSpec((None, None, None, depth)) for depth in (8, 2)]
    call = tf.function(lambda x, z: layer([x, z]), input_signature=signature, autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="one_entry_per_cell"):
        call(noise(1, 6, 10, 8), noise(1, *grid, 2))


@pytest.mark.parametrize("frozen", [False, True])
def test_only_an_unfrozen_layer_changes_under_fit_after_saving_and_loading(frozen, tmp_path):
    x, z = 3 + noise(4, 6, 10, 8), noise(4, 2)
    layer = trained(x, z, kind="batch", name="norm")
    layer.trainable = not frozen
    inputs = [keras.Input(x.shape[1:]), keras.Input(z.shape[1:])]
    keras.Model(inputs, keras.layers.Dense(1)(layer(inputs))).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile("sgd", "mse")
    model.fit([x, z], noise(4, 6, 10, 1), verbose=0)
    loaded = model.get_layer("norm")
    for after, before in zip(loaded.get_weights(), layer.get_weights(), strict=True):
        assert np.array_equal(after, before) == frozen
    assert np.array_equal(run(loaded, x, z, training=True), run(layer, x, z, training=False)) == frozen


@variants
def test_saved_model_keeps_its_answer(settings, condition_shape, tmp_path):
    layer, x, z = example({**settings, "epsilon": 0.1, "center": False}, condition_shape)
    free_size_model(layer, x, z).save(tmp_path / "model.keras")
    assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(pack(x, z)), run(layer, x, z))


@on_tensorflow
def test_converts_to_onnx_and_litert_builtins_with_a_free_image_size(tmp_path):
    import tensorflow as tf

    pytest.importorskip("tf2onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    image = keras.Input((None, None, 8), name="image")
    z = keras.layers.MaxPooling2D(4, padding="same")(image)
    y = image
    for settings in ({"kind": "batch"}, {}, {"window": 3}):
        y = ConditionalNormalization(cell=4, **settings)([y, z])
    model = keras.Model(image, y)
    model.set_weights([0.3 + np.abs(noise(*w.shape)) / 9 for w in model.weights])
    x = noise(2, 13, 18, 8)
    expected = model(x)

    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_allclose(session.run(None, {"image": x})[0], expected, atol=1e-4)

    model.export(tmp_path / "saved", verbose=False)
    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert()
    serve = litert.Interpreter(model_content=converted).get_signature_runner("serving_default")
    assert_allclose(serve(image=x)["output_0"], expected, atol=1e-4)


SYNCHRONIZED = """
import numpy as np, tensorflow as tf
from keras_condnets.layers.conditional_normalization import ConditionalNormalization

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
rng = np.random.default_rng(0)
x, upstream, z = (rng.normal(size=shape).astype("float32") for shape in [(5, 3, 4, 6), (5, 3, 4, 6), (5, 2)])
x += 1000 + np.arange(5).reshape(5, 1, 1, 1)

def outcome(strategy, shares):
    with strategy.scope():
        layer = ConditionalNormalization("batch", synchronized=True)
        layer.build([x.shape, z.shape])

    def step(x, z, upstream):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer([x, z], training=True)
        return y, *tape.gradient(y, [x, layer.scale_kernel.value], upstream)

    batch = strategy.experimental_distribute_values_from_function(
        lambda context: tuple(tf.constant(t[shares[context.replica_id_in_sync_group]]) for t in (x, z, upstream))
    )
    y, dx, kernel = tf.function(lambda batch: strategy.run(step, batch), autograph=False)(batch)
    y, dx, kernel = (strategy.experimental_local_results(t) for t in (y, dx, kernel))
    return np.concatenate(y), np.concatenate(dx), sum(kernel), layer.moving_mean.numpy(), layer.moving_variance.numpy()

expected = outcome(tf.distribute.MirroredStrategy(["CPU:0"]), [slice(5)])
for cut in (2, 5):  # Unequal shares, then an empty one.
    found = outcome(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), [slice(cut), slice(cut, 5)])
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)
"""


@on_tensorflow
def test_synchronized_replicas_give_one_devices_statistics_and_gradients():
    # Devices can only be divided before TensorFlow starts.
    result = subprocess.run([sys.executable, "-c", SYNCHRONIZED], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("settings", "shapes", "message"),
    [
        ({"kind": "Groups"}, [(2, 8)], "Did you mean 'group'"),
        ({"groups": 3}, [(2, 8)], "must divide the 8 channels"),
        ({"window": 4}, [(2, 4, 4, 8)], "must be odd"),
        ({"cell": 0}, [(2, 4, 4, 8)], "`cell` as a whole number from 1"),
        ({"kind": "batch", "window": 3}, [(2, 4, 4, 8)], "need kind='group'"),
        ({"epsilon": 0}, [(2, 8)], "`epsilon` must be positive"),
        ({"momentum": 2}, [(2, 8)], "`momentum` must be a finite number between 0 and 1"),
        ({}, [(2, 4, 4, 4, 4, 8)], "The features must be"),
        ({}, [(2, 4, 4, 4, 8), (2, 4, 4, 3)], "as many axes as the features"),
        ({"cell": 2}, [(2, 4, 4, 4, 8), (2, 2, 2, 3, 3)], "one entry for each cell of 2 x 2 x 2"),
        ({}, [(2, 8), (2,)], "The condition must be"),
        ({"window": 3}, [(2, 8)], "needs features with height and width"),
        ({}, [(2, 8), (2, 1, 1, 3)], "needs features with height and width"),
        ({}, [(2, 8, 8, 8), (2, 3, 4, 3)], "divide the features' height and width"),
        ({"cell": 4}, [(2, 8, 8, 8), (2, 4, 4, 3)], "one entry for each cell of 4 x 4"),
    ],
)
def test_mistakes_are_named(settings, shapes, message):
    with pytest.raises(InputError, match=message):
        ConditionalNormalization(**settings)(pack(*(noise(*shape) for shape in shapes)))


@pytest.mark.parametrize("shape", [(2, 6), (2, 5, 6), (2, 3, 4, 6), (2, 3, 4, 5, 6)])
def test_layer_statistics_of_vectors_tokens_and_maps(shape):
    rng = np.random.default_rng(0)
    x, z = rng.normal(3, 2, shape).astype("float32"), rng.normal(size=(2, 4)).astype("float32")
    layer = ConditionalNormalization("layer")
    layer([x, z])
    layer.set_weights(weights := [rng.normal(size=weight.shape) for weight in layer.weights])
    scale, shift = ((weights[i] + z @ weights[i + 2]).reshape(2, *[1] * (x.ndim - 2), 6) for i in (0, 1))
    normalized = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-3)
    np.testing.assert_allclose(layer([x, z]), normalized * scale + shift, atol=1e-5)
