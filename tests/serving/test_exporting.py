import json
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets.serving import saved_model, versions
from keras_condnets.serving.checking import Fault
from keras_condnets_cli.main import app
from tests.cpp_loader import run_in_cpp_loader

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 4)).astype(np.float32)


class Doing(keras.layers.Layer):
    def __init__(self, function):
        super().__init__(name="culprit")
        self.function = function

    def call(self, x):
        return tf.ensure_shape(self.function(x), x.shape)

    def compute_output_shape(self, shape):
        return shape


def compiled(x):
    return tf.function(tf.tanh, jit_compile=True)(x)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: keras.layers.Conv2D(4, 1, groups=2, name="culprit"), "forces XLA"),
        (lambda: keras.Sequential([keras.Input((8, 8, 4)), Doing(compiled)]), "forces XLA"),
        (lambda: Doing(lambda x: tf.numpy_function(np.tanh, [x], "float32")), "calls a Python function"),
        (lambda: Doing(lambda x: tf.py_function(tf.tanh, [x], "float32")), "calls a Python function"),
        (lambda: Doing(lambda x: tf.cast(tf.tanh(tf.cast(x, "float16")), "float32")), "computes in half precision"),
        (lambda: Doing(lambda x: x if tf.executing_eagerly() else -x), "differs from Keras"),
        (lambda: Doing(lambda x: x * np.nan), "gives NaN"),
    ],
)
def test_a_failure_names_the_layer_and_leaves_nothing(tiny, tmp_path, layer, reason):
    with pytest.raises(kc.InputError, match=rf"layer 'culprit' \(\w+\) {reason}"):
        kc.serving.export(tiny(layer()), tmp_path / "models" / "mine")
    assert not list(tmp_path.iterdir())


def test_a_custom_op_is_found_inside_a_function():
    graph = tf.compat.v1.GraphDef()
    graph.library.function.add().node_def.add(op="Addons>CorrelationCost")
    with pytest.raises(Fault, match="custom op Addons>CorrelationCost"):
        saved_model.scan(graph)


