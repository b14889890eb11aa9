import json

import keras_tuner
import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.training import Recipe
from keras_condnets.tuning import HyperModel, Study, budget, compare, tune
from keras_condnets.tuning.study import Design
from tests.entries import entries


@pytest.fixture
def unbounded(tiny):
    return tiny | {"training": {}}


def test_a_search_is_shortened_once_and_its_best_recipe_is_not(unbounded, tmp_path, scripted, monkeypatch, capsys):
    monkeypatch.setattr(budget, "SECONDS", 1)
    tune(unbounded, tmp_path, trials=1, changes={"search.select": "held_out"})
    assert capsys.readouterr().err.startswith("This takes about 1 minute on two cores.\nTo end in about half an hour")
    assert Recipe.read(tmp_path / "best.toml").training.epochs is None
    monkeypatch.setattr(budget, "SECONDS", 10**6)
    assert len(tune(unbounded, tmp_path, trials=2, changes={"search.select": "held_out"}).trials) == 2
    assert "each run has 40 steps" in capsys.readouterr().err


def test_a_search_that_began_without_a_bound_gets_none(unbounded, tmp_path, scripted, monkeypatch):
    tune(unbounded, tmp_path, trials=1, verbose=False)
    monkeypatch.setattr(budget, "SECONDS", 1)
    assert len(tune(unbounded, tmp_path, trials=2, verbose=False).trials) == 2
    assert "budget" not in json.loads((tmp_path / "identity.json").read_text())


def test_a_large_study_fits_half_an_hour_whatever_its_seeds():
    random = np.random.default_rng(0)
    images, sites = random.integers(0, 256, (2400, 8, 8, 1), np.uint8), np.repeat(list("abcdef"), 400)
    data = {"source": {"image": images, "label": np.arange(2400) % 2, "site": sites}}
    given = kc.training.sources.Arguments({"data": data, "model": {"input_size": 224}}, {})
    with given.active():
        design, longer = (Design(Study.of(given.recipe, {"study.seeds": seeds})) for seeds in (3, 9))
        plans = [design.plan(job.recipe) for job in list(design)[:2]]
    assert design.budget == longer.budget
    assert 0.8 * 1800 < len(list(design)) * design.seconds < 1.1 * 1800
    assert 2 <= len(design.folds) <= 4
    assert {job.recipe.model.start for job in design} == {design.recipe("nsl").model.start} == {"resnet_small"}
    assert plans[0].steps == plans[1].steps < design.plain.steps


@pytest.mark.slow
def test_a_shortened_study_scores_its_arms_on_one_sample_and_resumes(unbounded, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.01)
    changes = {"data.metadata": [], "training.batch_size": 2}
    first = compare(unbounded, tmp_path, seeds=1, changes=changes, verbose=False)
    cards = [kc.zoo.card(tmp_path / run.folder) for run in first.runs]
    assert [card["data"]["examples"]["test"] for card in cards] == [8, 8]
    assert cards[0]["data"]["fingerprint"] == cards[1]["data"]["fingerprint"]
    monkeypatch.setattr(budget, "SECONDS", 10**6)
    assert compare(unbounded, tmp_path, seeds=1, changes=changes, verbose=False) == first


def test_the_best_recipe_names_the_start_of_its_trial(tiny, tmp_path, scripted):
    recipe = tiny | {"model": {}, "search": {"neighborhood": 0, "conditioning": [], "learning_rate": 0.01}}
    tune(recipe, tmp_path / "a", verbose=False)
    assert Recipe.read(tmp_path / "a/best.toml").model.start == "resnet_small"
    board = tune(recipe, tmp_path / "b", changes={"search.backbone": ["digit_net", "resnet_small"]}, verbose=False)
    assert {trial.values["backbone"] for trial in board.trials} == {"digit_net", "resnet_small"}
    assert Recipe.read(tmp_path / "b/best.toml").model.start == board.best.values["backbone"]
    with pytest.raises(kc.InputError, match="Unknown backbone for classification 'unet'"):
        HyperModel(recipe, changes={"search.backbone": "unet"})


def test_a_search_that_left_out_the_starts_own_method_carries_on(tiny, tmp_path, scripted):
    recipe = tiny | {"model": {"from": kc.models.cifar_net(2, input_size=12, widths=[4], neighborhood=3)}}
    changes = {"search.learning_rate": [0.1, 0.01]}
    tune(recipe, tmp_path, trials=1, changes=changes | {"search.neighborhood": 0}, verbose=False)
    assert len(tune(recipe, tmp_path, trials=2, changes=changes, verbose=False).trials) == 2


@pytest.mark.parametrize("name", entries(quick=("digits_nsl", "til_conditional", "vessels_nsl")))
def test_every_zoo_entry_has_something_to_search(name):
    model = kc.zoo.load(name)
    known, random = kc.models.describe(model), np.random.default_rng(0)
    images = random.integers(0, 256, (16, 64, 64, model.inputs[0].shape[-1]), np.uint8)
    targets = np.arange(16) % 2 if known.task == "classification" else (images[..., 0] > 250).astype("uint8")
    data = {"source": {"image": images, "label": targets, "site": list("aabb") * 4}, "task": known.task}
    hypermodel = HyperModel(
        {"data": data | {"metadata": "site", "pixel_size": known.pixel_size}, "model": {"from": name}}
    )
    hp, (*_, last) = keras_tuner.HyperParameters(), hypermodel.space
    hp.values = dict(last)
    layers = hypermodel.build(hp).layers
    assert [x.size for x in layers if isinstance(x, kc.layers.NeighborhoodSimilarity)] == [last["neighborhood"]]
    kinds = {x.kind for x in layers if isinstance(x, kc.layers.ConditionalNormalization)}
    assert kinds == (set() if name in ("digits_nsl", "digits_plain") else {"group"})
