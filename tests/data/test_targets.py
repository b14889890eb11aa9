import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

from keras_condnets import data
from keras_condnets.data import DataOptions
from keras_condnets.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Dataset has no geotransform")

COLOURS = np.array([[0, 0, 0], [0, 128, 0], [200, 0, 0]], np.uint8)


def truth(classes):
    """An empty mask, one with a single class, and two with every class."""
    masks = np.zeros((4, 12, 16), np.uint8)
    masks[1:, 2:6, 3:9] = 1
    masks[2:, 7:11, 8:14] = classes - 1
    return masks


def with_palette(mask, colours):
    picture = Image.fromarray(mask)
    picture.putpalette(np.asarray(colours, np.uint8).tobytes())
    return picture


@pytest.fixture
def load_masks(tmp_path, save, noise):
    def load(masks, suffix="png", class_names=None, **options):
        for i, mask in enumerate(masks):
            save(f"images/{i}.png", noise())
            save(f"masks/{i}.{suffix}", mask)
        return data.load(tmp_path, DataOptions(**options), class_names=class_names)

    return load


def targets(dataset):
    return [dataset.target(i) for i in range(len(dataset))]


@pytest.mark.parametrize(
    ("classes", "suffix", "encode"),
    [
        (2, "png", lambda m: m),
        (2, "png", lambda m: m * 255),
        (2, "gif", lambda m: m * 255),
        (2, "jpg", lambda m: m * 255),
        (2, "png", lambda m: m > 0),
        (2, "tif", lambda m: m > 0),
        (2, "tif", lambda m: m.astype(np.float32)),
        (2, "png", lambda m: m.astype(np.uint16) * 65535),
        (2, "png", lambda m: np.dstack([m * 255] * 3)),
        (2, "png", lambda m: COLOURS[m]),
        (2, "png", lambda m: with_palette(1 - m, [[255] * 3, [0] * 3])),
        (3, "png", lambda m: m),
        (3, "tif", lambda m: m.astype(np.int32)),
        (3, "png", lambda m: np.uint8([0, 128, 255])[m]),
        (3, "png", lambda m: COLOURS[m]),
        (3, "gif", lambda m: COLOURS[m]),
        (3, "png", lambda m: with_palette(m, COLOURS[[0, 2, 1]])),
        (3, "tif", lambda m: with_palette(m, COLOURS[[0, 2, 1]])),
    ],
)
def test_every_encoding_gives_the_same_classes(load_masks, classes, suffix, encode):
    dataset = load_masks(map(encode, truth(classes)), suffix)
    assert (dataset.task, len(dataset.class_names), dataset.target(0).dtype) == ("segmentation", classes, np.uint8)
    assert_array_equal(targets(dataset), truth(classes))


@pytest.mark.parametrize("suffix", ["png", "gif"])
@pytest.mark.parametrize("classes", [2, 3])
def test_255_beside_class_indices_is_ignored(load_masks, classes, suffix):
    masks = truth(classes)
    masks[:, 0] = 255
    dataset = load_masks(masks, suffix)
    assert len(dataset.class_names) == classes
    assert_array_equal(targets(dataset), masks)


def test_the_users_values_and_ignore_value_decide(load_masks):
    masks = truth(3)
    dataset = load_masks(COLOURS[masks], mask_values={"roof": "#C80000", "ground": 0}, ignore="#008000")
    assert dataset.class_names == ("roof", "ground")
    assert_array_equal(targets(dataset), np.array([1, 255, 0])[masks])


def test_masks_meet_a_model_by_name_even_if_a_class_is_absent(load_masks):
    masks = truth(2)
    assert_array_equal(targets(load_masks(masks * 255, class_names=["0", "128", "255"])), masks * 2)
    assert_array_equal(targets(load_masks(masks * 255, class_names=["tissue", "vessel"])), masks)
    assert_array_equal(targets(load_masks(masks, class_names=["a", "b", "c"])), masks)
    assert_array_equal(targets(load_masks(masks, class_names=["b", "a"], classes=["a", "b"])), 1 - masks)
    with pytest.raises(InputError, match="has 2 in 24 px"):
        load_masks(truth(3), class_names=["a", "b"])


