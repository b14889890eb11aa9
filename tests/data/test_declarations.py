"""What a file declares about itself is honoured: its scale, bands, depth, planes, nodata and grid."""

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.enums import ColorInterp

from keras_condnets import data
from keras_condnets.data.images.source import format_of
from keras_condnets.errors import InputError
from tests.files import pair

pytestmark = pytest.mark.filterwarnings("ignore:Dataset has no geotransform")

CORNER = (500_000, 5_000_000)
ROOF = np.zeros((16, 16, 1), "u1")
ROOF[:4, :10] = 1
BLUES = np.array([[0] * 256, [0] * 256, range(0, 65536, 256)], "u2")


@pytest.mark.parametrize(
    ("tags", "metres"),
    [
        ({"resolution": (4e4, 4e4), "resolutionunit": "centimeter"}, 2.5e-7),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "micron"}}, 2.5e-7),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": r"\u00B5m"}}, 2.5e-7),
        ({"imagej": True, "resolution": (5, 5), "metadata": {"unit": "mm"}}, 2e-4),
        ({"imagej": True, "resolution": (72, 72), "metadata": {"unit": "inch"}}, None),
        ({"imagej": True, "resolution": (1, 1), "metadata": {"unit": "pixel"}}, None),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}}, 2.5e-7),
        ({"ome": True, "metadata": {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}}, 2.5e-7),
    ],
)
def test_a_dataset_has_the_pixel_size_that_its_files_state(tmp_path, save, noise, tags, metres):
    tifffile.imwrite(tmp_path / "a.tif", noise(), **tags)
    table = data.load(save("m.csv", "image,label,pixel_size\na.tif,a,\na.tif,b,2um")).table
    assert_allclose(table["pixel_size"], [metres or np.nan, 2e-6])


@pytest.mark.parametrize("kind", [{"ome": True}, {"metadata": None}])
@pytest.mark.parametrize("shape", [(64, 96, 3), (2, 64, 96)])
def test_a_pyramid_is_read_from_the_level_that_has_enough_detail(tmp_path, kind, shape):
    options = {"tile": (16, 16), "photometric": "rgb" if shape[-1] == 3 else "minisblack"}
    if shape[-1] != 3:
        kind = {"ome": True}
        options["metadata"] = {"axes": "CYX"}
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=kind.get("ome")) as file:
        for level, value in enumerate([10, 20, 30]):
            smaller = [side >> level if side > 3 else side for side in shape]
            more = {"subfiletype": 1} if level else {"subifds": 2 if "ome" in kind else None}
            file.write(np.full(smaller, value, "u1"), **{"metadata": kind.get("metadata", {})} | options | more)
    with data.open_image(tmp_path / "a.tif") as image:
        found = [image.at(size)((slice(0, 4), slice(0, 4))).mean() for size in [(40, 60), (32, 48), (8, 12)]]
        assert (image.size, image.channels) == ((64, 96), min(shape))
    assert found == pytest.approx([10, 20, 30])


@pytest.mark.parametrize("by_name", [False, True])
def test_bands_that_are_named_come_as_red_green_and_blue(save_raster, by_name):
    path = save_raster("a.tif", np.tile(np.uint16([10, 100, 200, 250]), (8, 8, 1)))
    with rasterio.open(path, "r+") as file:
        if by_name:
            file.descriptions = "Blue", "Green", "Red", "NIR"
        else:
            file.colorinterp = [ColorInterp[name] for name in ("blue", "green", "red", "undefined")]
    assert data.read_image(path)[0, 0].tolist() == [200, 100, 10, 250]
    assert data.read_image(path, bands=[1, 2, 3])[0, 0].tolist() == [10, 100, 200]


def test_a_depth_that_a_file_states_sets_white_unless_its_values_pass_it(tmp_path, noise):
    dim = noise((12, 16)).astype("u2") * 3 + 1
    tifffile.imwrite(tmp_path / "a.tif", dim, ome=True, metadata={"SignificantBits": 12})
    tifffile.imwrite(tmp_path / "b.tif", dim, extratags=[(281, "H", 1, 4095)])
    (tmp_path / "c.pgm").write_bytes(b"P5\n# A comment\n16 12\n4095\n" + dim.astype(">u2").tobytes())
    for name in ("a.tif", "b.tif", "c.pgm"):
        assert_allclose(data.read_image(tmp_path / name)[..., 0], dim / 4095 * 255, rtol=1e-5)
    tifffile.imwrite(tmp_path / "d.tif", dim * 80, ome=True, metadata={"SignificantBits": 12})
    assert_allclose(data.read_image(tmp_path / "d.tif")[..., 0], dim * 80 / 257, rtol=1e-5)


