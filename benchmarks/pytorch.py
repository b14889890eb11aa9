"""Training and prediction beside PyTorch and MONAI: python benchmarks/pytorch.py [classifiers] [rasters]

KERAS_CONDNETS_TORCH_PYTHON names an interpreter that has torch, torchvision, monai and rasterio.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from tiling import write_raster
from timing import Rows, milliseconds, print_tables

import keras_condnets as kc
from keras_condnets.inference.network import KerasNetwork
from keras_condnets.models.unet import WIDTHS
from keras_condnets.runtime import has_bfloat16
from keras_condnets.training.batches import batches
from keras_condnets.training.build import build_model
from keras_condnets.training.distribute import join_cluster
from keras_condnets.training.plan import make_plan
from keras_condnets.training.step import Step

Peer = Callable[..., None]
BATCH = 16


def own_jobs(name: str, side: int, precision: str) -> tuple[Callable[[], object], Callable[[], object]]:
    """A step of `train`, and the forward pass of `predict`."""
    images = np.random.default_rng(0).integers(256, size=(40, side, side, 3), dtype="uint8")
    start = {"from": name, "input_size": side}
    training = {"batch_size": BATCH, "precision": precision}
    recipe = kc.training.Recipe.parse({"data": {"source": "noise"}, "model": start, "training": training})
    plan = make_plan(recipe, kc.data.from_arrays("noise", {"image": images, "label": np.arange(40) % 10}))
    with closing(batches(plan, model := build_model(plan))) as stream:
        step = partial(Step(model, plan, join_cluster()), next(stream), 0)
    return step, partial(KerasNetwork(model), images[:BATCH].astype("float32"))


def classifiers(peer: Peer) -> Rows:
    yield ["Job", "Ours, ms", "PyTorch by default, ms", "PyTorch tuned, ms", "Times as fast as each"]
    for name, side in (("resnet18", 224), ("dinov2_small", 126)):
        for precision in ["float32", "bfloat16"][: 1 + has_bfloat16()]:
            is_half = precision == "bfloat16"
            step, forward = own_jobs(name, side, precision)
            for title, own in [("training step", step), ("inference", forward)][: 2 - is_half]:
                job = partial(peer, "classifier", name, BATCH, side, own is step)
                runs = {"own": own, "default": partial(job, False, False), "tuned": partial(job, True, is_half)}
                ours, *theirs = milliseconds(runs, rounds=3).values()
                ratios = ", ".join(f"{time / ours:.2f}" for time in theirs)
                yield [f"`{name}` {title}, {precision}", *(f"{time:.0f}" for time in (ours, *theirs)), ratios]


def rasters(peer: Peer) -> Rows:
    yield ["Side", "Ours, ms", "MONAI, ms", "Times as fast"]
    model = kc.models.unet(widths="small")
    for side in (1000, 2500):
        with tempfile.TemporaryDirectory() as folder:
            write_raster(path := Path(folder, "scene.tif"), side, 0.3, strips=False)
            runs = {
                "own": lambda path=path: kc.predict(model, path, tempfile.mkdtemp(dir=path.parent)),
                "peer": partial(peer, "raster", str(path), WIDTHS["small"], 256),
            }
            ours, theirs = milliseconds(runs, rounds=1).values()
        yield [f"{side:,}", f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.1f}"]


def main() -> None:
    command = [os.environ["KERAS_CONDNETS_TORCH_PYTHON"], str(Path(__file__).with_name("pytorch_peers.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def peer(*request: object) -> None:
            print(json.dumps(request), file=process.stdin, flush=True)
            if not process.stdout.readline():
                raise RuntimeError(f"PyTorch stopped in {command[0]}")

        print("PyTorch", process.stdout.readline())
        print_tables([classifiers, rasters], peer)


if __name__ == "__main__":
    main()