@pytest.mark.parametrize(("scale", "stray"), [(255, 128), (255, 1), (1, 7), (1, 2), (1, 200)])
def test_a_stray_value_is_reported_with_its_file(load_masks, scale, stray):
    masks = truth(2) * scale
    masks[2, 0, 0] = stray
    with pytest.raises(InputError, match=rf"(?s)1 problem.*masks/2\.png has {stray} in 1 px"):
        load_masks(masks)


def test_soft_edges_are_not_taken_for_a_class(load_masks):
    masks = truth(2) * 255
    masks[1:, 1, 3:9] = 100
    with pytest.raises(InputError, match="mask_threshold"):
        load_masks(masks)
    assert_array_equal(targets(load_masks(masks, mask_threshold=128)), truth(2))


@pytest.mark.parametrize(
    ("scales", "message"), [([1, 1, 1, 255], "others 0 and 255"), ([0] * 4, "Every mask is empty")]
)
def test_masks_whose_meaning_is_unclear_are_refused(load_masks, scales, message):
    with pytest.raises(InputError, match=message):
        load_masks(truth(2) * np.uint8(scales)[:, None, None])


def test_unpaired_and_wrongly_sized_masks_are_reported_together(tmp_path, save, noise):
    for name in ["1", "2", "10"]:
        save(f"images/{name}.png", noise())
    save("masks/1.png", truth(2)[1])
    save("masks/10.png", truth(2)[1].T)
    save("masks/2_1.png", truth(2)[1])
    with pytest.raises(InputError, match="3 problems") as caught:
        data.load(tmp_path)
    for expected in ["masks/2_1.png", "images/2.png has no mask", "masks/10.png: It is 12 x 16"]:
        assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.PNG"),
        ("Images/a{}.jpg", "GT/A{}_mask.png"),
        ("train/img/img_{}.png", "train/labels/mask_{}.png"),
        ("images/val/{}.png", "masks/val/{}.png"),
        ("train_images/{}.png", "train_masks/{}.png"),
        ("stare-images/im{}.ppm", "labels-ah/im{}.ah.ppm"),
        ("{}.png", "{}_mask.png"),
        ("x/{}.png", "x/{}-gt.png"),
    ],
)
def test_images_pair_with_masks_by_name(tmp_path, save, noise, image, mask):
    for name in ["1", "10", "1_2", "2"]:
        save(image.format(name), noise())
        save(mask.format(name), truth(2)[1])
    pairs = data.load(tmp_path).table[["name", "mask"]].itertuples(index=False, name=None)
    assert set(pairs) == {(image.format(name), mask.format(name)) for name in ["1", "10", "1_2", "2"]}


def test_the_first_of_two_observers_is_the_default(tmp_path, save, noise):
    for eye in ["01L", "01R"]:
        save(f"Image_{eye}.jpg", noise())
        save(f"Image_{eye}_1stHO.png", truth(2)[1])
        save(f"Image_{eye}_2ndHO.png", truth(2)[2])
    assert_array_equal(targets(data.load(tmp_path)), truth(2)[[1, 1]])
    second = data.load(tmp_path, DataOptions(mask_suffix="_2ndHO", group_pattern=r"_(\d+)"))
    assert_array_equal(targets(second), truth(2)[[2, 2]])
    assert second.table.group.tolist() == ["01", "01"]


def test_outside_the_field_of_view_is_ignored(tmp_path, save, noise):
    view = np.ones((12, 16), bool)
    view[:, :4] = False
    save("images/21_training.tif", noise())
    save("1st_manual/21_manual1.gif", truth(2)[1] * 255)
    save("mask/21_training_mask.gif", view)
    assert_array_equal(data.load(tmp_path).target(0), np.where(view, truth(2)[1], 255))


def test_a_label_column_of_files_is_a_column_of_masks(save, noise):
    save("a.png", noise())
    save("b.png", truth(2)[1])
    assert data.load(save("m.csv", "image,label\na.png,b.png")).task == "segmentation"


def collection(*features, **members):
    features = [{"type": "Feature", "geometry": geometry, "properties": about} for geometry, about in features]
    return json.dumps({"type": "FeatureCollection", "features": features} | members)


def box(left, top, right, bottom):
    corners = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    return {"type": "Polygon", "coordinates": [corners]}


