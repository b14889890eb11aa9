"""One suite for every factory and option."""

import inspect
from functools import partial

import keras
import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.models import cifar_net, digit_net, resnet, unet, vgg16
from tests.cpp_loader import run_in_cpp_loader

METADATA = {"site": ["a", "b"], "latitude": (-60, 60)}
SMALL = {
    "digit_net": partial(digit_net, input_size=20),
    "cifar_net": partial(cifar_net, input_size=15, widths=(6, 8)),
    "vgg16": partial(vgg16, input_size=17, width=2),
    "resnet18": partial(resnet, input_size=33, width=4, stages=2),
    "resnet50": partial(resnet, depth=50, input_size=17, width=2, stages=1, stem_stride=1),
    "unet": partial(unet, widths=(4, 6)),
    "unet_image_wide": partial(unet, widths=(4, 6), windowed=False),
    "unet_resnet": partial(unet, widths=(4, 6), encoder="resnet18"),
}
OPTIONS = {
    "plain": {"channels": 1, "normalization": None},
    "nsl_batch_conditional": {"neighborhood": 3, "parallel": False, "normalization": "batch", "metadata": METADATA},
    "both_group": {"channels": 4, "neighborhood": 5, "parallel": True, "normalization": "group", "metadata": METADATA},
    "local_direct": {"normalization": "local", "metadata": METADATA, "direct": True, "modulate": "encoder"},
}
# Every factory meets every option in the quick checks. The slow ones take each factory and each option at least once.
EVERY = [(factory, options) for factory in SMALL for options in OPTIONS]
SPREAD = [
    ("digit_net", "local_direct"),
    ("cifar_net", "both_group"),
    ("vgg16", "plain"),
    ("resnet18", "nsl_batch_conditional"),
    ("resnet50", "plain"),
    ("unet", "both_group"),
    ("unet", "local_direct"),
    ("unet_image_wide", "both_group"),
    ("unet_resnet", "nsl_batch_conditional"),
]


def images_for(model, height=21, width=35):
    return np.random.default_rng(0).uniform(0, 255, (2, height, width, model.input.shape[-1])).astype("float32")


def trained_a_step(model):
    images = images_for(model)
    labels = np.arange(2).reshape(-1, *[1] * (len(model.output.shape) - 2)) * np.ones(model(images).shape[:-1])
    conditional = any(isinstance(layer, kc.layers.AuxiliaryNetwork) for layer in model.layers)
    trainer = kc.training.with_metadata(model) if conditional else model
    trainer.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    targets = (labels, {"site": ["a", "b"], "latitude": [10, None]}) if conditional else labels
    return trainer.fit(images, targets, verbose=0).history["loss"][0]


def test_factories_share_their_argument_names():
    shared = "num_classes channels input_size neighborhood parallel normalization groups metadata modulate direct"
    for factory in (digit_net, cifar_net, vgg16, resnet, unet):
        assert set(shared.split()) <= inspect.signature(factory).parameters.keys()


@pytest.mark.parametrize(("factory", "options"), EVERY)
def test_any_size_gives_probabilities(factory, options):
    model = SMALL[factory](3, **OPTIONS[options])
    for size in ((21, 35), (1, 2)):
        probabilities = np.asarray(model(images_for(model, *size)))
        assert probabilities.shape == ((2, *size, 3) if factory.startswith("unet") else (2, 3))
        np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-5)


SLOW = [("vgg16", "plain"), ("resnet50", "plain"), ("unet", "local_direct"), ("unet_resnet", "nsl_batch_conditional")]
SLOW += [("unet", "both_group"), ("unet_image_wide", "both_group"), ("resnet18", "nsl_batch_conditional")]
MARKED = [pytest.param(*case, marks=[pytest.mark.slow] * (case in SLOW)) for case in SPREAD]


@pytest.mark.parametrize(("factory", "options"), MARKED)
def test_trains_saves_and_serves(factory, options, tmp_path):
    model = SMALL[factory](3, **OPTIONS[options])
    images = images_for(model, 19, 30)  # A larger image than those of `fit` could be served in tiles.
    before = np.asarray(model(images))
    assert np.isfinite(trained_a_step(model))
    after = np.asarray(model(images))
    assert np.abs(after - before).max() > 1e-4
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(kc.zoo.load(tmp_path / "model.keras")(images), after, atol=1e-6)
    if keras.backend.backend() == "tensorflow":
        [served] = run_in_cpp_loader((kc.serving.export(model, tmp_path / "served"), "serving_default", images))
        np.testing.assert_allclose(served["probabilities"], after, atol=1e-4)


@pytest.mark.parametrize(("factory", "options"), MARKED)
def test_mixed_precision_follows_float32(factory, options):
    exact = SMALL[factory](3, **OPTIONS[options])
    keras.config.set_dtype_policy("mixed_float16")
    model = SMALL[factory](3, **OPTIONS[options])
    model.set_weights(exact.get_weights())
    assert (model.get_layer("head").compute_dtype, model.output.dtype) == ("float16", "float32")
    assert np.abs(model(images_for(model)) - exact(images_for(model))).mean() < 0.01
    if options == "both_group":
        assert np.isfinite(trained_a_step(model))


