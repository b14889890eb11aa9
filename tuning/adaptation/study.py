"""What `adapt` gains and whether it harms, scored on images that it did not see.

    python tuning/adaptation/study.py [--seeds 0 1 2] [--mitosis RUN] [CASE...]

It reads $KERAS_CONDNETS_DATA, skips the runs that results/ holds already, and writes the table in docs/adapt.md.
RUN is what tuning/default/mitosis.toml trains.
"""

import argparse
import json
import os
import re
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

import keras_condnets as kc
from keras_condnets.data import DataOptions, Dataset
from keras_condnets.evaluation.scoring import dataset_stats
from keras_condnets.models.graph import all_layers
from keras_condnets.runtime import disposable_graphs
from keras_condnets.storage import write_json, write_text

HERE = Path(__file__).parent
RESULTS, PAGE = HERE / "results", HERE.parents[1] / "docs/adapt.md"
UNSEEN_NUCLEI = {"domain": ["360x360", "640x512", "347x260"]}


class Case(NamedTuple):
    title: str
    model: str
    metric: str
    parts: Callable[[], tuple[Any, Dataset]]
    """The images to adapt to, as arrays or a dataset whose labels are not passed on, and the dataset to score."""
    pixel_size: float | None = None
    modulation_only: bool = False


@cache
def _load(name: str, options: str, class_names: tuple[str, ...] | None) -> Dataset:
    path = Path(os.environ["KERAS_CONDNETS_DATA"], name)
    return kc.data.load(path, DataOptions.model_validate_json(options), class_names=class_names, channels=3)


def load(name: str, class_names: tuple[str, ...] | None = None, **options: Any) -> Dataset:
    return _load(name, json.dumps(options), class_names)


def images(dataset: Dataset) -> list[np.ndarray]:
    return [dataset.image(i) for i in range(len(dataset))]


def cut(dataset: Dataset, first: int, last: int) -> tuple[Dataset, Dataset]:
    return dataset.select(slice(first)), dataset.select(slice(-last, None))


def svhn(keep: Callable[[np.ndarray], np.ndarray] = np.isfinite, in_test: bool = False, count: int = 1500) -> Any:
    known, test = cut(load("svhn/test.npz"), 7000, 3000)
    return known.select(keep(known.labels)).select(slice(count)), test.select(keep(test.labels)) if in_test else test


def with_empty(known: Dataset, test: Dataset) -> Any:
    """As many fields of one colour with sensor noise as there are images."""
    random, shape = np.random.default_rng(0), known.image(0).shape
    empty = [random.normal(random.uniform(30, 220, 3), 3, shape).clip(0, 255).astype(np.uint8) for _ in known.labels]
    return [*images(known), *empty], test


def xbd(city: str) -> Any:
    """The central 512 px of the last 26 tiles are scored."""
    known, test = cut(load("xbd/manifest.csv", where={"city": [city]}), 48, 26)
    return known, test.central(512)


def countryside() -> Any:
    """Only those quarters of Santa Rosa's tiles that hold no building."""
    known, test = xbd("santa_rosa")
    windows = [(slice(y, y + 256), slice(x, x + 256)) for y in (128, 640) for x in (128, 640)]
    pairs = ((known.image(i), known.target(i)) for i in range(len(known)))
    return [image[window] for image, mask in pairs for window in windows if not mask[window].any()], test


