"""Seven public datasets as they are published, with the splits, groups and domains that their fields use."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from keras_condnets.data.images import read_image
from keras_condnets.data.layouts import Layout, pair_files
from keras_condnets.data.listing import Listing, OnDemand
from keras_condnets.data.manifests import list_manifest
from keras_condnets.data.options import DataOptions
from keras_condnets.tasks.task import Array

_TIL_TABLE = "images-tcga-tils-metadata.csv"


def _with_columns(listing: Listing, **columns: pd.Series | Array | list[str]) -> Listing:
    return replace(listing, table=listing.table.assign(**columns))


def _observer(options: DataOptions, first: str) -> str:
    return re.escape((options.mask_suffix or first).lstrip("._"))


def field_of_view(pixels: Array, darkest: int) -> Array:
    """The retina in a fundus photograph: the largest region whose brightest channel exceeds `darkest`, holes filled."""
    from scipy.ndimage import label

    def largest(chosen: Array) -> Array:
        regions = label(chosen)[0]
        return np.asarray(regions == 1 + np.bincount(regions.ravel(), minlength=2)[1:].argmax())

    # The frame joins the four corners into one surround, and every other dark region is a hole.
    surround = largest(np.pad(~largest(pixels.max(axis=-1) > darkest), 1, constant_values=True))
    return ~surround[1:-1, 1:-1]


def _with_field_of_view(listing: Listing, darkest: int) -> Listing:
    images = listing.table["image"].tolist()
    views = OnDemand(cache(lambda row: field_of_view(read_image(listing.path(images[row])), darkest)))
    listing = _with_columns(listing, fov=[f"{image} (field of view)" for image in images])
    return replace(listing, arrays={"fov": views})


def _drive(root: Path, options: DataOptions) -> Listing:
    patterns = {
        "image": r"(?P<id>\d+)_(?P<split>training|test)",
        "mask": rf"(?P<id>\d+)_{_observer(options, 'manual1')}",
        "fov": r"(?P<id>\d+)_(training|test)_mask",
    }
    return pair_files(root, patterns)


def _stare(root: Path, options: DataOptions) -> Listing:
    patterns = {"image": r"(?P<id>im\d{4})", "mask": rf"(?P<id>im\d{{4}})\.{_observer(options, 'ah')}"}
    # These are scans of film, whose surround is not quite black.
    return _with_field_of_view(pair_files(root, patterns, unused=r"im\d{4}[.-].+"), darkest=45)


def _chase_db1(root: Path, options: DataOptions) -> Listing:
    eye = r"(?P<id>Image_(?P<child>\d+)(?P<eye>[LR]))"
    listing = pair_files(root, {"image": eye, "mask": f"{eye}_{_observer(options, '1stHO')}"}, unused=f"{eye}_.+")
    return _with_field_of_view(_with_columns(listing, group=listing.table["child"]), darkest=10)


def _inria(root: Path, options: DataOptions) -> Listing:
    tile = r"(?P<id>(?P<city>[a-z-]+)(?P<tile>\d+))"
    listing = pair_files(root, {"image": f"((?P<split>train|test)/)?images/{tile}", "mask": f"gt/{tile}"})
    table = listing.table
    trained = np.where(table["tile"].astype(int) <= 5, "validation", "train")
    split = np.where(table["split"].str.lower() == "test", "test", trained)
    return _with_columns(listing, domain=table["city"], split=split)


def _tcga_tils(root: Path, options: DataOptions) -> Listing:
    return replace(list_manifest(root / _TIL_TABLE, DataOptions()), name=root.resolve().name)


def _cell_tracking(root: Path, options: DataOptions) -> Listing:
    patterns = {
        "image": r"(?P<within>(?P<sequence>(?:.*/)?\d\d))/t(?P<id>\d+)",
        "points": r"(?P<within>(?:.*/)?\d\d)_GT/TRA/man_track(?P<id>\d+)",
    }
    listing = pair_files(root, patterns)
    sequences, frames = listing.table["sequence"], listing.table["id"].astype(int)
    experiments = sequences.str.rpartition("/")[0]
    return _with_columns(
        listing,
        domain=experiments if experiments.nunique() > 1 else sequences.str[-2:],
        group=sequences,
        frame=frames.astype(str),
        stretch=sequences + "/" + (frames // 10).astype(str),
    )


def _dsb2018(root: Path, options: DataOptions) -> Listing:
    patterns = {
        "image": r"(stage\d_(?P<split>train|test)\w*/)?(?P<id>[0-9a-f]{64})/images/[^/]+",
        "points": r"(?P<file>(?P<id>[0-9a-f]{64})/masks)/[^/]+",
    }
    listing = pair_files(root, patterns)

    def size(name: str) -> str:
        try:
            with Image.open(listing.path(name), formats=["PNG"]) as picture:
                return f"{picture.width}x{picture.height}"
        except (OSError, Image.DecompressionBombError):  # Reported with the rest, once the pixels are read.
            return ""

    return _with_columns(listing, domain=listing.table["image"].map(size))


_INRIA_TILE = r"gt/(austin|chicago|kitsap|tyrol-w|vienna)\d+\.tiff?"
LAYOUTS = {
    "drive": Layout(
        "DRIVE",
        "segmentation",
        "https://drive.grand-challenge.org/",
        "training/images/21_training.tif and training/1st_manual/21_manual1.gif",
        (r"training|test/1st_manual/\d+_manual1\.\w+", r"1st_manual/\d+_manual1\.\w+"),
        _drive,
    ),
    "stare": Layout(
        "STARE",
        "segmentation",
        "https://cecas.clemson.edu/~ahoover/stare/probing/index.html",
        "stare-images/im0001.ppm.gz and labels-ah/im0001.ah.ppm.gz",
        (r"labels-(ah|vk)/im\d{4}\.(ah|vk)\..+", r"im\d{4}\.(ah|vk)\..+"),
        _stare,
    ),
    "chase_db1": Layout(
        "CHASE_DB1",
        "segmentation",
        "https://researchdata.kingston.ac.uk/96/",
        "Image_01L.jpg and Image_01L_1stHO.png",
        (r"Image_\d+[LR]_1stHO\.\w+",),
        _chase_db1,
    ),
    "inria": Layout(
        "Inria Aerial Image Labeling",
        "segmentation",
        "https://project.inria.fr/aerialimagelabeling/",
        "train/images/austin1.tif and train/gt/austin1.tif",
        (f"train/{_INRIA_TILE}", _INRIA_TILE),
        _inria,
    ),
    "tcga_tils": Layout(
        "TCGA-TILs",
        "classification",
        "https://doi.org/10.5281/zenodo.6604094",
        f"{_TIL_TABLE} and images-tcga-tils/",
        (f"(?-i:{re.escape(_TIL_TABLE)})",),
        _tcga_tils,
    ),
    "cell_tracking": Layout(
        "Cell Tracking Challenge",
        "detection",
        "https://celltrackingchallenge.net/2d-datasets/",
        "01/t000.tif and 01_GT/TRA/man_track000.tif",
        (r"\d\d_GT/TRA", r"\w+-[CN]2D[HL]-.+/\d\d_GT/TRA"),
        _cell_tracking,
    ),
    "dsb2018": Layout(
        "2018 Data Science Bowl",
        "detection",
        "https://bbbc.broadinstitute.org/BBBC038",
        "stage1_train/ID/images/ID.png and stage1_train/ID/masks/",
        (r"stage1_train/[0-9a-f]{64}/masks", r"[0-9a-f]{64}/masks"),
        _dsb2018,
    ),
}


def list_published(folder: Path, options: DataOptions, *, labelled: bool) -> Listing | None:
    """List `folder` if it is in one of the `LAYOUTS`."""
    for layout in LAYOUTS.values():
        if root := layout.root(folder):
            return layout.list(root, options, labelled=labelled)
    return None
