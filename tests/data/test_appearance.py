import colorsys
import tomllib

import numpy as np
import pydantic
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import rankdata

from keras_condnets import data
from keras_condnets.data import DataOptions
from keras_condnets.errors import InputError
from keras_condnets.training.recipe import Recipe

BARS = np.zeros((200, 28, 28, 1), np.uint8)
BARS[:, :, 10:18] = 255


def changed(images, appearance, **options):
    arrays = {"image": images, "label": np.arange(len(images)) % 2}
    dataset = data.from_arrays("a", arrays, DataOptions(appearance=appearance, **options), class_names=["0", "1"])
    return np.stack([dataset.image(i) for i in range(len(dataset))])


def test_mnist_p_has_the_papers_rates():
    points = data.mnist_p(BARS) / 255
    assert_allclose([points[BARS > 0].mean(), points[BARS == 0].mean()], [0.5, 0.05], rtol=0.05)


def test_mnist_s_covers_what_five_independent_stamps_would():
    shapes = data.mnist_s(BARS)[:, 1:-1] / 255
    assert_allclose([shapes[:, :, 11:17].mean(), shapes[:, :, 1:9].mean()], [1 - 0.75**5, 1 - 0.98**5], rtol=0.08)


def test_mnist_v_shows_the_digit_in_the_deviation_alone():
    noisy = data.mnist_v(BARS)
    assert_allclose([noisy[BARS > 0].mean(), noisy[BARS == 0].mean()], 127.5, atol=1)
    assert_allclose([noisy[BARS > 0].std(), noisy[BARS == 0].std()], [64, 8], rtol=0.06)


def test_mnist_m_inverts_a_patch_of_a_photograph_under_the_digit(tmp_path, save, noise):
    photographs = [noise((29, 30, 3)), noise((28, 28, 3))]
    for i, photograph in enumerate(photographs):
        save(f"{i}.png", photograph)
    patches = {p[y : y + 28, x : x + 28].tobytes() for p in photographs for y in range(2) for x in range(3)}
    blended = data.mnist_m(BARS, photographs)
    found = {patch.tobytes() for patch in np.where(BARS > 0, 255 - blended, blended)}
    assert len(found) == 7
    assert found <= patches
    loaded = changed(BARS[:1], {"kind": "mnist_m", "photographs": tmp_path})
    assert np.where(BARS[:1] > 0, 255 - loaded, loaded).tobytes() in patches


def test_unusable_photographs_are_named(tmp_path, save, noise):
    with pytest.raises(InputError, match="holds no photographs"):
        changed(BARS[:1], {"kind": "mnist_m", "photographs": tmp_path})
    save("small.png", noise())
    with pytest.raises(InputError, match=r"at least 28 x 28\. Received: one of 16 x 12"):
        changed(BARS[:1], {"kind": "mnist_m", "photographs": tmp_path})


@pytest.mark.parametrize("kind", ["mnist_p", "mnist_s", "mnist_v"])
def test_a_variant_depends_on_seed_and_image_but_not_on_the_other_rows(kind):
    digits = BARS[:3].copy()
    digits[:, 0, 0, 0] = [1, 2, 3]  # Different images with one foreground.
    first = changed(digits, kind)
    assert_array_equal(changed(digits[::-1], kind, limit=2), first[:0:-1])
    assert (first[0] != first[1]).any()
    assert (first != changed(digits, {"kind": kind, "seed": 1})).any()


def test_contrast_shrinks_around_each_channels_mean(noise):
    image = noise() // np.array([1, 2, 4], np.uint8)
    faint = changed(image[None], {"kind": "contrast", "factor": 0.1})[0]
    assert_allclose(faint.mean(axis=(0, 1)), image.mean(axis=(0, 1)), atol=0.1)
    assert_allclose(faint.std(axis=(0, 1)), image.std(axis=(0, 1)) / 10, rtol=0.03)


def test_equalising_replaces_close_levels_by_their_ranks():
    levels = 33000 + np.random.default_rng(0).permutation(256).astype(np.uint16).reshape(1, 16, 16)
    assert_allclose(changed(levels, "equalized").ravel(), rankdata(levels) - 1, atol=1e-3)


@pytest.mark.parametrize("kind", ["equalized", "local_contrast"])
def test_enhancing_adds_contrast_keeps_colour_and_leaves_an_empty_image_empty(noise, kind):
    image = noise((32, 32, 3)) / np.float32(20) + np.array([90, 50, 20], np.float32)
    enhanced, empty = changed(np.stack([image, np.full_like(image, 7)]), kind)
    assert enhanced[..., 0].std() > 3 * image[..., 0].std()
    lit = enhanced.max(axis=-1) > 1
    before, after = ([colorsys.rgb_to_hsv(*pixel)[:2] for pixel in pixels[lit]] for pixels in (image, enhanced))
    assert_allclose(after, before, atol=1e-4)
    assert (empty == 7).all()


@pytest.mark.parametrize("wrong", ["contrast", "mnist_m", "mnist_q", {"kind": "equalized", "factor": 2}])
def test_an_incomplete_or_unknown_appearance_is_refused(wrong):
    with pytest.raises(pydantic.ValidationError, match=r"go together|mnist_p"):
        DataOptions(appearance=wrong)


def test_a_recipe_finds_photographs_beside_it_and_keeps_its_appearances(tmp_path, save):
    text = """
    data = { source = "a.npz", appearance = "equalized" }
    test = [{ source = "a.npz", appearance = { kind = "mnist_m", photographs = "photos" } }]
    """
    recipe = Recipe.read(save("recipe.toml", text))
    assert recipe.test[0].appearance.photographs == tmp_path.resolve() / "photos"
    assert Recipe.parse(tomllib.loads(recipe.to_toml())) == recipe


@pytest.mark.parametrize(("kind", "domain"), [("mnist_v", "bars (mnist_v)"), ("equalized", "bars")])
def test_a_variant_is_another_domain_and_preprocessing_is_not(kind, domain):
    dataset = data.from_arrays("bars", {"image": BARS[:2], "label": [0, 1]}, DataOptions(appearance=kind))
    assert set(dataset.table.domain) == {domain}
