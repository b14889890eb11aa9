import csv
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets_cli.main import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_quick_commands_do_not_import_tensorflow(argument):
    command = [sys.executable, "-X", "importtime", "-c", "from keras_condnets_cli.main import main; main()", argument]
    imported = {
        line.rpartition("|")[2].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "typer" in imported
    assert not imported & {"tensorflow", "keras", "numpy"}


def test_list_shows_what_the_cards_say():
    printed = " ".join(run("list").output.split())
    for card in map(kc.zoo.card, kc.zoo.list_models()):
        assert f"{card['name']} {card['task']}, {card['parameters']:,} parameters" in printed
        assert card["about"]["terms"] in printed
        assert all(f"{name} {100 * scores[card['metric']]:.1f}" in printed for name, scores in card["scores"].items())


@pytest.mark.slow
def test_the_demo_runs_and_so_does_the_command_it_suggests(tmp_path):
    printed = run("demo", "--out", tmp_path).output
    plain, nsl = map(float, next(line for line in printed.splitlines() if "black on white" in line).split()[-2:])
    assert nsl > plain + 20
    assert (tmp_path / "serving/digits/1/saved_model.pb").exists()
    assert 3 < float(re.search(r"Vessels cover ([\d.]+)%", printed)[1]) < 15
    before, after = map(float, re.search(r"goes from (\d+\.\d) to (\d+\.\d)\. Picture", printed).groups())
    assert after > before + 5
    assert re.findall(r"The novelty of .*: (\w+)\.", printed) == ["familiar", "unfamiliar"]
    suggested = next(line for line in printed.splitlines() if "keras-condnets predict" in line).split()[1:]
    assert run(*suggested).exit_code == 0
    with (tmp_path / "results/predictions.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 5
    assert "--overwrite" in run("demo", "--out", tmp_path).stderr


def test_a_mistake_is_a_message_and_a_failing_status(tmp_path):
    result = run("train", tmp_path / "absent.csv", "--out", tmp_path / "run", "--set", "training.epoch=3")
    assert result.exit_code == 1
    assert "Did you mean 'epochs'" in result.stderr
