import io
import sys

import numpy as np
import pytest
from PIL import Image

import keras_condnets as kc
from keras_condnets.serving import protocol
from tests.cpp_loader import run_in_cpp_loader
from tests.entries import entries


def same_label(reply, row, expected):
    assert reply["label"][row].decode() == expected.label
    assert reply["probability"][row] == pytest.approx(expected.probability, abs=1e-4)
    np.testing.assert_allclose(reply["probabilities"][row], expected.probabilities, atol=1e-4)


def same_mask(reply, row, expected):
    classes = len(expected.class_names)
    mask = np.asarray(Image.open(io.BytesIO(reply["mask_png_bytes"][row]))) // (255 if classes == 2 else 1)
    assert mask.shape == expected.mask.shape
    assert (mask != expected.mask).sum() <= 1  # A probability may lie within rounding of the threshold.
    np.testing.assert_allclose(reply["coverage"][row], np.bincount(mask.ravel(), minlength=classes) / mask.size, 1e-5)
    if "mask" in reply:
        np.testing.assert_array_equal(reply["mask"][row], mask)


def same_points(reply, row, expected):
    points, padding = np.split(reply["points"][row], [reply["count"][row]])
    np.testing.assert_allclose(*(x[np.lexsort(x.round(2).T[:2])] for x in (points, expected.points)), atol=1e-3)
    assert not padding.any()


MADE = ["classifier", "segmenter", "detector", "conditionalized", "image_wide"]
SAME = {"classification": same_label, "segmentation": same_mask, "detection": same_points}


@pytest.fixture(params=["installed", "2.15"])
def python(request):
    return sys.executable if request.param == "installed" else request.getfixturevalue("old_python")


@pytest.mark.parametrize("name", [*MADE, *entries(quick=())])
def test_both_signatures_give_what_predict_gives(exported, pictures, python, name):
    model, version = exported(name)
    image = kc.data.read_image(pictures[0], channels=model.inputs[0].shape[-1])
    files, pixels = run_in_cpp_loader(
        (version, "serve_bytes", [path.read_bytes() for path in pictures]),
        (version, "serving_default", [np.zeros_like(image), image]),
        python=python,
    )
    expected = kc.predict(model, pictures, probabilities=True, patches=False)
    same = SAME[kc.models.describe(model).task]
    for row, result in enumerate(expected):
        same(files, row, result)
    same(pixels, 1, expected[0])
    if name in ("segmenter", "conditionalized"):
        assert not {"novelty", "unfamiliar"} & {*files, *pixels}
    else:
        for key in ("novelty", "unfamiliar"):
            wanted = [getattr(result, key) for result in (*expected, expected[0])]
            np.testing.assert_allclose([*files[key], pixels[key][1]], wanted, rtol=2e-3)
    np.testing.assert_allclose(pixels["probabilities"][1], expected[0].probabilities, atol=1e-4)
    assert ({len(output) for output in files.values()}, {len(output) for output in pixels.values()}) == ({3}, {2})
    assert all(output.ndim < 3 or key == "points" for key, output in files.items())


def test_the_models_above_make_predictions_that_could_be_wrong(exported, pictures):
    label, mask, points = (kc.predict(exported(n)[0], pictures)[0] for n in ("classifier", "segmenter", "detector"))
    assert (label.label, label.probabilities.argmax()) == ("lésion", 0)
    assert 0.1 < mask.mask.mean() < 0.9
    assert len(points.points) > 3


def test_pixels_of_the_wrong_shape_are_refused_by_name(exported):
    shapes = [(16, 16, 3), (1, 16, 16, 6), (0, 16, 16, 3), (1, 1, 70_000, 3)]
    requests = [(exported("classifier")[1], "serving_default", np.zeros(shape)) for shape in shapes]
    *wrong, too_long = map(str, run_in_cpp_loader(*requests, return_errors=True))
    for shape, message in zip(shapes, wrong, strict=False):
        assert f"[batch height width 3]. Received: [{' '.join(map(str, shape))}]" in message
    assert "has 70000 x 1 pixels" in too_long


def test_whole_images_are_cropped_as_in_training_and_tiles_are_not(exported, pictures):
    (model, version), image = exported("cropping"), kc.data.read_image(pictures[0])
    expected, tile = model(image[None, 14:30, 27:43]), image[None, :12, :12]
    assert np.abs(expected - model(image[None])).max() > 0.01
    *whole, tiles, small = run_in_cpp_loader(
        (version, "serve_bytes", [pictures[0].read_bytes()]),
        (version, "serving_default", [image]),
        (version, "serve_tiles", [protocol.pack(tile)]),
        (version, "serving_default", [image[:15]]),
        return_errors=True,
    )
    for reply in whole:
        np.testing.assert_allclose(reply["probabilities"], expected, atol=1e-4)
    np.testing.assert_allclose(protocol.unpack(tiles["probabilities_bytes"][0]), model(tile), atol=1e-4)
    assert "has 70 x 15 pixels, and the model takes its central 16 x 16" in str(small)
