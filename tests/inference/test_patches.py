import csv
import json

import numpy as np
import pytest
import rasterio
import tifffile

import keras_condnets as kc
from tests.inference.stand_ins import UTM, blobs, classifier, save_raster, visible

REDS = np.array([[245, 245, 60, 245, 245], [245, 200, 100, 245, 245], [245, 245, 245, 245, 180]])
GLASS = REDS == 245


def save_slide(path, **tags):
    """Patches of 64 px: glass, or tissue that differs in its red."""
    pixels = np.dstack([REDS, np.where(GLASS, 243, 90), np.where(GLASS, 244, 160)]).astype("uint8")
    with tifffile.TiffWriter(path) as file:
        for level, side in enumerate((64, 16, 4)):
            options = {"tile": (16, 16), "compression": "zlib", "metadata": None, "subfiletype": int(level > 0)}
            file.write(pixels.repeat(side, axis=0).repeat(side, axis=1), **options, **tags)
    return path


@pytest.mark.parametrize(
    ("name", "tags", "pixel_size"),
    [
        ("a.svs", {"description": "Aperio Image Library\n320x192|AppMag = 20|MPP = 0.25"}, None),
        ("a.svs", {"description": "Aperio Image Library\n320x192|AppMag = 40"}, None),
        ("a.tif", {"resolution": (40_000, 40_000), "resolutionunit": "centimeter"}, None),
        ("a.tif", {"resolution": (72, 72), "resolutionunit": "inch"}, "40x"),
    ],
)
def test_a_slide_gives_a_map_of_its_tissue_at_the_models_scale(tmp_path, name, tags, pixel_size):
    pytest.importorskip("openslide")
    network, path = classifier(pixel_size=1e-6), save_slide(tmp_path / name, **tags)
    result = kc.predict(network, path, tmp_path / "out", pixel_size=pixel_size, geojson=True)
    np.testing.assert_allclose(result.probabilities[..., 1], np.where(GLASS, np.nan, REDS / 255), atol=1e-5)
    assert network.batches[-1] == (4, 16, 16, 3)
    assert result.patch_size == (64, 64)
    assert visible(tmp_path / "out") == ["a.csv", "a.geojson", "a.overlay.jpg", "a.tif"]
    rows = list(csv.reader(result.files["patches"].read_text().splitlines()))
    assert rows[:2] == [
        ["x", "y", "width", "height", "label", "probability"],
        ["128", "0", "64", "64", "dark", "0.764706"],
    ]
    regions = [feature["properties"] for feature in json.loads(result.files["geojson"].read_text())["features"]]
    assert sorted((p["class"], p["area_px"] / 64**2) for p in regions) == [("bright", 1), ("bright", 1), ("dark", 2)]


def test_a_slide_of_unknown_scale_is_refused_and_so_is_a_damaged_one(tmp_path):
    pytest.importorskip("openslide")
    with pytest.raises(kc.InputError, match="--pixel-size"):
        kc.predict(classifier(pixel_size=1e-6), save_slide(tmp_path / "a.tif"))
    (tmp_path / "b.svs").write_bytes(b"not a slide")
    with pytest.raises(kc.InputError, match=r"b\.svs: OpenSlide cannot read it"):
        kc.predict(classifier(), tmp_path / "b.svs")


def test_a_raster_of_many_patches_is_mapped_on_its_own_grid(tmp_path):
    image = blobs(66, 88)
    image[:16, :16] = 0
    path, network = save_raster(tmp_path / "scene.tif", image, nodata=0), classifier(pixel_size=0.5)
    result = kc.predict(network, path, tmp_path / "out")
    expected = image[:64, :80, 0].reshape(4, 16, 5, 16).mean(axis=(1, 3)) / 255
    expected[0, 0] = np.nan
    np.testing.assert_allclose(result.probabilities[:4, :5, 1], expected, atol=1e-5)
    # Half of each patch of the last column is on the raster, and only an eighth of the last row.
    assert np.isfinite(result.probabilities[:4, 5]).all()
    assert np.isnan(result.probabilities[4]).all()
    with rasterio.open(result.files["probabilities"]) as raster:
        assert (raster.crs, raster.transform[:6]) == (UTM["crs"], (8, 0, 500_000, 0, -8, 5_000_000))


def test_one_patch_gets_a_label_and_the_user_can_choose(tmp_path):
    path, network = save_raster(tmp_path / "a.tif", blobs(20, 20)), classifier(pixel_size=0.5)
    assert kc.predict(network, path, tmp_path / "out").label
    assert kc.predict(network, path, tmp_path / "out", patches=True, overwrite=True).label is None
    assert visible(tmp_path / "out") == ["a.csv", "a.overlay.jpg", "a.tif"]
    assert kc.predict(network, blobs(99, 99), pixel_size=0.5, patches=False).label
