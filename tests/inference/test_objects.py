"""Objects across tiles, and their outlines in the files that GIS programs and QuPath open."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import rasterio
import shapely
import tifffile
from rasterio.features import rasterize
from scipy import ndimage
from shapely import affinity

import keras_condnets as kc
from keras_condnets.inference import polygons, writers
from keras_condnets.layers import Description
from tests.inference.stand_ins import UTM, blobs, detector, save, save_raster, segmenter, visible


@dataclass
class Levels:
    """Dark is background, grey is boundary and bright is interior. With two classes, green tells them apart."""

    description: Description
    channels: int = 3

    def __call__(self, images):
        foreground, interior = (np.clip((images[..., 0] - level) / 20 + 0.5, 0, 1) for level in (110, 150))
        green = images[..., 1] / 255
        kinds = [interior] if len(self.description.class_names) == 3 else [interior * (1 - green), interior * green]
        return np.stack([1 - foreground, *kinds, foreground - interior], axis=-1)


def outliner(kinds=("cell",), **description):
    settings = {"grid": 4, "halo": 0, "diameter": 20, **description}
    return Levels(Description("instances", ("background", *kinds, "boundary"), **settings))


def read_features(result):
    features = json.loads(result.files["geojson"].read_text())["features"]
    features.sort(key=lambda feature: feature["properties"].get("id", 0))
    return [shapely.geometry.shape(x["geometry"]) for x in features], [x["properties"] for x in features]


def painted(shapes, size):
    return np.repeat(rasterize(shapes, size, default_value=255, dtype="uint8")[..., None], 3, axis=-1)


@pytest.mark.parametrize("image_size", [None, 101, 260])
def test_objects_are_whole_and_once_whatever_the_tile(tmp_path, monkeypatch, image_size):
    image, network = blobs(110, 150), outliner(("a", "b"), image_size=image_size)
    image[50:58, :, 0] = 255  # One that crosses every tile.
    predictor = kc.inference.Predictor(network)
    expected = predictor.task.decode(next(predictor.probabilities([(image, None)])), image.shape[:2])
    assert expected.max() > 12
    np.testing.assert_array_equal(kc.predict(network, image, tile=16).instances, expected)
    whole = kc.predict(network, image, tmp_path / "whole", simplify=0)
    monkeypatch.setattr(writers, "SMALL", 0)
    monkeypatch.setattr(writers, "BLOCK", 40)
    cut = kc.predict(network, image, tmp_path / "cut", tile=28, simplify=0, overlay=True)
    assert visible(tmp_path / "cut") == ["image0.geojson", "image0.instances.tif", "image0.overlay.jpg"]
    np.testing.assert_array_equal(cut.instances, expected)
    (shapes, properties), (whole_shapes, whole_properties) = read_features(cut), read_features(whole)
    assert (properties, cut.count) == (whole_properties, expected.max())
    assert shapely.is_valid(shapes).all()
    assert shapely.equals(shapes, whole_shapes).all()
    drawn = rasterize([(shape, x["id"]) for shape, x in zip(shapes, properties, strict=True)], expected.shape)
    np.testing.assert_array_equal(drawn, expected)


def test_a_regression_maps_a_large_raster_patch_by_patch(tmp_path):
    def network(images):
        return images.mean(axis=(1, 2))[:, :1] - 300

    network.description, network.channels = Description("regression", ("depth",), input_size=16), 3
    path = save_raster(
        tmp_path / "a.tif", np.repeat(np.uint8([10, 90]), 16)[None, :, None] * np.ones((16, 1, 3), "uint8")
    )
    result = kc.predict(network, path, tmp_path / "out", patches=True)
    assert result.values.tolist() == [[[-290], [-210]]]
    assert result.files["patches"].read_text().split() == [
        "x,y,width,height,depth",
        "0,0,16,16,-290",
        "16,0,16,16,-210",
    ]


def test_each_object_has_its_class_confidence_area_and_centre_on_the_map(tmp_path):
    pyogrio = pytest.importorskip("pyogrio")
    image = np.full((60, 80, 3), 1, "uint8")
    image[10:30, 10:50, 0] = 116  # A boundary of probability 0.8, around two interiors.
    image[12:28, 12:28, 0], image[12:28, 32:48, 0], image[:, 30:, 1] = 255, 255, 255
    image[40:42, 5:7, 0], image[50:] = 255, 0  # A speck, and nodata.
    path = save_raster(tmp_path / "a.tif", image, nodata=0)
    result = kc.predict(outliner(("hut", "shed")), path, tmp_path / "out", tile=16, geopackage=True)
    meta, _, shapes, columns = pyogrio.raw.read(result.files["geopackage"])
    table = dict(zip(meta["fields"], (column.tolist() for column in columns), strict=True))
    assert meta["crs"] == UTM["crs"]
    assert table == {
        "id": [1, 2],
        "class": ["hut", "shed"],
        "confidence": pytest.approx([(256 + 0.8 * 144) / 400] * 2),
        "area_px": [400, 400],
        "area_m2": pytest.approx([100, 100], rel=2e-3),
        "centre_x": [500_010, 500_020],
        "centre_y": [4_999_990] * 2,
    }
    assert shapely.from_wkb(shapes[0]).equals(shapely.box(500_005, 4_999_985, 500_015, 4_999_995))
    with rasterio.open(result.files["instances"]) as raster:
        assert (raster.crs, raster.transform) == (UTM["crs"], UTM["transform"])
    shapes, properties = read_features(result)
    assert shapes[0].centroid.coords[0] == pytest.approx((properties[0]["centre_x"], properties[0]["centre_y"]))
    assert kc.predict(outliner(), path, min_area=0).count == 3
    nothing = kc.predict(outliner(), image * 0, tmp_path / "none", geopackage=True, square=True)
    assert list(pyogrio.read_info(nothing.files["geopackage"])["fields"])[:3] == ["id", "class", "confidence"]
    assert (read_features(nothing), nothing.count) == (([], []), 0)
    points = kc.predict(detector(), path, tmp_path / "points", geopackage=True)
    assert pyogrio.read_info(points.files["geopackage"])["features"] == len(points.points) > 0


def test_regions_are_joined_across_tiles_and_simplified_on_request(tmp_path):
    path = save(tmp_path / "a.png", blobs(120, 150))
    exact = kc.predict(segmenter(), path, tmp_path / "out", tile=32, geojson=True, probabilities=True)
    (shapes, properties), (regions, count) = read_features(exact), ndimage.label(exact.mask)
    numbers = np.arange(count) + 1
    assert [x["area_px"] for x in properties] == ndimage.sum_labels(exact.mask, regions, numbers).tolist()
    sure = ndimage.mean(exact.probabilities[..., 1], regions, numbers)
    assert [x["confidence"] for x in properties] == pytest.approx(sure, abs=1e-4)
    large = [shape for shape in shapes if shape.area >= 30]
    simple, _ = read_features(kc.predict(segmenter(), path, tmp_path / "simple", simplify=1, min_area=30))
    assert len(simple) == len(large) < count
    assert shapely.is_valid(simple).all()
    assert shapely.get_num_coordinates(simple).sum() < shapely.get_num_coordinates(large).sum() / 3
    assert shapely.hausdorff_distance(simple, large).max() < 2
    with pytest.raises(kc.InputError, match="simplify"):
        kc.predict(segmenter(), path, tmp_path / "wrong", simplify=-1)


ELL = shapely.box(0, 0, 50, 36) - shapely.box(26, 18, 50, 36)
YARD = shapely.box(0, 0, 50, 40) - shapely.box(14, 12, 36, 28)


@pytest.mark.parametrize("angle", [0, 7, 30, 45, 71])
@pytest.mark.parametrize(("house", "corners"), [(shapely.box(0, 0, 30, 18), 4), (ELL, 6), (YARD, 8)])
def test_a_building_gets_its_right_angles_back(house, corners, angle):
    true = affinity.translate(affinity.rotate(house, angle), 20, 20)
    numbers = (ndimage.gaussian_filter(painted([true], (90, 90))[..., 0], 1.5) > 127).astype("int32")
    _, traced = polygons.Outliner(np.array([numbers.sum()])).add((slice(0, 90),) * 2, numbers)
    (square,) = polygons.squared(traced, 1, np.eye(2))
    assert sum(len(ring.coords) - 1 for ring in shapely.get_rings(square)) == corners
    sides = np.diff(square.exterior.coords, axis=0)
    assert np.abs(np.sum(sides * np.roll(sides, 1, axis=0), axis=1)).max() < 1e-6
    assert (square & true).area / (square | true).area > 0.92


def test_a_round_tank_stays_round(tmp_path):
    disc = shapely.Point(30, 30).buffer(20)
    (shape,), _ = read_features(kc.predict(outliner(), painted([disc], (60, 60)), tmp_path, square=True))
    assert (shape & disc).area / (shape | disc).area > 0.92


def test_a_slides_outlines_begin_where_qupath_does(tmp_path, monkeypatch):
    openslide = pytest.importorskip("openslide")
    tifffile.imwrite(tmp_path / "a.svs", painted([shapely.box(40, 50, 60, 80)], (96, 96)), tile=(32, 32))
    stated = {"openslide.bounds-x": "30", "openslide.bounds-y": "20", "openslide.mpp-x": "0.5"}
    monkeypatch.setattr(openslide.OpenSlide, "properties", stated)
    (shape,), (properties,) = read_features(kc.predict(outliner(), tmp_path / "a.svs", tmp_path / "out"))
    assert shape.equals(shapely.box(10, 30, 30, 60))
    assert (properties["objectType"], properties["classification"]["name"]) == ("detection", "cell")
    assert properties["measurements"] == {"id": 1, "confidence": 1, "area_um2": 150}


@pytest.mark.parametrize(("model", "diameter"), [("nuclei_nsl", 14), ("nuclei_nsl", 130), ("nuclei_instances", 70)])
def test_noisy_nuclei_of_any_size_are_each_found_once(model, diameter):
    centres = diameter * np.array([(1, 1), (3, 1.2), (2, 2.6), (1, 4), (3.4, 3.8)])
    discs = painted(shapely.buffer(shapely.points(centres + 0.5), diameter / 2), (5 * diameter,) * 2)
    image = ndimage.gaussian_filter(discs * 0.5, (diameter / 20, diameter / 20, 0)) + 10
    image = (
        np.random.default_rng(0).normal(image[..., :1], 2 * np.sqrt(image[..., :1] - 9)).clip(0, 255).astype("uint8")
    )
    result = kc.predict(model, image, diameter="auto")
    assert result.diameter == pytest.approx(diameter, rel=0.2)
    if result.count is None:
        assert len(result.points) == kc.tasks.detection.count_matches(result.points[:, :2], centres, diameter / 4) == 5
    else:
        assert sorted(result.instances[*centres.astype(int).T[::-1]]) == list(range(1, result.count + 1))


def test_a_diameter_sets_the_scale_or_is_refused(tmp_path):
    image = painted([shapely.box(8, 8, 48, 48), shapely.box(60, 60, 68, 68)], (80, 80))
    assert [kc.predict(outliner(), image, diameter=size).count for size in (None, "80px")] == [2, 1]
    for network, wrong in ((outliner(), "large"), (outliner(), 0), (segmenter(), 10)):
        with pytest.raises(kc.InputError, match="`diameter`"):
            kc.predict(network, image, diameter=wrong)
    kc.predict(outliner(), image, tmp_path)
    with pytest.raises(kc.InputError, match="overwrite"):
        kc.predict(outliner(), image, tmp_path, diameter=80)
