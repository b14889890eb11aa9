import base64
import json
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tensorflow as tf
from PIL import Image
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets.serving.protocol import Manifest
from keras_condnets_cli.main import app
from tests.loopback import serving

IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 20, 70, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def models(exported):
    return {"segmenter": tf.saved_model.load(exported("segmenter")[1])}


@pytest.fixture(scope="module")
def rest(models):
    """The row format of TF Serving's api_rest.md, for string tensors."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            name = self.path.removeprefix("/v1/models/").removesuffix(":predict")
            if name == "slow":
                return threading.Event().wait(1)
            if name == "proxy":
                return self.send_error(502)
            if name not in models:
                return self.reply(404, {"error": f"Servable not found for request: Latest({name})"})
            batch = tf.constant([base64.b64decode(instance["b64"]) for instance in request["instances"]])
            row = {
                key: value.numpy()[0]
                for key, value in models[name].signatures[request["signature_name"]](batch).items()
            }
            row = {
                k: {"b64": base64.b64encode(v).decode()} if k.endswith("_bytes") else v.decode() for k, v in row.items()
            }
            return self.reply(200, {"predictions": [row]})

        def reply(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    with serving(Handler) as port:
        yield f"http://127.0.0.1:{port}/v1/models"


@pytest.fixture(scope="module")
def official(exported, old_python):
    command = [old_python, Path(__file__).with_name("official_protos.py"), exported("segmenter")[1]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield json.loads(process.stdout.readline())


@pytest.fixture
def grpc(official):
    return f"grpc://127.0.0.1:{official['port']}"


@pytest.fixture(params=["rest", "grpc"])
def server(request):
    return request.getfixturevalue(request.param)


def test_warm_up_records_and_the_config_parse_with_the_official_protos(official):
    assert official["warmed"].keys() == {"serving_default", "serve_bytes", "serve_tiles", "describe"}
    assert official["warmed"]["serve_bytes"] == ["coverage", "mask_png_bytes"]
    assert official["models"] == [["segmenter", "/models/segmenter", "tensorflow"]]
    assert official["versions"] == [3]


def test_the_client_learns_the_description_and_its_tiles_are_not_rescaled(exported, server):
    model = exported("segmenter")[0]
    with kc.serving.connect(f"{server}/segmenter") as client:
        assert (client.description, client.channels) == (kc.models.describe(model), 3)
        np.testing.assert_allclose(client(IMAGES), model(IMAGES), atol=1e-5)


@pytest.mark.parametrize("name", ["classifier", "detector"])
def test_the_client_gives_the_novelty_that_the_model_gives(exported, rest, models, pictures, monkeypatch, name):
    model, version = exported(name)
    monkeypatch.setitem(models, name, tf.saved_model.load(version))
    with kc.serving.connect(f"{rest}/{name}") as client:
        served, local = ([result.novelty for result in kc.predict(one, pictures)] for one in (client, model))
    np.testing.assert_allclose(served, local, rtol=1e-4)


def test_a_reply_may_exceed_the_4_megabytes_that_grpc_allows_by_default(grpc):
    with kc.serving.connect(f"{grpc}/segmenter") as client:
        assert client(np.zeros((1, 768, 768, 3))).nbytes > 2**22


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_the_command_sends_a_16_bit_tiff_in_tiles(exported, server, pictures, tmp_path):
    samples = np.moveaxis(kc.data.read_image(pictures[0]), -1, 0).astype(np.uint16) * 16
    with rasterio.open(tmp_path / "scene.tif", "w", "GTiff", 70, 45, 3, dtype="uint16") as file:
        file.write(samples)
    arguments = [f"{server}/segmenter", str(tmp_path / "scene.tif"), "--out", str(tmp_path / "out"), "--tile", "16"]
    result = CliRunner().invoke(app, ["predict", *arguments])
    assert result.exit_code == 0, result.output
    (expected,) = kc.predict(exported("segmenter")[0], [tmp_path / "scene.tif"])
    assert ((np.asarray(Image.open(tmp_path / "out/scene.png")) == 255) != expected.mask).sum() <= 1


def test_a_served_model_reads_the_bands_and_range_it_was_trained_on(rest, models, pictures, tmp_path, monkeypatch):
    model = kc.zoo.load("digits_plain", bands=[3, 3, 1], value_range=[40, 120])
    version = kc.serving.export(model, tmp_path)
    assert "| Black and white in a file | 40 and 120 |" in (version / "assets.extra/README.md").read_text()
    monkeypatch.setitem(models, "banded", tf.saved_model.load(version))
    expected = kc.predict(model, pictures[0]).probabilities
    assert np.abs(expected - kc.predict("digits_plain", pictures[0]).probabilities).max() > 0.01
    reply = models["banded"].signatures["serve_bytes"](tf.constant([pictures[0].read_bytes()]))
    np.testing.assert_allclose(reply["probabilities"][0], expected, atol=1e-4)
    with kc.serving.connect(f"{rest}/banded") as client:
        np.testing.assert_allclose(kc.predict(client, pictures[0]).probabilities, expected, atol=1e-4)


def test_the_servers_own_error_is_shown(server):
    with pytest.raises(kc.InputError, match=r"The server says: (Servable not found .*|No name: .)absent"):
        kc.serving.connect(f"{server}/absent")


def test_a_slow_server_times_out(server):
    with pytest.raises(kc.InputError, match=r"No reply within 0\.2 seconds"):
        kc.serving.connect(f"{server}/slow", timeout=0.2)


@pytest.mark.parametrize(
    ("choice", "sent"), [("versions/7", "version { value: 7 }"), ("labels/canary", 'version_label: "canary"')]
)
def test_grpc_passes_on_the_chosen_version(grpc, choice, sent):
    with pytest.raises(kc.InputError, match=sent):
        kc.serving.connect(f"{grpc}/v1/models/segmenter/{choice}")


def test_a_reply_from_something_else_is_quoted(rest):
    with pytest.raises(kc.InputError, match="Not TF Serving's reply: HTTP 502"):
        kc.serving.connect(f"{rest}/proxy:predict")


@pytest.mark.parametrize("url", ["http://me:secret@127.0.0.1:{}/v1/models/a", "grpc://127.0.0.1:{}/a"])
def test_a_server_that_is_down_is_reported_without_the_password(url):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(kc.InputError, match=r"Cannot reach the server: .*refused") as caught:
            kc.serving.connect(url.format(closed.getsockname()[1]))
    assert "secret" not in str(caught.value)


def test_one_result_never_mixes_two_versions(exported, rest, models, monkeypatch):
    with kc.serving.connect(f"{rest}/segmenter") as client:
        monkeypatch.setitem(models, "segmenter", tf.saved_model.load(exported("conditionalized")[1]))
        with pytest.raises(kc.InputError, match="another version"):
            client(IMAGES)


def test_a_manifest_of_format_1_is_read_and_a_future_one_refused():
    description = {"task": "classification", "class_names": ["a", "b"], "threshold": 0.25, "input_size": 28}
    description |= dict.fromkeys(["image_size", "pixel_size", "halo", "bands", "value_range", "preprocessing"])
    content = {"description": description | {"grid": 1, "point_radius": 5}, "channels": 3, "fingerprint": "f"}
    content |= {"max_pixels": 9, "max_tile_pixels": 4}
    expected = Manifest(kc.layers.Description("classification", ("a", "b"), 0.25, 28), 3, 9, 4, "f")
    assert Manifest.parse(json.dumps(content | {"format": 1}).encode()) == expected
    assert expected.to_json()["format"] == 2
    with pytest.raises(kc.InputError, match="Upgrade"):
        Manifest.parse(json.dumps(content | {"format": 3}).encode())


def test_wrong_arguments_are_refused_before_anything_is_sent(rest):
    for timeout in ("5", None, True, 0, float("nan"), float("inf")):
        with pytest.raises(kc.InputError, match="`timeout`"):
            kc.serving.connect(f"{rest}/segmenter", timeout)
    for url in (None, Path(rest), f"{rest}/segmenter/versions/{10**30}"):
        with pytest.raises(kc.InputError, match="Expected"):
            kc.serving.connect(url)
    huge = np.broadcast_to(0, (1, 10**5, 10**5, 3))
    with kc.serving.connect(f"{rest}/segmenter") as client:
        for images in ("a.png", None, [IMAGES[0], IMAGES[0, :5]], IMAGES[:0], IMAGES.astype(str), huge):
            with pytest.raises(kc.InputError, match="Received"):
                client(images)


def test_servers_are_told_from_published_entries():
    assert all(map(kc.serving.is_server_url, ["HTTP://h:8501/v1/models/a", "https://h/x/v1/models/a", "grpc://h:1/a"]))
    assert not any(map(kc.serving.is_server_url, ["https://h/models/a", "hf://a/b", "v1/models/a", Path("a")]))
    with pytest.raises(kc.InputError, match="Expected http://HOST:8501/v1/models/NAME"):
        kc.serving.connect("grpc://localhost")


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="needs tensorflow_model_server on PATH")
def test_a_real_server_answers_the_first_request(exported, pictures, tmp_path):
    import requests

    model, version = exported("segmenter")
    config = tmp_path / "models.config"
    config.write_text((version.parent / "models.config").read_text().replace("/models/segmenter", str(version.parent)))
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        grpc_port, rest_port = first.getsockname()[1], second.getsockname()[1]
    flags = [f"--port={grpc_port}", f"--rest_api_port={rest_port}", f"--model_config_file={config}"]
    flags += ["--enable_batching", f"--batching_parameters_file={version.parent / 'batching.config'}"]
    url = f"http://127.0.0.1:{rest_port}/v1/models/segmenter"
    with subprocess.Popen(["tensorflow_model_server", *flags]) as process:
        try:
            for _ in range(600):  # It opens its ports once the model is loaded and warm.
                with socket.socket() as probe:
                    if process.poll() is not None or probe.connect_ex(("127.0.0.1", rest_port)) == 0:
                        break
                time.sleep(0.1)
            reply = requests.post(f"{url}:predict", (version / "assets.extra/request.json").read_bytes(), timeout=30)
            assert base64.b64decode(reply.json()["predictions"][0]["mask_png_bytes"]["b64"]).startswith(b"\x89PNG")
            sizes = [{"instances": IMAGES[:, : 8 + i % 3].tolist()} for i in range(24)]
            with ThreadPoolExecutor(8) as pool:
                assert all(pool.map(lambda body: requests.post(f"{url}:predict", json=body, timeout=30).ok, sizes))
            for address in (url, f"grpc://127.0.0.1:{grpc_port}/segmenter"):
                with kc.serving.connect(address) as client:
                    np.testing.assert_allclose(client(IMAGES), model(IMAGES), atol=1e-4)
        finally:
            process.terminate()
