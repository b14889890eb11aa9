"""Models on backbones. Those with no `huggingface` mark use tiny ones, with weights that the tests make up."""

from dataclasses import replace
from functools import partial

import huggingface_hub
import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import erf, softmax

import keras_condnets as kc
from keras_condnets.models import classifier, split_frozen, unet
from keras_condnets.models.backbones import BACKBONES
from keras_condnets.models.backbones.convnext import ConvNeXt, convnext
from keras_condnets.models.pretrained import backbone_layers, pretrained_layers
from tests.cpp_loader import run_in_cpp_loader
from tests.tiny_transformer import TENSORS, WIDTH, register

SITES = {"site": ["a", "b"]}


def pattern(height, width):
    y, x, c = np.mgrid[:height, :width, :3]
    return (127.5 + 127.5 * np.sin(y * y / 301 + x * (c + 1) / 7)).astype("float32")[None]


@pytest.fixture(autouse=True)
def weights(tmp_path, monkeypatch):
    """The weights file of the backbone "vit". That and "next" are registered."""
    path = register("vit", tmp_path, monkeypatch)
    monkeypatch.setitem(BACKBONES, "next", convnext(ConvNeXt(4, (1, 1, 1, 1)), "tests/next", ""))
    return path


def bicubic(rows, count):
    """Keys's interpolation along the first axis, one output at a time."""
    outputs = []
    for at in (np.arange(count) + 0.5) * len(rows) / count - 0.5:
        taps = np.arange(-1, 3) + int(np.floor(at))
        d, a = np.abs(taps - at), -0.75
        kernel = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * d**3 - 5 * a * d**2 + 8 * a * d - 4 * a)
        outputs.append(np.tensordot(kernel, rows[taps.clip(0, len(rows) - 1)], 1))
    return np.array(outputs)


def oracle(image):
    """The normalised tokens after each block."""

    def linear(x, name):
        return x @ TENSORS[f"{name}.weight"].reshape(-1, x.shape[-1]).T + TENSORS[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * TENSORS[f"{name}.weight"] + TENSORS[f"{name}.bias"]

    x, (rows, columns) = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], np.divide(image.shape[:2], 14)
    patches = x.reshape(int(rows), 14, int(columns), 14, 3).transpose(0, 2, 4, 1, 3).reshape(-1, 588)
    x = np.vstack([TENSORS["embeddings.cls_token"][0], linear(patches, "embeddings.patch_embeddings.projection")])
    first, rest = np.split(TENSORS["embeddings.position_embeddings"][0], [1])
    rest = bicubic(bicubic(rest.reshape(37, 37, -1), int(rows)).swapaxes(0, 1), int(columns)).swapaxes(0, 1)
    x = x + np.vstack([first, rest.reshape(-1, WIDTH)])
    for block in (f"encoder.layer.{i}" for i in range(4)):
        y = norm(x, f"{block}.norm1")
        qkv = (np.hsplit(linear(y, f"{block}.attention.attention.{name}"), 2) for name in ("query", "key", "value"))
        y = np.hstack([softmax(q @ k.T / np.sqrt(WIDTH / 2), -1) @ v for q, k, v in zip(*qkv, strict=True)])
        x = x + linear(y, f"{block}.attention.output.dense") * TENSORS[f"{block}.layer_scale1.lambda1"]
        y = linear(norm(x, f"{block}.norm2"), f"{block}.mlp.fc1")
        x = x + linear(y * (1 + erf(y / np.sqrt(2))) / 2, f"{block}.mlp.fc2") * TENSORS[f"{block}.layer_scale2.lambda1"]
        yield norm(x, "layernorm")


