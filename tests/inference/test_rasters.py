import json

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.features import rasterize
from rasterio.warp import transform, transform_geom

import keras_condnets as kc
from keras_condnets.inference import overlays
from tests.inference.stand_ins import UTM, blobs, detector, save, save_raster, segmenter, visible


def test_a_geotiff_gives_a_tiled_geotiff_that_lies_on_it(tmp_path):
    image = blobs(300, 270)
    path = save_raster(tmp_path / "scene.tif", image)
    result = kc.predict(segmenter(), path, tmp_path / "out", tile=100, probabilities=True)
    expected = segmenter()(image[None].astype("float32"))[0]
    assert visible(tmp_path / "out") == ["scene.probabilities.tif", "scene.tif"]
    for file in result.files.values():
        with rasterio.open(file) as raster:
            assert (raster.crs, raster.transform, raster.shape) == (UTM["crs"], UTM["transform"], (300, 270))
            assert raster.profile["tiled"]
            assert raster.compression
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-6)
    np.testing.assert_array_equal(result.mask, expected[..., 1] >= 0.5)


def test_ground_control_points_are_kept(tmp_path):
    points = [GroundControlPoint(row, column, 10 + column / 1e4, 50 - row / 1e4) for row, column in np.eye(3, 2) * 9]
    path = save_raster(tmp_path / "scene.tif", blobs(20, 20), gcps=points, crs="EPSG:4326", transform=None)
    with rasterio.open(kc.predict(segmenter(), path, tmp_path / "out").files["mask"]) as raster:
        assert [(p.row, p.col, p.x, p.y) for p in raster.gcps[0]] == [(p.row, p.col, p.x, p.y) for p in points]


def test_sixteen_bits_are_scaled_once_for_the_image_and_bands_can_be_chosen(tmp_path):
    samples = np.dstack([blobs(80, 80), blobs(80, 80, seed=1)]).astype("uint16")
    samples[:4, :4] = 4095
    path = save_raster(tmp_path / "scene.tif", samples)
    result = kc.predict(segmenter(radius=0), path, tile=16, bands=[5, 2, 1], probabilities=True)
    np.testing.assert_allclose(result.probabilities[..., 1], samples[..., 4] / 4095, atol=1e-6)
    with pytest.raises(kc.InputError, match=r"scene\.tif: Expected 3 channel.*bands"):
        kc.predict(segmenter(), path)


def test_bands_and_values_are_read_as_the_model_was_trained(tmp_path):
    network, samples = segmenter(bands=(4, 2, 1), value_range=(0, 10000)), np.full((9, 9, 4), (1, 2, 3, 2500), "uint16")
    for source in (save_raster(tmp_path / "a.tif", samples), samples, samples * 1.0):
        assert kc.predict(network, source, probabilities=True).probabilities[..., 1] == pytest.approx(0.25)
    for scaled in (blobs(9, 9), blobs(9, 9) * 1.0, save(tmp_path / "a.png", blobs(9, 9))):
        with pytest.raises(kc.InputError, match=r"8 bits.*--value-range"):
            kc.predict(network, scaled, bands=[1, 2, 3])


def with_hole(kind, folder, image, hole):
    if kind == "nodata":
        return save_raster(folder / "scene.tif", image * ~hole[..., None], nodata=0)
    if kind == "nan":
        return np.where(hole[..., None], np.nan, image.astype("float32"))
    if kind == "masked":
        return np.ma.array(image * ~hole[..., None], mask=np.dstack([hole] * 3))
    rgba = np.dstack([image * ~hole[..., None], ~hole * np.uint8(255)])
    return save(folder / "scene.png", rgba) if kind == "png" else save_raster(folder / "scene.tif", rgba)


@pytest.mark.parametrize("kind", ["nodata", "alpha", "png", "nan", "masked"])
@pytest.mark.parametrize("scale", [0.5, 1.3])
def test_nodata_stays_nodata_and_does_not_darken_its_neighbours(tmp_path, kind, scale):
    hole = np.add(*np.indices((90, 100))) < 70
    source = with_hole(kind, tmp_path, np.full((90, 100, 3), 204, "uint8"), hole)
    options = {"tile": 16, "pixel_size": 0.5, "probabilities": True}
    result = kc.predict(segmenter(pixel_size=scale), source, tmp_path / "out", **options)
    np.testing.assert_array_equal(result.mask, np.where(hole, 255, 1))
    np.testing.assert_allclose(result.probabilities[..., 1], np.where(hole, np.nan, 0.8), atol=1e-5)


