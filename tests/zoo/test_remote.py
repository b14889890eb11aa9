import json
import shutil
import ssl
import subprocess
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.models.description import seen_images
from keras_condnets.zoo import remote
from tests.loopback import serving

CHECKSUM = kc.zoo.card("digits_plain")["sha256"]["model.keras"]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    path = tmp_path_factory.mktemp("tls") / "loopback.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", path.with_suffix(".key")]
    subject = ["-subj", "/CN=loopback", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *subject, "-out", path], check=True, capture_output=True)
    return path


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    return shutil.copytree(kc.zoo.locate("digits_plain"), tmp_path / "site" / "entry")


@pytest.fixture
def host(entry, certificate, monkeypatch):
    """Serves `entry` over https while it is open. Yields its URL, and a list of the files asked for."""
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    tls, asked = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(certificate, certificate.with_suffix(".key"))

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=entry.parent)

        def do_GET(self):
            asked.append(self.path.rpartition("/")[2])
            if not self.path.startswith("/moved"):
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", f"http://127.0.0.1:{self.server.server_port}/entry/card.json")
            return self.end_headers()

    @contextmanager
    def open_host():
        with serving(Handler, tls) as port:
            yield f"https://127.0.0.1:{port}/entry", asked

    return open_host


def test_an_entry_is_downloaded_once_and_then_works_offline(host):
    with host() as (url, asked):
        assert kc.zoo.load(url, num_classes=3).output_shape == (None, 3)
        folders = {kc.zoo.locate(url + ending) for ending in ("/", "/card.json", "/model.keras")}
    assert asked.count("model.keras") == 1
    with pytest.warns(UserWarning, match="fetched before"):
        assert {kc.zoo.locate(url)} == folders
    with pytest.raises(kc.InputError, match="Cannot fetch"):
        kc.zoo.locate(f"{url}2")


def test_an_entry_brings_its_image_digests_unless_it_was_published_without(host, entry):
    with host() as (url, _):
        assert np.array_equal(seen_images(kc.zoo.load(url)), np.load(entry / "seen_images.npy"))
        kc.serving.publish("digits_plain", entry, digests=False, overwrite=True)
        assert not len(seen_images(kc.zoo.load(url)))


def test_a_new_release_is_noticed_and_a_damaged_cache_is_repaired(host, entry):
    with host() as (url, _):
        (kc.zoo.locate(url) / "model.keras").write_bytes(b"")
        assert (kc.zoo.locate(url) / "model.keras").read_bytes() == (entry / "model.keras").read_bytes()
        (entry / "card.json").write_text(json.dumps(kc.zoo.card(entry) | {"name": "second"}))
        assert kc.zoo.card(url)["name"] == "second"


def test_a_pinned_entry_is_that_one_or_none_and_needs_no_network_again(host):
    with host() as (url, asked):
        with pytest.raises(kc.InputError, match="the URL asks for 0000"):
            kc.zoo.locate(f"{url}#sha256={'0' * 64}")
        assert kc.zoo.locate(f"{url}#sha256={CHECKSUM}") == kc.zoo.locate(f"{url}#SHA256={CHECKSUM.upper()}")
    assert asked == ["card.json", "card.json", "model.keras", "recipe.toml", "seen_images.npy"]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model.keras", r"entry/model\.keras is damaged.*checksum"),
        ("seen_images.npy", r"entry/seen_images\.npy is damaged.*checksum"),
        ("card.json", r"https://.*entry/card\.json is damaged"),
    ],
)
def test_a_damaged_download_is_refused_and_not_kept(host, entry, file, message):
    (entry / file).write_text("<html>")
    with host() as (url, _), pytest.raises(kc.InputError, match=message):
        kc.zoo.load(url)
    assert not list(remote.cache().rglob(file))


def test_what_is_missing_or_too_large_is_named_without_credentials(host, monkeypatch):
    with host() as (url, _):
        with pytest.raises(kc.InputError, match=r"https://127.0.0.1:\d+/entry2/card.json: HTTP 404"):
            kc.zoo.load(url.replace("//", "//me:secret@") + "2?token=secret")
        monkeypatch.setitem(remote.MAX_BYTES, "model.keras", 1000)
        with pytest.raises(kc.InputError, match="limit of 1,000 bytes"):
            kc.zoo.load(url)


def test_only_a_verified_https_host_is_trusted(host, monkeypatch):
    monkeypatch.setattr(remote, "_THIS_MACHINE", ())  # So that loopback stands for any other host.
    with host() as (url, _):
        for unsafe in (url.replace("https", "http"), url.replace("entry", "moved")):
            with pytest.raises(kc.InputError, match="Expected a published entry at https"):
                kc.zoo.load(unsafe)
        kc.zoo.locate(url)
        monkeypatch.delenv("REQUESTS_CA_BUNDLE")
        with pytest.raises(kc.InputError, match="certificate verify failed"):
            kc.zoo.load(url)


def test_hugging_face_entries_come_through_its_own_cache(entry, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--owner--models", "a" * 40
    inside = shutil.copytree(entry, repository / "snapshots" / commit / "digits")
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)

    assert kc.zoo.load(f"hf://owner/models@v2/digits#sha256={CHECKSUM}").output_shape == (None, 10)
    assert len(seen_images(kc.zoo.load("hf://owner/models@v2/digits")))
    (inside / "model.keras").write_bytes(b"")
    for url, message in {
        "hf://owner/models@v2/digits": "checksum",
        "hf://owner/models@v2": "has no card.json",
        "hf://owner/absent": "Cannot fetch",
        "hf://owner": "Expected hf://OWNER/NAME",
    }.items():
        with pytest.raises(kc.InputError, match=message):
            kc.zoo.load(url)