def test_the_transformer_computes_what_numpy_does(weights):
    extractor, _ = split_frozen(unet(backbone="vit", weights=weights, widths=[]))
    expected = np.hstack(list(oracle(pattern(28, 560)[0])))[1:].reshape(1, 2, 40, -1)
    np.testing.assert_allclose(extractor(pattern(28, 560)), expected, atol=1e-4)
    extractor, _ = split_frozen(classifier(backbone="vit", weights=weights, input_size=42))
    *_, tokens = oracle(pattern(42, 42)[0])
    np.testing.assert_allclose(extractor(pattern(42, 42))[0], [*tokens[0], *tokens[1:].mean(0)], atol=1e-4)


@pytest.mark.huggingface
@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        ("dinov2_small", [-0.4725, -1.935, 0.56597, -1.90963, 0.15831]),
        ("dinov2_base", [-0.24141, 0.45019, -0.64759, -2.93441, -2.21856]),
        ("convnext_tiny", [-0.29103, 0.49523, 0.51025, 1.09074, -0.63322]),
    ],
)
def test_published_weights_give_the_features_recorded_from_transformers(backbone, expected):
    features = np.ravel(split_frozen(classifier(backbone=backbone, input_size=126))[0](pattern(126, 126)))
    np.testing.assert_allclose(features[:: features.size // 5 + 1], expected, atol=1e-4)


def test_a_file_with_other_contents_is_refused(weights):
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(kc.InputError, match=r"vit\.safetensors.*SHA-256"):
        classifier(backbone="vit", weights=weights)


def test_no_network_is_an_error_of_its_own_before_the_download_can_retry(monkeypatch):
    def unreachable(_, timeout):
        assert timeout == huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT < 2**31 / 1000
        raise ConnectionError("no such host")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: pytest.fail("began to download"))
    with pytest.raises(kc.models.WeightsUnavailable, match=r"tests/vit.*no such host.*pass its path as `weights`"):
        classifier(backbone="vit")


def moved_by_a_step(model):
    """The names of the layers that one step changes."""
    before = {layer.name: layer.get_weights() for layer in model.layers}
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(np.vstack([pattern(32, 32), 255 - pattern(32, 32)]), training=True)[..., 0])
    for variable, gradient in zip(model.trainable_weights, tape.gradient(loss, model.trainable_weights), strict=True):
        variable.assign_sub(tf.sign(gradient) / 100)
    return {x.name for x in model.layers if not all(map(np.array_equal, x.get_weights(), before[x.name], strict=True))}


@pytest.mark.parametrize("fine_tuning", [None, "low_rank", "full"])
def test_the_kind_of_fine_tuning_survives_saving_and_unfreezing(fine_tuning, weights, tmp_path):
    classifier(backbone="vit", weights=weights, input_size=28, fine_tuning=fine_tuning).save(tmp_path / "model.keras")
    weights.unlink()
    model = kc.zoo.load(tmp_path / "model.keras", num_classes=3, freeze=True)
    kc.models.unfreeze(model)
    assert sum(len(layer.weights) for layer, _ in pretrained_layers(model)) == 4 * 14 + 6
    own = {layer.name for layer in model.layers if layer.name.startswith("vit") and layer.weights}
    low_rank = {f"low_rank_vit_{i}_{part}_up" for i in range(4) for part in ("qkv", "projection")}
    blocks = own - {"vit_patches", "vit_tokens"}
    assert moved_by_a_step(model) == {"head"} | {None: set(), "low_rank": low_rank, "full": blocks}[fine_tuning]
    assert (split_frozen(model) is None) == bool(fine_tuning)
    kc.models.unfreeze(model, backbone=True)
    assert [layer.name for layer, _ in pretrained_layers(model) if not layer.trainable] == ["vit_patches", "vit_tokens"]


