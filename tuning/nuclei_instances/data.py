"""Lists MoNuSeg and the 2018 Data Science Bowl as one dataset, in $KERAS_CONDNETS_DATA/nuclei_instances.

python tuning/nuclei_instances/data.py

It expects `monuseg/manifest.csv` (image, instances, site, split) and `dsb2018/` beside it.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import keras_condnets as kc

HELD_OUT = ("360x360", "640x512", "347x260")
"""Image size stands for the experiment. `nuclei_nsl` has not seen these either."""
VALIDATION_SITES = ("38", "AY", "CH", "NH")


def main() -> None:
    root = Path(os.environ["KERAS_CONDNETS_DATA"])
    (out := root / "nuclei_instances").mkdir(exist_ok=True)
    tissue = pd.read_csv(root / "monuseg/manifest.csv", dtype=str)
    tissue[["image", "instances"]] = "../monuseg/" + tissue[["image", "instances"]]
    tissue["domain"] = np.where(tissue["split"] == "test", "MoNuSeg, test sites", "MoNuSeg")
    tissue.loc[tissue.pop("site").isin(VALIDATION_SITES), "split"] = "validation"

    bowl = kc.data.load(root / "dsb2018", kc.data.DataOptions(task="instances"))
    rows = []
    splits = kc.data.split(kc.data.load(root / "dsb2018"), hold_out=HELD_OUT, validation=0.08)  # That of `nuclei_nsl`.
    parts = {name: split for split in ("train", "validation", "test") for name in getattr(splits, split).table["name"]}
    for i, (name, size) in enumerate(zip(bowl.table["name"], bowl.table["domain"], strict=True)):
        Image.fromarray(bowl.target(i).astype(np.uint16)).save(out / Path(name).name)
        domain = f"DSB {size}" if parts[name] == "test" else "DSB"
        rows.append(
            {"image": f"../dsb2018/{name}", "instances": Path(name).name, "split": parts[name], "domain": domain}
        )
    pd.concat([tissue, pd.DataFrame(rows)]).to_csv(out / "manifest.csv", index=False)


if __name__ == "__main__":
    main()
