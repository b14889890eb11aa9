"""Prediction that is divided among workers, on loopback."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.inference import team
from keras_condnets.inference.network import KerasNetwork
from keras_condnets.workers import Workers
from tests.inference.stand_ins import blobs, save, save_raster, visible
from tests.loopback import free_address

IMAGES = [blobs(300, 500, seed) for seed in range(8)]


def config(addresses, index):
    return json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}})


def test_two_processes_write_what_one_does(tmp_path):
    model, addresses = kc.models.unet(widths=(4, 4)), [free_address(), free_address()]
    kc.fit_novelty(model, IMAGES, views=160).save(tmp_path / "model.keras")
    for number, image in enumerate(IMAGES):
        save(tmp_path / f"in/{number}.png", image)
    save_raster(tmp_path / "in/scene.tif", np.tile(IMAGES[0], (5, 3, 1)))
    alone = kc.predict(model, tmp_path / "in", tmp_path / "alone", tile=512, probabilities=True)

    command = [sys.executable, "-c", "from keras_condnets_cli.main import main; main()", "predict", "model.keras", "in"]
    command += ["--out", "together", "--tile", "512", "--probabilities"]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config(addresses, i)}, **options) for i in (0, 1)
    ]
    try:
        printed = [process.communicate(timeout=300)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], printed
    assert 0 < int(re.search(r"ran the model on (\d+)", printed[1])[1]) < 8 + 9
    assert visible(tmp_path / "together") == visible(tmp_path / "alone")
    together = kc.predict(model, tmp_path / "in", tmp_path / "together", tile=512, probabilities=True)
    for found, expected in zip(together, alone, strict=True):
        assert found.kept
        assert found.novelty == pytest.approx(expected.novelty, rel=1e-4)
        np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-6)


@pytest.fixture
def worker(monkeypatch):
    """Makes this process the chief, and gives a function that starts a worker in a thread."""
    addresses = free_address(), free_address()
    monkeypatch.setenv("TF_CONFIG", config(addresses, 0))
    with ThreadPoolExecutor(1) as thread:
        yield lambda network: thread.submit(team.serve, network, Workers(addresses, 1))


class Failing(KerasNetwork):
    def __call__(self, *request):
        raise MemoryError


@pytest.mark.parametrize("problem", ["dropped out", "did not answer"])
def test_the_chief_does_the_part_of_a_worker_that_fails(worker, monkeypatch, problem):
    model = kc.models.unet(widths=(4, 4))
    if problem == "dropped out":
        worker(Failing(model))
    else:
        monkeypatch.setattr(team, "CHIEF_WAITS", 0.3)
    with pytest.warns(UserWarning, match=problem):
        results = kc.predict(model, IMAGES, probabilities=True, distributed=True)
    np.testing.assert_allclose([result.probabilities for result in results], model(np.stack(IMAGES)), atol=1e-5)


def test_a_worker_with_other_weights_is_refused(worker):
    served = worker(KerasNetwork(kc.models.unet(widths=(4, 4))))
    with pytest.raises(kc.InputError, match="has another model"):
        kc.predict(kc.models.unet(widths=(4, 4)), IMAGES, distributed=True)
    assert served.result(60) == 0


@pytest.mark.parametrize("text", ["{", "[]", config(["a:1"], 1), config(["a:1", "b"], 0)])
def test_a_bad_cluster_is_named_only_when_it_is_wanted(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    model = kc.models.digit_net()
    assert kc.predict(model, IMAGES[0]).label
    with pytest.raises(kc.InputError, match="TF_CONFIG"):
        kc.predict(model, IMAGES[0], distributed=True)
