"""A user's own Conv3D model, on either backend."""

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose

import keras_condnets as kc
from keras_condnets.models.insertion import resize_similarity
from tests.ops.similarity_oracle import similarity

on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs the TensorFlow backend")
SITES = {"site": ["a", "b"]}
VOLUMES = np.random.default_rng(0).uniform(0, 255, (4, 5, 6, 7, 1)).astype("float32")


def segmenter(sides=(None, None, None)):
    stem = [layers.Conv3D(12, 3, padding="same"), layers.BatchNormalization(), layers.ReLU(name="stem")]
    rest = [layers.Conv3D(4, 1), layers.GroupNormalization(2), layers.Conv3D(2, 1, activation="softmax")]
    return keras.Sequential([keras.Input((*sides, 1), name="scan"), layers.Rescaling(1 / 255), *stem, *rest])


def converted(model, **options):
    return kc.models.conditionalize(kc.models.insert_similarity(model, size=3), SITES, widths=(4, 4), **options)


def as_if_trained(model):
    """The new weights start at zero, where they would hide the layers before them."""
    for weight in model.weights:
        if not np.any(weight):
            weight.assign(keras.random.normal(weight.shape, stddev=0.3))
    return model


def test_a_converted_model_starts_as_its_original_learns_and_reloads(tmp_path):
    original = as_if_trained(segmenter())
    model = converted(original, pool=2)
    assert_allclose(model(VOLUMES), original(VOLUMES), atol=1e-5)
    assert model.get_layer("stem_similarity").centering_window

    trainer = kc.training.with_metadata(model)
    trainer.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    sites = ["a", "a", "b", "b"]
    history = trainer.fit(VOLUMES, (VOLUMES[..., 0] > 128, sites), epochs=20, verbose=0).history
    assert all(history[loss][-1] < 0.9 * history[loss][0] for loss in ("task_loss", "metadata_loss"))
    added = [weight for weight in model.weights if weight.name.endswith("_kernel") or "projection" in weight.path]
    assert len(added) == 5
    assert all(map(np.any, added))

    model.save(tmp_path / "model.keras")
    loaded = kc.zoo.load(tmp_path / "model.keras")
    assert_allclose(loaded(VOLUMES), model(VOLUMES), atol=1e-6)
    assert list(kc.models.predict_metadata(loaded, VOLUMES)["site"]) == sites


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="tests/ops checks this on TensorFlow")
@pytest.mark.parametrize(("shape", "window"), [((2, 3, 4, 5, 3), None), ((1, 4, 5, 6, 3), 3), ((1, 4, 5, 6, 33), None)])
def test_similarity_and_its_gradient_follow_the_definition_on_jax(shape, window):
    import jax

    x, step = np.random.default_rng(0).normal(size=(2, *shape)).astype("float32").astype("float64")
    layer = kc.layers.NeighborhoodSimilarity(3, centering_window=window)
    y, gradient = jax.jit(lambda x: (layer(x), jax.grad(lambda x: (layer(x) ** 3).sum())(x)))(x)
    behind, here, ahead = (similarity(x + t * step, 3, centering_window=window) for t in (-1e-6, 0, 1e-6))
    assert_allclose(y, here, atol=1e-5)
    assert_allclose(np.vdot(gradient, step), (ahead**3 - behind**3).sum() / 2e-6, rtol=1e-3)


@on_tensorflow
def test_keras_exports_it_for_volumes_of_any_size(tmp_path):
    import tensorflow as tf

    model = as_if_trained(converted(segmenter()))
    model.export(tmp_path / "saved", verbose=False)
    saved = tf.saved_model.load(tmp_path / "saved")
    for volumes in (VOLUMES, VOLUMES[:1, :1, :4]):
        assert_allclose(saved.serve(volumes), model(volumes), atol=1e-5)


@on_tensorflow
@pytest.mark.slow
def test_it_converts_to_onnx_and_litert_builtins(tmp_path):
    import tensorflow as tf

    pytest.importorskip("tf2onnx")
    onnxruntime, litert = pytest.importorskip("onnxruntime"), pytest.importorskip("ai_edge_litert.interpreter")
    model = converted(segmenter())
    z = layers.Activation("tanh")(model.output[:, ::2, ::2, ::2])
    windowed = kc.layers.ConditionalNormalization(window=3, cell=2)([model.output, z])
    model = as_if_trained(keras.Model(model.input, windowed))
    expected = model(VOLUMES)

    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_allclose(session.run(None, {"scan": VOLUMES})[0], expected, atol=1e-4)

    model.export(tmp_path / "saved", verbose=False)
    flatbuffer = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert()
    serve = litert.Interpreter(model_content=flatbuffer).get_signature_runner("serving_default")
    assert_allclose(serve(scan=VOLUMES)["output_0"], expected, atol=1e-4)


def test_a_larger_neighborhood_keeps_the_predictions():
    model = as_if_trained(kc.models.insert_similarity(segmenter(), size=3))
    larger = resize_similarity(model, 5)
    assert larger.get_layer("stem_similarity").output.shape[-1] == 124
    assert_allclose(larger(VOLUMES[:1]), model(VOLUMES[:1]), atol=1e-5)


def test_the_auxiliary_network_finds_the_volume_among_several_inputs():
    age, scan = keras.Input((1,)), keras.Input((5, 6, 7, 1))
    x = layers.Concatenate()([age, layers.GlobalAveragePooling3D()(segmenter()(scan))])
    original = keras.Model([age, scan], layers.Dense(2, "softmax")(x))
    model, batch = converted(original), [np.ones((4, 1), "float32"), VOLUMES]
    assert_allclose(model(batch), original(batch), atol=1e-5)


def test_channels_first_is_refused():
    model = keras.Sequential([keras.Input((1, 5, 6, 7)), layers.Conv3D(2, 1, data_format="channels_first")])
    with pytest.raises(kc.InputError, match="channels-last"):
        kc.models.insert_similarity(model)


@on_tensorflow
def test_our_commands_say_that_they_are_for_two_dimensions(tmp_path):
    segmenter().save(path := tmp_path / "model.keras")
    images, labels = np.random.default_rng(0).integers(0, 255, (12, 8, 8, 1), "uint8"), np.arange(12) % 2
    np.savez(data := tmp_path / "data.npz", images=images, labels=labels)
    for command in (
        lambda: kc.predict(path, images[0]),
        lambda: kc.evaluate(path, data),
        lambda: kc.serving.export(path, tmp_path / "export"),
    ):
        with pytest.raises(kc.InputError, match=r"is a 3-D model.*Keras's own"):
            command()
