"""Lists `aerial`, `accra`, `dubai` and a sample of `xbd` as one dataset, in $KERAS_CONDNETS_DATA/buildings.

python tuning/buildings/data.py

Each row has a mask, and an image that numbers its buildings. xBD is only ever tested on. `instances.csv` is
without Dubai, and marks the validation images of `buildings_dinov2`, from which `buildings_instances` starts.
"""

import json
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
from PIL import Image
from rasterio.features import rasterize
from skimage.measure import label

import keras_condnets as kc
from keras_condnets.types import Array

ROOT = Path(os.environ["KERAS_CONDNETS_DATA"])
OUT = ROOT / "buildings"
UNSEEN = ("chicago", "nairobi", "catanduanes", "khartoum", "paris", "shanghai")
DUBAI_BUILDING, DUBAI_PIXEL = (60, 16, 152), 0.6
"""The dataset does not state its scale. This is an estimate."""
XBD_STEP, XBD_CENTRE = 7, np.s_[256:768, 256:768]
Rows = Iterator[dict[str, Any]]


def row(name: str, image: Array, numbers: Array, **columns: Any) -> dict[str, Any]:
    files = {"image": image, "mask": numbers > 0, "instances": numbers.astype(np.uint16)}
    for role, pixels in files.items():
        Image.fromarray(pixels).save(OUT / f"{name}_{role}.png", compress_level=1)
    return {role: f"{name}_{role}.png" for role in files} | columns


def read(path: Path, mode: str = "RGB") -> Array:
    return np.asarray(Image.open(path).convert(mode))


def aerial() -> Rows:
    """Without the masks that lie some metres off."""
    for one in pd.read_csv(ROOT / "aerial/index.csv").query("note.isna()").itertuples():
        image, numbers = (
            read(ROOT / "aerial" / one.image),
            label(read(ROOT / "aerial" / one.mask, "L") > 0, connectivity=1),
        )
        name, part = Path(one.image).stem, {"domain": "six places", "split": "test"}
        part = part if one.city in UNSEEN else {"domain": one.city, "split": ""}
        yield row(name, image, numbers, **part, group=name, pixel_size=one.metres_per_pixel)


def accra() -> Rows:
    """Blocks of 2 x 2 tiles, from 5 cm to 30. Buildings are told apart first, while their gaps still show."""
    for x, y in product(range(0, 40 * 1024, 2048), repeat=2):
        stems = [[ROOT / f"accra/d41d81_{x + i}_{y + j}" for i in (0, 1024)] for j in (0, 1024)]
        if all(Path(f"{stem}_i.jpg").exists() for line in stems for stem in line):
            image = np.vstack([np.hstack([read(Path(f"{stem}_i.jpg")) for stem in line]) for line in stems])
            mask = np.block([[read(Path(f"{stem}_mask.jpg"), "L") > 127 for stem in line] for line in stems])
            small, numbers = (
                np.asarray(Image.fromarray(image[:-2, :-2]).reduce(6)),
                label(mask, connectivity=1)[3::6, 3::6],
            )
            if (small.max(axis=-1) < 3).mean() < 0.01:  # Beyond the scene lies black.
                place = {"domain": "accra", "group": f"accra {x // 4096} {y // 4096}", "pixel_size": 0.3}
                yield row(f"accra_{x}_{y}", small, numbers, **place, split="")


def dubai() -> Rows:
    """A few squares of each scene, since its masks are coarse and merge rows of houses."""
    for path in sorted(ROOT.glob("dubai/*/images/*.jpg")):
        image, mask = read(path), (read(path.parents[1] / f"masks/{path.stem}.png") == DUBAI_BUILDING).all(axis=-1)
        scene = f"dubai_{path.parents[1].name[-1]}_{path.stem[-1]}"
        for y, x in product(*(range(0, side - 255, 1024) for side in mask.shape)):
            part, place = np.s_[y : y + 256, x : x + 256], {"domain": "dubai", "group": scene}
            if 0.02 < mask[part].mean() < 0.5:
                yield row(f"{scene}_{x}_{y}", image[part], label(mask[part]), **place, pixel_size=DUBAI_PIXEL, split="")


def xbd() -> Rows:
    for one in pd.read_csv(ROOT / "xbd/manifest.csv")[::XBD_STEP].itertuples():
        features = json.loads((ROOT / f"xbd/polygons/{(name := Path(one.image).stem)}.json").read_bytes())["features"][
            "xy"
        ]
        shapes = [(shapely.from_wkt(feature["wkt"]), number) for number, feature in enumerate(features, 1)]
        numbers = rasterize(shapes, (1024, 1024), dtype="int32") if shapes else np.zeros((1024, 1024), int)
        place = {"domain": "xBD", "group": name, "pixel_size": one.pixel_size, "split": "test"}
        yield row(name, read(ROOT / "xbd" / one.image)[XBD_CENTRE], numbers[XBD_CENTRE], **place)


def for_instances(manifest: Path) -> pd.DataFrame:
    drawn = kc.data.split(kc.data.load(manifest, kc.data.DataOptions(task="segmentation")), validation=0.06)
    table = pd.read_csv(manifest, keep_default_na=False).drop(columns="mask")
    table["split"] = table["split"].replace("", "train")
    table.loc[table["image"].isin(drawn.validation.table["name"]), "split"] = "validation"
    return table[~table["domain"].isin(["dubai", "six places"])]


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    pd.DataFrame([*aerial(), *accra(), *dubai(), *xbd()]).to_csv(OUT / "manifest.csv", index=False)
    for_instances(OUT / "manifest.csv").to_csv(OUT / "instances.csv", index=False)
