import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from keras_condnets import data
from keras_condnets.errors import InputError
from tests.files import pair

pytestmark = pytest.mark.filterwarnings("ignore:Dataset has no geotransform")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.png", {}),
        ("é b.PNG", {}),
        ("a.tif", {}),
        ("a.TIFF", {"compression": "tiff_lzw"}),
        ("a.bmp", {}),
        ("a.ppm", {}),
        ("a.webp", {"lossless": True}),
        ("a.gif", {}),
        ("really-a-png.tif", {"format": "PNG"}),
    ],
)
def test_every_lossless_format_gives_the_same_pixels(save, noise, name, settings):
    picture = noise()
    pixels = data.read_image(save(name, picture, **settings))
    assert pixels.dtype == np.uint8
    assert_array_equal(pixels, picture)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(mode, suffix) for mode in ("1", "L", "LA", "P", "RGBA") for suffix in ("png", "tif")]
    + [("CMYK", "tif"), ("CMYK", "jpg"), ("RGB", "jpg"), ("L", "gif"), ("1", "bmp"), ("1", "ppm"), ("L", "ppm")],
)
def test_every_mode_looks_as_it_does_in_a_viewer(save, noise, mode, suffix):
    path = save(f"a.{suffix}", Image.fromarray(noise()).convert(mode))
    with Image.open(path) as shown:
        assert_array_equal(data.read_image(path, channels=3), shown.convert("RGB"))
    assert data.read_image(path).shape[-1] == (1 if mode in ("1", "L", "LA") else 3)


def test_a_tiff_in_which_zero_is_white_is_inverted(tmp_path, noise):
    grey = noise((12, 16))
    tifffile.imwrite(tmp_path / "a.tif", 255 - grey, photometric="miniswhite")
    assert_array_equal(data.read_image(tmp_path / "a.tif")[..., 0], grey)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_rotation_is_applied(save, noise, suffix):
    picture, exif = noise(), Image.Exif()
    exif[274] = 6
    assert_array_equal(data.read_image(save(f"a.{suffix}", np.rot90(picture), exif=exif, lossless=True)), picture)


@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("name", "driver"), [("a.tif", "GTiff"), ("a.png", "PNG")])
def test_deep_files_keep_every_level(save_raster, white, channels, name, driver):
    samples = np.random.default_rng(0).integers(0, white + 1, (12, 16, channels), dtype=np.uint16)
    pixels = data.read_image(save_raster(name, samples, driver=driver))
    assert pixels.dtype == np.float32
    assert_allclose(pixels, samples / white * 255, atol=1e-4)


@pytest.mark.parametrize("factor", [16, 256, 257])
@pytest.mark.parametrize(("name", "driver"), [("a.tif", "GTiff"), ("a.png", "PNG")])
def test_a_dark_picture_that_was_widened_stays_dark(save_raster, noise, factor, name, driver):
    dark = noise() // 6
    assert_allclose(data.read_image(save_raster(name, dark.astype("u2") * factor, driver=driver)), dark, atol=0.2)


def test_round_8_bit_values_in_a_wider_type_stay_as_they_are():
    assert_array_equal(data.as_pixels([[0, 128, 240]]).ravel(), [0, 128, 240])


def test_a_raster_is_widened_only_if_every_sample_is(save_raster):
    samples = np.array([[0, 5, 257 * 3]], "u2")[..., None]
    assert_allclose(data.read_image(save_raster("a.tif", samples)), samples / 1023 * 255, atol=1e-4)


