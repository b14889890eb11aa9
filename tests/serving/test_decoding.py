import io
import struct
import zlib
from functools import cache, partial

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from skimage import data

import keras_condnets as kc
from keras_condnets.layers.sensor import Sensor
from keras_condnets.serving.decoding import decode
from keras_condnets.serving.protocol import Manifest
from tests.cpp_loader import run_in_cpp_loader

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

PHOTO = Image.fromarray(data.astronaut()).resize((37, 22))


def encoded(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def turned(orientation, endian):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({ExifTags.Base.Make: "Camera", ExifTags.Base.Orientation: orientation})
    return encoded(PHOTO, "JPEG", exif=exif)


def deep(top, channels, factor=1):
    samples = np.random.default_rng(0).integers(0, top, (9, 7, channels)).astype(np.uint16)
    return tf.io.encode_png(samples * factor).numpy()


def top_down():
    file = encoded(PHOTO, "BMP")
    return file[:22] + struct.pack("<i", -PHOTO.height) + file[26:]


def masked(*masks):
    """A BMP of 32 bits whose header says which of them are red, green, blue and alpha."""
    pixels = np.random.default_rng(0).bytes(5 * 3 * 4)
    info = struct.pack("<IiiHHI20x4I52x", 108, 5, 3, 1, 32, 3, *masks)
    return b"BM" + struct.pack("<I4xI", 122 + len(pixels), 122) + info + pixels


MODES = {"PNG": "RGB RGBA L LA P 1", "JPEG": "RGB L CMYK", "BMP": "RGB RGBA L P"}
FILES = {
    **{f"{kind} {m}": encoded(PHOTO.convert(m), kind) for kind, modes in MODES.items() for m in modes.split()},
    **{f"turned {n} {endian}": turned(n, endian) for n in range(1, 10) for endian in "<>"},
    **{f"16 bits to {top} x {channels}": deep(top, channels) for top in (200, 4000, 65000) for channels in (1, 3)},
    **{f"dark, times {factor}": deep(40, 3, factor) for factor in (16, 256, 257)},
    "progressive": encoded(PHOTO, "JPEG", progressive=True),
    "transparent palette": encoded(PHOTO.convert("P"), "PNG", transparency=3),
    "top-down BMP": top_down(),
    "BMP stored as BGRX": masked(0xFF0000, 0xFF00, 0xFF, 0),
    "BMP stored as ABGR": masked(0xFF000000, 0xFF0000, 0xFF00, 0xFF),
    "BMP stored as RGBA": masked(0xFF, 0xFF00, 0xFF0000, 0xFF000000),
}


@cache
def decoder(channels=3, **reading):
    description = kc.layers.Description("classification", ("a", "b"), **reading)
    run = partial(decode, manifest=Manifest(description, channels, 37 * 22, 0, ""))
    return tf.function(run, input_signature=[tf.TensorSpec((), "string")], autograph=False)


def assert_read_alike(name, folder, **reading):
    (path := folder / "image").write_bytes(FILES[name])
    np.testing.assert_allclose(decoder(**reading)(FILES[name]), kc.data.read_image(path, **reading), atol=1e-3)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", FILES)
def test_the_graph_reads_the_pixels_that_read_image_does(name, channels, tmp_path):
    assert_read_alike(name, tmp_path, channels=channels)


@pytest.mark.parametrize("name", ["JPEG RGB", "16 bits to 4000 x 3"])
@pytest.mark.parametrize(
    "reading",
    [{"channels": 2, "bands": (3, 1)}, {"channels": 3, "bands": (2,)}, {"channels": 1, "value_range": (20, 200)}],
)
def test_it_takes_the_same_bands_and_range(name, reading, tmp_path):
    assert_read_alike(name, tmp_path, **reading)


def test_8_bits_are_refused_by_a_model_trained_on_a_wider_range():
    with pytest.raises(tf.errors.InvalidArgumentError, match="trained with white at 10000"):
        decoder(value_range=(0, 10000))(FILES["PNG RGB"])


@pytest.mark.parametrize("block", [b"", b"MM", b"II*\0\xff\xff\xff\xff", b"II*\0\x08\0\0\0\xff\xff"])
def test_a_damaged_exif_block_is_ignored(block):
    run = decoder(channels=3)
    damaged = encoded(PHOTO, "JPEG", exif=b"Exif\0\0" + block)
    np.testing.assert_array_equal(run(damaged), run(FILES["JPEG RGB"]))


def claiming(kind, side):
    """A file whose header gives this size. Its data is far too short, so decoding it would raise another error."""
    file = bytearray(encoded(PHOTO, kind))
    if kind == "PNG":
        file[16:24] = struct.pack(">II", side, side)
        file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    elif kind == "JPEG":
        struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, side, side)
    else:
        file[18:26] = struct.pack("<ii", side, -side)
    return bytes(file)


def test_a_server_refuses_what_is_too_large_or_unreadable_before_decoding_it(exported):
    cases = {claiming(kind, 9000): "has 9000 x 9000 pixels. This model takes 1 to 67,108,864" for kind in MODES}
    ten_bits = masked(0x3FF00000, 0xFFC00, 0x3FF, 0)
    cases |= dict.fromkeys([b"", encoded(PHOTO, "TIFF"), encoded(PHOTO, "GIF"), ten_bits], "Expected a PNG, a JPEG")
    cases |= {FILES["JPEG RGB"][:-150]: "Invalid JPEG", FILES["PNG RGB"][:-150]: "Invalid PNG"}
    requests = [(exported("classifier")[1], "serve_bytes", [FILES["PNG RGB"], file]) for file in cases]
    unscaled = (exported("conditionalized")[1], "serve_bytes", [claiming("PNG", 3000)])
    errors = run_in_cpp_loader(*requests, unscaled, return_errors=True)
    for error, message in zip(errors, [*cases.values(), "takes 1 to 8,388,608"], strict=True):
        assert message in str(error)


@settings(max_examples=60)
@given(
    top=st.sampled_from([40, 200, 900, 4000, 4400, 30000]),
    factor=st.sampled_from([1, 16, 257]),
    patch=st.sampled_from([0, 1, 3, 8, 20]),
    value=st.sampled_from([1234, 9999, 40001, 65535]),
    sensors=st.sampled_from([(), (Sensor(0, 16383, False, 16383), Sensor(0, 4095, False, 1023))]),
)
def test_16_bits_get_the_range_that_predict_gives_them(tmp_path_factory, top, factor, patch, value, sensors):
    samples = np.random.default_rng(top).integers(0, top, (22, 37, 3)) * (factor if top < 256 else 1)
    samples[1 : 1 + patch, 2 : 2 + patch if patch > 1 else None] = value
    file = tf.io.encode_png(samples.astype(np.uint16)).numpy()
    (path := tmp_path_factory.getbasetemp() / "deep.png").write_bytes(file)
    with kc.data.open_image(path, kc.data.ReadOptions(sensors=sensors)) as image:
        np.testing.assert_allclose(decoder(sensors=sensors)(file), image.read(), atol=1e-3)
