import numpy as np
import pytest
import tifffile

import keras_condnets as kc
from keras_condnets.data.images.regions import whole

SIDES = (256, 128, 64)
TILED = {"tile": (32, 32), "compression": "zlib"}


def level(number, channel=0, colour=False):
    """Its one value tells which level and channel was read."""
    return np.full((SIDES[number],) * 2 + (3,) * colour, 100 + 10 * number + channel, np.uint8)


def write_ome(path, colour):
    with tifffile.TiffWriter(path, ome=True, bigtiff=True) as file:
        for i in range(3):
            planes = level(i, colour=True) if colour else np.stack([level(i, c) for c in range(4)])
            first = {"subifds": 2, "metadata": {"axes": "YXS" if colour else "CYX", "PhysicalSizeX": 0.5}}
            kind = "rgb" if colour else "minisblack"
            file.write(planes, photometric=kind, **TILED, **({"subfiletype": 1} if i else first))


def write_qptiff(path, colour):
    """In Akoya's order: each channel, a thumbnail, each channel at each level, the overview and the label."""
    tags = {"software": "PerkinElmer-QPI", "metadata": None, "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as file:
        for i in range(3):
            for channel in range(1 if colour else 4):
                per_cm = 20_000 / 2**i
                file.write(level(i, channel, colour), subfiletype=i > 0, resolution=(per_cm, per_cm), **TILED, **tags)
            for shape in {0: [(20, 20, 3)], 2: [(400, 300, 3), (50, 50, 3)]}.get(i, []):
                file.write(np.zeros(shape, np.uint8), **tags)


@pytest.mark.parametrize("colour", [True, False])
@pytest.mark.parametrize(("name", "write"), [("a.ome.tif", write_ome), ("a.qptiff", write_qptiff)])
def test_the_smallest_level_with_enough_detail_is_read(tmp_path, name, write, colour):
    write(tmp_path / name, colour)
    with kc.data.open_image(tmp_path / name) as image:
        assert (image.size, image.pixel_size, image.stored.is_slide) == ((256, 256), 5e-7, colour)
        for side, number in [(256, 0), (140, 0), (128, 1), (70, 1), (20, 2)]:
            expected = [100 + 10 * number + channel for channel in ([0] * 3 if colour else range(4))]
            assert image.at((side, side))(whole((side, side)))[5, 5].tolist() == pytest.approx(expected)