@pytest.mark.parametrize("factory", ["cifar_net", "unet"])
@pytest.mark.parametrize("normalization", [None, "batch", "group", "local"])
def test_a_fresh_conditional_model_is_its_plain_twin(factory, normalization):
    twins = []
    for metadata in (None, METADATA):
        keras.utils.set_random_seed(1)
        twins.append(SMALL[factory](2, normalization=normalization, metadata=metadata))
    np.testing.assert_allclose(*(twin(images_for(twin)) for twin in twins), atol=1e-5)


@pytest.mark.parametrize(("modulate", "parts"), [("encoder", {"enc"}), ("decoder", {"dec"}), ("all", {"enc", "dec"})])
def test_only_the_chosen_part_is_modulated(modulate, parts):
    model = SMALL["unet"](normalization="group", metadata=METADATA, modulate=modulate)
    assert {weight.path[:3] for weight in model.weights if weight.name == "scale_kernel"} == parts


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (partial(resnet, depth=18), 11_689_512),
        (partial(resnet, depth=50), 25_557_032),
        (partial(unet, widths="original", normalization=None, channels=1), 31_030_658),
    ],
)
def test_full_sizes_have_the_published_number_of_parameters(model, count):
    assert sum(np.prod(weight.shape) for weight in model().trainable_weights) == count


@pytest.mark.parametrize(("factory", "options"), [case for case in EVERY if case[0] in ("unet", "unet_resnet")])
def test_a_tile_with_its_halo_gives_what_the_whole_image_gives(factory, options):
    model = SMALL[factory](**OPTIONS[options])
    for weight in model.weights:
        if weight.name.endswith("_kernel"):
            weight.assign(keras.random.normal(weight.shape, stddev=0.3))
    halo, grid = (getattr(kc.models.describe(model), name) for name in ("halo", "grid"))
    start = halo + 3 * grid
    image = images_for(model, 9, 2 * start + grid + 5)[:1] * np.linspace(0.2, 1, 2 * start + grid + 5)[:, None]
    tile = model(image[:, :, start - halo : start + grid + halo])[:, :, halo : halo + grid]
    np.testing.assert_allclose(tile, model(image)[:, :, start : start + grid], atol=2e-4)
    last = model(image[:, :, -(halo + 5) :])[:, :, -5:]
    np.testing.assert_allclose(last, model(image)[:, :, -5:], atol=2e-4)


def test_the_halo_holds_for_a_deep_net_on_flat_ground_whose_statistics_are_most_easily_swayed():
    model = unet(widths=(4, 4, 4, 4), normalization="group")
    halo, image = kc.models.describe(model).halo, images_for(model, 16, 640)[:1]
    image[:, :, 320 - halo : 336 + halo] = 90
    tile = model(image[:, :, 320 - halo : 336 + halo])[:, :, halo : halo + 16]
    np.testing.assert_allclose(tile, model(image)[:, :, 320:336], atol=2e-4)


def test_image_wide_statistics_have_no_halo():
    for options in ({"neighborhood": 3}, {"normalization": "group"}, {"metadata": METADATA}):
        assert kc.models.describe(SMALL["unet_image_wide"](**options)).halo is None


def test_one_class_is_a_heat_map():
    model = SMALL["unet"](1)
    assert kc.models.describe(model).task == "detection"
    assert 0 < np.median(model(images_for(model))) < 0.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(unet, 10**9), "`num_classes` as a whole number"),
        (partial(unet, "2"), "num_classes='2'"),
        (partial(unet, channels=None), "`channels`"),
        (partial(unet, widths=(8, 10**6)), r"widths\[1\]"),
        (partial(unet, widths=[4] * 40), "10 levels"),
        (partial(unet, widths=8), "`widths` must list"),
        (partial(unet, neighborhood=10001), "`neighborhood`"),
        (partial(unet, neighbourhood=5), "Did you mean 'neighborhood'"),
        (partial(unet, windowed="no"), "True or False"),
        (partial(unet, encoder=["resnet18"]), "Unknown backbone"),
        (partial(unet, widths=(4, 4), metadata=METADATA, auxiliary=3), "`auxiliary`"),
        (partial(unet, widths=(4, 4), metadata=METADATA, auxiliary={"hidden": 10**9}), "`hidden`"),
        (partial(unet, widths=(4, 4), metadata=METADATA, modulate=3), "part to modulate"),
        (partial(digit_net, input_size=8), "from 16"),
        (partial(digit_net, input_size=8000), "parameters"),
        (partial(cifar_net, depth=10**6), "`depth`"),
        (partial(vgg16, width=2.5), "`width`"),
        (partial(resnet, weights=True), "Expected `weights`"),
        (partial(kc.layers.NeighborhoodSimilarity, 99999), "`size`"),
        (partial(kc.layers.LocalContextNormalization, "5"), "`window`"),
        (partial(kc.layers.ConditionalNormalization, epsilon="small"), "`epsilon`"),
        (partial(kc.layers.Resize, (8, 8)), "`size`"),
        (partial(kc.layers.PadToGrid, 0), "`grid`"),
        (partial(kc.layers.GradientReversal, float("nan")), "`strength`"),
    ],
)
def test_absurd_sizes_and_wrong_types_are_refused(make, message):
    with pytest.raises(kc.InputError, match=message):
        make()
