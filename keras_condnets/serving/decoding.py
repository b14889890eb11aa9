"""Inside the graph: refusing a bad request, and decoding an image file to the pixels that `data.read_image` gives.

`tf.io.decode_image` gives others: it takes a coarser JPEG transform, keeps 8 of 16 bits, ignores a BMP's palette and
masks and a photograph's orientation, and allocates whatever size a header claims.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_condnets.data.images import intensity
from keras_condnets.data.images.source import SURVEYED_PIXELS
from keras_condnets.data.images.stored import MIRRORED, TRANSPOSED
from keras_condnets.layers.sensor import SENSOR_BITS, Sensor
from keras_condnets.serving.protocol import Manifest
from keras_condnets.types import Tensor

MAX_SIDE = 2**16 - 1
"""Padding and resizing cost far more than its pixels for an image that is one long line."""
EXIF_BYTES = 2**17
"""Bytes from the start of a JPEG within which its EXIF block ends. The block itself has at most 2**16."""
ORIENTATION_TAG = 0x0112
BMP_BITFIELDS = 3
_OTHER_FORMAT = (
    "Expected a PNG, a JPEG or an uncompressed BMP of 8, 24 or 32 bits. "
    "keras-condnets predict reads TIFF and other formats, and sends their pixels."
)


def only_if(condition: Tensor, value: Tensor, message: str, *numbers: Tensor) -> Tensor:
    """`value` if `condition` holds. Otherwise the server replies with `message`, whose `{}`s are the `numbers`.

    Whatever uses the result waits for the check, which a bare assertion does not ensure.
    """
    with tf.control_dependencies([tf.Assert(condition, [tf.strings.format(message, numbers)])]):
        return tf.identity(value)


def within_limit(value: Tensor, height: Tensor, width: Tensor, max_pixels: int) -> Tensor:
    """`value`, if an image of this size has at least one pixel and at most `max_pixels`."""
    sides = tf.stack([tf.cast(side, "float64") for side in (height, width)])
    message = (
        f"The image has {{}} x {{}} pixels. This model takes 1 to {max_pixels:,}, and {MAX_SIDE:,} along a side. "
        "Send it in tiles, as keras-condnets predict does, or export with a higher max_pixels."
    )
    fits = tf.reduce_all((sides > 0) & (sides <= MAX_SIDE)) & (tf.reduce_prod(sides) <= max_pixels)
    return only_if(fits, value, message, width, height)


def reads_files(manifest: Manifest) -> bool:
    """Whether a picture's red, green and blue hold all that the model takes."""
    bands = manifest.description.bands
    return max(bands) <= 3 if bands else manifest.channels in (1, 3)


def decode(file: Tensor, manifest: Manifest) -> Tensor:
    """Float32 `(height, width, channels)` pixels in 0..255, read with the bands and range that the model learnt on."""
    bands, value_range = manifest.description.bands, manifest.description.value_range
    samples, is_deep = _samples(file, manifest.max_pixels)
    if bands:
        samples = tf.gather(samples, [band - 1 for band in bands], axis=-1)
    if value_range:
        black, white = value_range
        message = f"The image has 8 bits, and the model was trained with white at {white:g}."
        samples = only_if(is_deep | (white <= 255), samples, message)
    else:
        black, white = tf.cond(
            is_deep, lambda: _deep_range(samples, manifest.description.sensors), lambda: (0.0, 255.0)
        )
    pixels = tf.clip_by_value((samples - black) * (255 / (white - black)), 0, 255)
    if pixels.shape[-1] == manifest.channels:
        return pixels
    if manifest.channels == 3:
        return tf.repeat(pixels, 3, axis=-1)
    luma = sum(pixels[..., band : band + 1] * weight for band, weight in enumerate(intensity.LUMA))
    return tf.cond(is_deep | bool(value_range), lambda: tf.minimum(luma, 255), lambda: tf.round(luma))


