"""COCO files and folders, against pycocotools."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pycocotools import mask as rle
from scipy import ndimage

from keras_condnets import data
from keras_condnets.data import DataOptions
from keras_condnets.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::keras_condnets.data.DataWarning", "ignore:__array__")
SIZE = 48, 64
SQUARE = {"segmentation": [[2, 4, 10, 4, 10, 12, 2, 12]]}


def coco(images, **described):
    """`images` maps each file name to its annotations."""
    return json.dumps(
        {
            "images": [
                {"id": i, "file_name": name, "height": SIZE[0], "width": SIZE[1]} | described.get(name[0], {})
                for i, name in enumerate(images)
            ],
            "annotations": [
                {"image_id": i, "category_id": 7, "iscrowd": 0} | each
                for i, annotations in enumerate(images.values())
                for each in annotations
            ],
            "categories": [{"id": 0, "name": "things"}, {"id": 7, "name": "roof"}, {"id": 9, "name": "car"}],
        }
    )


@pytest.fixture
def one_image(save, noise):
    def load(*annotations, **options):
        save("a.png", noise(SIZE))
        return data.load(save("annotations.json", coco({"a.png": annotations})), DataOptions(**options))

    return load


def packed(bitmap):
    return {"size": SIZE, "counts": rle.encode(np.asfortranarray(bitmap, np.uint8))["counts"].decode()}


def listed(bitmap):
    edges = np.flatnonzero(np.diff(bitmap.ravel("F"), prepend=False, append=not bitmap[-1, -1]))
    return {"size": SIZE, "counts": np.diff(edges, prepend=0).tolist()}


@pytest.mark.parametrize("seed", range(4))
def test_polygons_cover_the_pixels_that_pycocotools_gives(one_image, seed):
    random = np.random.default_rng(seed)
    directions = np.cos(np.linspace(0, 2 * np.pi, 9, endpoint=False)[:, None] - [0, np.pi / 2])
    parts = [(centre + random.uniform(8, 20, (9, 1)) * directions).ravel().tolist() for centre in ([16, 20], [50, 30])]
    expected = rle.decode(rle.merge(rle.frPyObjects(parts, *SIZE)))
    assert (one_image({"segmentation": parts}).target(0) != expected).sum() < 0.02 * expected.sum()
    assert len(one_image({"segmentation": parts}, task="detection").target(0)) == 1


@pytest.mark.parametrize("encode", [packed, listed])
@pytest.mark.parametrize("seed", range(3))
def test_run_lengths_are_exact_and_lie_under_smaller_polygons(one_image, encode, seed):
    bitmap = np.random.default_rng(seed).random(SIZE) < 0.5
    bitmap[: 3 * seed] = bitmap[:, : 5 * seed] = False
    expected = bitmap * 2
    expected[4:12, 2:10] = 1
    assert_array_equal(one_image(SQUARE | {"category_id": 9}, {"segmentation": encode(bitmap)}).target(0), expected)
    found = one_image({"segmentation": encode(bitmap)}, task="detection").target(0)
    assert_allclose(found, [ndimage.center_of_mass(bitmap)[::-1]], atol=1e-4)


def test_a_crowd_is_its_class_but_no_object_unless_cvat_painted_it(one_image):
    bitmap = np.zeros(SIZE, bool)
    bitmap[20:, 30:] = True
    crowd = {"segmentation": listed(bitmap), "iscrowd": 1}
    assert one_image(SQUARE, crowd).target(0).sum() == 64 + bitmap.sum()
    dataset = one_image(SQUARE, crowd, task="detection")
    with dataset.open(0) as image:
        assert_array_equal(image.valid(), ~bitmap)
    assert dataset.target(0).tolist() == [[5.5, 7.5]]
    assert len(one_image(SQUARE, crowd | {"attributes": {"occluded": False}}, task="detection").target(0)) == 2


def test_overlapping_objects_keep_their_numbers(one_image):
    numbers = one_image({"segmentation": [[0, 0, 20, 0, 20, 20, 0, 20]]}, SQUARE, task="instances").target(0)
    assert np.bincount(numbers.ravel())[1:].tolist() == [400 - 64, 64]


def test_boxes_are_for_detection(one_image):
    box = {"segmentation": [], "bbox": [2, 4, 8, 8]}
    dataset = one_image(box)
    assert (dataset.task, dataset.target(0).tolist()) == ("detection", [[5.5, 7.5]])
    with pytest.raises(InputError, match="'box', and not an outline"):
        one_image(box, SQUARE)


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({"segmentation": {"size": [10**6, 10**6], "counts": "0"}}, "1000000 x 1000000"),
        ({"segmentation": {"size": SIZE, "counts": [5, 5]}}, "do not add up"),
        ({"segmentation": {"size": SIZE, "counts": "12o"}}, "do not add up"),
        ({"segmentation": {"size": SIZE, "counts": "0ooo0"}}, "annotation 2"),
        ({"segmentation": [[1, 2, 3, 4]]}, "three or more"),
        (SQUARE | {"category_id": 3}, "category_id 3"),
        (SQUARE | {"image_id": 99}, "id 99"),
    ],
)
def test_a_broken_annotation_is_named(one_image, annotation, message):
    with pytest.raises(InputError, match=message):
        one_image(SQUARE, annotation)


@pytest.mark.parametrize(
    ("file", "image", "written"),
    [
        ("annotations/instances_{}2017.json", "{}2017/{}", "{1}"),
        ("annotations/instances_{}.json", "images/{}/{}", "{1}"),
        ("{}/annotations/instances_default.json", "{}/images/{}", "{1}"),
        ("{}/_annotations.coco.json", "{}/{}", "{1}"),
        ("{}.json", "pictures/{}/{}", "C:\\data\\{0}\\{1}"),
    ],
)
def test_the_folders_that_tools_export_give_their_splits(tmp_path, save, noise, file, image, written):
    pictures = [noise(SIZE) for _ in range(4)]
    for i, split in enumerate(["train", "val"]):
        save(file.format(split), coco({written.format(split, "a.png"): [SQUARE], written.format(split, "b.png"): []}))
        save(image.format(split, "a.png"), pictures[2 * i])
        save(image.format(split, "b.png"), pictures[2 * i + 1])
    save("annotations/captions_val2017.json", coco({"a.png": [{"caption": "A roof."}]}))
    dataset = data.load(tmp_path)
    assert dataset.class_names == ("background", "roof")
    assert dataset.table.split.tolist() == ["train", "train", "validation", "validation"]
    assert [dataset.target(i).sum() for i in range(4)] == [64, 0, 64, 0]
    assert_array_equal([dataset.image(i)[..., 0] for i in range(4)], pictures)
    assert_array_equal(data.load(tmp_path / file.format("val")).image(1)[..., 0], pictures[3])


def test_copies_of_one_image_and_images_of_one_patient_stay_together(tmp_path, save, noise):
    names = [f"{name}_jpg.rf.{i:032x}.jpg" for i, name in enumerate("aab")]
    for name in names:
        save(name, noise(SIZE))
    save("x.json", coco({name: [SQUARE] for name in names}, a={"Patient ID": 1}, b={"Patient ID": 2}))
    table = data.load(tmp_path).table
    assert table.group.tolist() == ["1", "1", "2"]
    assert table.source_image[0] == table.source_image[1] != table.source_image[2]


def test_images_that_are_missing_or_unlisted_are_named(tmp_path, save, noise):
    for name in "ac":
        save(f"{name}.png", noise(SIZE))
    path = save("x.json", coco({"a.png": [SQUARE], "b.png": []}))
    with pytest.raises(InputError, match=r"x\.json: b\.png"):
        data.load(path)
    with pytest.warns(data.DataWarning, match=r"c\.png"):
        assert len(data.load(path, DataOptions(skip_unusable=True))) == 1


def test_a_manifest_can_take_all_its_masks_from_one_file_also_for_maps(save, save_raster, noise):
    save_raster("a.tif", noise((*SIZE, 3)), (5e5, 5e6))
    save("b.png", noise((*SIZE, 3)))
    save("x.json", coco({"a.tif": [SQUARE], "b.png": []}))
    dataset = data.load(save("m.csv", "image\nb.png\na.tif"), DataOptions(columns={"mask": "x.json"}))
    assert [dataset.target(i).sum() for i in range(2)] == [0, 64]
