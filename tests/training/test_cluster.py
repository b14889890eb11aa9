"""Real processes on loopback."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import keras_condnets as kc
from tests.loopback import free_address

CHANGES = {
    "model.from": "cifar_net",
    "model.options.widths": [4, 4],
    "model.normalization": "batch",
    "model.neighborhood": 3,
    "data.metadata": "site",
    "training.optimizer": "sgd",
    "training.learning_rate": 0.01,
    "training.epochs": 2,
    "training.select": "last",
    "augment.blank": 0.3,  # So that the replicas hold different numbers of rows with metadata.
}
COMMAND = "from keras_condnets_cli.main import main; main()"
TWO_DEVICES = (
    "import tensorflow as tf; cpu = tf.config.list_physical_devices('CPU')[0];"
    "tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2);"
    "strategy = tf.distribute.MirroredStrategy(['CPU:0', 'CPU:1']); tf.distribute.MirroredStrategy = lambda: strategy;"
)


@pytest.mark.parametrize("how", ["workers", pytest.param("mirrored", marks=pytest.mark.slow)])
def test_two_replicas_end_with_the_weights_of_one_process(recipe, tmp_path, how):
    alone = kc.train(recipe, tmp_path / "alone", changes=CHANGES)
    arguments = ["train", alone.path / "recipe.toml", "--out", tmp_path / "together"]
    if how == "workers":
        cluster = {"worker": [free_address(), free_address()]}
        configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(2)]
        jobs = [([COMMAND, *arguments], {"TF_CONFIG": config}) for config in configs]
    else:
        jobs = [([TWO_DEVICES + COMMAND, *arguments, "--mirrored"], {})]
    processes = [subprocess.Popen([sys.executable, "-c", *job], env=os.environ | env) for job, env in jobs]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(jobs)
    finally:
        for process in processes:
            process.kill()

    together = kc.zoo.load(tmp_path / "together")
    assert np.any(together.get_layer("block1_norm").scale_kernel)
    for found, expected in zip(together.weights, alone.model.weights, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=found.path)
    assert {path.name for path in tmp_path.iterdir()} == {"alone", "together"}