def test_low_rank_branches_methods_and_new_bands_start_with_no_effect(weights):
    make, image = partial(classifier, backbone="vit", weights=weights, input_size=28), pattern(30, 33)
    plain, model = make(), make(fine_tuning="low_rank", channels=4, neighborhood=3, metadata=SITES)
    model.get_layer("head").set_weights(plain.get_layer("head").get_weights())
    np.testing.assert_allclose(model(np.concatenate([image, image[..., :1]], -1)), plain(image), atol=1e-5)
    assert {"vit_patches_similarity_projection", "vit_0_norm1_modulation"} <= moved_by_a_step(
        kc.models.adapt(model, channels=3)
    )


FROZEN = {"weights": None, "fine_tuning": "frozen"}
METHODS = {"neighborhood": 3, "metadata": SITES}
FROZEN_MODELS = {
    "labels": partial(classifier, backbone="vit", input_size=28, **FROZEN, **METHODS),
    "points": partial(unet, 1, backbone="vit", widths=(4, 4), enlargement=1.31, **FROZEN, **METHODS),
    "pyramid": partial(unet, backbone="next", widths=(4, 4, 4), **FROZEN, **METHODS),
    "auxiliary": partial(unet, widths=(4, 4), auxiliary={"backbone": "vit", **FROZEN}, **METHODS),
}


def awake(model):
    """Modulation starts at zero, where a wrong condition would not show."""
    for weight in model.trainable_weights:
        if weight.name.endswith("_kernel"):
            weight.assign(keras.random.normal(weight.shape, stddev=0.3))
    return model


@pytest.mark.parametrize("name", FROZEN_MODELS)
def test_frozen_features_can_be_computed_once(name):
    model, images = awake(FROZEN_MODELS[name]()), pattern(31, 45)
    outputs = {"main": model.output, "metadata": kc.models.auxiliary_network(model).output[1]}
    extractor, rest = split_frozen(model, outputs)
    features = np.asarray(extractor(images))
    np.testing.assert_array_equal(features, extractor(images, training=True))
    np.testing.assert_allclose(rest([images, features])["main"], model(images), atol=1e-6)
    assert np.abs(rest([images, -features])["main"] - model(images)).max() > 1e-5
    assert set(map(id, rest.trainable_weights)) == set(map(id, model.trainable_weights))
    assert set(backbone_layers(model, "frozen")).isdisjoint(rest.layers)


def test_a_frozen_backbone_has_no_backward_pass():
    model = FROZEN_MODELS["labels"]()

    def gradients(images):
        with tf.GradientTape() as tape:
            loss = model(images, training=True)[0, 0]
        return tape.gradient(loss, model.trainable_weights)

    traced = tf.function(gradients, autograph=False).get_concrete_function(pattern(28, 28))
    needed = tf.compat.v1.graph_util.extract_sub_graph(traced.graph.as_graph_def(), [x.op.name for x in traced.outputs])
    backward = [node.name for node in needed.node if node.name.startswith("gradient_tape")]
    assert any("side1_conv" in name for name in backward)
    assert not any("vit_" in name for name in backward)


def test_packing_a_pyramid_changes_nothing():
    full, frozen = (unet(backbone="next", widths=(4, 4, 4), weights=None, fine_tuning=x) for x in ("full", "frozen"))
    for layer in full.layers:
        if layer.weights:
            frozen.get_layer(layer.name).set_weights(layer.get_weights())
    np.testing.assert_allclose(frozen(pattern(21, 35)), full(pattern(21, 35)), atol=1e-6)
    assert replace(kc.models.describe(frozen), halo=0) == replace(kc.models.describe(full), halo=0)


def test_a_pretrained_auxiliary_network_needs_no_metadata(weights):
    model = unet(widths=(4, 4), modulate="decoder", auxiliary={"backbone": "vit", "weights": weights})
    assert {weight.path[:3] for weight in model.weights if weight.name == "scale_kernel"} == {"dec"}
    moved = moved_by_a_step(awake(model))
    assert "auxiliary_features_projection" in moved
    assert not any(name.startswith("vit") for name in moved)


