from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

import keras_condnets as kc
from keras_condnets.layers import Description
from keras_condnets.tasks import IGNORE, TASKS
from keras_condnets.tasks.task import OUTSIDE
from keras_condnets.training import Recipe
from keras_condnets.training.augment import Draws, change_appearance, warp
from keras_condnets.training.batches import Sampler, batches
from keras_condnets.training.build import build_model
from keras_condnets.training.plan import make_plan
from keras_condnets.training.recipe import Augment


def sampler_of(dataset, input_size, **arguments):
    task = TASKS[dataset.task](Description(dataset.task, dataset.class_names, input_size=input_size))
    return Sampler(dataset, task, side=input_size, seed=0, **arguments)


def first_batch(plan):
    return {key: np.asarray(value) for key, value in next(batches(plan, build_model(plan))).items()}


def draws(count):
    return Draws(0, tf.constant(0, "int64"), count)


def test_an_epoch_holds_every_example_once_in_a_new_order(stripes):
    sampler = sampler_of(kc.data.load(stripes), 28, batch_size=8, steps_per_epoch=9)
    first, second = np.reshape([sampler.batch(step)[2] for step in range(18)], (2, -1))
    assert sorted(first) == sorted(second) == list(range(72))
    assert list(first) != list(second)


def test_balanced_domains_are_drawn_equally(stripes):
    dataset = kc.data.load(stripes).with_domain("site").select([0, 1, 4, 7, 10, 13, 16, 19])
    rows = sampler_of(dataset, 28, batch_size=28, steps_per_epoch=1, balance_domains=1).batch(0)[2]
    assert Counter(dataset.table["domain"][rows]) == {"a": 14, "b": 14}


def test_data_too_large_for_memory_is_still_decoded_once_an_epoch(discs):
    dataset, reads = kc.data.load(discs / "masks.csv"), Counter()
    read = dataset._images.open
    counted = replace(dataset, _images=replace(dataset._images, open=lambda i, s: (reads.update([i]), read(i, s))[1]))
    sampler = sampler_of(counted, 16, batch_size=4, steps_per_epoch=20, memory=3 * 40 * 52 * 8)
    for step in range(20):
        sampler.batch(step)
    assert reads == dict.fromkeys(range(10), 1)
    for step in range(20, 40):
        sampler.batch(step)
    assert reads.total() >= 15


@pytest.mark.parametrize("input_size", [32, 64])
def test_masks_move_with_their_images(discs, input_size):
    augment = {"flip": "all", "rotate": 180, "zoom": 0.3, "shear": 0.2, "shift": 0.1}
    settings = {"data": {"source": discs / "masks.csv"}, "model": {"input_size": input_size}, "augment": augment}
    plan = make_plan(Recipe.parse(settings))
    batch = first_batch(plan)
    counted = batch["targets"] != IGNORE
    assert batch["images"].shape == (8, input_size, input_size, 1)
    assert batch["targets"][counted].mean() > 0.05
    assert ((batch["images"] > 120) == batch["targets"])[counted].mean() > 0.99


def test_flips_give_all_eight_symmetries_without_blurring():
    image = np.random.default_rng(0).random((6, 6, 1), "float32")
    symmetries = np.stack([np.rot90(side, turns) for side in (image, image[::-1]) for turns in range(4)])
    flipped, _ = warp(tf.constant([image] * 64), None, 6, Augment(flip="all"), draws(64))
    distances = np.abs(flipped.numpy()[:, None] - symmetries).max(axis=(2, 3, 4))
    assert distances.min(axis=1).max() < 1e-4
    assert set(distances.argmin(axis=1)) == set(range(8))


@pytest.mark.parametrize("dense", [False, True])
def test_warping_samples_an_affine_map_as_scipy_does(dense):
    size, side, augment = 21, 16, Augment(flip="all", rotate=180, zoom=0.5, shear=0.2, shift=0.2)
    texture = np.random.default_rng(0).random((size, size))
    images = tf.constant([np.stack([*np.mgrid[:size, :size], texture], -1)] * 6, "float32")
    warped, maps = warp(images, images if dense else None, side, augment, draws(6))
    for i, image in enumerate(warped.numpy()):
        # The first two channels say where each pixel came from. Three pixels near the centre fix the whole map.
        corner, below, beside = image[8, 8, :2], image[9, 8, :2], image[8, 9, :2]
        matrix = np.stack([below - corner, beside - corner], 1)
        place = {"matrix": matrix, "offset": corner - matrix @ [8, 8], "output_shape": (side, side)}
        expected = ndimage.affine_transform(texture, **place, order=1, mode="reflect" if dense else "nearest")
        np.testing.assert_allclose(image[..., 2], expected, atol=1e-3)
        if dense:
            assert np.isclose(
                maps[i, ..., 2], ndimage.affine_transform(texture, **place, order=0, mode="reflect")
            ).all()


