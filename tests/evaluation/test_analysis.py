import keras
import numpy as np
import pytest
from PIL import Image
from scipy import stats
from scipy.spatial import KDTree

import keras_condnets as kc
from keras_condnets import evaluation


def dataset(images, domains):
    return kc.data.from_arrays("made", {"image": images, "label": np.arange(len(images)) % 2, "domain": domains})


def clouds(sizes, seed=0):
    """For each domain, patches around the centre that its first letter picks."""
    domains = np.repeat(list(sizes), list(sizes.values()))
    random = np.random.default_rng(seed)
    domains = random.permutation(domains)
    values = random.random((len(domains), 6)) + 5 * np.eye(3).repeat(2, 1)[["abc".index(name[0]) for name in domains]]
    return evaluation.Activations("bottom", values, domains, np.arange(len(domains)).astype(str))


@pytest.fixture(scope="module")
def unet():
    return kc.models.unet(widths=(4, 6), input_size=16, neighborhood=3, metadata={"site": ["a", "b"]})


@pytest.fixture(scope="module")
def images():
    return np.random.default_rng(0).integers(255, size=(6, 16, 35, 3), dtype="uint8")


def test_a_dense_models_rows_are_the_norms_at_the_bottom_and_the_mean_of_z_for_each_patch(unet, images):
    data = dataset(images, list("aabbbb"))
    patches = np.stack([image[:, left : left + 16] for image in images for left in (0, 16)]).astype("float32")
    outputs = [unet.get_layer("bottom").output, kc.models.auxiliary_network(unet).output[0]]
    bottom, z = map(np.asarray, keras.Model(unet.input, outputs)(patches))
    found = evaluation.activations(unet, data)
    np.testing.assert_allclose(found.values, np.linalg.norm(bottom, axis=(1, 2)) / 8, atol=1e-5)
    np.testing.assert_allclose(evaluation.activations(unet, data, "z").values, z.mean(axis=(1, 2)), atol=1e-4)
    assert "".join(found.domains) == "aaaabbbbbbbb"


def test_a_limit_is_shared_evenly_among_domains_and_images(unet, images):
    found = evaluation.activations(unet, dataset(images, list("aabbbb")), "pad", limit=8)
    assert ("".join(found.domains), len(set(found.names))) == ("aaaabbbb", 6)


def test_a_layer_of_a_nested_model_can_be_named_and_a_vector_stays_as_it_is(images):
    pool = keras.layers.GlobalAveragePooling2D(name="pool")
    inner = keras.Sequential([keras.Input((None, None, 3)), pool, keras.layers.Dense(2, activation="softmax")])
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Rescaling(-2), inner])
    found = evaluation.activations(model, dataset(images, ["a"] * 6), "pool")
    np.testing.assert_allclose(found.values, -2 * images.mean(axis=(1, 2)), rtol=1e-5)
    with pytest.raises(kc.InputError, match="Did you mean 'pool'"):
        evaluation.activations(model, dataset(images, ["a"] * 6), "pol")
    with pytest.raises(kc.InputError, match="no auxiliary network"):
        evaluation.activations(model, dataset(images, ["a"] * 6), "z")