@pytest.mark.parametrize(("bits", "dtype"), [(4, "u1"), (12, "u2")])
def test_a_depth_that_the_tiff_declares_sets_white(save_raster, noise, bits, dtype):
    samples = (noise() // 20).astype(dtype)
    assert_allclose(data.read_image(save_raster("a.tif", samples, nbits=bits)), samples / (2**bits - 1) * 255, 1e-5)


def test_floats_that_overshoot_255_are_not_taken_for_10_bits():
    assert_allclose(data.as_pixels([[100, 256.5]]).ravel(), [100, 255], atol=1)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_tiff_keeps_its_deep_colour(tmp_path, save, noise, orientation):
    picture, exif = noise(), Image.Exif()
    exif[274] = orientation
    tifffile.imwrite(tmp_path / "a.tif", picture.astype("u2") * 16, extratags=[(274, "H", 1, orientation)])
    assert_allclose(data.read_image(tmp_path / "a.tif"), data.read_image(save("a.png", picture, exif=exif)), atol=1)


def test_a_mask_drawn_in_the_transparency_of_one_colour_is_not_all_foreground(save, noise):
    drawn = (noise((12, 16)) > 128) * np.uint8(255)
    image = save("image.png", noise())
    assert_array_equal(
        pair(image, save("a.png", np.dstack([np.full((12, 16, 3), 255, "u1"), drawn]))).target(0), drawn > 0
    )
    with pytest.raises(InputError, match="black on transparency"):
        pair(image, save("b.png", np.dstack([np.zeros((12, 16, 3), "u1"), drawn])))


def test_16_bit_colour_ppm_keeps_its_low_bits(tmp_path):
    samples = np.random.default_rng(0).integers(0, 65536, (4, 5, 3))
    (tmp_path / "a.ppm").write_bytes(b"P6\n5 4\n65535\n" + samples.astype(">u2").tobytes())
    assert_allclose(data.read_image(tmp_path / "a.ppm"), samples / 257, atol=1e-4)


@pytest.mark.parametrize("white", [1.0, 255.0])
def test_float_files_match_their_8_bit_original(save_raster, noise, white):
    picture = noise()
    assert_allclose(data.read_image(save_raster("a.tif", np.float32(picture / 255 * white))), picture, atol=1e-3)


@pytest.mark.parametrize(("level", "spread", "dtype"), [(100, 3, "u2"), (3000, 9, "u2"), (0, 1e-3, "f4"), (0, 2, "i2")])
def test_an_empty_image_is_not_stretched_into_noise(level, spread, dtype):
    empty = np.random.default_rng(0).normal(level, spread, (20, 20)).astype(dtype)
    assert data.as_pixels(empty).std() < 4


@given(
    st.sampled_from(["u2", "i2", "i4", "f4"]).flatmap(
        lambda dtype: arrays(dtype, (4, 4), elements=st.integers(0, 30000))
    ),
    st.booleans(),
)
def test_scaling_clips_nothing_and_keeps_the_order(samples, signed):
    if signed and samples.dtype.kind != "u":
        samples = samples - 1024
    pixels = data.as_pixels(samples)
    assert 0 <= pixels.min() <= pixels.max() <= 255
    assert_array_equal(
        np.unique(pixels.ravel(), return_inverse=True)[1], np.unique(samples.ravel(), return_inverse=True)[1]
    )


def test_a_given_range_is_used_and_clips():
    assert_array_equal(data.as_pixels([[-500, 0, 100, 900]], value_range=(0, 500)).ravel(), [0, 0, 51, 255])


def test_rgb_becomes_the_usual_grey(noise):
    picture = noise()
    assert_allclose(
        data.as_pixels(picture, channels=1)[..., 0].astype(int), Image.fromarray(picture).convert("L"), atol=1
    )


def test_bands_are_chosen_from_one(save_raster, noise):
    samples = noise((8, 8, 13))
    path = save_raster("a.tif", samples)
    assert_array_equal(data.read_image(path), samples)
    assert_array_equal(data.read_image(path, bands=[4, 3, 2]), samples[..., [3, 2, 1]])
    with pytest.raises(InputError, match=r"a\.tif: Expected 3 channel.*13.*bands"):
        data.read_image(path, channels=3)
    with pytest.raises(InputError, match="from 1 to 13"):
        data.read_image(path, bands=[0, 1, 2])


def test_near_infrared_tagged_as_alpha_is_kept(save_raster, noise):
    samples = noise((16, 16, 4))
    samples[:12] = 0  # A tile at the edge of the survey.
    assert data.read_image(save_raster("infrared.tif", samples, photometric="RGB", alpha="YES")).shape[-1] == 4
    samples[12:, :, 3] = 255
    with data.open_raster(save_raster("alpha.tif", samples, photometric="RGB", alpha="YES")) as raster:
        source = data.RasterPixels(raster)
        assert_array_equal(source.read(), samples[..., :3])
        assert_array_equal(source.valid(), samples[..., 3] > 0)


@pytest.mark.parametrize(("dtype", "nodata"), [("uint16", 65535), ("float32", -9999), ("float32", np.nan)])
def test_windows_are_slices_of_the_whole_and_nodata_does_not_set_the_scale(save_raster, dtype, nodata):
    samples = np.random.default_rng(0).integers(0, 200, (40, 50, 3)).astype(dtype)
    samples[-8:, -8:], samples[5:8, 5:8] = 4000, nodata
    path = save_raster("a.tif", samples, nodata=nodata)
    assert_allclose(data.read_image(path)[10:], samples[10:] / 4095 * 255, atol=1e-4)
    with data.open_raster(path) as raster:
        source, window = data.RasterPixels(raster, channels=1), ((3, 20), (4, 17))
        assert_array_equal(source.read(window), data.read_image(path, channels=1)[3:20, 4:17])
        assert (~source.valid(window)).sum() == 9


@pytest.mark.parametrize(("kind", "axes"), [("imagej", "TZCYX"), ("ome", "TZCYX"), ("ome", "CTZYX"), ("ome", "TCZYX")])
def test_channels_that_are_stored_as_pages_are_the_bands_of_one_image(tmp_path, kind, axes):
    shape = [{"T": 2, "Z": 5, "C": 3, "Y": 6, "X": 7}[axis] for axis in axes]
    stored = np.random.default_rng(0).integers(256, size=shape, dtype="uint8")
    path = tmp_path / "<a & b>.tif"
    tifffile.imwrite(path, stored, **{kind: True}, photometric="minisblack", metadata={"axes": axes})
    expected = np.moveaxis(stored, axes.index("C"), -1).reshape(10, 6, 7, 3)
    assert_array_equal([data.read_image(path, page=page) for page in range(10)], expected)
    with pytest.raises(InputError, match="stack of 10 pages"):
        data.read_image(path)


def test_a_fluorescence_image_from_imagej_is_an_image_and_no_mask(tmp_path):
    stored = np.random.default_rng(0).integers(4096, size=(2, 6, 7), dtype="uint16")
    tifffile.imwrite(path := tmp_path / "a.tif", stored, imagej=True, metadata={"axes": "CYX"})
    np.testing.assert_allclose(data.read_image(path, bands=[2])[..., 0], stored[1] / 4095 * 255, rtol=1e-6)
    with pytest.raises(InputError, match=r"2\. Choose which to use with `bands`"):
        data.read_image(path, channels=3)
    with pytest.raises(InputError, match="mask on one page"):
        pair(path, path)


def test_a_stack_is_read_by_page_and_never_as_its_first_page(save, noise):
    pages = [noise() for _ in range(3)]
    path = save("a.tif", pages[0], save_all=True, append_images=[Image.fromarray(page) for page in pages[1:]])
    assert_array_equal(data.read_image(path, page=2), pages[2])
    with pytest.raises(InputError, match="stack of 3 pages"):
        data.read_image(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "gif", "webp", "bmp", "ppm"])
