"""Stored records, and output folders on a full disk, under `overwrite` and when the process dies."""

import errno
import itertools
import json
import os
import shutil
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.storage import OutputFolder, WriteError, model_fingerprint, read_record, write_array, write_text
from keras_condnets.training.loop import Checkpoint, Monitor, fit
from keras_condnets.training.plan import make_plan
from keras_condnets.training.run import run_files
from tests.inference.stand_ins import blobs, classifier, detector, save, save_raster, segmenter, visible
from tests.tuning.conftest import scripted, tiny  # noqa: F401

ARMS = {"study.arms": {"plain": {}, "nsl": {"model.neighborhood": 3}}, "data.metadata": []}
BRIEF = {"training.steps_per_epoch": 1, "model.conditional": False}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def disk_full_at(size):
    """No file can grow beyond `size` bytes, whichever library writes it."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in visible(Path(folder))}


def add(*names):
    for name in names:
        write_text(Path(name), name)
    return names


def are_kept(names):
    return all(Path(name).read_text() == name for name in names)


@dataclass
class Record:
    size: int


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "is damaged"),
        (b"\xff\xfe\xfd", "is damaged"),
        (b"[1]", "is damaged: expected a format number"),
        (b'{"format": true, "size": 1}', "is damaged: expected a format number"),
        (b'{"format": 1}', "is damaged: size: Field required"),
        (b'{"format": 1, "size": []}', "is damaged: size"),
        pytest.param(b"[" * 10**6, "is damaged: it is nested too deeply", id="deep"),
        (b'{"format": 3, "other": 1}', "has format 3, and this release reads 2. Upgrade"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(text, message):
    Path("a.json").write_bytes(text)
    with pytest.raises(kc.InputError, match=f"a.json {message}"):
        read_record(Path("a.json"), Record, newest=2)


def test_a_field_that_was_added_to_the_description_changes_the_fingerprint_once_it_is_set():
    plain = classifier().description
    variants = plain, replace(plain, crop=8), replace(plain, threshold=0.4)
    assert len({model_fingerprint(one, [np.zeros(size)]) for one in variants for size in (1, 2)}) == 6


@pytest.mark.parametrize("size", [0, 200, 900])
def test_a_failed_write_names_its_file_and_keeps_the_old_one(size):
    write_array(Path("a.npy"), np.arange(3))
    with pytest.raises(WriteError, match=r"Cannot write a\.npy: File too large") as caught, disk_full_at(size):
        write_array(Path("a.npy"), np.arange(100))
    assert (caught.value.errno, os.listdir(), np.load("a.npy").tolist()) == (errno.EFBIG, ["a.npy"], [0, 1, 2])  # noqa: PTH208


@pytest.mark.parametrize(
    ("network", "name", "options"),
    [
        (segmenter, "a.tif", {}),
        (segmenter, "a.tif", {"probabilities": True}),
        (segmenter, "a.png", {}),
        (segmenter, "a.png", {"geojson": True}),
        (segmenter, "a.png", {"overlay": True}),
        (detector, "a.png", {}),
        (classifier, "a.png", {}),
        (classifier, "a.tif", {"patches": True}),
    ],
)
def test_predictions_on_a_full_disk_are_whole_or_absent(network, name, options):
    (save_raster if name == "a.tif" else save)(Path(name), blobs(300, 300))
    kc.predict(network(), name, "whole", **options)
    whole = contents("whole")
    sizes = [path.stat().st_size for path in Path("whole").rglob("*") if path.is_file()]
    for size in {int(size * share) for size in sizes for share in (0, 0.1, 0.5, 0.9)} | {max(sizes) - 1}:
        with pytest.raises(WriteError, match=f"Cannot write {size}: "), disk_full_at(size):
            kc.predict(network(), name, str(size), **options)
        assert contents(str(size)).items() <= whole.items()
        kc.predict(network(), name, str(size), **options)
        assert contents(str(size)) == whole


def test_a_run_on_a_full_disk_is_not_finished_and_resumes(tiny):  # noqa: F811
    whole = kc.train(tiny, "whole", changes=BRIEF, verbose=False)
    for size, culprit in ((10, "identity"), (2000, "checkpoint"), (30_000, "run.partial: ")):
        with pytest.raises(WriteError, match=f"Cannot write .*{culprit}"), disk_full_at(size):
            kc.train(tiny, "run", changes=BRIEF, verbose=False)
        assert not Path("run").exists()
    model, plan = whole.model, make_plan(kc.training.Recipe.of(tiny, BRIEF))
    for size in (0, 100):
        with pytest.raises(WriteError, match="Cannot write the logs"), disk_full_at(size):
            fit(model, plan, monitor=Monitor(Path("other")))
    assert kc.train(tiny, "run", changes=BRIEF, verbose=False).card["scores"] == whole.card["scores"]
    assert len(visible(Path("run"))) == len(visible(Path("whole")))


def test_a_search_on_a_full_disk_keeps_no_broken_trial(tiny, scripted, monkeypatch):  # noqa: F811
    kc.tuning.tune(tiny, "search", trials=1, verbose=False)
    long = kc.tuning.hypermodel.Outcome(0.5, [0.5] * 10**4, {}, [])
    monkeypatch.setattr(kc.tuning.HyperModel, "run", lambda *_, **__: long)
    with pytest.raises(WriteError, match=r"Cannot write .*trials"), disk_full_at(30_000):
        kc.tuning.tune(tiny, "search", trials=2, verbose=False)
    assert visible(Path("search/trials")) == ["plain.json"]


def test_a_damaged_checkpoint_says_what_to_do():
    Path("checkpoint.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(kc.InputError, match="Delete it to train from the first step"):
        Checkpoint.read(Path("checkpoint.npz"))


def test_overwriting_a_search_keeps_the_users_files(tiny, scripted):  # noqa: F811
    kc.tuning.tune(tiny, "out", trials=3, verbose=False)
    mine = add("out/notes.txt", "out/trials/notes.json", "out/trials/plain-copy.json", "out/trials/old/plain.json")
    assert len(kc.tuning.tune(tiny, "out", trials=1, overwrite=True, verbose=False).trials) == 1
    assert len(scripted) == 4
    assert are_kept(mine)


def test_overwriting_a_study_keeps_the_users_files_and_no_old_run(tiny):  # noqa: F811
    kc.tuning.compare(tiny, "out", seeds=1, changes=ARMS | BRIEF, verbose=False)
    shutil.copytree("out/runs/nsl-seed-0", "out/runs/favourite")
    shutil.copytree("out/runs/plain-seed-0", "out/runs/plain-seed-0.partial")
    shutil.copytree("out/runs/plain-seed-0", "out/runs/plain-seed-7")
    favourite, run = contents("out/runs/favourite"), "out/runs/plain-seed-0"
    mine = add("out/runs/notes.txt", f"{run}/logs/deep/notes.txt", f"{run}/a.txt")
    add(f"{run}.partial/a.txt")
    with pytest.raises(kc.InputError, match="which training starts from"):
        kc.tuning.compare(tiny, "out", changes=ARMS | {"model": {"from": run}}, overwrite=True)

    changes = ARMS | BRIEF | {"training.epochs": 2}
    kc.tuning.compare(tiny, "out", seeds=1, changes=changes, overwrite=True, verbose=False)
    assert sorted(path.name for path in Path("out/runs").glob("*/")) == ["favourite", "nsl-seed-0", "plain-seed-0"]
    assert len(kc.zoo.card(run)["run"]["history"]) == 2
    assert are_kept(mine)
    assert Path(run, "a-2.txt").read_text() == f"{run}.partial/a.txt"
    assert contents("out/runs/favourite") == favourite


def test_death_at_any_point_of_replacing_a_run_loses_no_file_and_mixes_no_runs(monkeypatch):
    def make(path, age):
        folder = OutputFolder(path, "run", {"age": age}, run_files)
        folder.begin(discard=False)
        for name in ("card.json", "model.keras", "checkpoint.npz", "logs/events.out.tfevents.1.v2"):
            write_text(path / name, age)
        return folder, add(f"{path}/notes.txt", f"{path}/logs/{age}/notes.txt")

    def dying(operation, calls, fatal):
        def call(*args, **kwargs):
            if next(calls) >= fatal:  # Nor does anything that would clean up succeed.
                raise SystemExit
            return operation(*args, **kwargs)

        return call

    for fatal in itertools.count():
        root, calls = Path(str(fatal)), itertools.count()
        (_, old), (partial, new) = make(root / "run", "old"), make(root / "run.partial", "new")
        with monkeypatch.context() as patch, suppress(SystemExit):
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name), calls, fatal))
            replace(partial, path=root / "run").replace_with(partial.path, last=("card.json", "checkpoint.npz"))
        left = {name: text.decode() for name, text in contents(root).items()}
        assert {*old, *new} <= set(left.values())
        if age := left.get("run/card.json"):
            assert left["run/model.keras"] == json.loads(left["run/identity.json"])["age"] == age
        else:
            assert left["run.partial/checkpoint.npz"] == "new"
        if not partial.path.exists():
            break
    assert (fatal > 10, age) == (True, "new")
