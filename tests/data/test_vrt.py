import numpy as np
import pytest
import rasterio
import rasterio.shutil
from numpy.testing import assert_array_equal
from rasterio.vrt import WarpedVRT

import keras_condnets as kc
from keras_condnets.data.images import vrt
from keras_condnets.errors import InputError
from tests.inference.stand_ins import blobs, save_raster, segmenter


def mosaic(path, names, more=""):
    """Tiles of 16 x 16 side by side, as gdalbuildvrt lists them."""
    tile = """<SimpleSource><SourceFilename relativeToVRT="1">{0}</SourceFilename><SourceBand>{1}</SourceBand>
        <SrcRect xOff="0" yOff="0" xSize="16" ySize="16"/><DstRect xOff="{2}" yOff="0" xSize="16" ySize="16"/>
        </SimpleSource>"""
    rows = ("".join(tile.format(name, band, 16 * i) for i, name in enumerate(names)) for band in (1, 2, 3))
    bands = "".join(f'<VRTRasterBand dataType="Byte">{row}{more}</VRTRasterBand>' for row in rows)
    place = "<SRS>EPSG:32633</SRS><GeoTransform>500000, 0.5, 0, 5000000, 0, -0.5</GeoTransform>"
    path.write_text(f'<VRTDataset rasterXSize="{16 * len(names)}" rasterYSize="16">{place}{bands}</VRTDataset>')
    return path


@pytest.fixture
def pixels(tmp_path):
    whole = blobs(16, 32)
    (tmp_path / "tiles").mkdir()
    save_raster(tmp_path / "tiles/a.tif", whole[:, :16])
    save_raster(tmp_path / "tiles/b & ü.tif", whole[:, 16:])
    return whole


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_mosaic_reads_as_its_tiles_side_by_side(tmp_path, pixels, encoding):
    mosaic(tmp_path / "inner.vrt", ["tiles/a.tif"])
    path = mosaic(tmp_path / "m.vrt", ["inner.vrt", "tiles\\b &amp; ü.tif"])
    path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    with kc.data.open_image(path) as image:
        assert_array_equal(image.read(), pixels)
        assert image.pixel_size == pytest.approx(0.5, rel=1e-3)


def test_a_warped_view_reads_as_in_gdal(tmp_path, pixels):
    with rasterio.open(tmp_path / "tiles/a.tif") as tile, WarpedVRT(tile, crs="EPSG:4326") as warped:
        rasterio.shutil.copy(warped, tmp_path / "w.vrt", driver="VRT")
        assert_array_equal(kc.data.read_image(tmp_path / "w.vrt"), np.moveaxis(warped.read(), 0, -1))


def test_a_changed_tile_is_predicted_again(tmp_path, pixels):
    path = mosaic(tmp_path / "m.vrt", ["tiles/a.tif"])
    assert [kc.predict(segmenter(), path, tmp_path / "out").kept for _ in range(2)] == [False, True]
    save_raster(tmp_path / "tiles/a.tif", np.full_like(pixels[:, :16], 250))
    assert kc.predict(segmenter(), path, tmp_path / "out").mask.all()


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("/vsimem/a.tif", "", "Only local files"),
        ("vrt://tiles/a.tif", "", "Only local files"),
        ("tiles/none.tif", "", "none.tif: No such file"),
        ("text.tif", "", "Expected a TIFF"),
        ("m.vrt", "", "nested 4 deep"),
        ("tiles/a.tif", "<PixelFunctionCode>pass</PixelFunctionCode>", "uses PixelFunctionCode"),
        ("tiles/a.tif", "<subclass>VRTRawRasterBand</subclass>", "VRTRawRasterBand"),
        ("tiles/a.tif", '<SimpleSource sourcefilename="text.tif"/>', "element of its own"),
        ("tiles/a.tif", "<MaskBand><sourcefilename>text.tif</sourcefilename></MaskBand>", "Expected a TIFF"),
        ("tiles/a.tif", "<SRS>/vsimem/a.prj</SRS>", "uses the SRS"),
    ],
)
def test_gdal_gets_nothing_but_local_images(tmp_path, pixels, monkeypatch, name, more, message):
    monkeypatch.setattr(vrt, "open_gdal", lambda *_: pytest.fail("It reached GDAL."))
    mosaic(tmp_path / "text.tif", ["tiles/a.tif"])
    with pytest.raises(InputError, match=message):
        kc.data.read_image(mosaic(tmp_path / "m.vrt", [name], more))


def test_an_absurd_size_is_refused(tmp_path, pixels):
    path = mosaic(tmp_path / "m.vrt", ["tiles/a.tif"])
    path.write_text(path.read_text().replace('Size="16"', 'Size="2000000000"', 2))
    with pytest.raises(kc.inference.FailedImagesError, match="the limit is"):
        kc.predict(segmenter(), path)
