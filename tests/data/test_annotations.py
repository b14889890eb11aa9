"""Annotations as QuPath, labelme and Pascal VOC store them."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from keras_condnets import data
from keras_condnets.errors import InputError
from tests.files import pair


@pytest.fixture
def annotated(save, noise):
    return lambda content, **options: pair(
        save("a.png", noise((32, 32, 3))), save("a.json", json.dumps(content)), **options
    )


def square(low, high, **properties):
    ring = [[low, low], [high, low], [high, high], [low, high], [low, low]]
    return {"geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}


def test_an_island_of_a_derived_class_survives_the_region_that_is_listed_after_it(annotated):
    island, region = square(4, 8, classification={"names": ["Tumor", "Positive"]}), square(0, 16, label="Stroma")
    dataset, expected = annotated([island, region]), np.zeros((32, 32))
    expected[:16, :16], expected[4:8, 4:8] = 1, 2
    assert dataset.class_names == ("background", "Stroma", "Tumor: Positive")
    assert_array_equal(dataset.target(0), expected)


def test_a_region_around_cells_is_not_a_cell(annotated):
    shapes = [square(0, 30, objectType="annotation"), square(4, 8, objectType="cell")]
    assert annotated(shapes, task="detection").target(0).tolist() == [[6, 6]]


@pytest.mark.parametrize(
    ("kind", "points", "area"),
    [
        ("polygon", [[0, 0], [20, 0], [20, 9], [0, 9]], 180),
        ("rectangle", [[20, 9], [0, 0]], 180),
        ("circle", [[16, 16], [16, 6]], 314),
    ],
)
def test_labelme_shapes_cover_their_area(annotated, kind, points, area):
    dataset = annotated({"shapes": [{"label": "roof", "shape_type": kind, "points": points}]})
    assert (dataset.class_names[1], int(dataset.target(0).sum())) == ("roof", pytest.approx(area, rel=0.02))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"shapes": [{"label": "a", "shape_type": "line", "points": [[0, 0], [1, 1]]}]}, "'line'"),
        ({"annotations": []}, "COCO"),
    ],
)
def test_what_cannot_be_drawn_is_named(annotated, content, message):
    with pytest.raises(InputError, match=message):
        annotated(content)


def test_a_pascal_voc_folder_is_for_segmentation(tmp_path, save, noise):
    mask = np.eye(12, 16, dtype="u1")
    for i in range(3):
        save(f"JPEGImages/{i}.jpg", noise())
        save(f"SegmentationClass/{i}.png", mask)
        save(f"SegmentationObject/{i}.png", mask * 7)
    assert_array_equal(data.load(tmp_path).target(2), mask)


def test_masks_that_fit_no_image_are_named(tmp_path, save, noise):
    for i in range(3):
        save(f"images/photo{i}.png", noise())
        save(f"masks/task-{i}.png", np.eye(12, 16, dtype=bool))
    with pytest.raises(InputError, match=r"task-0\.png"):
        data.load(tmp_path)
