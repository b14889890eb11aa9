"""How long each feature takes from Python and from the shell: python benchmarks/commands.py [TABLE ...]"""

import contextlib
import functools
import io
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from timing import Rows, milliseconds, print_tables

import keras_condnets as kc
from keras_condnets.runtime import stalls_on_one_image

CLASSIFIER, SEGMENTER = "digits_nsl", "vessels_nsl"
SCRATCH = tempfile.TemporaryDirectory()
FRESH = (Path(SCRATCH.name, str(i)) for i in itertools.count())
random = np.random.default_rng(0)


def shell(*arguments: object) -> None:
    program = Path(sys.executable).with_name("keras-condnets")
    subprocess.run([program, *map(str, arguments)], check=True, capture_output=True)


def latency() -> Rows:
    yield ["What", "ms"]
    long: dict[str, Callable[[], object]] = {}
    runs = {
        "`keras-condnets --help`": lambda: shell("--help"),
        "`keras-condnets list`": lambda: shell("list"),
    }
    for name, side in ((CLASSIFIER, 28), (SEGMENTER, 584)):
        runs[f"`kc.zoo.load`, `{name}`"] = functools.partial(kc.zoo.load, name)
        saved = tf.saved_model.load(str(kc.serving.export(name, next(FRESH))))
        for batch, times in ((1, runs), (64, long if name == SEGMENTER else runs)):
            images = tf.constant(random.uniform(0, 255, (batch, side, side, 3)), "float32")
            label = f"SavedModel of `{name}`, {batch} x {side} x {side}"
            times[label] = lambda saved=saved, images=images: saved.signatures["serving_default"](images)
    for what, taken in (milliseconds(runs, rounds=3) | milliseconds(long, rounds=1)).items():
        yield [what, f"{taken:.1f}"]


def repeated() -> Rows:
    """`kc.predict` on one array, with a model that it has met before, against that model's traced forward pass."""
    yield ["Model", "Image", "Bare model, ms", "`kc.predict`, ms", "Ratio"]
    for name, side in ((CLASSIFIER, 28), (SEGMENTER, 584), ("buildings_conditional", 1024)):
        model, image = kc.zoo.load(name), random.integers(256, size=(side, side, 3), dtype="uint8")
        copies = tf.constant(np.stack([image] * (1 + stalls_on_one_image())), "float32")
        runs = {
            "bare": functools.partial(tf.function(model), copies),
            "predict": functools.partial(kc.predict, model, image, pixel_size=kc.models.describe(model).pixel_size),
        }
        bare, whole = milliseconds(runs, rounds=3).values()
        yield [f"`{name}`", f"{side} x {side}", f"{bare:.1f}", f"{whole:.1f}", f"{whole / bare:.2f}x"]


@functools.cache
def manifest(count: int, dense: bool) -> Path:
    """PNG files of noise in mixed sizes, from three sites, with labels or masks. They lie in `images/` beside it."""
    (images := next(FRESH) / "images").mkdir(parents=True)
    rows = [f"image,{'mask' if dense else 'label'},domain"]
    for i in range(count):
        size = random.integers(*((500, 700) if dense else (20, 80)), 2)
        Image.fromarray(random.integers(256, size=(*size, 3), dtype="uint8")).save(images / f"{i}.png")
        if dense:
            Image.fromarray(random.random(size) > 0.9).save(images.parent / f"{i}.png")
        rows.append(f"images/{i}.png,{f'{i}.png' if dense else i % 10},{'abc'[i % 3]}")
    (path := images.parent / "manifest.csv").write_text("\n".join(rows))
    return path


def ways(command: str, model: str, data: Path) -> tuple[Callable[[], object], list[object]]:
    """One job as a call in Python, and as the arguments of the command."""
    changes = {"model.from": model, "training.epochs": 1}
    settings = [word for key, value in changes.items() for word in ("--set", f"{key}={value}")]
    images, out = data.parent / "images", next(FRESH)
    return {
        "predict": (lambda: kc.predict(model, images, out), [model, images]),
        "check": (lambda: kc.training.check(data, out), [data]),
        "evaluate": (lambda: kc.evaluate(model, data, out), [model, data]),
        "train": (lambda: kc.train(data, out, changes=changes), [data, *settings]),
    }[command]


def seconds(job: Callable[..., object], *arguments: object) -> str:
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        job(*arguments)
    return f"{time.perf_counter() - start:.1f}"


def stock_fit(count: int) -> Callable[[], object]:
    model, images = kc.zoo.load(CLASSIFIER), random.integers(256, size=(count, 28, 28, 3), dtype="uint8")
    model.compile("adam", "sparse_categorical_crossentropy")
    return lambda: model.fit(images, np.arange(count) % 10, verbose=0)


def jobs() -> Rows:
    """Each is run once, so its time includes tracing. Training is for one epoch."""
    yield ["Job", "Usual size", "Python, s", "Ten times the size", "Shell, s", "Ten times the size"]
    yield ["`import keras`", "", "", "", seconds(subprocess.getoutput, f"{sys.executable} -c 'import keras'"), ""]
    yield [f"Stock `fit`, `{CLASSIFIER}`", "1000 images", *(seconds(stock_fit(n)) for n in (1000, 10000)), "", ""]
    cases = [(command, CLASSIFIER, 1000) for command in ("check", "predict", "evaluate", "train")]
    cases += [("predict", model, 2) for model in (SEGMENTER, "nuclei_instances", "buildings_conditional")]
    for command, model, count in cases:
        both = [ways(command, model, manifest(n, model != CLASSIFIER)) for n in (count, 10 * count)]
        in_python = [seconds(call) for call, _ in both]
        in_shell = [seconds(shell, command, *arguments, "--out", next(FRESH)) for _, arguments in both]
        job = "`check`" if command == "check" else f"`{command}`, `{model}`"
        yield [job, f"{count} files", *in_python, *in_shell]
    for model in (CLASSIFIER, SEGMENTER):
        in_python, in_shell = (
            seconds(kc.serving.export, model, next(FRESH)),
            seconds(shell, "export", model, next(FRESH)),
        )
        yield [f"`export`, `{model}`", "", in_python, "", in_shell, ""]


if __name__ == "__main__":
    with SCRATCH:
        print_tables([latency, repeated, jobs])
