import keras
import numpy as np
import pytest
from keras import layers

import keras_condnets as kc
from keras_condnets.models import conditionalize, insert_similarity
from keras_condnets.models.graph import all_layers

SITES = {"site": ["a", "b"]}
IMAGES = np.random.default_rng(0).uniform(0, 255, (4, 32, 32, 3)).astype("float32")
LABELS = np.arange(4) % 2


def backbone():
    first = [layers.Conv2D(8, 3, 2, name="first"), layers.BatchNormalization(), layers.ReLU()]
    return [*first, layers.GroupNormalization(-1), layers.ReLU()]


def head():
    return [layers.GlobalAveragePooling2D(), layers.Dense(6), layers.BatchNormalization(), layers.Dense(2, "softmax")]


def sequential():
    scale = 1 / 255
    stem = [keras.Input((32, 32, 3)), layers.Lambda(lambda x: keras.ops.multiply(x, scale))]
    return keras.Sequential([*stem, *backbone(), layers.LayerNormalization(), *head()])


def nested(frozen=False):
    inner = keras.Sequential([keras.Input((32, 32, 3)), *backbone()], name="inner")
    image = keras.Input((32, 32, 3))
    middle = keras.Model(image, inner(image) + 1, name="middle")
    middle.trainable = not frozen
    image = keras.Input((32, 32, 3))
    x = middle(layers.Rescaling(1 / 255)(image), training=False if frozen else None)
    return keras.Model(image, keras.Sequential(head())(x))


def application(name):
    return lambda: getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=2)


def as_if_trained(model, momentum=0.1):
    """Statistics that fit the images, and scales and shifts off their initial values: each one then matters."""
    for weight in model.weights:
        if weight.name in ("gamma", "beta", "mean"):
            weight.assign_add(keras.random.uniform(weight.shape, -0.2, 0.2))
    for layer in all_layers(model):
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = momentum
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()
    model(IMAGES, training=True)
    return model


MODELS = {
    "sequential": (sequential, "first"),
    "nested": (nested, "first"),
    "frozen": (lambda: nested(frozen=True), "first"),
    "ResNet50": (application("ResNet50"), "conv1_relu"),
    "MobileNetV2": (application("MobileNetV2"), "Conv1_relu"),
    "EfficientNetB0": (application("EfficientNetB0"), "stem_activation"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("ResNet50", "MobileNetV2"))) for name in MODELS]
)
def test_a_converted_model_starts_as_its_original_and_then_learns(name):
    make, after = MODELS[name]
    # MobileNet's activations are so faint at first that a tenth of the initial variance would drown them.
    original = as_if_trained(make(), momentum=0.001 if name == "MobileNetV2" else 0.1)
    expected, weights = np.asarray(original(IMAGES)), original.get_weights()
    assert np.ptp(expected[:, 0]) > 1e-4

    model = conditionalize(insert_similarity(original, after=after, size=3), SITES)
    np.testing.assert_allclose(model(IMAGES), expected, atol=1e-5)
    kinds = layers.BatchNormalization | layers.GroupNormalization | layers.LayerNormalization
    modulated = [weight for weight in model.weights if weight.name == "scale_kernel"]
    assert len(modulated) == sum(isinstance(layer, kinds) for layer in all_layers(original))

    trainer = kc.training.with_metadata(model)
    trainer.compile(keras.optimizers.Adam(1e-3), "sparse_categorical_crossentropy", run_eagerly=True)
    losses = trainer.fit(IMAGES, (LABELS, ["a", "a", "b", "b"]), epochs=3, verbose=0).history["metadata_loss"]
    assert losses[-1] < losses[0]
    projection = next(layer for layer in all_layers(model) if layer.name.endswith("_projection"))
    assert all(np.any(weight) for weight in (modulated[0], modulated[-1], projection.kernel))
    for now, before in zip(original.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(now, before)


def test_a_frozen_backbone_stays_frozen_and_the_model_reloads(tmp_path):
    model = conditionalize(as_if_trained(nested(frozen=True)), SITES)
    kept = [w for w in model.get_layer("middle").weights if not w.name.endswith("_kernel")]
    before = [weight.numpy() for weight in kept]
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(IMAGES, LABELS, verbose=0)
    for weight, value in zip(kept, before, strict=True):
        np.testing.assert_array_equal(weight, value)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(IMAGES), model(IMAGES), atol=1e-6)
    assert [weight.trainable for weight in loaded.weights] == [weight.trainable for weight in model.weights]


def test_a_windowed_model_stays_windowed():
    plain = kc.models.unet(widths=(4, 4))
    model = conditionalize(insert_similarity(plain), SITES, kind="group")
    assert model.get_layer("encoder0_1_relu_similarity").centering_window
    assert (model.get_layer("encoder1_1_norm").cell, model.get_layer("encoder1_1_norm").window) == (8, 3)
    assert kc.models.describe(model).halo > kc.models.describe(plain).halo


@pytest.mark.parametrize("classes", [1, 2])
def test_a_nested_unet_keeps_exact_tiles(classes):
    image = keras.Input((None, None, 3))
    model = conditionalize(keras.Model(image, kc.models.unet(classes, widths=(4, 4))(image)), SITES)
    for weight in model.weights:
        if weight.name.endswith("_kernel"):
            weight.assign(keras.random.normal(weight.shape))
    halo = kc.models.describe(model).halo
    wide = np.random.default_rng(0).uniform(0, 255, (1, 9, 2 * halo + 85, 3)).astype("float32")
    tile = model(wide[:, :, 32 : 48 + 2 * halo])[:, :, halo : halo + 16]
    np.testing.assert_allclose(tile, model(wide)[:, :, 32 + halo : 48 + halo], atol=1e-5)


