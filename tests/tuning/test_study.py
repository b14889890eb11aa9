import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets.tuning import Comparison, Search, Study, compare
from keras_condnets.tuning.results import Result
from keras_condnets.tuning.study import Design
from keras_condnets_cli.main import app

ARMS = {"plain": {}, "group": {"model": {"normalization": "group"}}}
ROOT = Path(__file__).parents[2]


def design(recipe, **changes):
    return Design(Study.of(recipe, {key.replace("__", "."): value for key, value in changes.items()}))


def test_by_default_every_method_meets_every_domain_on_one_budget(tiny):
    study = design(tiny, data__hold_out=[], study__seeds=2)
    jobs = list(study)
    assert list(study.arms) == ["plain", "nsl", "cbn", "gn", "cgn", "both"]
    assert study.controls == {"cgn": "gn", "both": "nsl"}
    assert len({job.folder for job in jobs}) == 6 * 4 * 2
    assert all(job.recipe.data.hold_out == (job.fold,) for job in jobs)
    assert len({(job.fold, job.seed, job.recipe.seed) for job in jobs}) == len({job.recipe.seed for job in jobs}) == 8
    models = {job.arm: job.recipe.model for job in jobs}
    assert [arm for arm, model in models.items() if model.conditional] == ["cbn", "cgn", "both"]
    assert [arm for arm, model in models.items() if model.neighborhood] == ["nsl", "both"]
    assert [arm for arm, model in models.items() if model.normalization == "group"] == ["gn", "cgn"]
    assert study.notes == []


def test_without_metadata_or_domains_it_does_what_is_left_and_says_so(tiny):
    study = design(tiny, data__hold_out=[], data__metadata=[], data__columns={"domain": ""})
    assert (list(study.arms), study.folds, study.counted) == (["plain", "nsl"], [""], [])
    assert "no metadata is named" in study.notes[0]
    assert "says nothing about a new domain" in study.notes[1]


def test_one_training_site_leaves_nothing_to_condition_on(tiny):
    study = design(tiny, data__hold_out=[], data__where={"site": ["a", "b"]})
    assert (list(study.arms), study.folds) == (["plain", "nsl"], ["a", "b"])
    assert "only one value of site" in study.notes[0]


def test_an_arms_paths_start_from_the_study_file(tiny, patches, tmp_path):
    patches(tmp_path / "other.npz")
    patches(tmp_path / "far.npz", image=lambda arrays: 255 - arrays["image"])
    arms = """
        [study.arms.here]
        [study.arms."over there"]
        data.source = "other.npz"
        test = [{ source = "far.npz", name = "far" }]
    """
    (tmp_path / "study.toml").write_text(kc.training.Recipe.parse(tiny).to_toml() + arms)
    study = design(tmp_path / "study.toml")
    here, there = (job.recipe for job in list(study)[:2])
    assert (there.data.source, there.test[0].source) == (str(tmp_path / "other.npz"), str(tmp_path / "far.npz"))
    assert not here.model.conditional
    assert study.counted == ["d"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"study__arms": ARMS | {"odd": {"model.neighbourhood": 3}}}, "(?s)arm 'odd'.*Did you mean 'neighborhood'"),
        ({"study__arms": ARMS | {"odd": {"training.metric": "accuracy"}}}, "share one training.metric"),
        ({"study__arms": ARMS | {"odd": {"seed": 3}}}, "share their seeds"),
        ({"study__arms": {"alone": {}}}, "two or more arms"),
        ({"study__arms": ARMS, "study__controls": {"group": "plane"}}, "Did you mean 'plain'"),
        ({"study__domains": "a"}, "not both"),
        ({"study__domains": "e", "data__hold_out": []}, "Unknown domain"),
    ],
)
def test_a_mistake_shows_before_any_run(tiny, changes, message):
    with pytest.raises(kc.InputError, match=message):
        design(tiny, **changes)


