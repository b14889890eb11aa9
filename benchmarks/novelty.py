"""The zoo's novelty summaries: python benchmarks/novelty.py (fit | flags | speed) [MODEL ...]

`fit` rewrites each entry's summary from its recipe's training data. `flags` and `speed` print a table, and update
benchmarks/novelty.json. `fit` and `flags` need the datasets in KERAS_CONDNETS_DATA.
"""

import functools
import json
import os
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
import pandas as pd
from PIL import Image
from timing import print_table

import keras_condnets as kc
from keras_condnets.inference import Predictor, fit_novelty
from keras_condnets.layers.described import SUMMARY
from keras_condnets.models.description import carriers
from keras_condnets.runtime import hardware_name
from keras_condnets.storage import sha256, write_json
from keras_condnets.training.plan import make_plan
from keras_condnets.training.record import versions
from keras_condnets.types import Array

RECORD = Path(__file__).with_suffix(".json")
DATA = Path(os.environ.get("KERAS_CONDNETS_DATA", "data"))
CENTRE = 384
"""A model that takes images as they are gets this much of each, to save time."""


class Source(NamedTuple):
    kind: str
    images: Callable[[], Sequence[Any]]
    """Arrays or paths."""
    pixel_size: float | None = None


def files(pattern: str) -> Callable[[], list[Path]]:
    return lambda: sorted(DATA.glob(pattern))


def arrays(name: str) -> Callable[[], Array]:
    return lambda: np.load(DATA / name / "test.npz")["image"]


def listed(table: str, column: str, query: str) -> Callable[[], list[Path]]:
    return lambda: [(DATA / table).parent / path for path in pd.read_csv(DATA / table).query(query)[column]]


def unseen_experiments() -> list[Path]:
    sizes = ((360, 360), (640, 512), (347, 260))
    return [path for path in files("dsb2018/*/*/images/*.png")() if Image.open(path).size in sizes]


