"""Slides and large rasters, which become one example for each window."""

import json
import re
import tracemalloc

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from keras_condnets import data
from keras_condnets.data import DataOptions
from keras_condnets.data.images.stored import StoredImage
from keras_condnets.errors import InputError
from tests.files import pair

pytestmark = pytest.mark.filterwarnings("ignore::keras_condnets.data.DataWarning", "ignore:Dataset has no geotransform")
CORNER = 500_000, 5_000_000


def windows(dataset):
    spans = (map(int, re.findall(r"\d+", text)) for text in dataset.table.image_window)
    return [np.s_[top:bottom, left:right] for left, right, top, bottom in spans]


def feature(ring, **properties):
    return {"geometry": {"type": "Polygon", "coordinates": [np.asarray(ring).tolist()]}, "properties": properties}


def box(left, top, side, **properties):
    return feature(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * side + [left, top], **properties)


@pytest.fixture
def triangles():
    random = np.random.default_rng(0)
    return random.uniform(15, 85, (20, 1, 2)) + random.uniform(-15, 15, (20, 3, 2))


@pytest.mark.parametrize("labels", ["pixels.geojson", "map.geojson", "mask.tif", "coarse.tif"])
def test_windows_tile_the_image_and_its_mask(save, save_raster, noise, triangles, labels):
    pixels = noise((100, 130, 3)).astype(np.uint16) * np.linspace(1, 14, 130).astype(np.uint16)[:, None]
    image = save_raster("a.tif", pixels, None if labels == "pixels.geojson" else CORNER)
    save("pixels.geojson", json.dumps([feature(ring, label="ab"[i % 2]) for i, ring in enumerate(triangles)]))
    on_map = [feature(ring * [1, -1] + CORNER) for ring in triangles]
    save("map.geojson", json.dumps({"features": on_map, "crs": {"properties": {"name": "EPSG:32633"}}}))
    save_raster("mask.tif", noise((100, 130, 1)) % 3)
    save_raster("coarse.tif", noise((30, 70, 1)) % 3, (CORNER[0] - 3, CORNER[1] + 5), step=2)
    whole, cut = pair(image, labels), pair(image, labels, window=32)
    assert len(cut) == 20
    assert sum(cut.table.height * cut.table.width) == 100 * 130
    for i, window in enumerate(windows(cut)):
        assert_array_equal(cut.image(i), whole.image(0)[window])
        assert_array_equal(cut.target(i), whole.target(0)[window])


@pytest.mark.parametrize("labels", ["a.geojson", "a.csv"])
def test_each_object_is_a_point_of_one_window(save, save_raster, noise, triangles, labels):
    image = save_raster("a.tif", noise((100, 100, 3)))
    save("a.geojson", json.dumps([feature(ring) for ring in triangles]))
    save("a.csv", "x,y\n" + "".join(f"{x},{y}\n" for x, y in triangles.mean(axis=1)))
    cut = pair(image, labels, window=32, task="detection")
    found = np.concatenate([cut.target(i) + np.array([x.start, y.start]) for i, (y, x) in enumerate(windows(cut))])
    assert_allclose(np.sort(found, axis=0), np.sort(triangles.mean(axis=1), axis=0), atol=1)