@pytest.mark.parametrize("kept", [0, 3, 6, 20, 400])
def test_a_file_cut_short_is_named(save, noise, suffix, kept):
    path = save(f"cut.{suffix}", noise((40, 40, 3)))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"cut.{suffix}: "):
        data.read_image(path)


def test_too_many_pixels_are_refused_from_the_header(save, noise):
    path = save("a.png", noise())
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 50_000, 50_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(InputError, match="175,000,000 pixels"):
        data.read_image(path)


def test_finding_images_skips_hidden_files_and_survives_a_loop(tmp_path, save):
    for name in ["b/2.JPG", "a.png", "._a.png", ".DS_Store", "Thumbs.db", "__MACOSX/c.png", ".cache/d.png", "e.txt"]:
        save(name, "")
    (tmp_path / "b/up").symlink_to(tmp_path)
    assert data.find_images(tmp_path) == [tmp_path / "a.png", tmp_path / "b/2.JPG"]


@pytest.mark.parametrize(
    ("text", "metres"),
    [("0.3", 0.3), ("30cm", 0.3), ("0,3 M", 0.3), ("0.5um", 5e-7), ("0.5 µm/px", 5e-7), ("40x", 2.5e-7), (2, 2.0)],
)
def test_pixel_sizes_are_metres(text, metres):
    assert data.parse_pixel_size(text) == metres


@pytest.mark.parametrize("text", ["", "0", "-1", "0x", "nan", "3 parsecs", "1.2.3", "1e999"])
def test_an_impossible_pixel_size_is_refused(text):
    with pytest.raises(InputError, match="30cm"):
        data.parse_pixel_size(text)


@pytest.mark.parametrize(
    ("crs", "corner", "step", "metres"),
    [
        ("EPSG:32633", (500_000, 5_000_000), 0.3, 0.3 / 0.9996),
        ("EPSG:3857", (0, 8_399_738), 1, 0.5),  # Mercator doubles lengths at 60 degrees north.
        ("EPSG:2263", (984_250, 200_000), 1, 0.3048),
        ("EPSG:4326", (10, 60), 1e-5, np.sqrt(1.11412 * 0.55800)),  # Tabulated lengths of a degree there.
    ],
)
def test_ground_pixel_size_is_in_true_metres(save_raster, noise, crs, corner, step, metres):
    with data.open_raster(save_raster("a.tif", noise(), corner, step, crs)) as raster:
        assert data.ground_pixel_size(raster) == pytest.approx(metres, rel=3e-3)
