import socket
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from keras_condnets import data
from keras_condnets.data import DataOptions
from keras_condnets.data.readers.public import LAYOUTS
from keras_condnets.errors import InputError

tfds = pytest.importorskip("tensorflow_datasets")
pytest.importorskip("keras_condnets.data.builders")

DIGITS = np.random.default_rng(0).integers(0, 256, (9, 28, 28, 1), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("reached for the network"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mnist(tmp_path, monkeypatch):
    """TFDS's own MNIST builder finds six training and three test digits in place of its download."""
    from tensorflow_datasets.image_classification import mnist

    files = {}
    for split, rows in [("train", np.arange(6)), ("test", np.arange(6, 9))]:
        monkeypatch.setattr(mnist, f"_{split.upper()}_EXAMPLES", len(rows))
        for kind, content in [("data", bytes(16) + DIGITS[rows].tobytes()), ("labels", bytes(8) + bytes(list(rows)))]:
            files[f"{split}_{kind}"] = tmp_path / f"{split}-{kind}"
            files[f"{split}_{kind}"].write_bytes(content)
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: files)


class OddSplits(tfds.core.GeneratorBasedBuilder):
    """A set with a huge optional split, withheld test labels and a column of its own."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        label = tfds.features.ClassLabel(names=["tumour", "normal"])
        features = {"scan": tfds.features.Image(), "finding": label, "Hospital": tfds.features.Text()}
        features = tfds.features.FeaturesDict(features)
        return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=("scan", "finding"))

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in ["train", "extra", "test"]}

    def _generate_examples(self, split):
        for i, hospital in enumerate(["Łódź", "Lyon"]):
            yield i, {"scan": DIGITS[i].repeat(3, -1), "finding": -1 if split == "test" else i, "Hospital": hospital}


def manual(folder):
    return {"download_config": tfds.download.DownloadConfig(manual_dir=folder, try_download_gcs=False)}


@pytest.mark.parametrize("name", LAYOUTS)
def test_stock_tfds_and_the_name_give_what_the_folder_gives(publish, name):
    folder = publish(name)
    expected = data.load(folder)
    rows = {row.name: row for row in expected.table.itertuples()}
    splits, info = tfds.load(name, with_info=True, download_and_prepare_kwargs=manual(folder))
    for split, examples in tfds.as_numpy(splits).items():
        for example in examples:
            row = rows.pop(example["name"].decode())
            assert (split, example["domain"].decode()) == (row.split or "train", row.domain)
            assert_array_equal(example["image"], expected.image(row.Index))
            assert_array_equal(example[info.supervised_keys[1]].squeeze(), expected.target(row.Index))
    assert not rows
    assert data.load(name).fingerprint() == expected.fingerprint()


def test_our_names_are_found_among_other_manual_downloads(publish):
    publish("stare", "tfds/downloads/manual/STARE")
    publish("drive", "tfds/downloads/manual/DRIVE")
    assert data.load("drive").table.split.tolist() == ["test", "train", "train"]
    with pytest.raises(InputError, match=r"no CHASE_DB1 in .*downloads.manual .* from https://"):
        data.load("chase_db1")


def test_a_missing_folder_says_where_it_looked_and_where_the_data_is(tmp_path):
    with pytest.raises(InputError, match=r"downloads.manual .*project.inria.fr"):
        data.load("inria")
    with pytest.raises(AssertionError, match=r"(?s)nowhere .*project.inria.fr"):
        tfds.load("inria", download_and_prepare_kwargs=manual(tmp_path / "nowhere"))


def test_a_catalogue_name_reads_alike_from_either_format_and_leaves_stock_tfds_working(mnist):
    indexed = data.load("mnist")
    assert sorted(indexed.labels[indexed.table.split == "test"]) == [6, 7, 8]
    for i, label in enumerate(indexed.labels):
        assert_array_equal(indexed.image(i), DIGITS[label])
    assert len(list(tfds.load("mnist", split="test"))) == 3
    assert data.load("mnist:3.*.*").fingerprint() == indexed.fingerprint()


def test_a_catalogue_name_needs_no_array_record_which_macos_and_windows_lack(mnist, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    dataset = data.load("mnist")
    assert sorted(dataset.labels) == list(range(9))
    for i, label in enumerate(dataset.labels):
        assert_array_equal(dataset.image(i), DIGITS[label])
    assert not list(tmp_path.rglob("*.array_record*"))


@pytest.mark.parametrize("name", ["cifar10", "svhn_cropped"])
def test_catalogue_sets_have_their_class_names(name):
    with tfds.testing.mock_data(num_examples=12):
        dataset = data.load(name)
        assert dataset.image(0).shape == (32, 32, 3)
        assert set(dataset.class_names) <= set(tfds.builder(name).info.features["label"].names)


def test_only_labelled_examples_of_the_usual_splits_are_read_unless_others_are_asked_for():
    dataset = data.load("odd_splits", DataOptions(columns={"domain": "hospital"}))
    found = set(dataset.table[["split", "label", "domain"]].itertuples(index=False, name=None))
    assert found == {("train", "tumour", "Łódź"), ("train", "normal", "Lyon")}
    assert len(data.load("odd_splits", DataOptions(where={"tfds_split": ["train", "extra"]}))) == 4
    assert set(data.load_unlabelled("odd_splits").table.split) == {"train", "test"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mnsit", "No such file or folder, and no TFDS dataset of that name. Did you mean 'mnist'"),
        ("emnist/nothing", "nothing not found"),
        ("imdb_reviews", "Expected an image and a class label"),
    ],
)
def test_a_wrong_name_is_refused_before_any_download(name, message):
    with pytest.raises(InputError, match=message):
        data.load(name)


def test_a_failed_download_is_an_error_for_the_user(monkeypatch):
    def unplugged(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", unplugged)
    with pytest.raises(InputError, match=r"could not prepare mnist in .*no route"):
        data.load("mnist")


def test_a_mistyped_path_does_not_need_tfds(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    (tmp_path / "scans").mkdir()
    for path in ["patches.csv", "scans/trian", "a/b/c", "Scans2", tmp_path / "mnist"]:
        with pytest.raises(InputError, match=r"No such file or folder\.$"):
            data.load(path)
    with pytest.raises(InputError, match=r"No such file or folder.*keras-condnets\[tfds\]"):
        data.load("mnist")
