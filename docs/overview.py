"""Draw the README's picture: python docs/overview.py

It needs `dsb2018` and `aerial` in KERAS_CONDNETS_DATA. No model was trained on its image's camera, experiment or city.
"""

import os
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.data import retina

import keras_condnets as kc
from keras_condnets.inference.overlays import overlay
from keras_condnets.types import Array

DATA, SIDE, GAP = Path(os.environ["KERAS_CONDNETS_DATA"]), 400, 8


def panel(name: str, image: Array, pixel_size: float | None = None) -> Array:
    model = kc.zoo.load(name)
    task, result = kc.tasks.task_of(model), kc.predict(model, image, pixel_size=pixel_size)
    shown = overlay(image, getattr(result, task.output), task, SIDE)
    return np.pad(shown, [(0, 0), (0, GAP), (0, 0)], constant_values=255)


def main() -> None:
    nuclei = next(path for path in sorted(DATA.glob("dsb2018/*/*/images/*.png")) if Image.open(path).size == (360, 360))
    panels = [
        panel("vessels_nsl", retina()),
        panel("nuclei_instances", kc.data.read_image(nuclei, channels=3)),
        panel("buildings_instances", kc.data.read_image(DATA / "aerial/images/chicago__chicago1_0.png"), 0.3),
    ]
    Image.fromarray(np.hstack(panels)[:, :-GAP]).save(Path(__file__).parent / "images/overview.jpg", quality=90)


if __name__ == "__main__":
    main()
