import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_condnets as kc
from keras_condnets.training.loop import Monitor

QUICK = {"training.epochs": 1, "training.steps_per_epoch": 1}


def train_until_epoch_two(recipe, out, monkeypatch):
    def interrupt(self, history, *_):
        if len(history) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "epoch", interrupt)
        with pytest.raises(KeyboardInterrupt):
            kc.train(recipe, out)


def test_a_run_learns_and_leaves_its_record(recipe, tmp_path):
    run = kc.train(recipe, tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert {path.name for path in run.path.iterdir()} == {
        "card.json",
        "model.keras",
        "recipe.toml",
        "curves.png",
        "logs",
        "identity.json",
        "seen_images.npy",
    }
    assert run.card == kc.zoo.card(run) | {"description": run.card["description"]}
    assert run.card["scores"]["c"]["auc"] == 1
    assert run.card["data"]["seen_domains"] == ["a", "b"]
    assert kc.models.describe(run.model).class_names == ("lying", "upright")
    assert len(EventAccumulator(str(run.path / "logs")).Reload().Tensors("validation/auc")) == 3

    written = (run.path / "model.keras").stat().st_mtime_ns
    assert kc.train(run.path / "recipe.toml", run.path).card["sha256"] == run.card["sha256"]
    assert (run.path / "model.keras").stat().st_mtime_ns == written
    with pytest.raises(kc.InputError, match="--overwrite"):
        kc.train(recipe, run.path, changes=QUICK)
    (run.path / "notes.txt").write_text("mine")
    assert len(kc.train(recipe, run.path, changes=QUICK, overwrite=True).card["run"]["history"]) == 1
    assert (run.path / "notes.txt").read_text() == "mine"


def test_an_interrupted_run_ends_exactly_as_an_unbroken_one(recipe, tmp_path, monkeypatch, capsys):
    recipe = recipe.updated({"training.average": 0.9, "training.select": "last", "training.steps_per_epoch": 8})
    train_until_epoch_two(recipe, tmp_path / "broken", monkeypatch)
    assert not (tmp_path / "broken").exists()
    with pytest.raises(kc.InputError, match="unfinished run with another recipe"):
        kc.train(recipe, tmp_path / "broken", changes={"seed": 1})
    resumed, unbroken = (kc.train(recipe, tmp_path / name) for name in ("broken", "unbroken"))
    assert "Resuming after step 16" in capsys.readouterr().err
    logged = EventAccumulator(str(resumed.path / "logs")).Reload().Tensors("validation/auc")
    assert [event.step for event in logged] == [1, 2, 3]
    assert "average" in resumed.card["run"]["selection_rule"]
    assert resumed.card["run"]["history"] == unbroken.card["run"]["history"]
    for found, expected in zip(resumed.model.get_weights(), unbroken.model.get_weights(), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_loss_that_is_not_a_number_stops_the_run(recipe, tmp_path):
    with pytest.raises(kc.InputError, match=r"loss became .* at step \d+.*learning_rate"):
        kc.train(recipe, tmp_path / "run", changes={"training.learning_rate": 1e30})
    assert not (tmp_path / "run").exists()
    assert kc.train(recipe, tmp_path / "run", changes=QUICK).path.exists()


@pytest.mark.parametrize("taken", ["run", "run.partial"])
def test_a_folder_of_other_things_is_never_replaced(recipe, tmp_path, taken):
    (tmp_path / taken).mkdir()
    (tmp_path / taken / "thesis.txt").write_text("mine")
    with pytest.raises(kc.InputError, match="not a run"):
        kc.train(recipe, tmp_path / "run", overwrite=True)
    assert (tmp_path / taken / "thesis.txt").read_text() == "mine"


def test_fine_tuning_a_zoo_model_records_what_it_had_seen(recipe, tmp_path):
    run = kc.train(recipe, tmp_path / "run", changes=QUICK | {"model.from": "digits_nsl", "model.freeze": True})
    assert run.card["data"]["seen_domains"] == ["a", "b", "mnist"]
    np.testing.assert_array_equal(run.model.get_weights()[0], kc.zoo.load("digits_nsl").get_weights()[0])
    assert len(run.model.trainable_weights) == len(run.model.weights)


def test_a_process_ends_if_training_fails_while_images_are_being_read(stripes, tmp_path):
    script = f"""
import time
import keras_condnets as kc
from keras_condnets.training import batches, loop

def slowly(self, step, places, batch=batches.Sampler.batch):
    for _ in range(100 * (step > 0)):
        time.sleep(0.01)
    return batch(self, step, places)

batches.Sampler.batch, loop.Monitor.step = slowly, lambda self, loss: 1 / 0
kc.train({str(stripes)!r}, {str(tmp_path / "run")!r}, changes={{"model.from": "digit_net"}})
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=False)
    assert (ended.returncode, "ZeroDivisionError" in ended.stderr) == (1, True)
