"""Annotations as QuPath, labelme and Pascal VOC store them."""

import base64
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from keras_condnets import data
from keras_condnets.errors import InputError
from tests.files import pair

pytestmark = pytest.mark.filterwarnings("ignore::keras_condnets.data.DataWarning")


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


def test_nested_objects_and_older_exports_give_the_same_cells(annotated):
    cells = [square(4, 8, objectType="cell"), square(20, 24, objectType="detection")]
    nested = [square(0, 30, objectType="annotation", childObjects=cells)]
    older = [square(0, 30) | {"id": "PathAnnotationObject"}, square(4, 8, object_type="cell")]
    older.append(square(20, 24) | {"id": "PathCellObject"})
    for content in (nested, older):
        assert annotated(content, task="detection").target(0).tolist() == [[6, 6], [22, 22]]


def test_outside_a_region_of_cells_nothing_counts_unless_cells_lie_there_too(annotated):
    shapes = [square(0, 16, objectType="annotation"), square(4, 8, objectType="cell")]
    expected = np.full((32, 32), 255)
    expected[:16, :16], expected[4:8, 4:8] = 0, 1
    with pytest.warns(data.DataWarning, match="outside its 1 region"):
        assert_array_equal(annotated(shapes).target(0), expected)
    with annotated(shapes, task="detection").open(0) as image:
        assert_array_equal(image.valid(), expected != 255)
    assert_array_equal(annotated(shapes, outside="background").target(0), expected == 1)

    assert_array_equal(annotated([*shapes, square(20, 30, objectType="annotation")]).target(0), expected)

    shapes.append(square(20, 24, objectType="cell"))
    assert annotated(shapes).target(0).sum() == 32
    assert_array_equal(annotated(shapes, outside="ignore").target(0), expected)
    assert annotated(shapes, outside="ignore", task="detection").target(0).tolist() == [[6, 6]]


def test_points_in_a_frame_are_for_detection(annotated):
    points = {"geometry": {"type": "MultiPoint", "coordinates": [[3, 4], [9, 5]]}}
    dataset = annotated([square(0, 16, objectType="annotation"), points | {"properties": {"objectType": "annotation"}}])
    assert (dataset.task, dataset.target(0).tolist()) == ("detection", [[3, 4], [9, 5]])


def test_sparse_annotations_have_no_background(annotated):
    shapes = [square(0, 8, label="tumour"), square(16, 24, label="stroma")]
    dataset, expected = annotated(shapes, outside="ignore"), np.full((32, 32), 255)
    expected[:8, :8], expected[16:24, 16:24] = 1, 0
    assert dataset.class_names == ("stroma", "tumour")
    assert_array_equal(dataset.target(0), expected)
    with pytest.raises(InputError, match="one class is left"):
        annotated(shapes[:1], outside="ignore")


def test_classes_can_be_merged_ignored_and_named_as_regions(annotated):
    shapes = [square(0, 24, label="ROI"), *(square(4 * i, 4 * i + 4, label=name) for i, name in enumerate("abcd"))]
    dataset = annotated(shapes, regions="roi", ignore="c", mask_values={"roof": ["a", "b"]})
    assert dataset.class_names == ("background", "roof", "d")
    assert dataset.target(0).diagonal()[::4].tolist() == [1, 1, 255, 2, 0, 0, 255, 255]
    with pytest.raises(InputError, match="outlines no annotated region"):
        annotated(shapes, regions="frame")


def test_spellings_of_a_class_or_a_number_and_encodings_of_the_file_read_alike(tmp_path, save, noise):
    save("a.png", noise((32, 32)))
    shapes = [square(0, 4, label="Tumor"), square("8", "12.0", label="tumor ")]
    (tmp_path / "a.json").write_text(json.dumps(shapes), encoding="utf-16")
    dataset = data.load(tmp_path)
    assert (dataset.class_names, dataset.target(0).sum()) == (("background", "Tumor"), 32)


def test_shapes_of_a_labelme_group_are_one_object(annotated):
    boxes = [([[0, 0], [4, 4]], 1), ([[8, 0], [12, 4]], 1), ([[20, 20], [24, 24]], None)]
    shapes = [{"label": "car", "shape_type": "rectangle", "points": box, "group_id": group} for box, group in boxes]
    assert sorted(annotated({"shapes": shapes}, task="detection").target(0).tolist()) == [[6, 2], [22, 22]]