@pytest.mark.parametrize("nest", [False, True])
def test_every_use_of_a_shared_layer_widens_the_halo(nest):
    shared, image = layers.Conv2D(3, 5, padding="same"), keras.Input((None, None, 3))
    shared = keras.Sequential([keras.Input((None, None, 3)), shared]) if nest else shared
    model = keras.Model(image, shared(shared(shared(image))))
    impulse = np.zeros((1, 1, 31, 3), "float32")
    impulse[0, 0, 15] = 1
    assert kc.models.describe(model).halo == np.flatnonzero(np.any(model(impulse), -1)).max() - 15 == 6


def test_other_metadata_gets_a_new_head_and_leaves_the_predictions():
    model = kc.models.cifar_net(widths=(4,), metadata=SITES)
    model.get_layer("block1_norm").shift_kernel.assign(np.ones((64, 4)))
    other = conditionalize(model, {"age": (20, 90)})
    np.testing.assert_array_equal(other(IMAGES), model(IMAGES))
    assert list(kc.models.predict_metadata(other, IMAGES)) == ["age"]


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm = layers.BatchNormalization()

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x)


def stack(*parts):
    return keras.Sequential([keras.Input((8, 8, 3)), *parts])


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda: conditionalize(Subclassed(), SITES), "subclassed"),
        (lambda: insert_similarity(Subclassed(), "norm"), "subclassed"),
        (
            lambda: conditionalize(stack(Subclassed(name="block"), layers.BatchNormalization()), SITES),
            "'block'.*inside",
        ),
        (lambda: conditionalize(stack(layers.Conv2D(2, 1)), SITES), "no normalisation layers"),
        (lambda: conditionalize(stack(layers.BatchNormalization(axis=1, name="rows")), SITES), "'rows'.*axis"),
        (lambda: conditionalize(keras.Sequential(backbone()), SITES), "no input shape"),
        (lambda: conditionalize(sequential(), SITES, modulate="decoder"), "nothing to modulate"),
        (lambda: conditionalize(sequential(), {"site": ["a", "a"]}), "'site'.*constant"),
        (lambda: conditionalize(sequential(), ["site"]), "must name its columns"),
        (lambda: insert_similarity(sequential(), after="frist"), "Did you mean 'first'"),
        (lambda: insert_similarity(stack(layers.Flatten(name="flat")), after="flat"), "feature map"),
    ],
)
def test_what_cannot_be_converted_says_why(convert, message):
    with pytest.raises(kc.InputError, match=message):
        convert()


def test_a_model_may_take_more_than_images():
    inputs = {"age": keras.Input((1,), name="age"), "scan": keras.Input((32, 32, 3), name="scan")}
    x = layers.GlobalAveragePooling2D()(keras.Sequential(backbone())(inputs["scan"]))
    original = keras.Model(inputs, layers.Dense(2, "softmax")(layers.Concatenate()([x, inputs["age"]])))
    batch = {"age": np.ones((4, 1), "float32"), "scan": IMAGES}
    model = conditionalize(original, SITES)
    np.testing.assert_allclose(model(batch), original(batch), atol=1e-5)
    assert kc.training.with_metadata(model)(batch)["metadata"].shape == (4, 2)


def hand_written_transformer():
    image = keras.Input((32, 32, 3))
    x = layers.Reshape((16, 8))(layers.Conv2D(8, 8, 8)(layers.Rescaling(1 / 255)(image)))
    y = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, 4)(y, y)
    x = x + keras.ops.gelu(layers.Dense(8, "gelu")(layers.LayerNormalization()(x)), approximate=False)
    return keras.Model(image, layers.Dense(2, "softmax")(layers.GlobalAveragePooling1D()(x)))


def small_convnext():
    """Keras's own, with fewer and narrower blocks, and a convolution with wider groups after it."""
    settings = {"weights": None, "include_top": False, "input_shape": (32, 32, 3), "layer_scale_init_value": 0.5}
    base = keras.src.applications.convnext.ConvNeXt([1, 0, 0, 0], [4, 8, 8, 8], **settings)
    x = layers.GlobalAveragePooling2D()(layers.Conv2D(6, 1, groups=2, bias_initializer="uniform")(base.output))
    return keras.Model(base.input, layers.Dense(2, "softmax")(x))


@pytest.mark.parametrize("make", [hand_written_transformer, small_convnext])
def test_layer_normalisation_becomes_conditional_and_exports(make, tmp_path):
    original = as_if_trained(make())
    model = conditionalize(original, SITES)
    np.testing.assert_allclose(model(IMAGES), original(IMAGES), atol=1e-5)
    for layer in all_layers(model):
        assert not isinstance(layer, layers.LayerNormalization)
        if isinstance(layer, kc.layers.ConditionalNormalization):
            layer.shift_kernel.assign(keras.random.normal(layer.shift_kernel.shape))
    assert np.abs(model(IMAGES) - original(IMAGES)).max() > 1e-3
    ported = kc.models.portable(model)
    assert kc.models.portable(ported) is ported
    np.testing.assert_allclose(ported(IMAGES), model(IMAGES), atol=1e-5)
    for format in ("savedmodel", "onnx") if keras.backend.backend() == "tensorflow" else ():
        kc.serving.export(ported, tmp_path / format, format=format)  # It compares the export with Keras.
