"""Whatever a model has seen stays out of its scores. The oracle is the run's own split, by file name."""

import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets.models.description import seen_images
from keras_condnets.training.plan import make_plan
from keras_condnets_cli.main import app

QUICK = {"training": {"epochs": 1, "steps_per_epoch": 1, "batch_size": 4}, "augment": {}}
TINY = {"from": "cifar_net", "options": {"widths": [4]}}
NOTHING = {"trained": 0, "validated": 0, "same_group": 0, "adapted": 0}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Sites a, b and c are the run's data, and site d is new. Each has 6 patients with 4 images."""
    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for i in range(96):
        Image.fromarray(random.integers(256, size=(12, 12, 3), dtype="uint8")).save(folder / f"{i}.png")
    rows = [(str(folder / f"{i}.png"), "xy"[i % 2], "abcd"[i // 24], f"p{i // 4}") for i in range(96)]
    return pd.DataFrame(rows, columns=["image", "label", "site", "patient"])


def saved(table, folder, name="other.csv"):
    table.to_csv(folder / name, index=False)
    return folder / name


def train(table, folder, model=TINY, test=(), **data):
    data = {"source": saved(table, folder, "own.csv"), "validation": 0.25, **data}
    return kc.train({"data": data, "model": model, "test": test, **QUICK}, folder / "run", verbose=False)


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    return train(table[:72], tmp_path_factory.mktemp("first"), hold_out="c")


@pytest.fixture(scope="module")
def parts(run, table):
    splits = make_plan(kc.training.Recipe.read(run.path / "recipe.toml")).splits
    found = [table[table["image"].isin(part.table["name"])] for part in splits[:3]]
    assert list(map(len, found)) == [36, 12, 24]
    return found


@pytest.fixture
def released(run, parts, tmp_path):
    """The run as format 1 had it: no digests in the model, and only those of the training images beside it."""
    folder = kc.serving.publish(run, tmp_path / "released", digests=False)
    np.save(folder / "seen_images.npy", kc.data.load(saved(parts[0], tmp_path)).digests())
    card = kc.zoo.card(folder) | {"format": 1}
    del card["data"]["split"], card["run"]["selection"]
    (folder / "card.json").write_text(json.dumps(card))
    return folder


def evaluate(model, data, **options):
    return kc.evaluate(model, data, resamples=0, **{"examples": 0} | options)


def assert_scored(report, rows, folder):
    assert report["data"]["fingerprint"] == kc.data.load(saved(rows, folder, "expected.csv")).fingerprint()


FORMS = {
    "run": lambda run, folder: run,
    "entry": lambda run, folder: kc.serving.publish(run, folder / "entry"),
    "file": lambda run, folder: shutil.copy(run.path / "model.keras", folder / "copy.keras"),
    "model": lambda run, folder: run.model,
    "adapted": lambda run, folder: kc.zoo.load(run, channels=1),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_reordered_and_relabelled_manifest_scores_only_new_images(run, table, tmp_path, form):
    changed = table[::-1].assign(label=["x", "x", "y"] * 32, site=lambda t: t["site"] + "2").drop(columns="patient")
    report = evaluate(FORMS[form](run, tmp_path), saved(changed, tmp_path))
    assert {name: domain["examples"] for name, domain in report["domains"].items()} == {"c2": 24, "d2": 24}
    assert report["data"]["left_out"] == NOTHING | {"trained": 36, "validated": 12}
    assert (report["data"]["included"], report["warnings"]) == (NOTHING, [])


def test_a_dataset_is_checked_like_a_manifest(run, table, parts, tmp_path):
    assert_scored(evaluate(run.model, kc.data.load(saved(table[:72], tmp_path))), parts[2], tmp_path)


def test_with_no_new_images_the_validation_images_are_scored_and_called_so(run, table, parts, tmp_path):
    report = evaluate(run, saved(table[:48].drop(columns="site"), tmp_path))
    assert_scored(report, parts[1], tmp_path)
    assert (report["data"]["split"], report["data"]["included"]["validated"], report["gap"]) == ("validation", 12, None)
    assert "12 images that the model was validated on" in report["warnings"][0]


@pytest.mark.parametrize(("split", "validated", "count"), [("train", 0, 36), ("all", 12, 72)])
def test_training_images_are_scored_on_request_and_called_so(run, table, tmp_path, split, validated, count):
    renamed = table[:72].assign(site=lambda t: t["site"] + "2")
    report = evaluate(run, saved(renamed, tmp_path), split=split)
    assert report["pooled"]["examples"] == count
    assert report["data"]["included"] == NOTHING | {"trained": 36, "validated": validated}
    assert "36 images that the model was trained on" in report["warnings"][0]
    assert all(domain["seen"] == (name != "c2") for name, domain in report["domains"].items())


def test_marking_a_training_image_as_test_does_not_get_it_scored(run, table, parts, tmp_path):
    rows = pd.concat([parts[0][:4], table[72:]]).assign(split="test")
    result = CliRunner().invoke(app, ["evaluate", str(run.path), str(saved(rows, tmp_path)), "--out", str(tmp_path)])
    assert_scored(json.loads((tmp_path / "report.json").read_text(encoding="utf-8")), table[72:], tmp_path)
    for text in (result.output, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "Left out 4 images that the model was trained on." in text


@pytest.mark.parametrize("mark", ["", "test"])
def test_data_that_was_all_trained_on_is_refused(run, parts, tmp_path, mark):
    with pytest.raises(kc.InputError, match=r"Nothing is left to score.*36 images that the model was trained on"):
        evaluate(run, saved(parts[0].assign(split=mark), tmp_path))


def test_a_new_image_of_a_training_patient_is_left_out_but_a_reused_name_is_no_leak(run, table, parts, tmp_path):
    new = table[72:].assign(patient=[parts[0]["patient"].iloc[0]] * 4 + ["q"] * 20)
    report = evaluate(run, saved(pd.concat([parts[0], new]), tmp_path))
    assert_scored(report, new[4:], tmp_path)
    assert report["data"]["left_out"]["same_group"] == 4
    assert evaluate(run, saved(new, tmp_path))["pooled"]["examples"] == 24


def test_blank_training_images_do_not_pass_for_new(run, table, parts, tmp_path):
    Image.new("RGB", (12, 12)).save(tmp_path / "blank.png")
    blank = table[:1].assign(image=str(tmp_path / "blank.png"), patient="z")
    assert_scored(evaluate(run, saved(pd.concat([table[:48], blank]), tmp_path)), parts[1], tmp_path)


def test_a_shifted_copy_of_a_training_image_is_not_new(run, table, tmp_path):
    report = evaluate(
        run, saved(table[:72], tmp_path), changes={"data.appearance": {"kind": "contrast", "factor": 0.5}}
    )
    assert (report["pooled"]["examples"], report["data"]["left_out"]["trained"]) == (24, 36)


def test_what_the_starting_weights_saw_stays_out_of_the_card_and_the_report(run, table, tmp_path):
    start = shutil.copy(run.path / "model.keras", tmp_path / "start.keras")
    rows = table.assign(site=np.repeat(["old", "mixed", "mixed", "source"], 24), label=["u", "v"] * 48)
    second = train(rows, tmp_path, {"from": start}, hold_out=["old", "mixed"])
    assert second.card["data"]["split"]["test_left_out"] == {"old": 24, "mixed": 24}
    assert second.card["data"]["seen_domains"] == ["mixed", "old", "source"]
    report = evaluate(second, tmp_path / "own.csv")
    assert_scored(report, rows[48:72], tmp_path)
    assert second.card["scores"] == {"mixed": report["pooled"]["scores"]}
    assert "Left out 24 test image(s) of old" in (kc.serving.publish(second, tmp_path / "e") / "README.md").read_text()


@pytest.mark.parametrize("format", [1, 2])
def test_images_used_for_adaptation_are_scored_but_not_as_unseen(table, tmp_path, format):
    unlabelled = saved(table[48:60][["image"]], tmp_path, "unlabelled.csv")
    model = train(table[:72], tmp_path, hold_out="c", unlabelled=unlabelled).path
    assert "c" in kc.zoo.card(model)["data"]["seen_domains"]
    if format == 1:
        model = kc.serving.publish(model, tmp_path / "released", digests=False)
        card = kc.zoo.card(model)
        card["data"] = {key: value for key, value in card["data"].items() if key != "split"} | {"seen_domains": []}
        (model / "card.json").write_text(json.dumps(card | {"format": 1}))
        shutil.copy(tmp_path / "run/recipe.toml", model)
    report = evaluate(model, saved(table[48:], tmp_path))
    assert {name: domain["seen"] for name, domain in report["domains"].items()} == {"c": True, "d": False}
    assert (report["pooled"]["examples"], report["data"]["included"]["adapted"]) == (48, 12)
    assert report["gap"]["unseen"] == report["domains"]["d"]["scores"]["auc"]
    unlabelled.unlink()
    assert evaluate(model, tmp_path / "other.csv")["domains"]["c"]["seen"] is {1: None, 2: True}[format]


def test_a_run_of_format_1_leaves_out_what_may_be_its_validation_images(released, table, parts, tmp_path):
    data = saved(table[:72][::-1], tmp_path)
    for model in (released, released / "model.keras", kc.zoo.load(released)):
        assert_scored(evaluate(model, data), parts[2][::-1], tmp_path)
    report = evaluate(released, data, split="validation")
    assert_scored(report, parts[1][::-1], tmp_path)
    assert "did not record its validation images" in report["warnings"][0]
    assert evaluate(kc.serving.publish(released, tmp_path / "entry"), data)["data"]["left_out"]["trained"] == 36


def test_a_run_of_format_1_knows_the_images_of_its_starting_zoo_entry(released, table, tmp_path, monkeypatch):
    (tmp_path / "zoo").mkdir()
    entry = shutil.copytree(released, tmp_path / "zoo" / "start")
    np.save(entry / "seen_images.npy", kc.data.load(saved(table[72:], tmp_path)).digests())
    monkeypatch.setattr(kc.zoo.entries, "ROOT", entry.parent)
    card = kc.zoo.card(released)
    card["run"]["started_from"] = "start"
    (released / "card.json").write_text(json.dumps(card))
    assert_scored(evaluate(released, saved(table[48:], tmp_path)), table[48:72], tmp_path)


def test_publishing_says_that_it_includes_digests_and_can_leave_them_out(run, tmp_path):
    command = ["publish", str(run.path), str(entry := tmp_path / "entry"), "--overwrite"]
    assert "includes digests" in CliRunner().invoke(app, command).output
    assert np.array_equal(np.load(entry / "seen_images.npy"), seen_images(run.model))
    assert "no image digests" in CliRunner().invoke(app, [*command, "--no-digests"]).output
    with zipfile.ZipFile(entry / "model.keras") as file:
        assert not [name for name in [*file.namelist(), *map(str, entry.iterdir())] if name.endswith(".npy")]
    assert not len(seen_images(kc.zoo.load(entry)))


def test_without_digests_a_model_is_not_scored_on_its_own_training_data_unasked(table, tmp_path):
    entry = kc.serving.publish(train(table[:24], tmp_path), tmp_path / "entry", digests=False)
    with pytest.raises(kc.InputError, match="no image digests"):
        evaluate(entry, tmp_path / "own.csv")
    report = evaluate(entry, saved(table[:24][::-1], tmp_path))
    assert "may include its training images" in report["warnings"][0]


def test_an_export_holds_no_digests(run, tmp_path):
    version, digests = kc.serving.export(run, tmp_path / "served"), seen_images(run.model)
    content = b"".join(path.read_bytes() for path in version.rglob("*") if path.is_file())
    assert len(digests) >= 48
    assert not [digest for digest in digests if digest.tobytes() in content or str(digest).encode() in content]
