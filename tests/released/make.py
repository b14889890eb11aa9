"""Write `files.tar.xz`: one of everything that release 0.1.0 stores, on made-up data.

    git worktree add ../release c6a5990
    PYTHONPATH=../release python -P tests/released/make.py

The archive is the evidence that old files still open, so never write it with newer code.
"""

import contextlib
import os
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import keras_condnets as kc

ARCHIVE = Path(__file__).resolve().with_name("files.tar.xz")
TRAINING = {"epochs": 3, "steps_per_epoch": 4, "batch_size": 4}
CLASSIFIER = {"from": "cifar_net", "input_size": 12, "normalization": "batch", "options": {"widths": [4]}}
UNET = {"from": "unet", "input_size": 16, "options": {"widths": [4, 4]}}
SMALL = {"auxiliary": {"widths": [4, 4]}}
PATCHES = {"source": "$RELEASED/data/patches.npz", "columns": {"domain": "site"}, "hold_out": "d", "validation": 0.4}
RUNS = {
    "cropped": {"data": PATCHES | {"crop": 8}, "model": CLASSIFIER | {"neighborhood": 3}},
    "conditional": {
        "data": PATCHES | {"metadata": "site"},
        "model": CLASSIFIER | {"options": {"widths": [4], **SMALL}},
    },
    "masks": {"data": {"source": "$RELEASED/data/masks.csv"}, "model": UNET | {"neighborhood": 3}},
    "points": {"data": {"source": "$RELEASED/data/points.csv"}, "model": UNET},
    "sixteen_bits": {
        "data": {"source": "$RELEASED/data/deep.csv", "metadata": "site"},
        "model": UNET | {"options": {"widths": [4, 4], **SMALL}},
    },
    "fine_tuned": {"data": PATCHES | {"split_seed": 1}, "model": {"from": "$RELEASED/runs/cropped"}},
}
EXPERIMENTS = {
    "search": {"search": {"select": "held_out", "domains": ["a", "b"], "neighborhood": 3, "trials": 2}},
    "study": {"study": {"seeds": 1, "arms": {"plain": {}, "nsl": {"model.neighborhood": 3}}}},
}


class Threshold:
    """A network whose output, and so whose fingerprint, is the same to the last bit on every processor."""

    description = kc.layers.Description("segmentation", ("ground", "disc"), halo=0)
    channels = 1

    def __call__(self, images):
        return np.concatenate([images < 120, images >= 120], axis=-1).astype("float32")


def write_data(folder):
    random, rows = np.random.default_rng(0), np.arange(64)
    label, site = rows % 2, rows // 2 % 4
    waves = np.sin(np.arange(12) * 1.5 + random.uniform(0, 6, (64, 1)))
    pattern = np.where(label[:, None, None], waves[:, None, :], waves[:, :, None])
    images = random.normal(100 + 20 * pattern[..., None] + 40 * np.eye(4, 3)[site][:, None, None], 10)
    np.savez(folder / "patches.npz", image=images.astype("uint8"), label=label, site=np.array(list("abcd"))[site])
    y, x = np.mgrid[:24, :24]
    for i in range(8):
        centres = np.array([[6, 6], [17, 16]]) + random.integers(-2, 3, (2, 2))
        mask = np.any([np.hypot(x - cx, y - cy) < 4 for cx, cy in centres], axis=0)
        image = random.normal(60 + 120 * mask, 4)
        Image.fromarray(image.astype("uint8")).save(folder / f"{i}.png")
        Image.fromarray((image * (4, 16)[i % 2]).astype("uint16")).save(folder / f"{i}_deep.png")
        Image.fromarray(mask).save(folder / f"{i}_mask.png")
        np.savetxt(folder / f"{i}.csv", centres, "%d", ",", header="x,y", comments="")
    for name, header, row in (
        ("masks", "image,mask", "{0}.png,{0}_mask.png"),
        ("points", "image,points", "{0}.png,{0}.csv"),
        ("deep", "image,mask,site", "{0}_deep.png,{0}_mask.png,{1}"),
    ):
        (folder / f"{name}.csv").write_text("\n".join([header, *(row.format(i, "ab"[i % 2]) for i in range(8))]))


def interrupt_after_two_epochs(recipe, out):
    from keras_condnets.training.monitor import Monitor

    def epoch(self, history, *_):
        if len(history) == 2:
            raise KeyboardInterrupt

    original, Monitor.epoch = Monitor.epoch, epoch
    with contextlib.suppress(KeyboardInterrupt):
        kc.train(recipe, out, verbose=False)
    Monitor.epoch = original


def write_all():
    for folder in ("data", "recipes"):
        Path(folder).mkdir()
    write_data(Path("data"))
    for name, tables in RUNS.items():
        Path(f"recipes/{name}.toml").write_text(kc.training.Recipe.parse(tables | {"training": TRAINING}).to_toml())
        kc.train(f"recipes/{name}.toml", f"runs/{name}", verbose=False)
    interrupt_after_two_epochs("recipes/conditional.toml", "runs/unfinished")

    base = {"data": PATCHES, "model": CLASSIFIER, "training": TRAINING | {"epochs": 1}}
    for name, kind, run in (
        ("search", kc.tuning.Search, kc.tuning.tune),
        ("study", kc.tuning.Study, kc.tuning.compare),
    ):
        Path(f"recipes/{name}.toml").write_text(kind.parse(base | EXPERIMENTS[name]).to_toml())
        run(f"recipes/{name}.toml", name, verbose=False)

    kc.evaluate("runs/conditional", "data/patches.npz", out="report", resamples=20)
    kc.predict(Threshold(), ["data/0.png", "data/1.png"], "predictions")
    version = kc.serving.export("runs/masks", tempfile.mkdtemp())
    Path("manifest.json").write_bytes((version / "assets.extra/manifest.json").read_bytes())

    arrays = {}
    for name in (*(f"runs/{name}" for name in RUNS), *kc.zoo.list_models()):
        model = kc.zoo.load(name)
        images = np.random.default_rng(1).integers(256, size=(1, 32, 32, model.inputs[0].shape[-1]), dtype="uint8")
        arrays |= {f"{name} input": images, f"{name} output": np.asarray(model(images.astype("float32")))}
    np.savez("outputs.npz", **arrays)


def anonymous(member):
    """Without pictures and pages, which nothing reads back, and without the names of the user and the machine."""
    if "tfevents" in member.name:
        member.name = f"{member.name.partition('tfevents')[0]}tfevents.1.host.1.0.v2"
    is_picture = member.name.endswith(("curves.png", "scores.png", ".html"))
    return None if is_picture else member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        os.environ["RELEASED"] = root
        write_all()
        assert not [path for path in Path().rglob("*") if path.is_file() and root.encode() in path.read_bytes()]
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)
