import os
from pathlib import Path

import numpy as np
import pytest
from skimage.data import immunohistochemistry

import keras_condnets as kc
from keras_condnets.data.leakage import earlier_uses
from keras_condnets.evaluation.scoring import dataset_stats, scores_by_domain
from keras_condnets.models.description import seen_images
from keras_condnets.models.features import current_summary
from keras_condnets.storage import sha256
from keras_condnets.training.plan import make_plan, read_test
from tests.entries import entries, marks_of

every_entry = pytest.mark.parametrize("name", entries())


@every_entry
def test_the_card_describes_the_files_beside_it(name):
    card, folder, model = kc.zoo.card(name), kc.zoo.locate(name), kc.zoo.load(name)
    assert card["sha256"] == {file: sha256(folder / file) for file in ("model.keras", "recipe.toml")}
    assert card["data"]["digests_sha256"] == sha256(folder / "seen_images.npy")
    assert sha256(folder / "model.keras") in (folder / "README.md").read_text(encoding="utf-8")
    assert (card["name"], card["parameters"]) == (name, model.count_params())
    assert card["about"].keys() >= {"summary", "credit", "terms", "intended_use", "limits"}
    assert kc.training.Recipe.read(folder / "recipe.toml").about == card["about"]
    assert "twin" in card or name == "digits_plain"
    assert np.isfinite(model(np.zeros((2, 37, 41, card["channels"])))).all()
    assert current_summary(model)


def test_the_zoo_is_small_enough_to_ship():
    files = [file for name in kc.zoo.list_models() for file in kc.zoo.locate(name).iterdir()]
    assert 0 < sum(file.stat().st_size for file in files) < 68e6  # The package's limit is 70 MB.


def recipe_of(name):
    return kc.training.Recipe.read(kc.zoo.locate(name) / "recipe.toml")


QUICK = ("til_conditional",)


RESCORED = {"CHASE_DB1", "usps", "aerial", "til_brca_m2c", "til_monusac"}
"""The datasets on which every run of the tests scores the entries. The others take minutes."""


def scored_sets():
    """Each entry with each of its test sets: `None` for the test rows of `[data]`, or the number of a `[[test]]`.

    One whose data is missing is not marked as slow, so that it is skipped by name.
    """
    for name in kc.zoo.list_models():
        recipe = recipe_of(name)
        tables = ({None: recipe.data} if kc.zoo.card(name)["data"]["examples"]["test"] else {}) | dict(
            enumerate(recipe.test)
        )
        for number, table in tables.items():
            source = Path(os.path.expandvars(table.source))
            is_slow = source.exists() and table.source.split("/")[1] not in RESCORED
            title = "own" if number is None else table.name or table.source.partition("/")[2]
            yield pytest.param(name, number, id=f"{name}-{title}", marks=marks_of(name, () if is_slow else None))


def require_data(name, table, data_root):
    if not (data_root / (source := table.source.partition("/")[2])).exists():
        pytest.skip(f"{name} needs {source} in KERAS_CONDNETS_DATA")


@pytest.mark.parametrize(("name", "number"), list(scored_sets()))
def test_the_scores_on_the_card_are_what_the_model_gets(name, number, data_root):
    recipe = recipe_of(name)
    require_data(name, recipe.data if number is None else recipe.test[number], data_root)
    predictor = kc.inference.Predictor(kc.zoo.load(name))
    if number is None:
        dataset = make_plan(recipe.updated({"test": []})).splits.test
    else:
        dataset = read_test(recipe.test[number], predictor.task.description.class_names, predictor.channels)
    found = scores_by_domain(predictor.task, dataset_stats(predictor, dataset), dataset.table["domain"])
    assert found
    assert found == {domain: pytest.approx(kc.zoo.card(name)["scores"][domain], abs=2e-3) for domain in found}


@pytest.mark.parametrize("name", entries(QUICK))
def test_an_entry_knows_the_images_that_it_was_trained_and_validated_on(name, data_root):
    recipe, record = recipe_of(name), kc.zoo.card(name)["data"]
    require_data(name, recipe.data, data_root)
    plan, seen = make_plan(recipe.updated({"test": []})), seen_images(kc.zoo.load(name))
    assert plan.fingerprint == record["fingerprint"]
    for (part, count), use in zip(record["examples"].items(), ("trained", "validated", ""), strict=True):
        dataset = getattr(plan.splits, part)
        assert len(dataset) == count
        assert (earlier_uses(dataset, seen)[dataset.copies() >= 0] == use).all()


@pytest.mark.parametrize("name", entries(only=lambda name: not name.startswith(("digits", "cifar"))))
def test_nothing_is_found_in_an_empty_image(name):
    glass, water, dark = (243, 241, 244), (30, 62, 78), (0, 0, 0)
    fields = np.ones((3, 100, 100, 3)) * np.array([glass, water, dark])[:, None, None]
    grainy = np.clip(fields + np.random.default_rng(0).normal(0, 1.5, fields.shape), 0, 255).round()
    model = kc.zoo.load(name)
    assert not np.any(kc.tasks.task_of(model).decide(model(np.concatenate([fields, grainy]))))


@pytest.mark.parametrize("name", entries(only=lambda name: kc.zoo.card(name)["description"]["halo"]))
def test_tiles_give_what_the_whole_image_gives(name):
    model = kc.zoo.load(name)
    kc.models.redescribe(model, image_size=None)
    image = np.tile(immunohistochemistry()[:70], (1, 2, 1))[:, :1001]
    (tiled,) = kc.inference.Predictor(model, tile=256).probabilities([(image, None)])
    assert 256 + 2 * kc.models.describe(model).halo < image.shape[1]
    np.testing.assert_allclose(tiled, model(np.stack([image] * 2, dtype="float32"))[0], atol=1e-4)
