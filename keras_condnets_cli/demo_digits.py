"""The demo's digits: real handwriting that scikit-learn ships, in several appearances."""

from pathlib import Path
from typing import TypeAlias

import keras
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from keras_condnets.types import Array

Digits: TypeAlias = tuple[Array, Array]
SIDE, FOR_TRAINING, SHOWN = 28, 1200, 8


def handwriting() -> tuple[Digits, Digits]:
    """Digits to fine-tune on and digits to test on, enlarged from 8 px and framed as MNIST's are."""
    digits = load_digits()
    enlarged = keras.ops.image.resize(digits.images[..., None].astype("float32") / 16, (20, 17), "bicubic")
    ink = np.clip(np.asarray(enlarged) * 1.6 - 0.4, 0, 1)
    images = np.pad(ink * 255, [(0, 0), (4, 4), (6, 5), (0, 0)]).repeat(3, axis=-1)
    return (images[:FOR_TRAINING], digits.target[:FOR_TRAINING]), (images[FOR_TRAINING:], digits.target[FOR_TRAINING:])


def looks(images: Array) -> dict[str, Array]:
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
        "on a photograph": np.abs(scenes - images),
    }
    return {name: pixels.round().astype("uint8") for name, pixels in changed.items()}


def read(model: keras.Model, images: Array) -> Array:
    return np.asarray(model.predict(images, batch_size=128, verbose=0).argmax(axis=-1))


def fine_tune(model: keras.Model, images: Array, labels: Array) -> None:
    keras.utils.set_random_seed(0)
    model.compile(keras.optimizers.Adam(3e-4), "sparse_categorical_crossentropy")
    model.fit(images, labels, batch_size=40, epochs=3, verbose=0)


def draw(looks: dict[str, Array], labels: Array, answers: dict[str, dict[str, Array]], path: Path) -> None:
    """A row for each appearance: the first digits, and each model's accuracy on all of them."""
    figure = Figure(figsize=(10, 0.85 * len(looks) + 0.6), layout="constrained")
    grid = figure.subplots(len(looks), 2, width_ratios=(3, 2))
    for (examples, bars), (look, images) in zip(grid, looks.items(), strict=True):
        examples.imshow(np.hstack(list(np.pad(images[:SHOWN], [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=255))))
        examples.set(xticks=[], yticks=[], frame_on=False)
        examples.set_ylabel(look, rotation=0, ha="right", va="center")
        accuracies = [100 * (answer[look] == labels).mean() for answer in answers.values()]
        bars.bar_label(bars.barh(list(answers), accuracies, color=("#a0a4ab", "#1f6fb2")), fmt="%.0f%%", padding=3)
        bars.set(xlim=(0, 112), ylim=(1.7, -0.7), xticks=[], frame_on=False)
        bars.tick_params(length=0)
    grid[0, 1].set_title(f"Accuracy on {len(labels)} digits", fontsize=10)
    grid[0, 0].set_title("Both models were trained on MNIST alone", fontsize=10)
    figure.savefig(path, dpi=110)


def save_samples(looks: dict[str, Array], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for i, (look, images) in enumerate(looks.items()):
        Image.fromarray(images[i]).save(folder / f"{look.replace(' ', '_')}.png")
