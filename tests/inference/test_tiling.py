import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_condnets as kc
from keras_condnets.data.images import regions
from keras_condnets.data.images.regions import blocks, whole
from keras_condnets.inference import Predictor
from keras_condnets.layers import Description
from keras_condnets.tasks.task import resample
from tests.inference.stand_ins import blobs, classifier, detector, segmenter

sizes = st.tuples(st.integers(1, 70), st.integers(1, 70))


def output(model, image, **options):
    return next(Predictor(model, **options).probabilities([(image, None)]))


def stock(model, image):
    return getattr(model, "predict_on_batch", model)(image[None].astype("float32"))[0]


@given(sizes, sizes, st.integers(3, 20))
def test_windows_of_a_resampled_image_are_slices_of_the_whole(size, new_size, side):
    image = np.random.default_rng(0).uniform(0, 255, (*size, 2)).astype("float32")
    read = regions.resampled(image.__getitem__, size, new_size)
    entire = read(whole(new_size))
    np.testing.assert_allclose(entire, resample(image, new_size), atol=5e-3)
    for window in blocks(whole(new_size), (side, side)):
        np.testing.assert_array_equal(read(window), entire[window])


def test_shrinking_reads_a_large_image_piece_by_piece(monkeypatch):
    monkeypatch.setattr(regions, "READ_SIDE", 40)
    image, seen = blobs(200, 150), []
    small = regions.resampled(lambda w: seen.append(image[w].shape) or image[w], (200, 150), (30, 20))
    np.testing.assert_allclose(small(whole((30, 20))), resample(image, (30, 20)), atol=5e-3)
    assert np.max(seen) < 55


@pytest.mark.parametrize(
    "options", [{}, {"neighborhood": 3, "normalization": "group", "metadata": {"site": ["a", "b"]}}], ids=str
)
def test_tiles_give_what_the_stock_model_gives_on_the_whole_image(options):
    model = kc.models.unet(widths=(4, 4), **options)
    rng = np.random.default_rng(0)
    model.set_weights([w if w.any() else rng.normal(0, 0.1, w.shape) for w in model.get_weights()])
    halo = kc.models.describe(model).halo
    for size in [(2 * halo + 150, 37), (21, 2 * halo + 133)]:
        image = blobs(*size)
        np.testing.assert_allclose(output(model, image, tile=64), stock(model, image), atol=1e-4)


def test_a_predictor_follows_the_weights():
    model, image = kc.models.cifar_net(widths=(4,)), blobs(40, 50)
    predictor = Predictor(model)
    before = next(predictor.probabilities([(image, np.nan)]))
    model.set_weights([w * 0.5 for w in model.get_weights()])
    after = next(predictor.probabilities([(image, np.nan)]))
    np.testing.assert_allclose(after, stock(model, image), atol=1e-5)
    assert not np.allclose(before, after)


@pytest.mark.parametrize("side", [None, 32])
def test_a_foreign_model_takes_sizes_that_its_graph_does_not(side):
    image = keras.Input((side, side, 3))
    coarse = keras.layers.UpSampling2D(4)(keras.layers.AveragePooling2D(4)(image))
    model = keras.Model(image, keras.layers.Softmax()(keras.layers.Add()([image, coarse])))
    for size in [(13, 21), (45, 70)]:
        assert (kc.predict(model, np.full((*size, 3), (0, 9, 0), "uint8")).mask == np.ones(size)).all()


class Centred:
    """Compares each pixel with the mean of whatever it is shown."""

    description, channels = Description("segmentation", ("a", "b"), input_size=32), 3

    def __init__(self):
        self.shapes = set()

    def __call__(self, images):
        self.shapes.add(images.shape[1:3])
        level = 0.5 + (images[..., 0] - images[..., 0].mean(axis=(1, 2), keepdims=True)) / 512
        return np.stack([1 - level, level], axis=-1)


def test_image_wide_statistics_run_in_blended_windows_of_the_training_size():
    network = Centred()
    ramp = np.broadcast_to(np.linspace(0, 255, 203, dtype="float32")[:, None], (90, 203, 3))
    blended = output(network, ramp)
    assert network.shapes == {(32, 32)}
    np.testing.assert_allclose(output(network, ramp, tile=37), blended, atol=1e-6)
    # Windows side by side would jump by 32 px of the ramp, which is 0.08, at every seam.
    assert np.abs(np.diff(blended[..., 1], axis=1)).max() < 0.01


@given(sizes, st.integers(16, 40))
def test_flip_averaging_is_the_mean_over_mirror_images_whatever_the_tile(size, tile):
    class Cells:
        description, channels = Description("segmentation", ("a", "b"), grid=4, halo=4), 3

        def __call__(self, images):
            rows, columns = (np.arange(side) // 4 * 4 for side in images.shape[1:3])
            return images[:, rows][:, :, columns, :2] / 255

    image = np.random.default_rng(0).integers(0, 256, (*size, 3), "uint8")
    views = [np.flip(stock(Cells(), np.flip(image, axes)), axes) for axes in [(), 0, 1, (0, 1)]]
    np.testing.assert_allclose(output(Cells(), image, tile=tile, flips=True), np.mean(views, axis=0), atol=1e-6)


def test_images_of_one_size_share_a_batch_and_keep_their_order():
    network, levels = classifier(), np.arange(0, 250, 5)
    images = ((np.full((10 + level, 20, 3), level, "uint8"), None) for level in levels)
    np.testing.assert_allclose([p[1] * 255 for p in Predictor(network).probabilities(images)], levels, atol=1e-3)
    assert network.batches == [(50, 16, 16, 3)]


@pytest.mark.parametrize("pixel_size", [1, 0.37, 2.3])
@pytest.mark.parametrize("tile", [None, 16])
def test_masks_and_points_are_the_whole_images_at_any_scale_and_tile(pixel_size, tile):
    image = blobs(93, 71)
    for network, kind in [(segmenter(pixel_size=1), "mask"), (detector(pixel_size=1, point_radius=3), "points")]:
        task = Predictor(network).task
        # Not `resample`, whose rounding would break the ties between peaks on an enlarged border differently.
        size = task.working_size((93, 71), pixel_size)
        working = stock(network, regions.resampled(image.__getitem__, (93, 71), size)(whole(size)))
        result = kc.predict(network, image, tile=tile, pixel_size=pixel_size, probabilities=True)
        np.testing.assert_allclose(result.probabilities, resample(working, (93, 71)), atol=1e-4)
        expected = task.decode(working, (93, 71))
        assert len(expected) > 5
        np.testing.assert_allclose(getattr(result, kind), expected, atol=1e-3)


def test_a_large_photograph_is_seen_at_the_models_image_size():
    network = segmenter(image_size=50)
    assert kc.predict(network, blobs(150, 300)).mask.shape == (150, 300)
    assert network.batches == [(1, 25, 50, 3)]


@pytest.mark.parametrize(("pixel_size", "said"), [(300, "1,000 times larger"), ("0.5um", "600,000 times smaller")])
def test_an_absurd_scale_is_refused(pixel_size, said):
    with pytest.raises(kc.InputError, match=said):
        kc.predict(segmenter(pixel_size=0.3), blobs(20, 20), pixel_size=pixel_size)
