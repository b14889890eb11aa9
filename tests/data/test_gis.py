"""Shapefiles and GeoPackages."""

import numpy as np
import pytest
import shapely
from numpy.testing import assert_allclose, assert_array_equal
from pyogrio.raw import write
from rasterio.warp import transform

from keras_condnets import data
from keras_condnets.data import DataOptions
from keras_condnets.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::keras_condnets.data.DataWarning", "ignore:'crs' was not provided")
CORNER, UTM = (500_000, 5_000_000), "EPSG:32633"
YARD = shapely.box(2, 2, 10, 10).difference(shapely.box(4, 4, 8, 8))
PAIR = shapely.MultiPolygon([shapely.box(12, 0, 14, 2), shapely.box(20, 4, 24, 6)])
EXPECTED = np.zeros((12, 32), int)
EXPECTED[2:10, 2:10], EXPECTED[4:8, 4:8], EXPECTED[:2, 12:14], EXPECTED[4:6, 20:24] = 2, 0, 1, 1


@pytest.fixture
def layer(tmp_path, save_raster, noise):
    """Writes shapes that are given in the pixels of two tiles, side by side."""
    for i in range(2):
        save_raster(f"{i}.tif", noise(), (CORNER[0] + 16 * i, CORNER[1]))

    def save(name, crs=UTM, shapes=(YARD, PAIR), field="Class", values=("école", "car"), **options):
        def project(xy):
            return np.transpose(transform(UTM, crs or UTM, *(xy * [1, -1] + CORNER).T))

        binary = shapely.to_wkb(shapely.transform(np.array(shapes), project))
        write(tmp_path / name, binary, [np.array(values)], [field], geometry_type="Unknown", crs=crs, **options)
        return tmp_path / name

    return save


def mosaic(dataset):
    return np.hstack([dataset.target(0), dataset.target(1)])


@pytest.mark.parametrize("name", ["city.shp", "city.gpkg", "city.geojson"])
@pytest.mark.parametrize("crs", [UTM, "EPSG:4326", "EPSG:3857", "EPSG:3035"])
def test_a_layer_in_any_crs_falls_on_each_tile(tmp_path, layer, name, crs):
    for source in (layer(name, crs), tmp_path):
        assert_array_equal(mosaic(dataset := data.load(source)), EXPECTED)
    assert dataset.class_names == ("background", "car", "école")
    points = data.load(tmp_path, DataOptions(task="detection"))
    assert_allclose([*points.target(0), *points.target(1)], [[5.5, 5.5], [12.5, 0.5], [5.5, 4.5]], atol=0.01)


def test_a_crs_without_a_code_is_read_and_a_missing_one_is_the_images(layer):
    assert_array_equal(mosaic(data.load(layer("a.shp", "+proj=laea +lat_0=44 +lon_0=14 +units=us-ft"))), EXPECTED)
    with pytest.warns(data.DataWarning, match="names no CRS"):
        assert_array_equal(mosaic(data.load(layer("b.shp", None))), EXPECTED)


def test_an_attribute_that_looks_like_the_class_is_offered(layer):
    path = layer("a.gpkg", shapes=[YARD, *PAIR.geoms], field="landuse", values=[2.0, 1.0, 1.0])
    with pytest.warns(data.DataWarning, match=r"`class_field` names landuse \(1, 2\)"):
        assert_array_equal(mosaic(data.load(path)), EXPECTED > 0)
    dataset = data.load(path, DataOptions(class_field="Landuse", mask_values={"car": 1, "yard": 2}))
    assert dataset.class_names == ("background", "car", "yard")
    assert_array_equal(mosaic(dataset), EXPECTED)


def test_one_of_several_layers_must_be_chosen(layer):
    layer("a.gpkg", shapes=[YARD], values=["yard"], layer="yards")
    path = layer("a.gpkg", layer="all")
    with pytest.raises(InputError, match=r"yards.*Choose one with `layer`"):
        data.load(path)
    assert_array_equal(mosaic(data.load(path, DataOptions(layer="all"))), EXPECTED)


def test_another_layer_can_outline_what_is_annotated(tmp_path, layer):
    layer("city.gpkg")
    layer("area.gpkg", "EPSG:4326", [shapely.box(0, 0, 22, 12)], values=["done"])
    dataset = data.load(tmp_path, DataOptions(columns={"mask": "city.gpkg", "fov": "area.gpkg"}))
    assert_array_equal(mosaic(dataset), np.where(np.arange(32) < 22, EXPECTED, 255))


def test_files_that_are_incomplete_or_misnamed_say_so(tmp_path, layer, save, noise):
    path = layer("a.shp")
    save("plain.png", noise())
    with pytest.raises(InputError, match="its image has no CRS"):
        data.load(save("m.csv", "image,mask\nplain.png,a.shp"))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"a\.shp"):
        data.load(path)
    path.with_suffix(".dbf").unlink()
    with pytest.raises(InputError, match=r"a\.dbf is missing"):
        data.load(path)
    with pytest.raises(InputError, match="Not a GeoPackage"):
        data.load(save("b.gpkg", '{"type": "FeatureCollection", "features": []}'))
