import io
import struct
import zlib
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image
from skimage import data

import keras_condnets as kc
from keras_condnets.serving.decoding import decode
from tests.cpp_loader import run_in_cpp_loader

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


def deep(top, channels):
    samples = np.random.default_rng(0).integers(0, top, (9, 7, channels)).astype(np.uint16)
    return tf.io.encode_png(samples).numpy()


def top_down():
    file = encoded(PHOTO, "BMP")
    return file[:22] + struct.pack("<i", -PHOTO.height) + file[26:]


MODES = {"PNG": "RGB RGBA L LA P 1", "JPEG": "RGB L CMYK", "BMP": "RGB RGBA L P"}
FILES = {
    **{f"{kind} {m}": encoded(PHOTO.convert(m), kind) for kind, modes in MODES.items() for m in modes.split()},
    **{f"turned {n} {endian}": turned(n, endian) for n in range(1, 10) for endian in "<>"},
    **{f"16 bits to {top} x {channels}": deep(top, channels) for top in (200, 4000, 65000) for channels in (1, 3)},
    "progressive": encoded(PHOTO, "JPEG", progressive=True),
    "transparent palette": encoded(PHOTO.convert("P"), "PNG", transparency=3),
    "top-down BMP": top_down(),
}


@pytest.fixture(scope="module", params=[1, 3])
def decoder(request):
    run = partial(decode, channels=request.param, max_pixels=37 * 22)
    return request.param, tf.function(run, input_signature=[tf.TensorSpec((), "string")], autograph=False)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("name", FILES)
def test_the_graph_reads_the_pixels_that_read_image_does(decoder, name, tmp_path):
    channels, run = decoder
    (path := tmp_path / "image").write_bytes(FILES[name])
    np.testing.assert_allclose(run(FILES[name]), kc.data.read_image(path, channels=channels), atol=1e-3)


@pytest.mark.parametrize("block", [b"", b"MM", b"II*\0\xff\xff\xff\xff", b"II*\0\x08\0\0\0\xff\xff"])
def test_a_damaged_exif_block_is_ignored(decoder, block):
    _, run = decoder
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
    cases |= dict.fromkeys([b"", encoded(PHOTO, "TIFF"), encoded(PHOTO, "GIF")], "Expected a PNG, a JPEG")
    cases |= {FILES["JPEG RGB"][:-150]: "Invalid JPEG", FILES["PNG RGB"][:-150]: "Invalid PNG"}
    requests = [(exported("classifier")[1], "serve_bytes", [FILES["PNG RGB"], file]) for file in cases]
    unscaled = (exported("conditionalized")[1], "serve_bytes", [claiming("PNG", 3000)])
    errors = run_in_cpp_loader(*requests, unscaled, return_errors=True)
    for error, message in zip(errors, [*cases.values(), "takes 1 to 8,388,608"], strict=True):
        assert message in str(error)
