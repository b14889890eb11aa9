"""Lists the aerial images, Accra and a sample of xBD as one dataset, in $KERAS_CONDNETS_DATA/buildings_instances.

python tuning/buildings_instances/data.py

It expects `aerial/index.csv`, `accra/` and `xbd/` beside it. Only xBD has polygons. In the others' masks, each
connected area counts as one building.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from PIL import Image
from rasterio.features import rasterize
from scipy import ndimage

import keras_condnets as kc
from keras_condnets.tasks.watershed import resized
from keras_condnets.training.plan import make_plan

ROOT = Path(os.environ["KERAS_CONDNETS_DATA"])
OUT = ROOT / "buildings_instances"
ACCRA_SIDE, ACCRA_VALIDATION = 172, 0.08
"""A tile of 1024 px at 5 cm, at the model's scale. The share for validation is a strip at one side of the scene."""
XBD_STEP = 16
Row = dict[str, object]


def aerial() -> Iterator[Row]:
    """With the splits of `buildings_conditional`, whose weights are the start."""
    splits = make_plan(kc.training.Recipe.read(kc.zoo.locate("buildings_conditional") / "recipe.toml")).splits
    for split in ("train", "validation", "test"):
        for row in getattr(splits, split).table.to_dict("records"):
            files = {"image": f"../aerial/{row['name']}", "instances": f"../aerial/masks/{Path(row['name']).name}"}
            yield files | {"split": split, "domain": row["domain"], "pixel_size": row["pixel_size"]}


def accra() -> Iterator[Row]:
    offsets = {path: int(path.name.split("_")[1]) for path in sorted(ROOT.glob("accra/*_i.jpg"))}
    edge = np.quantile(list(offsets.values()), 1 - ACCRA_VALIDATION)
    for path, offset in offsets.items():
        name, size = path.name.removesuffix("_i.jpg"), (ACCRA_SIDE, ACCRA_SIDE)
        with Image.open(path) as image, Image.open(path.with_name(f"{name}_mask.jpg")) as mask:
            image.resize(size, Image.Resampling.BILINEAR).save(OUT / f"{name}.png")
            inside = np.asarray(mask.convert("L")) > 127  # At full size, where a narrow gap still parts two roofs.
        Image.fromarray(resized(ndimage.label(inside)[0], size).astype(np.uint16)).save(OUT / f"{name}_instances.png")
        files = {"image": f"{name}.png", "instances": f"{name}_instances.png"}
        yield files | {"split": "validation" if offset > edge else "train", "domain": "accra", "pixel_size": 0.297}


def xbd() -> Iterator[Row]:
    for row in pd.read_csv(ROOT / "xbd/manifest.csv")[::XBD_STEP].to_dict("records"):
        name = Path(row["image"]).stem
        features = json.loads((ROOT / f"xbd/polygons/{name}.json").read_text())["features"]["xy"]
        shapes = [(shapely.from_wkt(feature["wkt"]), number) for number, feature in enumerate(features, 1)]
        Image.fromarray(rasterize(shapes, (1024, 1024), dtype="uint16")).save(OUT / f"{name}.png")
        files = {"image": f"../xbd/{row['image']}", "instances": f"{name}.png"}
        yield files | {"split": "test", "domain": f"xBD {row['city']}", "pixel_size": row["pixel_size"]}


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    pd.DataFrame([*aerial(), *accra(), *xbd()]).to_csv(OUT / "manifest.csv", index=False)