def test_the_heatmap_puts_like_patches_side_by_side_and_takes_any_domain_name(tmp_path):
    found = clouds({"a": 8, r"b $\nonsense$": 8, "c": 8})
    heatmap = evaluation.activation_heatmap(found, tmp_path / "heatmap.png")
    order = found.domains[heatmap.rows]
    assert (order[1:] != order[:-1]).sum() == 2
    assert (heatmap.columns[::2] // 2 == heatmap.columns[1::2] // 2).all()
    np.testing.assert_array_equal(heatmap.matrix, found.values[np.ix_(heatmap.rows, heatmap.columns)])
    assert Image.open(tmp_path / "heatmap.png").format == "PNG"


def test_tsne_keeps_each_patch_beside_its_own_domain():
    found = clouds({"a": 8, "b": 8, "c": 8})
    points = evaluation.tsne(found).points
    np.testing.assert_array_equal(found.domains[KDTree(points).query(points, 2)[1][:, 1]], found.domains)


def test_variability_ranks_by_interquartile_range_among_active_features():
    values = np.random.default_rng(0).random((100, 5)) * [3, 0.1, 9, 1, 50]
    values[5:, 4] = 0
    found = evaluation.Activations("bottom", values, np.array(["a", "b"] * 50), np.arange(100))
    result = evaluation.feature_variability(found, count=2)
    assert (result.least.tolist(), result.most.tolist(), result.active[4]) == ([1, 3], [2, 0], 0.05)
    np.testing.assert_allclose(result.spread, stats.iqr(values, axis=0))


def test_an_image_resembles_its_like_even_if_that_domain_is_small():
    found = clouds({"a new": 5, "c new": 5}, seed=1)
    result = evaluation.resemblance(found, clouds({"a": 100, "b": 100, "c": 3}))
    assert result.nearest[found.names].tolist() == [name[0] for name in found.domains]
    np.testing.assert_allclose(result.shares.sum(axis=1), 1)


def test_similarity_maps_are_cosines_around_the_cell_under_the_pixel(images):
    model = kc.models.digit_net(neighborhood=3, parallel=False)
    image = np.zeros((56, 56, 3), "uint8")
    image[:16, :35] = images[0]
    result = evaluation.similarity_maps(model, [image], [(20, 13), (55, 55)])
    # Halved to 28 px, trimmed by two on each side, then pooled.
    assert result.cells[0].tolist() == [[4, 2], [11, 11]]
    centred = result.features[0] - result.features[0].mean(axis=(0, 1))
    unit = centred / np.linalg.norm(centred, axis=-1, keepdims=True)
    np.testing.assert_allclose(result.maps[0, 0], unit[1:4, 3:6] @ unit[2, 4], atol=1e-3)


def test_a_unets_padding_does_not_move_the_pixel(unet, images):
    result = evaluation.similarity_maps(unet, images[0], (30, 4))
    assert result.cells.tolist() == [[[30, 4]]]
    assert np.isnan(result.maps[0, 0]).tolist() == [[False] * 3, [False, True, False], [False] * 3]
    with pytest.raises(kc.InputError, match="within 35 x 16"):
        evaluation.similarity_maps(unet, images[0], (4, 30))


FOUND = kc.evaluation.Activations("z", np.eye(6), np.array(["a", "b"] * 3), np.array(list("uvwxyz")))
BLACK = np.zeros((28, 28, 3), "uint8")


@pytest.mark.parametrize(
    ("function", "arguments", "options", "named"),
    [
        ("activations", (42, "data"), {}, "`model`"),
        ("activations", ("digits_nsl", None), {}, "`data`"),
        ("activations", ("digits_nsl", "data"), {"limit": "3"}, "`limit`"),
        ("activations", ("digits_nsl", "data"), {"patch": 10**12}, "`patch`"),
        ("activation_heatmap", (np.eye(6),), {}, "`found`"),
        ("activation_heatmap", (FOUND, 3), {}, "`out`"),
        ("tsne", (FOUND,), {"perplexity": "30"}, "`perplexity`"),
        ("tsne", (FOUND,), {"seed": -1}, "`seed`"),
        ("feature_variability", (FOUND,), {"count": 2.5}, "`count`"),
        ("resemblance", (FOUND, None), {}, "`training`"),
        ("resemblance", (FOUND, FOUND), {"neighbors": 0}, "`neighbors`"),
        ("similarity_maps", ("digits_nsl", None), {}, "`images`"),
        ("similarity_maps", ("digits_nsl", [BLACK] * 1000), {}, "1 to 64 images"),
        ("similarity_maps", ("digits_nsl", BLACK, "centre"), {}, "`pixels`"),
    ],
)
def test_a_bad_argument_is_named(function, arguments, options, named):
    with pytest.raises(kc.InputError, match=named):
        getattr(kc.evaluation, function)(*arguments, **options)
