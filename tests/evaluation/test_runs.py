"""Evaluating a run folder, whose card and recipe say what the model has met and how its data was read."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets.evaluation.provenance import Origin, read_for
from keras_condnets_cli.main import app


@pytest.fixture(scope="module")
def folder(patches, tmp_path_factory):
    folder = shutil.copytree(patches[0], tmp_path_factory.mktemp("own") / "data")
    table = patches[1].rename(columns={"image": "photo", "site": "lab", "patient": "donor"})
    table.to_csv(folder / "own.csv", index=False)
    other = table.assign(lab=["A", "x", "y"] * 24, stain=["HE", "IHC"] * 36)
    other.drop(columns="donor")[48:].to_csv(folder / "other.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    data = {"columns": {"image": "photo", "group": "donor"}, "metadata": "lab", "hold_out": "c", "validation": 0.25}
    recipe = {
        "data": {"source": folder / "own.csv", "bands": [3, 2, 1], **data},
        "model": {"from": "cifar_net", "conditional": False, "options": {"widths": [4]}},
        "training": {"epochs": 1, "steps_per_epoch": 2, "batch_size": 4},
        "augment": {},
    }
    return kc.train(recipe, folder.parent / "run", verbose=False)


def test_on_its_own_data_a_run_is_scored_on_its_test_rows_as_its_card_has_them(run, folder):
    report = kc.evaluate(run, folder / "own.csv", resamples=50)
    assert {name: domain["scores"] for name, domain in report["domains"].items()} == run.card["scores"]
    assert report["gap"]["value"] == pytest.approx(run.card["validation"]["auc"] - run.card["scores"]["c"]["auc"])
    assert report["gap"]["interval"][0] <= report["gap"]["value"] <= report["gap"]["interval"][1]
    assert not report["warnings"]


def test_the_validation_rows_are_found_again_in_a_moved_copy_read_with_other_columns(run, folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved") / "own.csv"
    changes = {"data.columns.group": "", "data.columns.domain": "donor"}
    report = kc.evaluate(run, moved, split="validation", changes=changes, resamples=0)
    assert report["pooled"]["scores"] == pytest.approx(run.card["validation"])
    assert "was validated on" in report["warnings"][0]


def test_a_filter_on_the_runs_data_does_not_hide_its_training_rows(run, folder):
    report = kc.evaluate(run, folder / "own.csv", changes={"data.where.label": "dark"}, split="all", resamples=0)
    assert report["data"]["included"]["trained"] == run.card["data"]["examples"]["train"] // 2


def test_the_command_carries_over_the_options_that_apply_to_other_data(run, folder, tmp_path):
    command = ["evaluate", str(run.path), str(folder / "other.csv"), "--out", str(tmp_path)]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
    assert report["data"]["options_from_recipe"] == {"bands": [3, 2, 1], "columns": {"image": "photo"}}
    assert {name: domain["seen"] for name, domain in report["domains"].items()} == {"A": True, "x": False, "y": False}
    assert f"{100 * report['domains']['x']['scores']['auc']:.1f}" in result.output
    assert "bands = [3, 2, 1]" in result.output

    result = CliRunner().invoke(app, [*command, "--overwrite", "--set", "data.bands=", "--column", "domain=stain"])
    assert "bands" not in result.output
    assert set(json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))["domains"]) == {"HE", "IHC"}


def test_a_bare_model_file_still_reads_the_bands_it_was_trained_on(run, folder):
    report = kc.evaluate(run.path / "model.keras", folder / "all.csv", resamples=0)
    assert report["data"]["options_from_recipe"] == {"bands": [3, 2, 1]}
    assert report["domains"]["c"]["scores"] == pytest.approx(run.card["scores"]["c"])


def test_the_command_reports_bad_data_without_a_traceback(run, tmp_path):
    result = CliRunner().invoke(app, ["evaluate", str(run.path), str(tmp_path / "no.csv"), "--out", str(tmp_path)])
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert "no.csv" in result.output


@pytest.mark.parametrize(
    "options", [{"value_range": [0, 10000]}, {"ignore": 255}, {"mask_values": {"ground": [0], "roof": [1]}}]
)
def test_an_option_of_the_run_that_would_wipe_out_other_data_is_refused(by_brightness, tmp_path, options):
    for name in ("a.png", "a_mask.png"):
        Image.fromarray(np.tri(8, dtype="uint8") * 255).save(tmp_path / name)
    model, origin = by_brightness("segmentation", ("ground", "roof")), Origin({}, {"source": "old", **options}, [])
    (key,) = options
    with pytest.raises(kc.InputError, match=f"--set data.{key}="):
        read_for(model, origin, tmp_path, {})
    dataset, carried = read_for(model, origin, tmp_path, {f"data.{key}": None})
    assert (dataset.target(0).sum(), dataset.image(0).max(), carried) == (36, 255, {})


def test_preprocessing_carries_over_and_a_made_up_shift_does_not():
    shifted = {"source": "new", "appearance": {"kind": "mnist_p"}}
    equalized = {"source": "old", "appearance": {"kind": "equalized"}}
    assert Origin({}, equalized, [shifted]).options_for("new") == {"appearance": {"kind": "equalized"}}
    assert Origin({}, shifted, []).options_for("other") == {}
