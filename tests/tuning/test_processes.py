"""Searches as real processes, on loopback."""

import os
import re
import socket
import subprocess
import sys
import time

import pytest

from keras_condnets import InputError
from keras_condnets.tuning import Search, tune
from keras_condnets.tuning.workers import Node

RATES = {"neighborhood": 0, "conditioning": "cbn", "alpha": 1, "learning_rate": [0.01, 0.1]}


@pytest.fixture
def start(tiny, tmp_path):
    """Starts `keras-condnets tune` on four trials."""
    (tmp_path / "search.toml").write_text(Search.parse(tiny | {"search": RATES}).to_toml())
    started = []

    def start(*arguments, **variables):
        program = [sys.executable, "-c", "from keras_condnets_cli.main import main; main()"]
        command = [*program, "tune", "search.toml", "--out", "out", *map(str, arguments)]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, **output))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def records(tmp_path):
    return {path.name: (path.stat().st_ino, path.read_text()) for path in tmp_path.glob("out/trials/[!.]*.json")}


def trained(output):
    return re.findall(r"^Trial \d+ \((.*);", output, re.MULTILINE)


def test_a_killed_search_finishes_without_repeating_a_trial(start, tmp_path, capsys):
    process, deadline = start(), time.monotonic() + 300
    while len(records(tmp_path)) < 2:
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)
    process.kill()
    process.wait()
    before = records(tmp_path)
    assert len(before) < 4

    board = tune(tmp_path / "search.toml", tmp_path / "out")
    assert len(board.ranked) == 4
    assert len(trained(capsys.readouterr().err)) == 4 - len(before)
    assert before.items() <= records(tmp_path).items()


@pytest.mark.slow
def test_a_chief_and_two_workers_complete_a_search(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(port), "KERASTUNER_TUNER_ID": "b"}
    workers = [start("--worker", port), start(**variables)]
    for worker in workers:  # Otherwise one could finish the search before the other has started.
        assert any("Waiting for the chief" in line for line in worker.stdout)

    board = tune(tmp_path / "search.toml", tmp_path / "out", chief=port, verbose=False)
    outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], outputs
    assert all(map(trained, outputs))
    assert sorted(trained("".join(outputs))) == sorted(map(str, board.ranked))
    assert len(board.ranked) == 4
    assert (tmp_path / "out" / "best.toml").exists()
    assert "KERASTUNER_ORACLE_IP" not in os.environ


def test_a_port_that_is_taken_is_named(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match=r"Cannot listen at 127\."):
        tune(tiny, tmp_path, chief=taken.getsockname()[1], verbose=False)


def test_the_chief_is_on_loopback_unless_told_otherwise():
    assert str(Node.of("8000", None)) == "127.0.0.1:8000"
    assert str(Node.of("[::1]:8000", None)) == "[::1]:8000"
    for address in ("localhost", "70000", ""):
        with pytest.raises(InputError, match="PORT or HOST:PORT"):
            Node.of(address, None)


def test_live_workers_differ_in_name_and_a_successor_takes_a_free_one(tmp_path):
    node, names = Node.of(None, 8000), []
    with node.activated(tmp_path):
        names.append(os.environ["KERASTUNER_TUNER_ID"])
        for _ in range(2):
            with node.activated(tmp_path):
                names.append(os.environ["KERASTUNER_TUNER_ID"])
    assert names[0] != names[1] == names[2]