def test_a_faded_image_keeps_its_mean_and_has_whole_levels():
    images = np.random.default_rng(0).uniform(0, 255, (32, 16, 16, 1)).astype("float32")
    faded = change_appearance(tf.constant(images), Augment(fade=1), draws(32)).numpy()
    contrast = faded.std(axis=(1, 2, 3)) / images.std(axis=(1, 2, 3))
    assert 0.049 < contrast.min() < 0.1 < 0.5 < contrast.max() < 1.01
    np.testing.assert_allclose(faded.mean(axis=(1, 2, 3)), images.mean(axis=(1, 2, 3)), atol=0.1)
    np.testing.assert_allclose(faded, faded.round(), atol=1e-3)


def test_speckle_has_the_variance_of_counted_photons():
    images = np.repeat(np.float32([20, 40, 100]), 128)[None, :, None, None] + np.zeros((32, 1, 128, 3), "float32")
    noise = change_appearance(tf.constant(images), Augment(speckle=1), draws(32)).numpy() - images
    dark, dim, bright = (band.var(axis=(1, 2, 3)) for band in np.split(noise, 3, axis=1))
    np.testing.assert_allclose(dark, 0, atol=1e-6)
    np.testing.assert_allclose(bright / dim, 80 / 20, rtol=0.15)
    photons = 80**2 / bright
    assert 4.5 < photons.min() < 15 < 150 < photons.max() < 550
    np.testing.assert_array_equal(noise[..., 0], noise[..., 2])


def test_a_detector_is_shown_black_beyond_the_edge_whatever_the_style(discs):
    settings = {"data": {"source": discs / "points.csv"}, "model": {"input_size": 32}, "augment": {"invert": 0.5}}
    plan = make_plan(Recipe.parse(settings))
    batch = first_batch(plan)
    beyond = batch["targets"] == OUTSIDE
    assert 0.02 < beyond.mean() < 0.6
    np.testing.assert_array_equal(batch["images"] == 0, beyond)


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("key", ["color", "invert", "random_convolution", "blur", "speckle", "noise", "fade"])
def test_restyling_changes_each_image_by_itself_and_stays_in_range(key, channels):
    images = np.random.default_rng(0).uniform(0, 255, (8, 12, 12, channels)).astype("float32")
    others_black = images * (np.arange(8) < 4)[:, None, None, None].astype("float32")
    changed, alone = (
        change_appearance(tf.constant(x), Augment(**{key: 0.9}), draws(8)) for x in (images, others_black)
    )
    assert 0 <= np.min(changed) <= np.max(changed) <= 255
    assert np.abs(changed - images).mean() > 1
    np.testing.assert_allclose(changed[:4], alone[:4], atol=1e-2)


def test_blank_examples_hold_nothing(discs):
    plan = make_plan(Recipe.parse({"data": {"source": discs / "masks.csv"}, "augment": {"blank": 0.5}}))
    batch = first_batch(plan)
    flat = batch["images"].std(axis=(1, 2, 3)) < 5
    assert 0 < flat.sum() < len(flat)
    np.testing.assert_array_equal((batch["targets"] == 1).any(axis=(1, 2, 3)), ~flat)


@pytest.mark.parametrize(("neighbors", "decoded"), [(0, 2), (0.9, 4)])
def test_a_worker_reads_only_its_share_and_gets_that_part_of_the_batch(recipe, monkeypatch, neighbors, decoded):
    augment = {"flip": "all", "zoom": 0.2, "color": 0.5, "random_convolution": 0.7, "noise": 0.2, "blank": 0.3}
    once = {"training.epochs": 1, "training.steps_per_epoch": 1, "training.consistency": 1}
    plan = make_plan(recipe.updated(once | {"augment": augment | {"neighbors": neighbors}}))
    whole, read, rows = first_batch(plan), Sampler._read, []
    monkeypatch.setattr(Sampler, "_read", lambda sampler, row: rows.append(row) or read(sampler, row))
    (part,) = batches(plan, build_model(plan), share=slice(6, 8))
    assert len(rows) == decoded
    for key, expected in whole.items():
        np.testing.assert_allclose(part[key], expected[6:], atol=1e-2, err_msg=key)
