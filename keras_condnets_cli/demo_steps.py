"""The demo's data and pictures: scikit-learn's digits, and scikit-image's retina (Mikael Häggström, CC0)."""

from pathlib import Path

import keras
import numpy as np
import skimage.data
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

import keras_condnets as kc
from keras_condnets.storage import staged
from keras_condnets.types import Array

type Digits = tuple[Array, Array]
SIDE, FOR_TRAINING, SHOWN = 28, 1200, 8
HARDEST, UNLABELLED = "on a photograph", 600


def handwriting() -> tuple[Digits, Digits]:
    """Digits to fine-tune on and digits to test on, enlarged from 8 px and framed as MNIST's are."""
    digits = load_digits()
    enlarged = keras.ops.image.resize(digits.images[..., None].astype("float32") / 16, (20, 17), "bicubic")
    ink = np.clip(np.asarray(enlarged) * 1.6 - 0.4, 0, 1)
    images = np.pad(ink * 255, [(0, 0), (4, 4), (6, 5), (0, 0)]).repeat(3, axis=-1)
    return (images[:FOR_TRAINING], digits.target[:FOR_TRAINING]), (images[FOR_TRAINING:], digits.target[FOR_TRAINING:])


def appearances(images: Array) -> dict[str, Array]:
    """The same digits as other cameras and papers would show them."""
    random, ink = np.random.default_rng(0), images / 255
    photo = load_sample_image("china.jpg").astype("float32")
    corners = random.integers(np.subtract(photo.shape[:2], SIDE), size=(len(images), 2))
    scenes = np.stack([photo[y : y + SIDE, x : x + SIDE] for y, x in corners])
    paper, pen = random.uniform(0, 255, (2, len(images), 1, 1, 3))
    changed = {
        "white on black": images,
        "black on white": 255 - images,
        "faint": 120 + 25 * ink,
        "random colours": paper + (pen - paper) * ink,
        HARDEST: np.abs(scenes - images),
    }
    return {name: pixels.round().astype("uint8") for name, pixels in changed.items()}


def classify(model: keras.Model, images: Array) -> Array:
    return np.asarray(model.predict(images, batch_size=128, verbose=0).argmax(axis=-1))


def adapt(images: Array, out: Path, overwrite: bool) -> kc.training.Run:
    unlabelled = appearances(images[:UNLABELLED])[HARDEST]
    return kc.adapt_to("digits_nsl", unlabelled, out, steps=72, overwrite=overwrite, verbose=False)


def fine_tune(model: keras.Model, images: Array, labels: Array, path: Path) -> None:
    keras.utils.set_random_seed(0)
    model.compile(keras.optimizers.Adam(3e-4), "sparse_categorical_crossentropy")
    model.fit(images, labels, batch_size=40, epochs=3, verbose=0)
    with staged(path) as draft:
        model.save(draft)


def draw(appearances: dict[str, Array], labels: Array, predictions: dict[str, dict[str, Array]], path: Path) -> None:
    """A row for each appearance: the first digits, and each model's accuracy on all of them."""
    figure = Figure(figsize=(10, 0.85 * len(appearances) + 0.6), layout="constrained")
    grid = figure.subplots(len(appearances), 2, width_ratios=(3, 2))
    for (examples, bars), (appearance, images) in zip(grid, appearances.items(), strict=True):
        examples.imshow(np.hstack(list(np.pad(images[:SHOWN], [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=255))))
        examples.set(xticks=[], yticks=[], frame_on=False)
        examples.set_ylabel(appearance, rotation=0, ha="right", va="center")
        accuracies = [100 * (predicted[appearance] == labels).mean() for predicted in predictions.values()]
        bars.bar_label(bars.barh(list(predictions), accuracies, color=("#a0a4ab", "#1f6fb2")), fmt="%.0f%%", padding=3)
        bars.set(xlim=(0, 112), ylim=(1.7, -0.7), xticks=[], frame_on=False)
        bars.tick_params(length=0)
    grid[0, 1].set_title(f"Accuracy on {len(labels)} digits", fontsize=10)
    grid[0, 0].set_title("Both models were trained on MNIST alone", fontsize=10)
    with staged(path) as draft:
        figure.savefig(draft, dpi=110)


def draw_readings(images: Array, labels: Array, readings: dict[str, Array], path: Path) -> None:
    """The first digits, above what each model reads in them. Mistakes are red and boxed."""
    figure, count = Figure(figsize=(10, 1.75), layout="constrained"), 2 * SHOWN
    axes = figure.subplots()
    axes.imshow(np.hstack(list(images[:count])), extent=(-0.5, count - 0.5, 0, 1))
    axes.set(ylim=(-0.6 * len(readings) - 0.1, 1), xticks=[], frame_on=False)
    axes.set_title(f"digits_nsl, adapted without labels. Accuracy is on all {len(labels)} digits", fontsize=10)
    rows, wrong = -0.6 * np.arange(len(readings)) - 0.35, {"color": "#c62828", "bbox": {"fc": "none", "ec": "#c62828"}}
    axes.set_yticks(rows, [f"{name}: {(read == labels).mean():.0%}" for name, read in readings.items()])
    axes.tick_params(length=0)
    for y, read in zip(rows, readings.values(), strict=True):
        for x in range(count):
            axes.text(x, y, str(read[x]), wrong if read[x] != labels[x] else None, ha="center", va="center")
    with staged(path) as draft:
        figure.savefig(draft, dpi=110)


def save_samples(appearances: dict[str, Array], folder: Path) -> None:
    for i, (appearance, images) in enumerate(appearances.items()):
        with staged(folder / f"{appearance.replace(' ', '_')}.png") as draft:
            Image.fromarray(images[i]).save(draft)


def segment_retina(path: Path) -> dict[str, kc.inference.Prediction]:
    """Save the photograph beside its vessels, and return its result with that of a very different image."""
    photograph = skimage.data.retina()
    retina, other = kc.predict("vessels_nsl", [photograph, load_sample_image("china.jpg")])
    vessels = np.repeat(255 * retina.mask[..., None], 3, axis=-1).astype("uint8")
    with staged(path) as draft:
        Image.fromarray(np.hstack([photograph, vessels])).resize((1400, 700), Image.Resampling.LANCZOS).save(draft)
    return {"this retina": retina, "a photograph of a pagoda": other}