def test_a_display_table_is_not_the_measurement_but_a_palette_is(tmp_path, noise):
    values = noise((12, 16))
    tifffile.imwrite(tmp_path / "shown.tif", values, imagej=True, colormap=BLUES)
    tifffile.imwrite(tmp_path / "indexed.tif", values, colormap=BLUES)
    assert_array_equal(data.read_image(tmp_path / "shown.tif"), values[..., None])
    assert_allclose(data.read_image(tmp_path / "indexed.tif"), values[..., None] * [0, 0, 1], atol=1)


def test_sixteen_bits_in_which_zero_is_white_keep_their_levels(tmp_path, noise):
    values = noise((12, 16)).astype("u2") * 15 + 1
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="miniswhite")
    assert_allclose(data.read_image(tmp_path / "a.tif")[..., 0], 255 - values / 4095 * 255, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "options", "channel_axis"),
    [
        ((5, 20, 24), {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}, None),
        ((5, 2, 20, 24), {"imagej": True, "truncate": True, "metadata": {"axes": "ZCYX"}}, 1),
        ((2, 20, 24), {"metadata": {"axes": "CYX"}}, 0),
        ((20, 24, 2), {}, 2),
        ((20, 24, 5), {"compression": "zlib"}, 2),
        ((5, 20, 24), {"bigtiff": True}, None),
    ],
)
def test_planes_and_channels_are_told_apart(tmp_path, noise, shape, options, channel_axis):
    tifffile.imwrite(path := tmp_path / "a.tif", stored := noise(shape), **options)
    expected = stored[..., None] if channel_axis is None else np.moveaxis(stored, channel_axis, -1)
    pages = [data.read_image(path, page=page) for page in range(format_of(path).pages(path))]
    assert_array_equal(pages, expected.reshape(-1, *expected.shape[-3:]))


def test_pages_that_were_appended_one_by_one_are_a_stack(tmp_path, noise):
    for _ in range(3):
        tifffile.imwrite(tmp_path / "a.tif", noise(), append=True)
    with pytest.raises(InputError, match="stack of 3 pages"):
        data.read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("options", [{}, {"photometric": "minisblack"}, {"imagej": True, "colormap": BLUES}])
def test_a_tiff_mask_means_its_stored_values(tmp_path, save, noise, options):
    tifffile.imwrite(tmp_path / "m.tif", ROOF[..., 0].astype("u1" if "imagej" in options else bool), **options)
    assert_array_equal(pair(save("a.png", noise((16, 16, 3))), tmp_path / "m.tif").target(0), ROOF[..., 0])


def test_a_mask_on_another_grid_is_brought_onto_its_image(save_raster, noise):
    image = save_raster("a.tif", noise((16, 16, 3)), CORNER)
    south_up = save_raster("south.tif", ROOF[::-1])
    with rasterio.open(south_up, "r+") as file:
        file.crs, file.transform = "EPSG:32633", rasterio.Affine(1, 0, CORNER[0], 0, 1, CORNER[1] - 16)
    coarse = save_raster("coarse.tif", ROOF[::2, ::2], CORNER, step=2)
    for mask in (south_up, coarse):
        assert_array_equal(pair(image, mask).target(0), ROOF[..., 0])
    shifted = pair(image, save_raster("shifted.tif", ROOF, (CORNER[0] + 3, CORNER[1]))).target(0)
    assert_array_equal(shifted, np.pad(ROOF[:, :-3, 0], [(0, 0), (3, 0)], constant_values=data.IGNORE))
    with pytest.raises(InputError, match="does not overlap"):
        pair(image, save_raster("far.tif", ROOF, (600_000, CORNER[1])))


@pytest.mark.parametrize(("dtype", "nodata"), [("u1", 255), ("u1", 2), ("i2", -9999), ("f4", np.nan), ("f4", -3.4e38)])
@pytest.mark.parametrize("marked", [1, 200])
def test_the_nodata_of_a_mask_is_ignored(save_raster, noise, dtype, nodata, marked):
    mask = (ROOF * marked).astype(dtype)
    mask[-3:] = nodata
    dataset = pair(save_raster("a.tif", noise((16, 16, 3))), save_raster("m.tif", mask, nodata=mask[-1, 0, 0].item()))
    assert dataset.class_names == ("background", "foreground")
    assert_array_equal(dataset.target(0), np.vstack([ROOF[:-3, :, 0], np.full((3, 16), data.IGNORE)]))