@pytest.mark.parametrize("backbone", ["vit", "next"])
def test_the_prediction_does_not_depend_on_the_tile(backbone):
    model = unet(backbone=backbone, widths=(4, 4), input_size=32, **FROZEN)
    image = pattern(20, 400)[0].astype("uint8")
    small, large = (kc.predict(model, image, tile=tile, probabilities=True).probabilities for tile in (48, 512))
    np.testing.assert_allclose(small, large, atol=1e-4)


def test_a_transformer_exports_to_tf_serving_and_onnx(weights, tmp_path):
    model, images = classifier(backbone="vit", weights=weights, input_size=28), pattern(19, 30)
    [served] = run_in_cpp_loader((kc.serving.export(model, tmp_path / "served"), "serving_default", images))
    np.testing.assert_allclose(served["probabilities"], model(images), atol=1e-4)
    # `export` compares ONNX Runtime with Keras at two image sizes.
    dense = unet(backbone="vit", weights=weights, widths=[], input_size=32, enlargement=1.31)
    assert (kc.serving.export(dense, tmp_path / "onnx", format="onnx") / "model.onnx").exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(classifier, backbone="dinov2"), "Did you mean 'dinov2_"),
        (partial(classifier, fine_tuning="lora"), "low_rank"),
        (partial(classifier, input_size=8), "from 14"),
        (partial(classifier, weights="no/such.file"), "Expected `weights`"),
        (partial(unet, backbone="next", enlargement=2), "for transformers"),
        (partial(unet, backbone="vit", enlargement=1000), "`enlargement`"),
        (partial(unet, backbone="vit", encoder="resnet18"), "only one"),
        (partial(unet, fine_tuning="frozen"), "belong to a backbone"),
        (partial(unet, auxiliary={"backbone": "vit", "pool": 9}), "'pool'"),
        (partial(kc.models.cifar_net, auxiliary={"backbone": "vit"}), "Only `unet`"),
    ],
)
def test_what_cannot_be_built_says_why(make, message):
    with pytest.raises(kc.InputError, match=message):
        make()


@pytest.mark.parametrize(("fine_tuning", "channels"), [("frozen", 3), ("low_rank", 2)])
def test_an_entry_without_its_backbone_fetches_it_and_predicts_the_same(
    weights, tmp_path, monkeypatch, fine_tuning, channels
):
    images = np.random.default_rng(0).integers(0, 256, (12, 28, 28, channels), np.uint8)
    start = classifier(backbone="vit", weights=weights, fine_tuning=fine_tuning, channels=channels, input_size=28)
    changes = {"model.from": start, "training.epochs": 1, "training.steps_per_epoch": 1}
    run = kc.train((images, np.arange(12) % 2), tmp_path / "run", changes=changes)
    with monkeypatch.context() as online:
        online.setattr("keras_condnets.models.backbones.backbone.download", lambda *_: weights)
        entry = kc.serving.publish(run, tmp_path / "entry", backbone=False)
        fetched = kc.zoo.load(entry)
    whole = kc.serving.publish(run, tmp_path / "whole")
    assert (entry / "model.keras").stat().st_size < (whole / "model.keras").stat().st_size - 0.8 * 4 * 1369 * WIDTH
    assert kc.zoo.card(entry)["fetches"] == "vit"
    kc.zoo.load(entry, weights=weights).save(tmp_path / "offline.keras")
    expected = kc.predict(run, images[0])
    for found in (kc.predict(model, images[0]) for model in (fetched, tmp_path / "offline.keras")):
        assert (found.probability, found.novelty) == (expected.probability, expected.novelty)
    with pytest.raises(kc.models.WeightsUnavailable):
        kc.zoo.load(entry)
    with pytest.raises(kc.InputError, match="lacks the weights of vit"):
        keras.saving.load_model(entry / "model.keras")(images)
    with pytest.raises(kc.InputError, match="Only a frozen or low-rank"):
        kc.serving.publish("digits_plain", tmp_path / "plain", backbone=False)
