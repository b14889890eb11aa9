"""Which values become black and white, for one image and for the images of one sensor."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from keras_condnets import data
from keras_condnets.data.images import source
from keras_condnets.data.images.stored import ArrayImage

SCENES = {"u2": (100, 900, 1023), "i2": (100, 3900, 4095), "f4": (0.1, 0.9, 1), "f8": (10, 240, 255)}


def scene(low, high, dtype="u2", shape=(64, 64, 3), seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


@given(st.sampled_from(list(SCENES)), st.sampled_from([(28, 28, 1), (70, 50, 3)]), st.integers(1, 9), st.data())
def test_stray_pixels_do_not_move_the_range(dtype, shape, count, draw):
    low, high, white = SCENES[dtype]
    image = scene(low, high, dtype, shape)
    least, most = (0, 65535) if dtype == "u2" else (-32768, 32767)
    for y, x in np.ndindex(3, 3):
        if 3 * y + x < count:
            image[y, x] = draw.draw(st.integers(least, most))
    assert_allclose(data.as_pixels(image)[3:], image[3:] / white * 255, rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 8, 60])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *[("u2", 65535), ("u2", 9999), ("i2", -32768), ("i2", -999), ("i2", 32767)],
        *[("f4", -1), ("f4", -9999), ("f4", 9999.9), ("f4", -3.4e38), ("f8", 1e20), ("f8", np.inf)],
    ],
)
def test_an_undeclared_fill_value_does_not_move_the_range(dtype, fill, rows):
    low, high, white = SCENES[dtype]
    image = scene(low, high, dtype)
    image[:rows] = fill
    assert_allclose(data.as_pixels(image)[rows:], image[rows:] / white * 255, rtol=1e-5)


@pytest.mark.parametrize("line", [np.s_[5], np.s_[:, 5]])
def test_a_hot_row_or_column_does_not_move_the_range(line):
    image = scene(100, 900, shape=(200, 256, 3))
    image[line] = scene(50000, 60000, shape=image[line].shape)
    assert data.full_scale(image) == (0, 1023)


@pytest.mark.parametrize("fills", [(-9999, -32768), (255, -1), (1e6, 9999)])
def test_two_fill_values_do_not_move_the_range(fills):
    image = scene(0.1, 0.9, "f4")
    image[:8], image[8:16] = fills
    assert data.full_scale(image) == (0, 1)


@pytest.mark.parametrize("fill", [-9999, -3.4e38])
def test_images_that_share_a_fill_value_are_still_told_apart(fill):
    images = scene(0.1, 0.9, "f4", (4, 16, 16))
    images[:, :2] = fill
    dataset = data.from_arrays("x", {"image": images, "label": [0, 1, 0, 1]})
    assert dataset.is_among(dataset.select([0]).digests()).tolist() == [True, False, False, False]


def test_a_12_bit_image_is_recognised_in_other_units():
    images, labels = scene(9, 4000, shape=(2, 16, 16)), {"label": [0, 1]}
    seen = data.from_arrays("x", {"image": images} | labels).select([0]).digests()
    for copies in (images * 16, images / 65535):
        assert data.from_arrays("y", {"image": copies} | labels).is_among(seen).tolist() == [True, False]


def test_a_rare_bright_object_is_not_a_stray():
    image = scene(90, 110, shape=(600, 600))
    image[301:308, 402:409] = 3000
    assert data.full_scale(image) == (0, 4095)


def test_a_hot_pixel_leaves_a_widened_picture_dark(noise):
    dark = noise((40, 40, 3)) // 6
    image = dark.astype("u2") * 257
    image[0, 0], image[0, 1] = 60000, 1234
    assert_allclose(data.as_pixels(image)[1:], dark[1:], atol=1e-3)


def test_a_large_file_and_its_array_get_one_range_from_a_sample(save_raster, monkeypatch):
    monkeypatch.setattr(source, "SURVEYED_PIXELS", 2000)
    image = scene(-50, 900, "f4", (150, 90, 2))
    assert 1 < len(source.surveyed_strips((150, 90))) < 150 / 4
    np.testing.assert_array_equal(data.read_image(save_raster("a.tif", image)), data.as_pixels(image))
    assert data.full_scale(image) == pytest.approx((-50, 900), abs=8)


def whites(save, save_raster, images, domains=None):
    """The value that becomes 255 in each image of a dataset."""
    rows = [f"{save_raster(f'{i}.tif', x)},{i % 2},{domains[i] if domains else ''}" for i, x in enumerate(images)]
    dataset = data.load(save("m.csv", "\n".join(["image,label,site", *rows])))
    return [float(np.median(255.0 * x / dataset.image(i))) for i, x in enumerate(images)]


@pytest.mark.parametrize(
    ("highs", "dtype", "white"),
    [((200, 900, 4000), "u2", 4095), ((900, 40000), "u2", 65535), ((0.5, 3, 12), "f4", 12), ((200, 9000), "f4", 16383)],
)
def test_the_files_of_one_sensor_share_a_range(save, save_raster, highs, dtype, white):
    images = [scene(high / 10, high, dtype) for high in highs]
    assert whites(save, save_raster, images) == pytest.approx([white] * len(highs), rel=0.01)


def test_sensors_of_other_depths_keep_their_own_ranges(save, save_raster):
    images = [scene(9, 900), scene(9, 4000), scene(9, 60000), scene(9, 20000), scene(0.1, 1, "f4"), scene(9, 99, "u1")]
    assert whites(save, save_raster, [scene(9, 250), images[2]], "ab") == pytest.approx([255, 65535])
    assert whites(save, save_raster, images, "aabbcc") == pytest.approx([4095, 4095, 65535, 65535, 1, 255])


def test_one_odd_file_does_not_darken_the_others(save, save_raster):
    images = [scene(9, 4000, shape=(8, 8, 1), seed=i) for i in range(60)] + [scene(9, 60000, shape=(8, 8, 1))]
    assert whites(save, save_raster, images) == pytest.approx([4095] * 60 + [65535])


@pytest.mark.parametrize(
    ("high", "dtype", "white"),
    [
        *[(900, "u2", 4095), (200, "u2", 4095), (900, "f4", 4095), (4300, "u2", 4095)],
        *[(60000, "u2", 65535), (1, "f4", 1), (250, "f4", 255), (250, "i8", 255)],
    ],
)
def test_a_new_image_takes_a_sensors_range_only_if_it_fits(high, dtype, white):
    sensors = data.from_arrays("x", {"image": scene(9, 4000, shape=(2, 16, 16)), "label": [0, 1]}).sensors
    image = data.ImageSource(ArrayImage(scene(0, high, dtype)), data.ReadOptions(sensors=sensors))
    assert image.value_range == (0, white)


def test_an_image_is_recognised_at_another_depth_crop_or_choice_of_bands(noise):
    images, labels = noise((4, 12, 12, 3)), [0, 1, 0, 1]
    seen = data.from_arrays("x", {"image": images[:2], "label": labels[:2]}, data.DataOptions(crop=8)).digests()
    for copies, options in [(images.astype("u2") * 257, {}), (images / 255, {"crop": 4}), (images, {"bands": [2]})]:
        dataset = data.from_arrays("y", {"image": copies, "label": labels}, data.DataOptions(**options))
        assert dataset.is_among(seen).tolist() == [True, True, False, False]
