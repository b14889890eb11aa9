import csv
import os
import threading

import numpy as np
import pytest
from PIL import Image

import keras_condnets as kc
from keras_condnets.inference import FailedImagesError, Prediction, predictor
from keras_condnets.layers import Description
from keras_condnets.layers.sensor import Sensor
from tests.inference.stand_ins import blobs, classifier, save, save_raster, segmenter, visible


def flat(level, side=8):
    return np.full((side, side, 3), level, "uint8")


def table(folder):
    with (folder / "predictions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [save(tmp_path / "in" / name, flat(level)) for name, level in [("a.png", 51), ("b.PNG", 204)]]


def test_one_image_gives_one_result_and_a_collection_a_list(images):
    for one in ["in/a.png", images[0], flat(51), flat(51)[..., 0], flat(51) / 255, Image.open(images[0])]:
        result = kc.predict(classifier(), one)
        assert (type(result), result.label, result.probability) == (Prediction, "dark", pytest.approx(0.8))
    batch = np.stack([flat(51), flat(204)])
    for several in ["in", "in/*", "**/*.*", iter(images), batch, batch * 1.0, [images[0], batch[1]]]:
        assert [result.label for result in kc.predict(classifier(), several)] == ["dark", "bright"]


def test_results_line_up_with_inputs_that_repeat(images, tmp_path):
    results = kc.predict(classifier(), [images[1], "in", images[1]], tmp_path / "out")
    assert [result.label for result in results] == ["bright", "dark", "bright", "bright"]
    assert len((tmp_path / "out/predictions.csv").read_text().splitlines()) == 3


def test_a_model_says_when_it_cannot_tell_an_images_scale_or_range():
    with pytest.warns(UserWarning, match="do not state their pixel size"):
        kc.predict(classifier(pixel_size=0.5), flat(51))
    network = classifier(sensors=[Sensor(0, 4095, floating=False, darkest=1023)])
    assert kc.predict(network, flat(51).astype("u2") * 10).probabilities[1] == pytest.approx(510 / 4095)
    with pytest.warns(UserWarning, match="from 0 to 4095"):
        assert kc.predict(network, flat(51) / 255).probabilities[1] == pytest.approx(0.2)


def test_a_dark_image_in_a_batch_of_floats_is_not_stretched():
    assert kc.predict(classifier(), np.float32([flat(1), flat(200)]))[0].probabilities[1] == pytest.approx(1 / 255)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("absent.png", {}, "absent.png: No such file"),
        ("in/*.jpg", {}, "No images in"),
        ([], {}, "one or more images"),
        (None, {}, "Expected a path"),
        (np.zeros(5), {}, r"shape \(5,\)"),
        (np.zeros((9, 28, 28)), {}, "channels"),
        ("in", {"tile": 0}, "tile"),
        ("in", {"pixel_size": "big"}, "pixel size"),
        ("in", {"value_range": (9, 1)}, "value_range"),
        ("in", {"overlay": True}, "`out`"),
        ("in", {"patches": True}, "Only a classifier"),
        ("in", {"out": "in/a.png"}, "is a file"),
    ],
)
def test_bad_arguments_are_named(inputs, options, message):
    with pytest.raises(kc.InputError, match=message):
        kc.predict(segmenter(), inputs, **options)


def test_a_model_that_gives_nan_is_not_believed():
    with pytest.raises(kc.InputError, match="not finite"):
        kc.predict(segmenter(gain=np.nan), flat(9))


def test_the_table_keeps_names_as_text(tmp_path):
    save(tmp_path / "=é,1.png", flat(255))
    kc.predict(classifier(names=("-", "@yes")), ["in/a.png", "=é,1.png"], "out")
    assert table(tmp_path / "out") == [
        ["path", "label", "probability"],
        [os.path.join("in", "a.png"), "'-", "0.800000"],  # noqa: PTH118
        ["'=é,1.png", "'@yes", "1.000000"],
    ]