def _samples(file: Tensor, max_pixels: int) -> tuple[Tensor, Tensor]:
    """Upright RGB values as stored, and whether they have 16 bits. The header's size is checked before decoding."""
    header = _bytes_of(file, 66)

    def has(magic: bytes, at: int = 0) -> Tensor:
        return tf.reduce_all(header[at : at + len(magic)] == list(magic))

    is_png, is_jpeg = has(b"\x89PNG") & has(b"IHDR", 12), has(b"\xff\xd8\xff")
    is_deep = is_png & (header[24] == 16)
    bmp_header, bmp_bits, bmp_compression = (_number(header, at, size) for at, size in ((14, 4), (28, 2), (30, 4)))
    masks = tf.reshape(header[54:66], (3, 4))  # Which bits of a pixel's four bytes are red, green and blue.
    are_bytes = tf.reduce_all((tf.reduce_max(masks, axis=1) == 255) & (tf.reduce_sum(masks, axis=1) == 255))
    has_masks = (bmp_compression == BMP_BITFIELDS) & (bmp_bits == 32) & are_bytes
    is_plain = (bmp_compression == 0) & tf.reduce_any(bmp_bits == [8, 24, 32])
    is_bmp = has(b"BM") & (bmp_header >= 40) & (is_plain | has_masks)
    file = only_if(is_png | is_jpeg | is_bmp, file, _OTHER_FORMAT)

    def checked(height: Tensor, width: Tensor) -> Tensor:
        return within_limit(file, height, width, max_pixels)

    def png() -> Tensor:
        content = checked(_number(header, 20, 4, big_endian=True), _number(header, 16, 4, big_endian=True))
        return tf.cond(
            is_deep,
            lambda: _as_float(tf.io.decode_png(content, 3, "uint16")),
            lambda: _as_float(tf.io.decode_png(content, 3)),
        )

    def jpeg() -> Tensor:
        content = checked(*tf.unstack(tf.io.extract_jpeg_shape(file)[:2]))
        return _as_float(_upright(tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE"), _orientation(file)))

    def bmp() -> Tensor:
        height = tf.cast(_number(header, 22, 4), "int32")  # Negative if the rows run from the top.
        content = checked(tf.abs(height), _number(header, 18, 4))

        def through_palette() -> Tensor:
            colours = tf.reshape(_bytes_of(tf.strings.substr(content, 14 + bmp_header, _long(1024)), 1024), (256, 4))
            return tf.gather(
                tf.cast(tf.reverse(colours[:, :3], [1]), "uint8"), tf.cast(tf.io.decode_bmp(content)[..., 0], "int32")
            )

        def direct() -> Tensor:
            # The decoder ignores the masks, and always swaps a pixel's first and third byte.
            order = tf.where(has_masks, tf.gather([2, 1, 0, 3], tf.argmax(masks, axis=1)), [0, 1, 2])
            return tf.gather(tf.io.decode_bmp(content), order, axis=-1)

        return _as_float(tf.cond(bmp_bits == 8, through_palette, direct))

    rgb = tf.cond(is_png, png, lambda: tf.cond(is_jpeg, jpeg, bmp))
    return tf.ensure_shape(rgb, (None, None, 3)), is_deep


def _as_float(samples: Tensor) -> Tensor:
    return tf.cast(samples, "float32")


def _deep_range(samples: Tensor, sensors: Sequence[Sensor]) -> tuple[Tensor, Tensor]:
    """`ImageSource.value_range` for 16 bits: that of the first sensor which the image fits, or else its own."""
    low, high, widening = _extent(samples)
    tops = tf.constant([2.0**bits - 1 for bits in SENSOR_BITS])
    own = tf.reduce_min(tf.where(tops >= tf.maximum(high, 255 * widening), tops, tops[-1]))
    black, white = tf.constant(0.0), own
    for sensor in [sensor for sensor in sensors if not sensor.floating][:1]:  # For an empty field.
        black, white = (
            tf.where(own == 255, float(sensor.black), black),
            tf.where(own == 255, float(sensor.white), white),
        )
    for sensor in reversed(sensors):
        width = sensor.white - sensor.black
        slack = intensity.TOLERANCE * width
        is_bright = own >= min(sensor.darkest, intensity.DARKEST * width)
        fits = (low >= sensor.black - slack) & (high <= sensor.white + slack) & is_bright
        black, white = tf.where(fits, float(sensor.black), black), tf.where(fits, float(sensor.white), white)
    return black, white


def _extent(samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `low`, `high` and `widening` of `intensity.Extent`, from a histogram of the strips that it looks at."""
    solid, (height, width, channels) = intensity.SOLID, tf.unstack(tf.shape(samples))
    step = solid * ((height * width + SURVEYED_PIXELS - 1) // SURVEYED_PIXELS)
    samples = tf.boolean_mask(samples, tf.range(height) % step < solid)
    pixels, levels = tf.shape(samples)[0] * width, tf.range(2**16)
    strays = channels * tf.maximum(
        pixels // intensity.STRAY_ONE_IN, tf.minimum(pixels // intensity.LEAST_PIXELS, intensity.FEWEST_STRAYS)
    )
    counts = tf.math.bincount(tf.cast(samples, "int32"), minlength=2**16, maxlength=2**16)

    def trimmed(counts: Tensor, strays: Tensor) -> tuple[Tensor, Tensor]:
        total = tf.reduce_sum(counts)
        strays = tf.minimum(strays, (total - 1) // 2)
        low, high = tf.unstack(tf.searchsorted(tf.cumsum(counts), [strays, total - 1 - strays], side="right"))
        return low, high

    is_customary = tf.reduce_any(levels[:, None] == list(intensity.FILL_VALUES), axis=1)
    for _ in range(intensity.MOST_FILLS):
        least, most = trimmed(counts, 0)
        rest = tf.where((levels == least) | (levels == most) | is_customary, 0, counts)
        is_apart = (strays > 0) & (tf.reduce_sum(rest) > 0) & (most > 2 * trimmed(rest, strays)[1])
        fill = tf.where(is_apart & is_customary[most], most, -1)
        counts, samples = tf.where(levels == fill, 0, counts), tf.where(samples == _as_float(fill), 0.0, samples)
    line = (
        channels * tf.minimum(tf.reduce_max(tf.shape(samples)[:2]), pixels // intensity.LEAST_LINES) * tf.sign(strays)
    )
    (low, high), (_, under_line) = trimmed(counts, strays), trimmed(counts, strays + line)
    # Incomplete blocks at the edges are padded with zeros, so that they cannot raise `high`.
    padded = tf.pad(samples, [(0, -tf.shape(samples)[0] % solid), (0, -width % solid), (0, 0)])
    block = tf.cast(-tf.reduce_min(tf.nn.max_pool2d(-padded[None], solid, solid, "VALID")), "int32")
    beneath = tf.maximum(under_line, block)
    high = tf.where((high > intensity.LINE_GAP * beneath) & (beneath > 0), beneath, tf.maximum(high, block))
    counts = tf.where(levels <= high, counts, 0)
    allowed, factors = tf.minimum(strays, tf.reduce_sum(counts[1:]) // 2), tf.constant(intensity.WIDENINGS)
    others = tf.reduce_sum(tf.where(levels % factors[:, None] == 0, 0, counts), axis=1)
    widening = tf.reduce_max(tf.where((high > 255) & (high % factors == 0) & (others <= allowed), factors, 1))
    return _as_float(low), _as_float(high), _as_float(widening)


def _orientation(jpeg: Tensor) -> Tensor:
    """The EXIF orientation, or 0. The block is a small TIFF, whose first directory has entries of 12 bytes."""
    marker = b"Exif\0\0"
    parts = tf.raw_ops.StringSplitV2(input=[tf.strings.substr(jpeg, 0, EXIF_BYTES) + marker], sep=marker, maxsplit=1)
    block = _bytes_of(parts.values[1], tf.strings.length(parts.values[1]) + 16)
    big_endian = block[0] == ord("M")
    directory = _number(block, 4, 4, big_endian)
    entries = directory + 2 + 12 * tf.range(_number(block, directory, 2, big_endian))
    tags, values = (_number(block, entries + offset, 2, big_endian) for offset in (0, 8))
    return tf.reduce_sum(tf.where(tags == ORIENTATION_TAG, values, 0))


def _upright(image: Tensor, orientation: Tensor) -> Tensor:
    def among(values: tuple[int, ...]) -> Tensor:
        return tf.reduce_any(orientation == list(values))

    mirrored = tf.reverse(image, tf.where(list(map(among, MIRRORED)))[:, 0])
    return tf.cond(among(TRANSPOSED), lambda: tf.transpose(mirrored, (1, 0, 2)), lambda: mirrored)


def _bytes_of(text: Tensor, count: Tensor) -> Tensor:
    """The first `count` bytes as numbers, with zeros past the end."""
    found = tf.cast(tf.io.decode_raw(tf.strings.substr(text, 0, count), "uint8"), "int64")
    return tf.pad(found, [(0, count - tf.size(found))])


def _number(content: Tensor, at: Tensor, size: int, big_endian: Any = False) -> Tensor:
    """The unsigned integer of `size` bytes at each position `at`. Past the end, the last byte stands in."""
    positions = tf.minimum(_long(at)[..., None] + list(range(size)), tf.size(content, "int64") - 1)
    weights = _long([256**i for i in range(size)])
    return tf.reduce_sum(
        tf.gather(content, positions) * tf.where(big_endian, tf.reverse(weights, [0]), weights), axis=-1
    )


def _long(value: Any) -> Tensor:
    return tf.convert_to_tensor(value, "int64")