def halves(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Alternate images, or alternate groups if there are any."""
    groups = dataset.table["group"].where(dataset.table["group"] != "", dataset.table["name"])
    odd = np.unique(groups, return_inverse=True)[1] % 2 == 1
    return dataset.select(~odd), dataset.select(odd)


def nuclei(**options: Any) -> Any:
    return halves(load("dsb2018", task="detection", where=UNSEEN_NUCLEI, **options))


def by_split(dataset: Dataset) -> tuple[Dataset, Dataset]:
    return dataset.select(dataset.table["split"] == "train"), dataset.select(dataset.table["split"] == "test")


def mitosis() -> Any:
    return halves(load("mitosis/manifest.csv", ("normal", "atypical"), where={"domain": ["AtNorM-MD"]}))


def three(labels: np.ndarray) -> np.ndarray:
    return np.isin(labels, (0, 3, 4))


def rare_five(labels: np.ndarray) -> np.ndarray:
    return (labels != 5) | (np.arange(len(labels)) % 20 == 0)


DIGITS, BUILDINGS = ("digits_robust", "accuracy"), ("buildings_conditional", "iou")
VESSELS, NUCLEI = ("vessels_nsl", "dice"), ("nuclei_nsl", "f_score")
DIM = {"kind": "contrast", "factor": 0.1}
CASES = {
    "svhn": Case("Digits to SVHN", *DIGITS, lambda: svhn(count=7000)),
    "mnist_m": Case("Digits to MNIST-M, uncropped", *DIGITS, lambda: cut(load("mnist_m/test.npz"), 6000, 3000)),
    "panama_city": Case("Buildings to Panama City (xBD)", *BUILDINGS, lambda: xbd("panama_city"), 0.5),
    "santa_rosa": Case("Buildings to Santa Rosa (xBD)", *BUILDINGS, lambda: xbd("santa_rosa"), 0.5),
    "chase": Case("Vessels to CHASE_DB1", *VESSELS, lambda: cut(load("CHASE_DB1"), 14, 14)),
    "dim_nuclei": Case("Nuclei to a tenth of the contrast", *NUCLEI, lambda: nuclei(appearance=DIM)),
    "mitosis": Case("Mitoses to AtNorM-MD, on DINOv2", "mitosis", "balanced_accuracy", mitosis),
    "monusac": Case(
        "Lymphocytes to MoNuSAC", "til_conditional", "auc", lambda: halves(load("til_monusac/metadata.csv")), 5e-7
    ),
    "three_classes": Case("SVHN with only 0, 3 and 4", *DIGITS, lambda: svhn(three, in_test=True)),
    "rare_class": Case(
        "SVHN where 1 image in 200 is a 5", "digits_robust", "balanced_accuracy", lambda: svhn(rare_five)
    ),
    "few": Case("SVHN, 100 images", *DIGITS, lambda: svhn(count=100)),
    "half_empty": Case("SVHN, half of the images empty", *DIGITS, lambda: with_empty(*svhn(count=750))),
    "no_buildings": Case("Santa Rosa, only images without a building", *BUILDINGS, countryside, 0.5),
    "mnist": Case("Digits to MNIST, their training domain", *DIGITS, lambda: cut(load("mnist/test.npz"), 1500, 3000)),
    "drive": Case("Vessels to DRIVE, their training domain", *VESSELS, lambda: by_split(load("DRIVE"))),
    "nuclei": Case("Nuclei at full contrast", *NUCLEI, nuclei),
    "modulation": Case("Santa Rosa, modulation alone", *BUILDINGS, lambda: xbd("santa_rosa"), 0.5, True),
}


def freeze_all_but_modulation(model: keras.Model) -> None:
    """What learns is the scale and shift of each conditional normalisation, and how the condition moves them."""
    for layer in all_layers(model):
        layer.trainable = isinstance(layer, kc.layers.ConditionalNormalization)


def scores(model: keras.Model, test: Dataset) -> dict[str, float | None]:
    predictor = kc.inference.Predictor(model)
    return predictor.task.scores(dataset_stats(predictor, test))


def run(case: Case, source: str, seed: int, before: dict[str, float | None] | None) -> dict[str, Any]:
    known, test = case.parts()
    given, model = images(known) if isinstance(known, Dataset) else known, kc.zoo.load(source)
    if case.modulation_only:
        freeze_all_but_modulation(model)
    before, began = before or scores(model, test), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        adapted = kc.adapt_to(model, given, Path(folder, "run"), pixel_size=case.pixel_size, seed=seed)
        seconds, record = time.process_time() - began, adapted.card["adaptation"]
        after = scores(adapted.model, test) if record["adapted"] else before
    return {
        "before": before,
        "after": after,
        "scored": len(test),
        "fingerprint": test.fingerprint(),
        "learning_weights": sum(int(np.prod(weight.shape)) for weight in model.trainable_weights),
        "cpu_seconds": round(seconds),
        **{key: record[key] for key in ("adapted", "verdict", "images", "steps", "unfamiliar", "checks")},
        **{key: adapted.card["run"][key] for key in ("hardware", "versions")},
    }


def recorded(name: str) -> dict[str, Any]:
    """A case's runs, by seed."""
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_bytes())["runs"] if path.exists() else {}


def table() -> str:
    lines = [
        "| Case | Images | Score | Before | After, by seed | Change | CPU seconds |",
        "| --- | ---: | --- | ---: | --- | ---: | ---: |",
    ]
    for name, case in CASES.items():
        if runs := list(recorded(name).values()):
            before, after = 100 * runs[0]["before"][case.metric], [100 * run["after"][case.metric] for run in runs]
            seeds = ", ".join(f"{x:.1f}" if run["adapted"] else "kept" for x, run in zip(after, runs, strict=True))
            metric = {"iou": "IoU", "auc": "AUC", "f_score": "F-score", "dice": "Dice"}.get(case.metric, case.metric)
            cells = (case.title, f"{runs[0]['images']:,}", metric.replace("_", " "), f"{before:.1f}", seeds)
            seconds = np.mean([run["cpu_seconds"] for run in runs])
            lines.append(f"| {' | '.join(cells)} | {np.mean(after) - before:+.1f} | {seconds:.0f} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seeds", nargs="*", default=["0", "1", "2"])
    parser.add_argument("--mitosis", metavar="RUN", default="runs/mitosis")
    arguments = parser.parse_args()
    for name in arguments.cases or CASES:
        case, runs = CASES[name], recorded(name)
        for seed in (seed for seed in arguments.seeds if seed not in runs):
            source = arguments.mitosis if case.model == "mitosis" else case.model
            with disposable_graphs():
                runs[seed] = run(case, source, int(seed), next((run["before"] for run in runs.values()), None))
            write_json(RESULTS / f"{name}.json", {"format": 1, "runs": runs})
    page = PAGE.read_text(encoding="utf-8")
    write_text(PAGE, re.sub(r"(?s)(?<=<!-- study -->\n).*(?=<!-- /study -->)", table(), page))


if __name__ == "__main__":
    main()