def test_polygons_in_pixels_give_named_classes(tmp_path, save, noise):
    save("images/a.png", noise())
    save("images/b.png", noise())
    tumour, stroma = {"classification": {"name": "tumour"}}, {"Class": "stroma"}
    save("masks/a.geojson", collection((box(8, 7, 14, 11), tumour), (box(3, 2, 9, 6), stroma), (None, None)))
    save("masks/b.geojson", collection())
    dataset = data.load(tmp_path)
    assert dataset.class_names == ("background", "stroma", "tumour")
    assert_array_equal(targets(dataset), truth(3)[[2, 0]])


def test_polygons_on_the_map_are_projected_onto_each_tile(save, save_raster, noise):
    save_raster("a.tif", noise(), (0, 16), crs="EPSG:3857")
    save_raster("b.tif", noise(), (900, 16), crs="EPSG:3857")
    manifest = save("m.csv", "image,mask\na.tif,city.geojson\nb.tif,city.geojson")
    metres = np.array([3, 14, 9, 10])
    mercator = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::3857"}}
    for text in [collection((box(*metres / 111_319.49), {})), collection((box(*metres * 1.0), {}), crs=mercator)]:
        save("city.geojson", text)
        assert_array_equal(targets(data.load(manifest)), truth(2)[[1, 0]])
    for text, message in [
        (collection((box(3, 2, 9, 6), {})), "No polygon falls"),
        ('{"a": 1}', "Expected GeoJSON"),
        ("{", "Cannot be read"),
        (collection((box("a", "b", "c", "d"), {})), "pairs of numbers"),
    ]:
        save("city.geojson", text)
        with pytest.raises(InputError, match=message):
            data.load(manifest)


def test_points_are_the_same_from_every_source(tmp_path, save, save_raster, noise):
    instances = truth(3)[2]
    expected = np.array(ndimage.center_of_mass(instances > 0, instances, [1, 2]))[:, ::-1]
    save("a.png", noise())
    save_raster("a.tif", noise(), (10, 50), 1e-3, "EPSG:4326")
    save("p.csv", "Y;X\n3,5;5,5\n8,5;10,5\n")
    save("p.geojson", collection(({"type": "MultiPoint", "coordinates": expected.tolist()}, {})))
    on_map = [10, 50] + (expected + 0.5) * [1e-3, -1e-3]
    save("map.geojson", collection(*[({"type": "Point", "coordinates": point}, {}) for point in on_map.tolist()]))
    save("instances.tif", instances.astype(np.uint16) * 300)
    save("blobs.png", instances > 0)
    save("each/1.png", instances == 1)
    save("each/2.png", instances == 2)
    save("none.csv", "x,y\n")
    rows = [f"a.png,{name}" for name in ["none.csv", "p.csv", "p.geojson", "instances.tif", "blobs.png", "each"]]
    dataset = data.load(save("m.csv", "\n".join(["image,points", *rows, "a.tif,map.geojson"])))
    none, *others = targets(dataset)
    assert (dataset.task, none.shape, none.dtype) == ("detection", (0, 2), np.float32)
    assert_allclose(others, [expected] * 6, atol=1e-4)


def test_masks_become_points_when_the_task_is_detection(load_masks):
    assert [len(points) for points in targets(load_masks(truth(3), task="detection"))] == [0, 1, 2, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [("x,y\n3,14", "miss the 16 x 12 image"), ("x,y\n3,4\n5,?", "row 3"), ("3,4", "columns x and y")],
)
def test_bad_points_are_reported(tmp_path, save, noise, text, message):
    save("images/a.png", noise())
    save("points/a.csv", text)
    with pytest.raises(InputError, match=rf"(?s)points/a\.csv.*{message}"):
        data.load(tmp_path)


def test_classes_name_numbered_labels_also_for_a_model_with_another_order():
    arrays = {"image": np.arange(48, dtype="uint8").reshape(3, 4, 4, 1), "label": [2, 0, 1]}
    options = DataOptions(classes=["plane", "car", "bird"])
    for known in (None, ["bird", "car", "plane", "ship"]):
        dataset = data.from_arrays("things", arrays, options, class_names=known)
        assert [dataset.class_names[dataset.target(i)] for i in range(3)] == ["bird", "plane", "car"]
    with pytest.raises(InputError, match="Unknown labels"):
        data.from_arrays("things", arrays | {"label": [1, 2, 3]}, options)
