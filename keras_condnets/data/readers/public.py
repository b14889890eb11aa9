"""Seven public datasets as they are published, with the splits, groups and domains that their fields use."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from keras_condnets.data.files import find_files, is_hidden, relative_names
from keras_condnets.data.images.source import IMAGE_SUFFIXES, read_image
from keras_condnets.data.listing import Listing, OnDemand, Problems, with_roles
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.manifest import list_manifest
from keras_condnets.errors import InputError, naming
from keras_condnets.layers.described import TaskName
from keras_condnets.tasks import TASKS
from keras_condnets.types import Array

_TIL_TABLE = "images-tcga-tils-metadata.csv"


@dataclass(frozen=True)
class Layout:
    """How one public dataset lies on disk.

    Attributes:
        title: What its creators call it.
        task: What its targets are for.
        homepage: Where to get it.
        example: Paths as they are published, for messages.
        landmarks: A folder is in this layout if it holds one of these paths. Each level is a regular expression.
        reader: Lists such a folder. Images that are published without a target have an empty cell for it.
    """

    title: str
    task: TaskName
    homepage: str
    example: str
    landmarks: tuple[str, ...]
    reader: Callable[[Path, DataOptions], Listing]

    @property
    def instructions(self) -> str:
        return f"Get {self.title} from {self.homepage} and unpack it there. It holds files such as {self.example}."

    def find(self, folder: Path) -> Path:
        """Where the dataset starts, in a `folder` that may hold others beside it."""
        if root := self.root(folder):
            return root
        roots = sorted(filter(None, (self.root(Path(entry)) for entry in _entries(folder))))
        if len(roots) > 1:
            raise InputError(f"{folder} holds {self.title} more than once. Name one: {', '.join(map(str, roots))}.")
        if not roots:
            raise InputError(f"Found no {self.title} in {folder} or its subfolders. {self.instructions}")
        return roots[0]

    def root(self, folder: Path) -> Path | None:
        """Where the dataset starts: at `folder`, or inside the lone folder that unpacking an archive leaves in it."""
        if any(_holds(folder, landmark.split("/")) for landmark in self.landmarks):
            return folder
        entries = [entry for entry in _entries(folder) if not entry.name.lower().endswith((".zip", ".txt", ".md"))]
        return self.root(Path(entries[0])) if len(entries) == 1 and not entries[0].is_symlink() else None

    def list(self, root: Path, options: DataOptions, *, labelled: bool = True) -> Listing:
        """List the dataset at `root`. With `labelled`, a split whose targets are withheld is left out."""
        listing = self.reader(root, options)
        table = listing.table
        known = table[TASKS[self.task].target] != ""
        if labelled and "split" in table and known.any():
            table = table[(table["split"] != "test") | known[table["split"] == "test"].any()]
        return replace(listing, table=with_roles(table, options))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with naming(folder):
        return [entry for entry in os.scandir(folder) if not is_hidden(entry.name)] if folder.is_dir() else []


def _holds(folder: Path, levels: list[str]) -> bool:
    matching = re.compile(levels[0], re.IGNORECASE).fullmatch
    return any(matching(e.name) and (len(levels) == 1 or _holds(Path(e), levels[1:])) for e in _entries(folder))


def pair_files(root: Path, patterns: Mapping[str, str], unused: str = "") -> Listing:
    """A row for each image, with the files of other roles whose paths give the same `id`.

    `patterns` holds a regular expression for each role, which matches the end of a path without its extension. The
    image's other named groups become columns. A group named `file` stands for the path, where that is a folder.
    """
    problems = Problems(str(root))
    names = relative_names(find_files(root, IMAGE_SUFFIXES | {".gz"}), root)
    unpacked = set(names)
    names = [name for name in names if not (name.endswith(".gz") and name[:-3] in unpacked)]
    rows: dict[str, dict[str, str]] = {}
    unmatched = set(names)
    for role, pattern in {**patterns, "unused": unused}.items():
        expression = re.compile(rf"(?P<above>.*/)??(?:{pattern})\.\w+(\.gz)?", re.IGNORECASE)
        for found in filter(None, map(expression.fullmatch, names)):
            unmatched.discard(found[0])
            if role == "unused":
                continue
            fields = found.groupdict("")
            path = found[0][: found.end("file")] if "file" in fields else found[0]
            row = rows.setdefault(fields.get("within", "") + fields["id"].lower(), {})
            if row.setdefault(role, path) != path:
                problems.add(f"Two {role} files for one example", f"{row[role]} and {path}")
            if role == "image":
                row |= {name: text for name, text in fields.items() if name not in ("above", "within")}
    lonely = [path for row in rows.values() if "image" not in row for path in row.values()]
    problems.add_all("Files without an image", lonely, str)
    paired = [row for row in rows.values() if "image" in row]
    folders = {row["image"].rpartition("/")[0] for row in paired}
    strays = sorted(name for name in unmatched if name.rpartition("/")[0] in folders and not name.endswith(".tar.gz"))
    problems.add_all("Images that are not named like the dataset's own (move them, or write a manifest)", strays, str)
    if not paired:
        problems.check()
        raise InputError(f"{root} holds the dataset's folders, but none of its images.")
    table = pd.DataFrame(paired, columns=list(dict.fromkeys([*patterns, *paired[0]]))).fillna("")
    return Listing(root.resolve().name, table, problems, root.absolute())


def _with_columns(listing: Listing, **columns: pd.Series | Array | list[str] | str) -> Listing:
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
    listing = replace(list_manifest(root / _TIL_TABLE, DataOptions()), name=root.resolve().name)
    # A patch of 100 px spans 50 um.
    return listing if "pixel_size" in listing.table else _with_columns(listing, pixel_size="0.5um")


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
        except OSError, Image.DecompressionBombError:  # Reported with the rest, once the pixels are read.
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