def test_two_classes_are_black_and_white_and_more_are_indices(tmp_path):
    class Bands:
        description, channels = Description("segmentation", ("r", "g", "b"), halo=0), 3

        def __call__(self, images):
            return images / images.sum(axis=-1, keepdims=True)

    image = blobs(30, 40)
    kc.predict(segmenter(radius=0), image, "two")
    np.testing.assert_array_equal(Image.open("two/image0.png"), (image[..., 0] >= 128) * 255)
    np.testing.assert_array_equal(kc.predict(Bands(), image, "three").mask, image.argmax(axis=-1))
    np.testing.assert_array_equal(Image.open("three/image0.png"), image.argmax(axis=-1))


def test_images_with_one_stem_keep_their_own_results(tmp_path):
    names = ["x/a.png", "x/a.bmp", "x/A.png", "y/a.png", "y/a_png.png", "y/c.png", "y/c.overlay.png", "y/sub/d.png"]
    paths = [save(tmp_path / name, flat(255, side)) for side, name in enumerate(names, 1)]
    results = kc.predict(segmenter(), [*paths[:4], "y"], "out", overlay=True)
    assert {result.path.resolve(): len(result.mask) for result in results} == dict(zip(paths, range(1, 9), strict=True))
    written = visible(tmp_path / "out")
    assert len({name.casefold() for name in written}) == 16
    assert {"sub/d.png", "a_bmp.png", "y/a.png"} <= set(written)


