import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import keras_condnets as kc


def brightness_model(task, class_names):
    """Says the second class, or a point, where the first channel is bright: the logit is (value - 128) / 16."""
    image = keras.Input((None, None, 3))
    x = kc.layers.Described(kc.layers.Description(task, class_names))(image)
    x = keras.layers.GlobalAveragePooling2D()(x) if task == "classification" else x
    head = keras.layers.Dense(len(class_names), activation="sigmoid" if task == "detection" else "softmax")
    model = keras.Model(image, head(x), name="brightness")
    kernel, bias = np.zeros((3, len(class_names))), np.zeros(len(class_names))
    kernel[0, -1], bias[-1] = 1 / 16, -8
    head.set_weights([kernel, bias])
    return model


@pytest.fixture(scope="session")
def by_brightness():
    return brightness_model


@pytest.fixture(scope="session")
def classifier():
    return brightness_model("classification", ("dark", "light"))


@pytest.fixture(scope="session")
def patches(tmp_path_factory):
    """A folder with `all.csv`, and its table. Three sites of six patients; site c's images are the most ambiguous."""
    folder, random = tmp_path_factory.mktemp("patches"), np.random.default_rng(0)
    rows = []
    for i in range(72):
        light, site = i % 2, i // 24
        level = np.clip(random.normal(108 + 40 * light, (10, 20, 60)[site]), 5, 250)
        pixels = random.normal(level, 1, (28, 28, 3)).clip(0, 255).astype("uint8")
        Image.fromarray(pixels).save(folder / f"{i}.png")
        probability = 1 / (1 + np.exp(8 - pixels[..., 0].mean() / 16))
        rows.append((f"{i}.png", ("dark", "light")[light], "abc"[site], f"p{i // 4}", probability))
    table = pd.DataFrame(rows, columns=["image", "label", "site", "patient", "expected"])
    table.to_csv(folder / "all.csv", index=False)
    return folder, table
