import json
import re
import resource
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
from keras_condnets.serving import exporting, saved_model
from keras_condnets.serving.verify import Fault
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


def test_a_grouped_convolution_is_exported_without_xla(tiny, tmp_path):
    model = tiny(keras.layers.Conv2D(4, 1, groups=2))
    images = np.random.default_rng(0).uniform(0, 255, (2, *model.inputs[0].shape[1:])).astype("float32")
    [served] = run_in_cpp_loader((kc.serving.export(model, tmp_path / "served"), "serving_default", images))
    np.testing.assert_allclose(served["probabilities"], model(images), atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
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


def test_a_lone_sigmoid_is_served_as_two_classes(tiny, tmp_path):
    (model := tiny()).add(keras.layers.Dense(1, "sigmoid"))
    images = np.random.default_rng(0).uniform(0, 255, (2, *model.input_shape[1:])).astype("float32")
    [served] = run_in_cpp_loader((kc.serving.export(model, tmp_path), "serving_default", images))
    np.testing.assert_allclose(served["probabilities"], np.hstack([1 - model(images), model(images)]), atol=1e-5)


def test_logits_are_refused(tiny, tmp_path):
    (model := tiny()).add(keras.layers.Dense(3, name="last"))
    with pytest.raises(kc.InputError, match="'last', does not give probabilities"):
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


@pytest.mark.slow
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
    assert exporting.add_version(tmp_path / "draft", tmp_path / "mine") == tmp_path / "mine/11"
    assert [(tmp_path / f"mine/{n}/file").read_text() for n in (10, 11)] == ["mine/9", "draft"]


def test_the_command_prints_lines_that_a_shell_reads_and_keeps_edited_configs(tiny, tmp_path):
    folder = tmp_path / "my model; v2"
    folder.mkdir()
    (folder / "batching.config").write_text("# mine")
    tiny().save(tmp_path / "a.keras")
    result = CliRunner().invoke(app, ["export", str(tmp_path / "a.keras"), str(folder), "--max-pixels", "4000"])
    docker, curl, _ = (shlex.split(line) for line in result.output.splitlines() if line.startswith("  "))
    assert {f"{folder}:/models/my_model__v2:ro", "127.0.0.1:8501:8501", "--init", "linux/amd64"} <= set(docker)
    assert docker[docker.index("--entrypoint") + 1 :][:2] == ["tensorflow_model_server", "tensorflow/serving"]
    assert docker[-1] == "--model_config_file=/models/my_model__v2/models.config"
    assert 'base_path: "/models/my_model__v2"' in (folder / "models.config").read_text()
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
    mine = 'config { name: "mine" base_path: "/elsewhere" }'
    config.write_text(f"# My models\nmodel_config_list {{ {mine} }}")
    assert "--overwrite" in CliRunner().invoke(app, ["export", "zoo", str(tmp_path)]).output
    printed = CliRunner().invoke(app, ["export", "zoo", str(tmp_path), "--overwrite"]).output
    assert f"-v {tmp_path}:/models:ro " in printed
    assert "--model_config_file=/models/models.config" in printed
    parts = ["# My models", mine, 'base_path: "/models/digits_plain"', "model_config_list"]
    assert [config.read_text().count(part) for part in parts] == [1, 1, 1, 1]
    assert json.loads((tmp_path / "digits_plain/1/assets.extra/card.json").read_text()) == kc.zoo.card("digits_plain")


def test_a_released_config_gains_the_version_policy_and_an_edited_one_stays(tiny, tmp_path):
    config = tmp_path / "a/models.config"
    config.parent.mkdir()
    entry = 'config { name: "a" base_path: "/models/a" model_platform: "tensorflow" }'
    config.write_text(f"model_config_list {{\n  {entry}\n}}\n")
    kc.serving.export(tiny(), config.parent)
    assert "latest { num_versions: 3 }" in config.read_text()
    config.write_text(edited := config.read_text().replace("3", "9"))
    kc.serving.export(tiny(), config.parent)
    assert config.read_text() == edited
    assert f"{tmp_path / 'b'}:/models/a:ro" in kc.serving.instructions(config.parent.rename(tmp_path / "b") / "2")


@pytest.mark.parametrize(("name", "per_request"), [("classifier", 64), ("detector", 1)])
def test_the_batching_config_neither_merges_requests_nor_splits_ragged_replies(exported, name, per_request):
    """The server merges up to `max_execution_batch_size` images if it may split requests, else `max_batch_size`."""
    text = (exported(name)[1].parent / "batching.config").read_text()
    fields = dict(re.findall(r"(?m)^(\w+) \{ value: (\w+) \}$", text))
    splits = fields.get("enable_large_batch_splitting") == "true"
    assert fields["max_execution_batch_size" if splits else "max_batch_size"] == "1"
    assert (splits, int(fields["max_batch_size"])) == (per_request > 1, per_request)


@pytest.mark.parametrize(
    "wrong",
    [
        *({"model": model} for model in (None, IMAGES)),
        *({"folder": folder} for folder in (None, 3, "")),
        {"format": None},
        *({"max_pixels": limit} for limit in ("4000", 4000.5, True, 0, 10, 10**30)),
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_named(tiny, tmp_path, monkeypatch, wrong):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kc.InputError, match=f"`{next(iter(wrong))}`"):
        kc.serving.export(**{"model": tiny(), "folder": "mine"} | wrong)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["savedmodel", "onnx", "litert"])
@pytest.mark.parametrize("room", [100, 20_000])
def test_a_full_disk_is_named_and_leaves_no_version(tiny, tmp_path, format, room):
    model, limits = tiny(keras.layers.Conv2D(2000, 1)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises((kc.InputError, OSError), match="File too large") as caught:
            kc.serving.export(model, tmp_path, format=format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "layer" not in str(caught.value)
    assert not list(tmp_path.iterdir())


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


@pytest.mark.parametrize(("format", "run"), [("onnx", run_onnx), ("litert", run_litert)])
def test_other_formats_crop_as_the_model_was_trained(exported, tmp_path, format, run):
    model, images = exported("cropping")[0], np.random.default_rng(1).uniform(0, 255, (2, 21, 50, 3)).astype("f4")
    version = kc.serving.export(model, tmp_path, format=format)
    np.testing.assert_allclose(run(version, images), model(images[:, 2:18, 17:33]), atol=1e-4)
    with pytest.raises(Exception, match=r"(?i)gather|reshape"):
        run(version, images[:, :15])


def run_saved_model(version, images):
    return run_in_cpp_loader((version, "serving_default", images))[0]["probabilities"]


@pytest.mark.parametrize(
    ("format", "run"), [("savedmodel", run_saved_model), ("onnx", run_onnx), ("litert", run_litert)]
)
def test_a_model_fitted_on_0_to_1_takes_0_to_255_in_every_format(tmp_path, format, run):
    model = kc.models.cifar_net(channels=4, widths=(4,), input_size=8)
    kc.models.redescribe(model, input_range=(0, 1))
    assert np.abs(model(IMAGES / 255) - model(IMAGES)).max() > 0.01
    found = run(kc.serving.export(model, tmp_path, format=format), IMAGES)
    np.testing.assert_allclose(found, model(IMAGES / 255), atol=1e-4)


def test_a_model_with_an_oblong_input_exports_to_onnx(tmp_path):
    model = keras.Sequential([keras.Input((8, 5, 4)), keras.layers.Conv2D(2, 1, activation="softmax")])
    found = run_onnx(kc.serving.export(model, tmp_path, format="onnx"), IMAGES[:, :, :5])
    np.testing.assert_allclose(found, model(IMAGES[:, :, :5]), atol=1e-4)


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_other_formats_name_the_layer_that_they_cannot_run(tiny, tmp_path, format):
    with pytest.raises(kc.InputError, match=r"layer 'culprit' \(Doing\) does not run in .*Digamma"):
        kc.serving.export(tiny(Doing(lambda x: tf.math.digamma(x + 1))), tmp_path, format=format)
    assert not list(tmp_path.iterdir())
