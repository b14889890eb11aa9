"""Fixtures that write made-up image files and datasets."""

import gzip

import numpy as np
import pytest
import rasterio
from PIL import Image

from keras_condnets import data


def pair(image, mask, **options):
    """The dataset of one image and its mask."""
    (manifest := image.with_name("pair.csv")).write_text(f"image,mask\n{image},{mask}\n")
    return data.load(manifest, data.DataOptions(**options))


@pytest.fixture
def noise():
    """Makes a different random 8-bit picture on each call."""
    random = np.random.default_rng(0)
    return lambda shape=(12, 16, 3): random.integers(0, 256, shape, dtype=np.uint8)


@pytest.fixture
def save(tmp_path):
    """Writes text, an array or a Pillow image under the test's folder."""

    def write(name, content, **settings):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content, encoding="utf-8", newline="")
        else:
            (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **settings)
        return path

    return write


@pytest.fixture
def save_raster(tmp_path):
    """Writes an HWC array through GDAL. With `corner`, it is a map with pixels of `step` units."""

    def write(name, samples, corner=None, step=1.0, crs="EPSG:32633", driver="GTiff", **profile):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        height, width, count = samples.shape
        if corner:
            profile |= {"crs": crs, "transform": rasterio.Affine(step, 0, corner[0], 0, -step, corner[1])}
        with rasterio.open(path, "w", driver, width, height, count, dtype=samples.dtype, **profile) as raster:
            raster.write(np.moveaxis(samples, -1, 0))
        return path

    return write


@pytest.fixture
def publish(tmp_path, save, save_raster, noise):
    """Writes a few made-up files in a dataset's published layout, and returns its folder.

    Every mask marks the diagonal, every second observer the top row, and objects lie at (3, 2) and (10, 7).
    """
    diagonal, top = np.eye(12, 16, dtype=np.uint8) * 255, np.zeros((12, 16), np.uint8)
    top[0] = 255
    objects = np.zeros((12, 16), np.uint16)
    objects[1:4, 2:5], objects[7, 10] = 300, 7

    def retina():
        pixels = noise() // 2 + 100
        pixels[:, :4] = 0
        return pixels

    def drive(at):
        for split, number in [("training", "21"), ("training", "22"), ("test", "01")]:
            save(f"{at}/{split}/images/{number}_{split}.tif", noise())
            save(f"{at}/{split}/1st_manual/{number}_manual1.gif", diagonal)
            save(f"{at}/{split}/mask/{number}_{split}_mask.gif", retina()[..., 0] > 0)
        save(f"{at}/test/2nd_manual/01_manual2.gif", top)

    def stare(at):
        for stem in ["im0001", "im0077"]:
            parts = {"stare-images/{}": retina(), "labels-ah/{}.ah": diagonal, "labels-vk/{}.vk": top}
            for name, pixels in parts.items():
                path = save(f"{at}/{name.format(stem)}.ppm", pixels)
                path.with_suffix(".ppm.gz").write_bytes(gzip.compress(path.read_bytes()))
                path.unlink()

    def chase_db1(at):
        for eye in [f"{child:02}{side}" for child in range(1, 8) for side in "LR"]:
            save(f"{at}/Image_{eye}.jpg", retina(), quality=100, subsampling=0)
            save(f"{at}/Image_{eye}_1stHO.png", diagonal > 0)
            save(f"{at}/Image_{eye}_2ndHO.png", top > 0)

    def inria(at):
        for i, tile in enumerate(["austin5", "austin6", "tyrol-w1", "tyrol-w15"]):
            save_raster(f"{at}/AerialImageDataset/train/images/{tile}.tif", noise(), (5e5 + 1e3 * i, 5e6), 0.3)
            save(f"{at}/AerialImageDataset/train/gt/{tile}.tif", diagonal)
        save(f"{at}/AerialImageDataset/test/images/tyrol-e1.tif", noise())

    def tcga_tils(at):
        rows = ["partition,study,barcode,label,path,md5"]
        for i, (split, study) in enumerate([("train", "brca"), ("train", "luad"), ("val", "brca"), ("test", "luad")]):
            label = ["til-negative", "til-positive"][i % 2]
            path = f"images-tcga-tils/{study}/{split}/{label}/{i}.png"
            save(f"{at}/{path}", noise())
            rows.append(f"{split},{study},TCGA-00-000{i},{label},{path},{i}")
        save(f"{at}/images-tcga-tils-metadata.csv", "\n".join(rows))

    def cell_tracking(at):
        for sequence, frame in [("01", "000"), ("01", "011"), ("02", "000")]:
            pixels = noise((12, 16)).astype(np.uint16) * 16
            save(f"{at}/Fluo-N2DL-HeLa/{sequence}/t{frame}.tif", pixels, compression="tiff_lzw")
            save(f"{at}/Fluo-N2DL-HeLa/{sequence}_GT/TRA/man_track{frame}.tif", objects, compression="tiff_lzw")
        save(f"{at}/Fluo-N2DL-HeLa/01_GT/SEG/man_seg000.tif", top)
        save(f"{at}/Fluo-N2DL-HeLa/01_GT/TRA/man_track.txt", "7 0 11 0")

    def dsb2018(at):
        for name, width in [("a" * 64, 16), ("b" * 64, 14)]:
            save(f"{at}/stage1_train/{name}/images/{name}.png", noise((12, width, 4)))
            for value in [300, 7]:
                save(f"{at}/stage1_train/{name}/masks/{value}.png", objects[:, :width] == value)
        save(f"{at}/stage1_test/{'c' * 64}/images/{'c' * 64}.png", noise())

    writers = {each.__name__: each for each in [drive, stare, chase_db1, inria, tcga_tils, cell_tracking, dsb2018]}

    def write(name, at="downloaded"):
        writers[name](at)
        return tmp_path / at

    return write
