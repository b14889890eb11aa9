"""How long the commands, loading and a SavedModel take to answer: python benchmarks/commands.py"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from timing import milliseconds, print_table

import keras_condnets as kc

MODEL, FILES = "digits_nsl", 1000


def shell(*arguments: object) -> None:
    subprocess.run(
        [Path(sys.executable).with_name("keras-condnets"), *map(str, arguments)], check=True, capture_output=True
    )


def main(folder: Path) -> None:
    random, fresh = np.random.default_rng(0), (folder / str(i) for i in itertools.count())
    (images := folder / "images").mkdir()
    for i in range(FILES):
        Image.fromarray(random.integers(256, size=(*random.integers(20, 80, 2), 3), dtype="uint8")).save(
            images / f"{i}.png"
        )
    model = kc.zoo.load(MODEL)
    saved = tf.saved_model.load(str(kc.serving.export(model, folder / "served")))
    batch = tf.constant(random.uniform(0, 255, (64, 28, 28, 3)), "float32")
    quick = {
        "`keras-condnets --help`": lambda: shell("--help"),
        "`keras-condnets list`": lambda: shell("list"),
        "`kc.zoo.load`": lambda: kc.zoo.load(MODEL),
        "SavedModel, batch 1": lambda: saved.signatures["serving_default"](batch[:1]),
        "SavedModel, batch 64": lambda: saved.signatures["serving_default"](batch),
        f"`kc.predict`, {FILES} files of mixed sizes": lambda: kc.predict(model, images),
    }
    slow = {
        "`import keras` in a new process": lambda: subprocess.run(
            [sys.executable, "-c", "import keras"], capture_output=True
        ),
        "`keras-condnets predict`, the same files": lambda: shell("predict", MODEL, images, "--out", next(fresh)),
        "`keras-condnets export`": lambda: shell("export", MODEL, next(fresh)),
    }
    times = milliseconds(quick, rounds=3) | milliseconds(slow, rounds=1)
    print_table(
        ["What", "ms"], ([name, f"{time:,.1f}" if time < 100 else f"{time:,.0f}"] for name, time in times.items())
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