def test_of_a_huge_slide_only_the_annotated_regions_are_read(tmp_path, save, noise):
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 60_000, 50_000, 1, dtype="uint8", tiled=True, sparse_ok=True
    ) as file:
        file.write(pixels := noise((1, 1000, 1000)), window=((40_000, 41_000), (30_000, 31_000)))
    shapes = [box(30_000, 40_000, 1000, objectType="annotation"), box(30_500, 40_500, 100, objectType="cell")]
    tracemalloc.start()
    dataset = data.load(save("a.geojson", json.dumps(shapes)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 2**20
    assert len(dataset) == 4
    targets = np.concatenate([dataset.target(i).ravel() for i in range(len(dataset))])
    images = np.concatenate([dataset.image(i).ravel() for i in range(len(dataset))])
    assert ((targets == 1).sum(), (targets != 255).sum()) == (100**2, 1000**2)
    assert images[targets == 1].sum() == pixels[0, 500:600, 500:600].sum()


@pytest.mark.parametrize("seed", range(4))
def test_every_annotated_pixel_is_in_exactly_one_window(save, save_raster, noise, seed):
    places = np.random.default_rng(seed).uniform([-10, -10, 11], [190, 140, 45], (9, 3))
    image = save_raster("a.tif", noise((150, 200, 1)))
    labels = save("a.geojson", json.dumps([box(*place, label="ab"[i % 2]) for i, place in enumerate(places)]))
    cut, pasted = pair(image, labels, outside="ignore", window=32), np.full((150, 200), 255)
    for i, window in enumerate(windows(cut)):
        assert (pasted[window] == 255).all()
        pasted[window] = cut.target(i)
    assert_array_equal(pasted, pair(image, labels, outside="ignore").target(0))


def test_qupath_counts_from_the_corner_of_the_scanned_area(monkeypatch, save, save_raster, noise):
    monkeypatch.setattr(StoredImage, "origin", (30, 10))
    image, shapes = save_raster("a.tif", noise((64, 64, 3))), [box(0, 0, 4, objectType="cell")]
    assert np.argwhere(pair(image, save("a.geojson", json.dumps(shapes))).target(0))[0].tolist() == [30, 10]
    assert np.argwhere(pair(image, save("a.geojson", json.dumps([box(0, 0, 4)]))).target(0))[0].tolist() == [0, 0]


def test_an_image_that_may_be_annotated_only_in_part_is_pointed_out(save, save_raster, noise):
    with pytest.warns(data.DataWarning, match=r"(?s)count as background.*15 of 16"):
        pair(save_raster("a.tif", noise((128, 128, 3))), save("a.geojson", json.dumps([box(2, 2, 9)])), window=32)


def test_an_absurd_size_is_refused_before_any_window_is_read(tmp_path, save):
    options = {"tiled": True, "sparse_ok": True, "blockxsize": 4096, "blockysize": 4096}
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", 300_000, 300_000, 1, dtype="uint8", **options).close()
    with pytest.raises(InputError, match="pixels are too many"):
        data.load(save("a.geojson", json.dumps([box(0, 0, 100)])))


def test_a_window_is_read_from_the_level_of_the_pyramid_that_has_enough_detail(tmp_path, save, noise):
    small = noise((64, 64, 3))
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(noise((128, 128, 3)), subifds=1, tile=(32, 32))
        file.write(small, subfiletype=1, tile=(32, 32))
    dataset = pair(tmp_path / "a.tif", save("a.geojson", json.dumps([box(0, 0, 100)])), window=64)
    with dataset.open(1) as image:
        assert_array_equal(image.at((32, 32))(np.s_[0:32, 0:32]), small[:32, 32:])


def test_slides_stay_whole_unless_there_is_only_one(tmp_path, save, save_raster, noise):
    for name in "abcd":
        save_raster(f"{name}.tif", noise((128, 128, 3)))
        save(f"{name}.geojson", json.dumps([box(0, 0, 100)]))
    train, validation, *_ = data.split(data.load(tmp_path, DataOptions(window=32)))
    assert (len(train), len(validation), validation.table.image.nunique()) == (48, 16, 1)
    train, validation, *_ = data.split(data.load(tmp_path / "a.tif", DataOptions(window=32)))
    assert (len(train), len(validation)) == (14, 2)


def test_a_map_gives_up_a_corner_for_validation_and_its_empty_margin(save_raster, noise):
    pixels = noise((256, 288, 1)) | 1
    pixels[:, 256:] = 0
    dataset = pair(save_raster("a.tif", pixels, CORNER, nodata=0), save_raster("m.tif", pixels // 128), window=32)
    train, validation, *_ = data.split(dataset)
    trained, validated = (np.array([(y.start, x.start) for y, x in windows(part)]) for part in (train, validation))
    assert len(dataset) == 64
    assert np.abs(trained[:, None] - validated).max(axis=-1).min() == 64


def test_a_problem_with_a_window_names_the_row_of_its_image(save, save_raster, noise):
    save_raster("a.tif", noise((64, 64, 3)))
    save_raster("m.tif", noise((60, 64, 1)) % 2)
    with pytest.raises(InputError, match=r"row 2: m\.tif: It is 64 x 60, but its image a\.tif is 64 x 64"):
        data.load(save("m.csv", "image,mask\na.tif,m.tif"), DataOptions(window=32))
