import shutil

from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets_cli.main import app
from tests.inference.stand_ins import blobs, classifier, save, visible


def run(*arguments):
    return CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)


def test_the_command_finishes_the_good_files_and_fails_for_the_bad_one(tmp_path):
    kc.models.unet(widths=(4, 4)).save(tmp_path / "model.keras")
    save(tmp_path / "in/a.png", blobs(40, 40))
    (tmp_path / "in/b.png").write_bytes(b"")
    arguments = [tmp_path / "model.keras", tmp_path / "in", "--out", tmp_path / "out", "--tile", 16, "--bands", "3,2,1"]
    result = run(*arguments, "--overlay")
    assert result.exit_code == 1
    assert "b.png" in result.stderr
    assert visible(tmp_path / "out") == ["a.overlay.jpg", "a.png"]
    shutil.copy(tmp_path / "in/a.png", tmp_path / "in/b.png")
    result = run(*arguments)
    assert result.exit_code == 0
    assert "already done 1 image," in result.output
    assert run(*arguments, "--value-range", "dark,light").exit_code == 2


def test_a_url_is_a_served_model(tmp_path, monkeypatch):
    calls, url = [], "http://127.0.0.1:8501/v1/models/mine"
    monkeypatch.setattr(kc.serving, "connect", lambda *url, **options: calls.append((url, options)) or classifier())
    assert run(url, save(tmp_path / "a.png", blobs(9, 9)), "--out", tmp_path / "out", "--timeout", 5).exit_code == 0
    assert calls == [((url,), {"timeout": 5})]
    assert visible(tmp_path / "out") == ["predictions.csv"]


def test_a_format_that_cannot_be_read_is_reported_and_not_skipped(tmp_path):
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans/chest.DCM").write_bytes(bytes(128) + b"DICM")
    result = run("digits_nsl", tmp_path / "scans", "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert "chest.DCM" in result.output
