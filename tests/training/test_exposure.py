import shutil

import keras
import pytest

import keras_condnets as kc
from keras_condnets.training.build import build_model
from keras_condnets.training.plan import make_plan

QUICK = {"training.epochs": 1, "training.steps_per_epoch": 1}


def test_a_test_that_overlaps_the_training_data_is_refused(recipe, stripes):
    recipe = recipe.updated({"test": [{"source": stripes, "where": {"site": "a"}}]})
    with pytest.raises(kc.InputError, match="24 images to train or validate on are also in the test data"):
        make_plan(recipe)
    splits = make_plan(recipe.updated({"data.drop_leaks": True})).splits
    assert {*splits.train.table["domain"], *splits.validation.table["domain"]} == {"b"}


def test_a_run_remembers_what_it_has_seen(recipe, stripes, tmp_path):
    manifest = shutil.copytree(stripes.parent, tmp_path / "data") / stripes.name
    recipe = recipe.updated(QUICK | {"data.source": manifest})
    first, trained_on = kc.train(recipe, tmp_path / "first"), set(make_plan(recipe).splits.train.table["name"])

    later = recipe.updated({"model.from": first.path / "model.keras", "data.hold_out": "a"})
    splits = make_plan(later).splits
    assert len(splits.validation)
    assert trained_on.isdisjoint(splits.validation.table["name"])
    assert "of the test images" in splits.rule

    manifest.write_text(manifest.read_text().replace(",c", ",x").replace(",a", ",c").replace(",x", ",a"))
    with pytest.raises(kc.InputError, match="--overwrite"):
        kc.train(recipe, first.path)


@pytest.mark.parametrize(
    ("bands", "last", "changes", "message"),
    [
        ((3, 2, 1), "probabilities", {}, r"data.bands=\[3, 2, 1\]"),
        (None, "probabilities", {"model.freeze": True, "model.neighborhood": 3}, "never learn"),
        (None, "head", {}, "does not give probabilities"),
    ],
)
def test_a_start_that_would_mislead_is_refused(recipe, tmp_path, bands, last, changes, message):
    start = kc.models.cifar_net(2, widths=(4,))
    kc.models.redescribe(start, bands=bands)
    start = keras.Model(start.input, start.get_layer(last).output)
    start.save(tmp_path / "start.keras")
    with pytest.raises(kc.InputError, match=message):
        build_model(make_plan(recipe.updated(changes | {"model.from": tmp_path / "start.keras"})))
