"""Time the check and the split of a large manifest, beside a bare `pandas.read_csv` of the same file.

    python benchmarks/manifest.py [ROWS]

The rows share 1,000 small images, so the figures are those of the table and not of decoding pictures.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from timing import print_table

from keras_condnets import data
from keras_condnets.errors import InputError

IMAGES = 1000


def write_manifests(folder: Path, rows: int) -> tuple[Path, Path]:
    """A sound manifest, and one whose every row names another missing file."""
    random = np.random.default_rng(0)
    for i in range(IMAGES):
        Image.fromarray(random.integers(0, 256, (16, 16, 3), dtype=np.uint8)).save(folder / f"{i}.png")
    image = pd.Series(random.integers(0, IMAGES, rows))
    table = pd.DataFrame(
        {
            "path": image.astype(str) + ".png",
            "label": np.where(image % 3, "normal", "tumour"),
            "site": "site-" + (image // 100).astype(str),
            "patient": "patient-" + (image // 2).astype(str),
            "partition": np.where(image < 900, "train", "test"),
            "age": random.uniform(20, 90, rows).round(1),
        }
    )
    table.to_csv(folder / "sound.csv", index=False)
    table.assign(path="gone-" + table.index.astype(str) + ".png").to_csv(folder / "missing.csv", index=False)
    return folder / "sound.csv", folder / "missing.csv"


def refuse(path: Path) -> None:
    try:
        data.load(path)
    except InputError:
        return
    raise AssertionError(f"{path} should have been refused.")


def cpu_seconds(run: Callable[[], object]) -> float:
    """Of one call, summed over threads. A user waits for this once, so there is no warm-up."""
    start = time.process_time()
    run()
    return time.process_time() - start


def main(rows: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sound, missing = write_manifests(Path(folder), rows)
        dataset = data.load(sound)
        runs = {
            "`pandas.read_csv`": lambda: pd.read_csv(sound, dtype=str),
            "`load`": lambda: data.load(sound),
            "`load`, every file missing": lambda: refuse(missing),
            "`split`": lambda: data.split(dataset),
        }
        times = {name: cpu_seconds(run) for name, run in runs.items()}
    bare = times["`pandas.read_csv`"]
    print_table(
        [f"{rows:,} rows", "CPU seconds", "Times `read_csv`"],
        ([name, f"{seconds:.1f}", f"{seconds / bare:.1f}"] for name, seconds in times.items()),
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