def test_bad_files_are_reported_at_the_end_and_the_rest_are_done(tmp_path):
    (tmp_path / "in/a0.jpg").write_text("not an image")
    raster = save_raster(tmp_path / "in/a1.tif", blobs(300, 300))
    os.truncate(raster, raster.stat().st_size * 2 // 3)
    with pytest.raises(
        FailedImagesError, match=r"2 of 4 images failed:\n.*a0.jpg: Not an.*\n.*a1.tif: Cannot"
    ) as raised:
        kc.predict(segmenter(), "in", "out", tile=32)
    assert [result.name for result in raised.value.results] == ["a", "b"]
    assert visible(tmp_path / "out") == ["a.png", "b.png"]


@pytest.mark.parametrize("make", [segmenter, classifier])
def test_an_interrupted_job_leaves_no_partial_file_and_carries_on(tmp_path, monkeypatch, make):
    monkeypatch.setattr(predictor, "BATCH_PIXELS", 1)
    save_raster(tmp_path / "in/c.tif", blobs(64, 64))
    network, threads = make(), threading.active_count()

    class Interrupted:
        description, channels = network.description, 3

        def __call__(self, images):
            if len(network.batches) == (3 if make is classifier else 6):
                raise KeyboardInterrupt
            return network(images)

    with pytest.raises(KeyboardInterrupt):
        kc.predict(Interrupted(), "in", "out", tile=16)
    assert threading.active_count() == threads
    assert visible(tmp_path / "out") == ([] if make is classifier else ["a.png", "b.png"])
    assert not list(tmp_path.rglob("*.partial"))
    with (tmp_path / "out/.keras-condnets/ledger.jsonl").open("a") as ledger:
        ledger.write('\n{"format": 1, "na')
    assert [result.kept for result in kc.predict(make(), "in", "out", tile=32)] == [True, True, False]
    kc.predict(make(), "in", "fresh", tile=32)
    assert visible(tmp_path / "out") == visible(tmp_path / "fresh")
    assert all(result.kept for result in kc.predict(make(), "in", "out"))
    if make is classifier:
        assert table(tmp_path / "out") == table(tmp_path / "fresh")


def test_a_changed_input_or_a_lost_result_is_done_again(tmp_path):
    first, second = (save(tmp_path / f"bmp/{name}.bmp", flat(0)) for name in "ab")
    kc.predict(segmenter(), "bmp", "out")
    before = first.stat()
    os.utime(save(first, flat(255)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [(r.kept, r.mask.max()) for r in kc.predict(segmenter(), "bmp", "out")] == [(False, 1), (True, 0)]
    (tmp_path / "out/b.png").unlink()
    assert not kc.predict(segmenter(), second, "out").kept


@pytest.mark.parametrize("make", [segmenter, classifier])
@pytest.mark.parametrize(
    ("changes", "options"),
    [({"gain": 0.5}, {}), ({"threshold": 0.9}, {}), ({}, {"flips": True}), ({}, {"value_range": (0, 999)})],
)
def test_results_of_another_model_or_other_options_are_replaced_only_on_request(make, changes, options):
    kc.predict(make(), "in", "out")
    with pytest.raises(kc.InputError, match=r"another model or other options.*--overwrite"):
        kc.predict(make(**changes), "in", "out", **options)
    assert not any(result.kept for result in kc.predict(make(**changes), "in", "out", overwrite=True, **options))


def test_what_another_model_left_behind_is_pointed_out():
    kc.predict(segmenter(), "in", "out")
    with pytest.warns(UserWarning, match=r"1 file.*b\.png"):
        kc.predict(segmenter(gain=2), "in/a.png", "out", overwrite=True)


def test_other_weights_make_another_model():
    model = kc.models.cifar_net(widths=(4,))
    kc.predict(model, "in", "out")
    assert kc.predict(model, "in", "out")[0].kept
    model.get_layer("head").bias.assign_add(np.full(10, 1e-30))
    with pytest.raises(kc.InputError, match="another model"):
        kc.predict(model, "in", "out")


@pytest.mark.parametrize("make", [segmenter, classifier])
def test_the_result_of_another_input_is_not_replaced(tmp_path, make):
    kc.predict(make(), "in", "out")
    with pytest.raises(kc.InputError, match=r"another input, in.[ab]\."):
        kc.predict(make(), save(tmp_path / "other/a.png", flat(255)), "out")


def test_extras_can_be_added_and_go_when_they_are_out_of_date(tmp_path):
    kc.predict(segmenter(), "in/a.png", "out", overlay=True)
    kc.predict(segmenter(), "in/a.png", "out", geojson=True)
    assert visible(tmp_path / "out") == ["a.geojson", "a.overlay.jpg", "a.png"]
    kc.predict(segmenter(gain=2), "in/a.png", "out", overwrite=True)
    assert visible(tmp_path / "out") == ["a.png"]


@pytest.mark.parametrize(("make", "name"), [(segmenter, "a.png"), (classifier, "predictions.csv")])
@pytest.mark.parametrize("edited", [False, True])
def test_the_users_own_or_edited_file_is_replaced_only_on_request(tmp_path, make, name, edited):
    (tmp_path / "out").mkdir()
    if edited:
        kc.predict(make(), "in", "out")
    (tmp_path / "out" / name).write_bytes(b"mine")
    with pytest.raises(kc.InputError, match="--overwrite"):
        kc.predict(make(), "in", "out")
    assert (tmp_path / "out" / name).read_bytes() == b"mine"
    kc.predict(make(), "in", "out", overwrite=True)
    assert (tmp_path / "out" / name).read_bytes() != b"mine"


def test_an_input_is_never_replaced_and_results_are_not_inputs(images):
    before = images[0].read_bytes()
    with pytest.raises(kc.InputError, match="would replace the input"):
        kc.predict(segmenter(), images[0], "in", overwrite=True)
    assert images[0].read_bytes() == before
    for _ in range(2):
        assert len(kc.predict(segmenter(), "in", "in/results")) == 2


def test_two_jobs_do_not_share_a_folder():
    class Nested:
        description, channels = segmenter().description, 3

        def __call__(self, images):
            return segmenter()(images) if images.shape[1] > 8 else kc.predict(segmenter(), "in", "out")

    with pytest.raises(kc.InputError, match="Another job is writing"):
        kc.predict(Nested(), "in", "out")