def test_zero_as_nodata_is_the_background_of_one_class_and_nodata_beside_several(save_raster, noise):
    image, two = save_raster("a.tif", noise((16, 16, 3))), ROOF + 2 * ROOF[::-1]
    assert_array_equal(pair(image, save_raster("one.tif", ROOF, nodata=0)).target(0), ROOF[..., 0])
    with pytest.warns(UserWarning, match="declare 0 as nodata"):
        ignoring = pair(image, save_raster("two.tif", two, nodata=0))
    assert_array_equal(ignoring.target(0), np.where(two, two, data.IGNORE)[..., 0])
    assert_array_equal(pair(image, image.with_name("two.tif"), classes=["a", "b", "c"]).target(0), two[..., 0])


def test_transparency_beside_an_opaque_background_is_nodata(save, noise):
    alpha = np.full((16, 16), 255, "u1")
    alpha[-3:] = 0
    mask = save("m.png", Image.fromarray(np.dstack([ROOF * 255, alpha])))
    assert_array_equal(pair(save("a.png", noise((16, 16, 3))), mask).target(0), np.where(alpha, ROOF[..., 0], 255))


def test_nothing_is_a_target_in_the_nodata_of_an_image(save_raster, noise):
    pixels, mask = noise((16, 16, 3)) | 1, np.zeros((16, 16, 1), "u1")
    pixels[:, 8:], mask[2, 3], mask[5, 12] = 0, 1, 1
    files = save_raster("a.tif", pixels, nodata=0), save_raster("m.tif", mask)
    assert_array_equal(pair(*files).target(0), np.where(pixels[..., 0], mask[..., 0], data.IGNORE))
    assert pair(*files, task="detection").target(0).tolist() == [[3, 2]]


def test_a_masks_nodata_stays_nodata_beside_a_class_of_255(save_raster, noise):
    mask = np.float32(ROOF * 255)
    mask[-3:] = np.nan
    dataset = pair(save_raster("a.tif", noise((16, 16, 3))), save_raster("m.tif", mask), mask_values={"a": 0, "b": 255})
    assert (dataset.target(0)[-3:] == data.IGNORE).all()


def test_every_series_of_an_ome_file_is_an_image_with_its_own_scale(tmp_path, noise):
    with tifffile.TiffWriter(path := tmp_path / "a.tif", ome=True) as file:
        for name, side, microns in [("one", 20, 0.5), ("label", 8, 9), ("two", 30, 2)]:
            file.write(noise((side, side)), metadata={"Name": name, "PhysicalSizeX": microns})
    assert format_of(path).pages(path) == 2
    with data.open_image(path, page=1) as image:
        assert (image.size, image.pixel_size) == ((30, 30), 2e-6)


def test_a_leading_thumbnail_is_not_the_image(tmp_path, noise):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(noise((7, 9, 3)), subfiletype=1, metadata=None)
        file.write(pixels := noise((40, 30, 3)), metadata=None)
    assert_array_equal(data.read_image(tmp_path / "a.tif"), pixels)


def test_jpeg_2000_keeps_its_depth_and_georeference(save_raster, noise):
    samples = noise((32, 32, 3)).astype("u2") * 15
    path = save_raster("a.jp2", samples, CORNER, 0.3, driver="JP2OpenJPEG", reversible="YES", quality=100)
    with data.open_image(path) as image:
        assert_allclose(image.read(), samples / 4095 * 255, rtol=1e-5)
        assert image.pixel_size == pytest.approx(0.3, rel=1e-3)


def test_a_damaged_dicom_file_is_called_one(tmp_path):
    (tmp_path / "a.tif").write_bytes(b"II*\0".ljust(128, b"\0") + b"DICM" + bytes(200))
    with pytest.raises(InputError, match="DICOM"):
        data.read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "arguments",
    [{"bands": "123"}, {"bands": []}, {"bands": 2}, {"value_range": 255}, {"value_range": "01"}, {"page": "0"}],
)
def test_arguments_of_a_wrong_type_are_refused(save, noise, arguments):
    with pytest.raises(InputError, match="Expected"):
        data.read_image(save("a.png", noise()), **arguments)


def test_an_array_of_microns_per_pixel_is_in_microns(noise):
    dataset = data.from_arrays("x", {"image": noise((2, 8, 8)), "label": [0, 1], "mpp": [0.5, 2]})
    assert dataset.table["pixel_size"].tolist() == [5e-7, 2e-6]
