import gc
import weakref

import keras_tuner
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import keras_condnets as kc
from keras_condnets.layers import ConditionalNormalization, NeighborhoodSimilarity
from keras_condnets.tasks import TASKS
from keras_condnets.training.build import build_model
from keras_condnets.training.recipe import Augment
from keras_condnets.tuning import HyperModel
from keras_condnets.tuning.hypermodel import restyled

PLAIN = {"neighborhood": 0, "conditioning": "none"}


def built(hypermodel, **values):
    hp = keras_tuner.HyperParameters()
    hp.values = values
    return hp, hypermodel.build(hp)


def auc(model, images, labels):
    return roc_auc_score(labels, np.asarray(model(np.asarray(images, "float32")))[:, 1])


@pytest.mark.parametrize(("conditioning", "kind"), [("cbn", "batch"), ("cgn", "group")])
def test_the_settings_reach_the_model_and_the_recipe(tiny, conditioning, kind):
    hypermodel = HyperModel(tiny)
    hp, model = built(hypermodel, neighborhood=7, conditioning=conditioning, alpha=0.1)
    assert [layer.size for layer in model.layers if isinstance(layer, NeighborhoodSimilarity)] == [7]
    assert [layer.kind for layer in model.layers if isinstance(layer, ConditionalNormalization)] == [kind]
    assert hypermodel.recipe(hp).training.alpha == 0.1


def test_the_defaults_are_the_plain_model_whatever_the_recipe_says(tiny):
    hp, model = built(HyperModel(tiny, changes={"model.neighborhood": 5, "model.parallel": True}))
    twin = kc.models.cifar_net(2, input_size=12, widths=[4], normalization="batch")
    assert hp.values == PLAIN
    assert model.count_params() == twin.count_params()


def test_a_trained_start_is_the_plain_model_and_its_neighborhood_is_resized(tiny):
    start = kc.models.cifar_net(2, input_size=12, widths=[4], normalization="batch", neighborhood=3)
    hypermodel = HyperModel(tiny | {"model": {"from": start}})
    assert hypermodel.space.dimensions[0].values == [0, 5, 7, 11]
    for value, size in ((0, 3), (7, 7)):
        assert built(hypermodel, neighborhood=value)[1].get_layer("similarity").size == size


@pytest.mark.slow
def test_stock_hyperband_promotes_a_trial_and_gives_back_the_model_that_it_scored(tiny, tmp_path):
    hypermodel = HyperModel(tiny, changes={"search.neighborhood": 0, "search.conditioning": "gn"})
    tuner = keras_tuner.Hyperband(hypermodel, hypermodel.objective, max_epochs=2, factor=2, directory=tmp_path)
    tuner.oracle._get_size = lambda bracket_num, round_num: 2 - round_num  # Its own brackets would outgrow the space.
    tuner.search(verbose=0)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["COMPLETED"] * 3
    data, (model,) = hypermodel.selection.plain.splits.validation, tuner.get_best_models()
    images = [data.image(i) for i in range(len(data))]
    assert tuner.oracle.get_best_trials()[0].score == pytest.approx(auc(model, images, data.labels))


def test_held_out_source_domains_are_scored_and_not_trained_on(tiny, patches, tmp_path):
    marks = np.where(np.arange(128) < 16, "test", "")
    source = patches(tmp_path / "marked.npz", split=lambda arrays: marks)
    selection = HyperModel(tiny, changes={"data.source": source, "search.domains": ["c", "A"]}).selection
    arrays = np.load(source)
    for domain, plan in zip("ac", selection.plans({"model.conditional": False}), strict=True):
        assert {*plan.splits.train.table.domain, *plan.splits.validation.table.domain} == set("abc") - {domain}
        model, rows = build_model(plan), (arrays["site"] == domain) & (marks != "test")
        expected = auc(model, arrays["image"][rows], arrays["label"][rows])
        assert selection.measure(model, plan) == {domain: pytest.approx(expected)}


@pytest.mark.parametrize("rule", ["worst_domain", "held_out", "restyled"])
def test_no_test_image_or_label_reaches_a_trial(tiny, monkeypatch, rule):
    recipe = tiny | {"test": [{"source": "missing.csv"}], "search": {"select": rule}}
    hypermodel, touched = HyperModel(recipe, changes={"search.domains": ["a"] * (rule == "held_out")}), set()

    def spy(read):
        return lambda self, i: touched.add(self.table["domain"][i]) or read(self, i)

    for name in ("image", "target"):
        monkeypatch.setattr(kc.data.Dataset, name, spy(getattr(kc.data.Dataset, name)))
    outcome = hypermodel.run(PLAIN)
    assert touched == set("abc")
    assert outcome.score == pytest.approx((min if rule == "worst_domain" else np.mean)(list(outcome.parts.values())))


def test_restyled_copies_keep_their_shape_and_are_the_same_for_every_trial():
    images = np.random.default_rng(0).integers(0, 256, (3, 10, 14, 3), np.uint8)
    data = kc.data.from_arrays("maps", {"image": images, "mask": (images[..., 0] > 127).astype("uint8")})
    task = TASKS["segmentation"](kc.layers.Description("segmentation", data.class_names))
    np.testing.assert_allclose(list(restyled(data, task, Augment(invert=1))), 255 - images, atol=1e-3)
    first, second = (np.array(list(restyled(data, task, Augment(random_convolution=1)))) for _ in range(2))
    assert np.array_equal(first, second)
    assert np.abs(first - images).mean() > 10


def test_nothing_keeps_a_finished_trial_alive(tiny):
    hypermodel = HyperModel(tiny, changes={"search.conditioning": []})
    hp, model = built(hypermodel, neighborhood=3)
    hypermodel.fit(hp, model)
    kernel = weakref.ref(model.weights[0].value)
    del model
    gc.collect()
    assert kernel() is None