def test_a_mask_painted_in_labelme_keeps_its_pixels(annotated, save):
    painted, expected = np.tri(5, 7, dtype=bool), np.zeros((32, 32))
    encoded = base64.b64encode(save("painted.png", painted).read_bytes()).decode()
    expected[2:7, 3:10] = painted
    shape = {"label": "a", "shape_type": "mask", "points": [[3, 2], [9, 6]], "mask": encoded}
    assert_array_equal(annotated({"shapes": [shape]}).target(0), expected)


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ({"type": "Point", "coordinates": [3, 4]}, "'point'"),
        ({"type": "Polygon", "coordinates": [[[1, 1], [2, 2]]]}, "feature 2: .*three or more"),
        ({"type": "Polygon", "coordinates": [[[1, 1], [2, None], [3, 1]]]}, "feature 2: .*pairs of numbers"),
        ({"type": "Polygon"}, "feature 2 lacks 'coordinates'"),
        ({"type": "Ellipse", "coordinates": [3, 4]}, "Ellipse"),
    ],
)
def test_an_unusable_shape_stops_the_reading_until_the_user_agrees_to_skip_it(annotated, geometry, message):
    shapes = [square(0, 8), {"geometry": geometry}]
    with pytest.raises(InputError, match=f"(?s)skip_unusable.*{message}"):
        annotated(shapes)
    with pytest.warns(data.DataWarning, match=message):
        assert annotated(shapes, skip_unusable=True).target(0).sum() == 64


@pytest.mark.parametrize(
    ("shape", "message"), [(square(40, 50), "lie on no image"), (square(20.6, 20.9), "get no pixel")]
)
def test_shapes_that_come_to_nothing_are_counted(annotated, shape, message):
    with pytest.warns(data.DataWarning, match=f"(?s){message}.*1 of 2"):
        annotated([square(0, 8), shape])


def test_shapes_drawn_on_another_size_of_the_image_are_refused(annotated):
    shape = {"label": "a", "points": [[0, 0], [9, 0], [9, 9]]}
    with pytest.raises(InputError, match=r"drawn on an image of 64 x 48.* is 32 x 32"):
        annotated({"shapes": [shape], "imageWidth": 64, "imageHeight": 48})


def test_a_class_that_the_model_lacks_is_called_that(tmp_path, save, noise):
    save("images/a.png", noise())
    save("masks/a.png", np.arange(12 * 16, dtype="u1").reshape(12, 16) // 64)
    options = data.DataOptions(mask_values={"ground": 0, "roof": 1, "tree": 2})
    with pytest.raises(InputError, match="'tree' is not among those of the model") as caught:
        data.load(tmp_path, options, class_names=["ground", "roof"])
    assert "mask_values" not in str(caught.value)


def test_annotations_beside_their_images_pair_by_name(tmp_path, save, noise):
    for i, name in enumerate(["a.json", "b.png.geojson"]):
        save(f"{name[0]}.png", noise())
        save(name, json.dumps([square(0, 2 + i)]))
    save("settings.json", '{"exposure": 3}')
    with pytest.warns(data.DataWarning, match="settings.json"):
        assert [data.load(tmp_path).target(i).sum() for i in range(2)] == [4, 9]
    assert [len(data.load(tmp_path / name)) for name in ("a.json", "b.png")] == [1, 1]
    save("c.png", np.eye(12, 16, dtype=bool))
    assert data.load(tmp_path / "a.png", data.DataOptions(columns={"mask": "c.png"})).target(0).sum() == 12
    with pytest.raises(InputError, match=r"(?s)without an annotation file.*c\.png"):
        data.load(tmp_path)


def test_pascal_voc_gives_its_splits_its_class_names_and_its_boxes(tmp_path, save, noise):
    box = "<object><name>car</name><bndbox><xmin>3</xmin><ymin>2</ymin><xmax>7</xmax><ymax>4</ymax></bndbox></object>"
    for name in "abc":
        save(f"VOC2012/JPEGImages/{name}.jpg", noise())
        save(f"VOC2012/Annotations/{name}.xml", f"<annotation>{box}</annotation>")
    for name, split in [("a", "train"), ("b", "val")]:
        save(f"VOC2012/SegmentationClass/{name}.png", np.eye(12, 16, dtype="u1")[..., None] * np.uint8([250, 50, 83]))
        save(f"VOC2012/ImageSets/Segmentation/{split}.txt", f"{name}\r\n")
    save("VOC2012/labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nroof:250,50,83::\n")
    with pytest.warns(data.DataWarning, match=r"JPEGImages/c\.jpg"):
        dataset = data.load(tmp_path)
    assert (dataset.class_names, dataset.table.split.tolist()) == (("background", "roof"), ["train", "validation"])
    assert_array_equal(dataset.target(0), np.eye(12, 16))
    boxes = data.load(tmp_path, data.DataOptions(task="detection"))
    assert (len(boxes), boxes.target(2).tolist()) == (3, [[4, 2]])