def test_arms_that_are_scored_on_different_images_get_no_verdict(tiny, tmp_path):
    study = design(tiny, data__hold_out=[], study__domains=[], study__arms={"a": {}, "b": {"data.split_seed": 1}})
    runs = [
        Result(job.arm, "", job.seed, job.folder, 0.5 + 0.3 * (job.arm == "b") * (1 + job.seed / 99)) for job in study
    ]
    found = Comparison.of(study, runs, tmp_path)
    assert (found.winner, found.differences) == (None, [])
    assert "share neither" in found.verdict


def test_a_diverged_arm_and_an_undefined_domain_stay_out_of_the_verdict(tiny, tmp_path):
    study = design(tiny, data__hold_out=[], study__arms=ARMS | {"wild": {}})
    random, gains = np.random.default_rng(0), {"plain": 0, "group": 0.1, "wild": 0.3}

    def result(job):
        score = None if job.fold == "d" else 0.5 + gains[job.arm] + random.normal(0, 0.001)
        error = "The loss became nan" * ((job.arm, job.fold, job.seed) == ("wild", "a", 0))
        return Result(job.arm, job.fold, job.seed, job.folder, score, 0.9, {job.fold: score}, error)

    found = Comparison.of(study, list(map(result, study)), tmp_path)
    assert (found.winner, [one.turns for one in found.differences]) == ("group", [3])
    assert found.gap("group") == pytest.approx(0.3, abs=0.002)
    assert "The loss became nan" in found.notes[0]
    assert "undefined on d" in found.notes[1]


def test_the_command_reports_its_runs_resumes_and_flags_seen_domains(tiny, patches, tmp_path):
    source = patches(
        tmp_path / "odd.npz", site=lambda arrays: np.where(arrays["site"] == "d", "<b>../d", arrays["site"])
    )
    changes = {"data.source": source, "data.hold_out": [], "study.domains": "<b>../d", "study.arms": ARMS}
    (tmp_path / "study.toml").write_text(Study.of(tiny, changes).to_toml())
    out = tmp_path / "out"
    compare(tmp_path / "study.toml", out, seeds=1, verbose=False)
    first = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/model.keras")}

    result = CliRunner().invoke(app, ["compare", str(tmp_path / "study.toml"), "--out", str(out), "--seeds", "2"])
    assert result.exit_code == 0, result.output
    assert result.stderr.startswith("4 runs: 2 arms (plain; group) x 1 held-out domain x 2 seeds")
    assert [path.stat().st_mtime_ns for path in first] == list(first.values())
    record, page = json.loads((out / "study.json").read_text()), (out / "study.html").read_text()
    command = f"keras-condnets train {out / 'best.toml'} --out runs/best"
    assert result.stdout.splitlines()[-2:] == [record["verdict"], f"{record['advice']} To train it: {command}"]
    assert kc.training.Recipe.read(out / "best.toml").data.hold_out == ()
    scores = {arm: [kc.zoo.card(run)["scores"]["<b>../d"]["auc"] for run in out.glob(f"runs/{arm}-*")] for arm in ARMS}
    assert record["differences"][0]["mean"] == pytest.approx(np.mean(scores["group"]) - np.mean(scores["plain"]))
    assert record["arms"]["plain"]["score"]["deviation"] == pytest.approx(np.std(scores["plain"], ddof=1))
    assert "<b>../d" not in page
    assert "&lt;b&gt;../d" in page
    assert page.count("<img") == 7

    with pytest.raises(kc.InputError, match=r"differs from this one in training\.epochs"):
        compare(tmp_path / "study.toml", out, changes={"training.epochs": 2})
    trained = {"from": next(out.glob("runs/plain-*"))}
    assert design(tiny | {"model": trained}, data__hold_out="a", data__metadata=[]).seen == ["a"]


@pytest.mark.parametrize("path", sorted(ROOT.glob("tuning/*/s*.toml")), ids=lambda path: path.parent.name)
def test_the_committed_searches_and_studies_are_valid(path):
    experiment = {"search": Search, "study": Study}[path.stem].read(path)
    assert experiment.data.source.startswith("$")
    assert "format" in experiment.model_fields_set  # Or a later default would change what it means.
