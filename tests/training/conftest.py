import numpy as np
import pytest
from PIL import Image

from tests.files import noise  # noqa: F401


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """A manifest of upright and lying stripes from three sites, each with its own tint."""
    folder, random = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    rows = ["image,label,site"]
    for i in range(72):
        pattern = np.sin(np.arange(28) + random.uniform(0, 6))[:, None, None] * np.ones((28, 28, 3))
        pixels = 100 + 50 * (pattern.swapaxes(0, 1) if i % 2 else pattern) + 60 * np.eye(3)[i % 3]
        Image.fromarray(random.normal(pixels, 5).astype("uint8")).save(folder / f"{i}.png")
        rows.append(f"{i}.png,{'upright' if i % 2 else 'lying'},{'abc'[i % 3]}")
    (folder / "stripes.csv").write_text("\n".join(rows))
    return folder / "stripes.csv"


@pytest.fixture(scope="session")
def discs(tmp_path_factory):
    """Bright discs on noise, with a mask and a list of centres for each image."""
    folder, random = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    y, x = np.mgrid[:40, :52]
    for i in range(10):
        centres = np.array([[12, 10], [38, 12], [24, 29]]) + random.integers(-4, 5, (3, 2))
        mask = np.any([np.hypot(x - cx, y - cy) < 5 for cx, cy in centres], axis=0)
        Image.fromarray(random.normal(60 + 120 * mask, 8).astype("uint8")).save(folder / f"{i}.png")
        Image.fromarray(mask).save(folder / f"{i}_mask.png")
        np.savetxt(folder / f"{i}.csv", centres, "%d", ",", header="x,y", comments="")
    (folder / "masks.csv").write_text("image,mask\n" + "".join(f"{i}.png,{i}_mask.png\n" for i in range(10)))
    (folder / "points.csv").write_text("image,points\n" + "".join(f"{i}.png,{i}.csv\n" for i in range(10)))
    return folder


@pytest.fixture
def recipe(stripes):
    from keras_condnets.training import Recipe

    return Recipe.parse(
        {
            "data": {"source": stripes, "columns": {"domain": "site"}, "hold_out": "c", "validation": 0.25},
            "model": {"from": "digit_net"},
            "training": {"epochs": 3, "batch_size": 8, "learning_rate": 1e-3},
        }
    )