def test_the_prediction_beside_nodata_does_not_depend_on_the_tile(tmp_path):
    hole = blobs(30, 30, seed=2)[..., 0].repeat(11, axis=0).repeat(11, axis=1) > 140
    path, network = with_hole("nodata", tmp_path, blobs(330, 330), hole), segmenter(radius=16, halo=16)
    small, large = (kc.predict(network, path, tile=tile, probabilities=True).probabilities for tile in (64, 512))
    np.testing.assert_allclose(small, large, atol=1e-6)


def test_near_infrared_is_not_taken_for_alpha(tmp_path):
    samples = np.dstack([blobs(40, 40), blobs(40, 40, seed=1)[..., 0]])
    samples[:5, :5, 3] = 0
    network = segmenter()
    network.channels = 4
    assert kc.predict(network, save_raster(tmp_path / "scene.tif", samples)).mask.max() == 1


@pytest.mark.parametrize("on_map", [True, False])
def test_outlines_drawn_again_give_the_mask(tmp_path, on_map):
    image = blobs(120, 90)
    image[:30, :30] = 0
    path = save_raster(tmp_path / "a.tif", image, nodata=0) if on_map else save(tmp_path / "a.png", image)
    result = kc.predict(segmenter(), path, tmp_path / "out", tile=32, geojson=True)
    features = json.loads(result.files["geojson"].read_text())["features"]
    shapes = [feature["geometry"] for feature in features]
    for shape in shapes:
        x, y = (np.array(shape["coordinates"][0]) - shape["coordinates"][0][0]).T
        assert x[:-1] @ y[1:] > x[1:] @ y[:-1]
    shapes = transform_geom("EPSG:4326", UTM["crs"], shapes) if on_map else shapes
    drawn = rasterize(shapes, (120, 90), transform=UTM["transform"] if on_map else rasterio.Affine.identity())
    np.testing.assert_array_equal(drawn, result.mask == 1)
    assert {feature["properties"]["class"] for feature in features} == {"roof"}
    area = sum(feature["properties"]["area_m2" if on_map else "area_px"] for feature in features)
    assert area == pytest.approx(drawn.sum() * (0.25 if on_map else 1), rel=2e-3)


def test_points_are_listed_in_pixels_and_placed_on_the_map(tmp_path):
    image = np.ones((60, 80, 3), "uint8")
    image[19:22, 31:34] = image[47:50, 7:10] = 255
    path = save_raster(tmp_path / "a.tif", image)
    result = kc.predict(detector(), path, tmp_path / "out", tile=16, geojson=True)
    assert (tmp_path / "out/a.csv").read_text().split() == ["x,y,score", "32.00,20.00,1.000000", "8.00,48.00,1.000000"]
    found = [point["geometry"]["coordinates"] for point in json.loads(result.files["geojson"].read_text())["features"]]
    expected = transform(UTM["crs"], "EPSG:4326", *rasterio.transform.xy(UTM["transform"], [20, 48], [32, 8]))
    np.testing.assert_allclose(found, np.transpose(expected), rtol=0, atol=1e-8)
    assert kc.predict(detector(), image * 0, tmp_path / "none").points.shape == (0, 3)


def test_an_overlay_tints_the_mask_where_it_lies(tmp_path, monkeypatch):
    monkeypatch.setattr(overlays, "SIDE", 100)
    image = np.full((100, 200, 3), 40, "uint8")
    image[20:60, 120:180] = 200
    result = kc.predict(segmenter(), image, tmp_path, tile=32, overlay=True)
    picture = np.asarray(Image.open(result.files["overlay"]), int)
    assert picture.shape == (50, 100, 3)
    assert np.ptp(picture[12:28, 62:88], axis=-1).min() > 60
    assert np.ptp(picture[:, :50], axis=-1).max() < 5


def test_each_page_of_a_stack_is_an_image(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.uint8([0, 255] * 3).repeat(99).reshape(6, 9, 11))
    results = kc.predict(segmenter(), tmp_path / "stack.tif", tmp_path / "out")
    assert [(result.page, result.mask.mean()) for result in results] == [(page, page % 2) for page in range(6)]
    assert visible(tmp_path / "out") == [f"stack_page000{page}.png" for page in range(1, 7)]


def test_every_real_geotiff_gives_a_mask_that_lies_on_it_or_is_refused(data_root, tmp_path):
    with pytest.raises(kc.inference.FailedImagesError, match=r"1 of 6.*\n.*landsat.*times larger") as raised:
        kc.predict(segmenter(pixel_size=0.3), data_root / "geotiff", tmp_path)
    for result in raised.value.results:
        with rasterio.open(result.path) as given, rasterio.open(result.files["mask"]) as made:
            assert (made.crs, made.transform, made.shape) == (given.crs, given.transform, given.shape)
            np.testing.assert_array_equal(made.dataset_mask(), given.dataset_mask())