@pytest.mark.parametrize(
    ("head", "message"),
    [({"units": 3}, "'last', does not give probabilities"), ({"units": 1, "activation": "sigmoid"}, "has one output")],
)
def test_logits_and_a_lone_sigmoid_are_refused(tiny, tmp_path, head, message):
    model = tiny()
    model.add(keras.layers.Dense(**head, name="last"))
    with pytest.raises(kc.InputError, match=message):
        kc.serving.export(model, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_mixed_precision_model_exports_as_float32(tiny, tmp_path, policy):
    def build():
        layers = [keras.layers.Conv2D(4, 1), keras.layers.BatchNormalization(), kc.layers.NeighborhoodSimilarity(3)]
        return kc.models.conditionalize(tiny(*layers), {"site": ["a", "b"]}, hidden=4, widths=(4,))

    exact = build()
    keras.config.set_dtype_policy(policy)
    mixed = build()
    mixed.set_weights(exact.get_weights())
    (reply,) = run_in_cpp_loader((kc.serving.export(mixed, tmp_path), "serving_default", IMAGES))
    assert reply["probabilities"].dtype == np.float32
    np.testing.assert_allclose(reply["probabilities"], exact(IMAGES), atol=1e-5)
    assert keras.config.dtype_policy().name == mixed.layers[-1].dtype_policy.name == policy


POLLER = """
import json, pathlib, select, sys
folder, seen = pathlib.Path(sys.argv[1]), {}
print(flush=True)
while not select.select([sys.stdin], [], [], 0.001)[0]:
    for version in folder.iterdir():
        if version.name.isdecimal() and version.name not in seen:
            files = [path for path in version.rglob("*") if path.is_file()]
            seen[version.name] = {str(path.relative_to(version)): path.stat().st_size for path in files}
print(json.dumps(seen))
"""


def test_a_poller_never_sees_an_incomplete_version_in_50_exports_two_at_a_time(tiny, tmp_path):
    command = [sys.executable, "-I", "-c", POLLER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as poller:
        poller.stdout.readline()
        with ThreadPoolExecutor(2) as pool:
            written = list(pool.map(kc.serving.export, [tiny() for _ in range(50)], [tmp_path] * 50))
        first_seen = json.loads(poller.communicate()[0])
    assert sorted(int(version.name) for version in written) == list(range(1, 51))
    assert len(first_seen) >= 48
    for name, sizes in first_seen.items():
        files = [path for path in (tmp_path / name).rglob("*") if path.is_file()]
        assert sizes == {str(path.relative_to(tmp_path / name)): path.stat().st_size for path in files}
        assert {"saved_model.pb", "variables/variables.index", saved_model.WARM_UP} <= sizes.keys()
    assert not list(tmp_path.glob(".*"))


def test_an_export_that_loses_the_race_for_a_number_takes_the_next(tmp_path, monkeypatch):
    for folder in ("draft", "mine/9"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "file").write_text(folder)
    rename = Path.rename

    def overtaken(draft, target):
        monkeypatch.undo()
        shutil.copytree(tmp_path / "mine/9", target)
        return rename(draft, target)

    monkeypatch.setattr(Path, "rename", overtaken)
    assert versions.add_version(tmp_path / "draft", tmp_path / "mine") == tmp_path / "mine/11"
    assert [(tmp_path / f"mine/{n}/file").read_text() for n in (10, 11)] == ["mine/9", "draft"]


def test_the_command_prints_lines_that_a_shell_reads_and_keeps_edited_configs(tiny, tmp_path):
    folder = tmp_path / "my model; v2"
    folder.mkdir()
    (folder / "batching.config").write_text("# mine")
    tiny().save(tmp_path / "a.keras")
    result = CliRunner().invoke(app, ["export", str(tmp_path / "a.keras"), str(folder), "--max-pixels", "4000"])
    docker, curl, _ = (shlex.split(line) for line in result.output.splitlines() if line.startswith("  "))
    assert {f"{folder}:/models/my_model__v2:ro", "MODEL_NAME=my_model__v2", "127.0.0.1:8501:8501"} <= set(docker)
    assert curl[-1] == "http://localhost:8501/v1/models/my_model__v2:predict"
    assert (folder / "batching.config").read_text() == "# mine"

    sample = json.loads(Path(curl[2].removeprefix("@")).read_text())
    requests = [(folder / "1", sample["signature_name"], x) for x in (sample["instances"], np.zeros((1, 64, 64, 4)))]
    reply, refusal = run_in_cpp_loader(*requests, return_errors=True)
    assert reply["probabilities"].shape == (1, 2)
    assert "takes 1 to 4,000" in str(refusal)


def test_a_folder_that_a_server_could_not_use_is_refused(exported):
    model, version = exported("classifier")
    for folder, options, message in [
        (version, {}, "is a version already"),
        (version / "saved_model.pb", {}, "is a file"),
        (version.parent, {"format": "ONNX"}, "cannot mix formats"),
        (version.parent, {"format": "tflite"}, "Unknown format"),
    ]:
        with pytest.raises(kc.InputError, match=message):
            kc.serving.export(model, folder, **options)


def test_one_command_exports_the_zoo_with_its_cards(tmp_path, monkeypatch):
    monkeypatch.setattr(kc.zoo, "list_models", lambda: ["digits_plain"])  # test_signatures.py exports them all.
    config = tmp_path / "models.config"
    config.write_text("# mine")
    assert "--overwrite" in CliRunner().invoke(app, ["export", "zoo", str(tmp_path)]).output
    printed = CliRunner().invoke(app, ["export", "zoo", str(tmp_path), "--overwrite"]).output
    assert f"-v {tmp_path}:/models:ro tensorflow/serving --model_config_file=/models/models.config" in printed
    assert 'base_path: "/models/digits_plain"' in config.read_text()
    assert json.loads((tmp_path / "digits_plain/1/assets.extra/card.json").read_text()) == kc.zoo.card("digits_plain")


def run_onnx(version, images):
    session = pytest.importorskip("onnxruntime").InferenceSession(version / "model.onnx")
    return session.run(None, {"image": images})[0]


def run_litert(version, images):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(version / "model.tflite"))
    return interpreter.get_signature_runner()(image=images)["output_0"]


@pytest.mark.parametrize(("format", "run"), [("onnx", run_onnx), ("litert", run_litert)])
@pytest.mark.parametrize("name", ["classifier", "detector"])
def test_other_formats_match_keras_at_any_size(exported, tmp_path, name, format, run):
    model = exported(name)[0]
    images = np.random.default_rng(1).uniform(0, 255, (3, 21, 50, model.inputs[0].shape[-1])).astype("f4")
    version = kc.serving.export(model, tmp_path, format=format)
    np.testing.assert_allclose(run(version, images), model(images), atol=1e-4)
    manifest = json.loads((version / "assets.extra/manifest.json").read_text())
    assert manifest["description"]["threshold"] == kc.models.describe(model).threshold != 0.5


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_other_formats_name_the_layer_that_they_cannot_run(tiny, tmp_path, format):
    with pytest.raises(kc.InputError, match=r"layer 'culprit' \(Doing\) does not run in .*Digamma"):
        kc.serving.export(tiny(Doing(lambda x: tf.math.digamma(x + 1))), tmp_path, format=format)
    assert not list(tmp_path.iterdir())
