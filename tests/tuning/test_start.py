"""Searches and studies try a small network, and must not recommend it where `train` has a better start."""

import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.training.build import build_model
from keras_condnets.training.plan import make_plan
from keras_condnets.tuning import HyperModel, Study
from keras_condnets.tuning.study import Design
from tests.training.test_defaults import BRIEF, discs

pytestmark = pytest.mark.usefixtures("online")


def saved(folder, masks=False):
    arrays = discs(24, 32, 9, 0.2)
    if not masks:
        arrays = {"image": arrays["image"], "label": np.resize(["atypical", "normal"], 24)}
    np.savez(folder / "data.npz", **arrays, site=np.repeat(list("abc"), 8))
    return {"data": {"source": folder / "data.npz", "metadata": "site"}}


@pytest.mark.parametrize(
    ("masks", "small", "default"), [(False, "resnet_small", "dinov2_small"), (True, "unet", "unet_dinov2_small")]
)
def test_the_best_settings_are_put_on_the_default_start(tmp_path, masks, small, default):
    hypermodel = HyperModel(saved(tmp_path, masks), changes=BRIEF)
    values = {"neighborhood": 3, "conditioning": "cgn", "alpha": 0.1}
    assert hypermodel.selection.plain.recipe.model.start == small
    plan = make_plan(hypermodel.recipe(values))
    assert (plan.recipe.model.start, plan.recipe.training.alpha) == (default, 0.1)
    assert plan.description.class_names == make_plan(hypermodel.search.recipe).description.class_names
    kinds = {type(layer) for layer in kc.models.graph.all_layers(build_model(plan))}
    assert kinds >= {kc.layers.NeighborhoodSimilarity, kc.layers.AuxiliaryNetwork, kc.layers.BackboneInput}


def test_a_learning_rate_stays_with_the_network_that_it_was_found_for(tmp_path):
    hypermodel = HyperModel(saved(tmp_path), changes=BRIEF | {"search.learning_rate": [0.01, 0.1]})
    assert hypermodel.recipe({"neighborhood": 0, "conditioning": "none", "learning_rate": 0.1}).model.start == (
        "resnet_small"
    )


@pytest.mark.parametrize(
    ("arms", "start"), [({}, "dinov2_small"), ({"plain": {}, "nsl": {"model.neighborhood": 3}}, "resnet_small")]
)
def test_a_study_recommends_the_default_start_unless_the_arms_are_its_own(tmp_path, arms, start):
    design = Design(Study.of(saved(tmp_path), BRIEF | {"data.metadata": [], "study.arms": arms}))
    assert {job.recipe.model.start for job in design} == {"resnet_small"}
    assert design.recipe("nsl").model.start == start
