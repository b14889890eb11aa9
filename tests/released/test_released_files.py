"""Files that release 0.1.0 wrote still open, and mean what they meant. `make.py` says how they were made."""

import json
import tarfile
from dataclasses import asdict
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.serving.protocol import Manifest
from tests.released.make import ARCHIVE, RUNS, Threshold

ZOO = "buildings_conditional cifar10_nsl digits_nsl digits_plain digits_robust nuclei_nsl til_conditional vessels_nsl"


@pytest.fixture(autouse=True)
def _unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RELEASED", str(tmp_path))


def read(path):
    return json.loads(Path(path).read_bytes())


def contents(pattern):
    found = {path: path.read_bytes() for path in Path().glob(pattern) if path.is_file()}
    assert found
    return found


def keeps(found, stored):
    """Whether every key and value that was `stored` is in `found`, which may have more keys."""
    if isinstance(stored, dict):
        return all(key in found and keeps(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(keeps, found, stored, strict=True))
    return found == (pytest.approx(stored, abs=1e-4) if isinstance(stored, float) else stored)


@pytest.mark.parametrize("name", [*(f"runs/{name}" for name in RUNS), *ZOO.split()])
def test_the_same_input_gives_the_same_output(name):
    with np.load("outputs.npz") as stored:
        found = kc.zoo.load(name)(stored[f"{name} input"].astype("float32"))
        np.testing.assert_allclose(found, stored[f"{name} output"], atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_opens_and_its_command_recognises_it(name):
    stored, before = read(f"runs/{name}/card.json"), contents(f"runs/{name}/**/*")
    assert keeps(kc.zoo.card(f"runs/{name}"), stored)
    description = kc.models.describe(keras.saving.load_model(f"runs/{name}/model.keras"))
    assert keeps(asdict(description), stored["description"])
    for recipe in (f"recipes/{name}.toml", f"runs/{name}/recipe.toml"):
        assert keeps(kc.train(recipe, f"runs/{name}", verbose=False).card, stored)
    assert contents(f"runs/{name}/**/*") == before


def test_another_recipe_needs_overwrite_which_keeps_the_users_files():
    options = {"changes": {"training.epochs": 1}, "verbose": False}
    with pytest.raises(kc.InputError, match="--overwrite"):
        kc.train("recipes/cropped.toml", "runs/cropped", **options)
    Path("runs/cropped/logs/notes.txt").write_text("mine")
    assert len(kc.train("recipes/cropped.toml", "runs/cropped", overwrite=True, **options).card["run"]["history"]) == 1
    assert len(list(Path("runs/cropped/logs").iterdir())) == 2
    assert Path("runs/cropped/logs/notes.txt").read_text() == "mine"
    assert not Path("runs/cropped/identity.txt").exists()


def test_an_unfinished_run_resumes_and_ends_as_the_unbroken_one_did(capsys):
    with pytest.raises(kc.InputError, match="unfinished run with another recipe"):
        kc.train("recipes/conditional.toml", "runs/unfinished", changes={"seed": 1})
    resumed = kc.train("recipes/conditional.toml", "runs/unfinished")
    assert "Resuming after step 8 of 12" in capsys.readouterr().err
    assert keeps(resumed.card["run"]["history"], read("runs/conditional/card.json")["run"]["history"])
    with np.load("outputs.npz") as stored:
        found = resumed.model(stored["runs/conditional input"].astype("float32"))
        np.testing.assert_allclose(found, stored["runs/conditional output"], atol=1e-3)


def test_a_run_is_scored_as_its_report_says():
    stored, found = read("report/report.json"), kc.evaluate("runs/conditional", "data/patches.npz", resamples=20)
    assert stored.keys() <= found.keys()
    assert keeps(found["pooled"], stored["pooled"])
    assert found["data"]["fingerprint"] == stored["data"]["fingerprint"]


def test_a_search_carries_on_without_repeating_a_trial():
    before, table = contents("search/trials/*"), Path("search/leaderboard.csv").read_text()
    with pytest.raises(kc.InputError, match=r"differs from this one in search\.select"):
        kc.tuning.tune("recipes/search.toml", "search", changes={"search.domains": ["a", "c"]}, verbose=False)
    for _ in range(2):  # The first call migrates the identity.
        assert len(kc.tuning.tune("recipes/search.toml", "search", verbose=False).ranked) == 2
    assert (contents("search/trials/*"), Path("search/leaderboard.csv").read_text()) == (before, table)
    assert keeps(read("search/identity.json"), {"format": 2, "search.select": "held_out", "search.domains": ["a", "b"]})


def test_a_study_reuses_its_runs_and_keeps_its_record():
    stored, before = read("study/study.json"), contents("study/runs/**/*")
    kc.tuning.compare("recipes/study.toml", "study", verbose=False)
    assert contents("study/runs/**/*") == before
    assert keeps(read("study/study.json"), {key: stored[key] for key in stored.keys() - {"notes", "verdict"}})


def test_a_ledger_knows_its_model_options_and_files():
    results = kc.predict(Threshold(), ["data/0.png", "data/1.png"], "predictions")
    assert [result.files["mask"] for result in results] == [Path("predictions/0.png"), Path("predictions/1.png")]


def test_a_serving_manifest_describes_its_model():
    manifest, stored = Manifest.parse(Path("manifest.json").read_bytes()), read("manifest.json")
    assert manifest.description == kc.models.describe(kc.zoo.load("runs/masks"))
    assert keeps(asdict(manifest), {key: stored[key] for key in stored.keys() - {"format"}})