def brain_slices() -> list[Array]:
    volumes = (np.asarray(nibabel.load(path).dataobj, float) for path in files("hippocampus/imagesTr/*")()[:100])
    return [(255 * volume[..., volume.shape[2] // 2] / volume.max()).astype(np.uint8) for volume in volumes]


CITIES = ["chicago", "nairobi", "catanduanes", "khartoum", "paris", "shanghai"]
SOURCES = {
    "MNIST": Source("digits", arrays("mnist")),
    "MNIST-M": Source("digits", arrays("mnist_m")),
    "SVHN": Source("digits", arrays("svhn")),
    "USPS": Source("digits", arrays("usps")),
    "CIFAR-10": Source("photographs", arrays("cifar10")),
    "PACS photo": Source("photographs", files("pacs/photo/*/*")),
    "PACS sketch": Source("drawings", files("pacs/sketch/*/*")),
    "PACS cartoon": Source("drawings", files("pacs/cartoon/*/*")),
    "BRCA-M2C": Source("tissue", listed("til_brca_m2c/metadata.csv", "path", "partition == 'test'")),
    "MoNuSAC": Source("tissue", files("til_monusac/images/**/*.png")),
    "Mitoses": Source("tissue", files("mitosis/**/*.png")),
    "MoNuSeg": Source("tissue", files("monuseg/images/*"), 0.25e-6),
    "DRIVE": Source("retinas", files("DRIVE/test/images/*")),
    "STARE": Source("retinas", files("STARE/stare-images/*")),
    "CHASE_DB1": Source("retinas", files("CHASE_DB1/*.jpg")),
    "DSB 2018": Source("fluorescence", unseen_experiments),
    "Six cities": Source("aerial", listed("aerial/index.csv", "image", f"city in {CITIES}"), 0.3),
    "xBD": Source("aerial", files("xbd/images/*"), 0.5),
    "Accra": Source("aerial", files("accra/*_i.jpg"), 0.05),
    "Dubai": Source("aerial", files("dubai/*/images/*")),
    "Chest X-rays": Source("X-rays", files("lungs/images/*")),
    "Hippocampus": Source("MRI", brain_slices),
}


class Scope(NamedTuple):
    kinds: tuple[str, ...]
    views: int
    """For `fit_novelty`: several times its default. An entry on DINOv2 gets a third of these."""
    own: str = ""
    """The test part of its training set, which is no unseen source."""
    unclear: str = ""
    """A kind that is neither its own nor plainly another."""


SCOPES = {
    "buildings": Scope(("aerial",), 1800),
    "cifar10": Scope(("photographs",), 3000, "CIFAR-10", "drawings"),
    "digits": Scope(("digits",), 5000, "MNIST"),
    "mitosis": Scope(("tissue",), 3000),
    "nuclei": Scope(("fluorescence", "tissue"), 1800),
    "til": Scope(("tissue",), 2000),
    "vessels": Scope(("retinas",), 500, "DRIVE"),
}


def scope_of(name: str) -> Scope:
    return SCOPES[name.partition("_")[0]]


def role(name: str, source: str) -> str | None:
    scope, kind = scope_of(name), SOURCES[source].kind
    if kind == scope.unclear:
        return None
    return "own" if source == scope.own else "same" if kind in scope.kinds else "other"


@functools.cache
def shuffled(source: str) -> list[Any]:
    images = SOURCES[source].images()
    return [images[i] for i in np.random.default_rng(0).permutation(len(images))[:200]]


@functools.cache
def read(path: Path) -> Array:
    return kc.data.read_image(path, channels=3)


def sample(name: str, task: kc.tasks.Task, source: str) -> list[tuple[Array, float | None]]:
    """Images of the model's own kind are at its scale. Others come as they are, as they would by mistake."""
    is_other, known, found = role(name, source) == "other", task.description, []
    own, other = (16, 3 if known.image_size else 6) if task.dense else (200, 40)
    pixel_size = SOURCES[source].pixel_size if known.pixel_size and not is_other else None
    for image in shuffled(source)[: other if is_other else own]:
        pixels = read(image) if isinstance(image, Path) else kc.data.as_pixels(image, channels=3)
        if pixel_size or (task.dense and not known.image_size):
            zoom = known.pixel_size / pixel_size if known.pixel_size and pixel_size else 1
            side = round(zoom * (CENTRE if task.dense else known.input_size or CENTRE))
            top, left = (max(0, (length - side) // 2) for length in pixels.shape[:2])
            pixels = pixels[top : top + side, left : left + side]
        found.append((pixels, pixel_size))
    return found


def fit(names: Sequence[str]) -> None:
    """Only the summary in each model's archive changes, so that its weights stay as they were released."""
    for name in names:
        folder, card = Path(__file__).parents[1] / "zoo" / name, kc.zoo.card(name)
        plan = make_plan(kc.training.Recipe.read(folder / "recipe.toml").updated({"test": []}))
        views = scope_of(name).views // (3 if "fetches" in card else 1)
        (carrier,) = carriers(fit_novelty(name, plan.splits.train, views=views))
        with tempfile.TemporaryDirectory() as scratch:
            carrier.save_assets(scratch)
            with zipfile.ZipFile(folder / "model.keras") as old, zipfile.ZipFile(Path(scratch, "new"), "w") as new:
                for member in (member for member in old.infolist() if not member.filename.endswith(SUMMARY)):
                    new.writestr(member, old.read(member))
                new.writestr(zipfile.ZipInfo(f"assets/layers/described/{SUMMARY}"), Path(scratch, SUMMARY).read_bytes())
            (folder / "model.keras").write_bytes(Path(scratch, "new").read_bytes())
        for text in (folder / "card.json", folder / "README.md"):
            updated = text.read_text("utf-8").replace(card["sha256"]["model.keras"], sha256(folder / "model.keras"))
            text.write_text(updated, "utf-8")
        print(name, Predictor(name).summary_digest, flush=True)


def flags(names: Sequence[str]) -> None:
    record = {}
    for name in names:
        predictor, sources = Predictor(name), {}
        for source in (source for source in SOURCES if role(name, source)):
            novelty, unfamiliar = np.transpose(predictor.novelties(sample(name, predictor.task, source)))
            found = {"images": len(novelty), "flagged": int(unfamiliar.sum()), "median": round(np.median(novelty), 2)}
            sources[source] = {"role": role(name, source), **found}
        record[name] = {"summary": predictor.summary_digest, "sources": sources}
    print_table(
        ["Model", "Other kinds, % flagged", "The same kind from elsewhere"],
        (
            [f"`{name}`", *(share(one["sources"], x) for x in ("other", "same"))]
            for name, one in keep("flags", record).items()
        ),
    )


def share(sources: dict[str, Any], wanted: str) -> str:
    """The percentage that is flagged, with every source counting alike."""
    chosen = [one for one in sources.values() if one["role"] == wanted]
    return f"{100 * np.mean([one['flagged'] / one['images'] for one in chosen]):.1f}" if chosen else ""


def speed(names: Sequence[str], rounds: int = 21) -> None:
    """The CPU time of `kc.predict` on arrays, with the summary and without. They take turns."""
    record, random = {}, np.random.default_rng(0)
    for name in names:
        models, times = (kc.zoo.load(name), kc.zoo.load(name)), np.empty((rounds + 1, 2))
        carriers(models[1])[0].summary, task = None, kc.tasks.task_of(models[0])
        side = 584 if task.dense else task.description.input_size
        images = random.integers(256, size=(2**18 // side**2 + 1, side, side, 3), dtype="uint8")
        for turn in range(rounds + 1):
            for i in (turn % 2, 1 - turn % 2):
                start = time.process_time()
                kc.predict(models[i], images, pixel_size=task.description.pixel_size)
                times[turn, i] = time.process_time() - start
        ratio = round(np.median(times[1:, 0] / times[1:, 1]), 3)
        record[name] = {"images": len(images), "side": side, "ratio": ratio}
    rows = keep("speed", record).items()
    print_table(["Model", "Added time"], ([f"`{name}`", f"{one['ratio'] - 1:.1%}"] for name, one in rows))


def keep(table: str, found: dict[str, Any]) -> dict[str, Any]:
    record = json.loads(RECORD.read_bytes()) if RECORD.exists() else {}
    merged: dict[str, Any] = record.get(table, {}) | found
    write_json(RECORD, record | {"format": 1, "hardware": hardware_name(), "versions": versions(), table: merged})
    return merged


if __name__ == "__main__":
    commands: dict[str, Callable[[Sequence[str]], None]] = {"fit": fit, "flags": flags, "speed": speed}
    if not sys.argv[1:] or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](sys.argv[2:] or kc.zoo.list_models())
