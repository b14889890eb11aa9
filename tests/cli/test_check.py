import json

import numpy as np
from PIL import Image
from typer.testing import CliRunner

from keras_condnets_cli.main import app


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


def write_tiles(folder, count):
    random, rows = np.random.default_rng(0), ["image,mask,site,pixel_size"]
    Image.fromarray(np.arange(32 * 32).reshape(32, 32) < 256).save(folder / "mask.png")
    for i in range(count):
        Image.fromarray(random.integers(0, 4000, (32, 32), np.uint16)).save(folder / f"${i}^$.png")
        rows.append(f"${i}^$.png,mask.png,{'abc'[i % 3]},0.5um")
    (folder / "m.csv").write_text("\n".join(rows))
    return folder / "m.csv"


def test_it_shows_what_training_would_see(tmp_path):
    manifest, out = write_tiles(tmp_path, 9), tmp_path / "out"
    result = check(manifest, "--hold-out", "c", "--out", out)
    assert result.exit_code == 0
    for expected in ["Task: segmentation", "0.5 um per pixel", "0 to 4095", "held-out domain c", "No problems"]:
        assert expected in result.output
    found = json.loads((out / "check.json").read_text())
    assert found["classes"] == {"background": 9 * 768, "foreground": 9 * 256}
    assert found["domains"]["c"] == {"train": 0, "validation": 0, "test": 3, "left out": 0}
    red, _, blue = np.moveaxis(np.asarray(Image.open(out / "check.png").convert("RGB"), int), -1, 0)
    assert 0.15 < np.mean(blue > red + 50) < 0.25  # The tint of the top quarter of each grey image.
    assert "--overwrite" in check(manifest, "--out", out).stderr


def test_a_problem_is_a_failing_status_beside_all_that_could_be_found(tmp_path):
    result = check(write_tiles(tmp_path, 1))
    assert (result.exit_code, "Task: segmentation" in result.stdout) == (1, True)
    assert "No validation set" in result.stderr
    (tmp_path / "mask.png").unlink()
    result = check(tmp_path / "m.csv")
    assert (result.exit_code, "mask.png" in result.stderr) == (1, True)
