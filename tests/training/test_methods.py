import numpy as np
import pytest
import rasterio
import tensorflow as tf
from PIL import Image

import keras_condnets as kc
from keras_condnets import runtime
from keras_condnets.training import Recipe
from keras_condnets.training.batches import batches
from keras_condnets.training.build import build_model
from keras_condnets.training.distribute import join_cluster
from keras_condnets.training.objective import Objective
from keras_condnets.training.plan import make_plan
from keras_condnets.training.step import Step

TINY = {"model.from": "cifar_net", "model.options.widths": [4]}


def objective_and_batch(recipe):
    plan = make_plan(recipe)
    model = build_model(plan)
    return model, Objective(model, plan), next(batches(plan, model))


@pytest.mark.parametrize(("manifest", "metric"), [("masks.csv", "dice"), ("points.csv", "f_score")])
def test_dense_tasks_are_taken_from_the_data_and_learned(discs, tmp_path, manifest, metric):
    changes = {"model.options.widths": [6, 6], "model.input_size": 32, "training.learning_rate": 0.03}
    changes |= {"training.epochs": 3, "training.steps_per_epoch": 40, "training.batch_size": 4}
    run = kc.train(discs / manifest, tmp_path / "run", changes=changes)
    assert run.card["metric"] == metric
    assert run.card["validation"][metric] > 0.9
    assert kc.models.describe(run.model).threshold == run.card["description"]["threshold"]


def test_metadata_makes_the_model_conditional_on_the_training_sites_alone(stripes, tmp_path):
    changes = TINY | {"data.metadata": "site", "data.hold_out": "c", "training.epochs": 25, "training.select": "last"}
    run = kc.train(stripes, tmp_path / "run", changes=changes)
    assert kc.models.auxiliary_network(run.model).columns[0].categories == ("a", "b")
    images = np.stack([Image.open(stripes.with_name(f"{i}.png")) for i in (0, 1, 3, 4)])
    assert list(kc.models.predict_metadata(run.model, images)["site"]) == ["a", "b", "a", "b"]
    assert list(run.card["scores"]) == ["c"]


def test_both_methods_can_be_added_to_a_trained_model(recipe, tmp_path):
    start = kc.models.cifar_net(2, input_size=28, widths=(4,), normalization="batch")
    start.save(tmp_path / "start.keras")
    changes = {"model.from": tmp_path / "start.keras", "model.neighborhood": 3, "data.metadata": "site"}
    model, _, batch = objective_and_batch(recipe.updated(changes))
    assert {"auxiliary", "block1_relu_similarity"} <= {layer.name for layer in model.layers}
    np.testing.assert_allclose(model(batch["images"]), start(batch["images"]), atol=1e-5)


def test_the_terms_of_the_loss_add_up_by_their_weights(recipe):
    changes = TINY | {"data.metadata": "site", "training.alpha": 0.3, "training.consistency": 7}
    _, objective, batch = objective_and_batch(recipe.updated(changes))
    terms = {name: float(term) for name, term in objective(batch, 0.5).items()}
    assert min(terms.values()) > 0
    assert terms["loss"] == pytest.approx(terms["task"] + 0.3 * terms["metadata"] + 7 * terms["consistency"])
    assert float(objective(batch | {"second_view": batch["images"]}, 0.5)["consistency"]) == pytest.approx(0, abs=1e-6)


def test_the_model_and_its_adversary_pull_in_opposite_directions(recipe, stripes, tmp_path):
    for i in range(2, 30, 3):
        Image.open(stripes.with_name(f"{i}.png")).save(tmp_path / f"{i}.png")
    model, objective, batch = objective_and_batch(recipe.updated(TINY | {"data.unlabelled": tmp_path}))
    kernels = {
        "model": model.get_layer("dense").kernel,
        "adversary": objective.terms[-1].discriminator.layers[0].kernel,
    }
    changes = {}
    for name, kernel in kernels.items():
        with tf.GradientTape() as tape:
            before = objective(batch, 1.0)["adversary"]
        kernel.assign_sub(1e-3 * tape.gradient(before, kernel))
        changes[name] = float(objective(batch, 1.0)["adversary"] - before)
    assert changes["adversary"] < 0 < changes["model"]


def test_each_crop_of_a_geotiff_has_its_own_coordinates(tmp_path):
    rows = np.arange(200, dtype="uint8")[:, None].repeat(32, 1)
    for i, north in enumerate((10.0, 10.3, 10.6, 10.9)):
        for folder, pixels in (("images", rows + i), ("masks", rows > 100)):
            (tmp_path / folder).mkdir(exist_ok=True)
            place = {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-3, 0, 20, 0, -1e-3, north)}
            with rasterio.open(
                tmp_path / folder / f"{i}.tif", "w", "GTiff", 32, 200, 1, dtype="uint8", **place
            ) as file:
                file.write(pixels.astype("uint8"), 1)
    settings = {"data": {"source": tmp_path, "metadata": "latitude"}, "model": {"input_size": 16}, "augment": {}}
    model, _, batch = objective_and_batch(Recipe.parse(settings))
    latitudes = kc.models.auxiliary_network(model).columns[0].decode(batch["metadata"].numpy())
    image = np.ceil((latitudes - 10) / 0.3)
    np.testing.assert_allclose(latitudes, 10 + 0.3 * image - 1e-3 * (batch["images"][:, 8, 0, 0] - image), atol=2e-3)


def test_unlabelled_images_take_the_options_of_any_source(recipe, stripes):
    table = {"source": stripes, "where": {"site": "c"}, "appearance": {"kind": "contrast", "factor": 0.1}}
    plan = make_plan(recipe.updated({"data.unlabelled": table}))
    assert len(plan.unlabelled) == 24
    np.testing.assert_allclose(
        plan.unlabelled.image(0)[..., 0].std(), plan.splits.test.image(0)[..., 0].std() / 10, 0.05
    )


@pytest.mark.parametrize(("native", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_bfloat16_is_used_where_it_is_native_and_leaves_a_float32_model(recipe, tmp_path, monkeypatch, native, dtype):
    monkeypatch.setattr(runtime, "_cpu_has", {"AVX512BF16": native}.get)
    recipe = recipe.updated({"training.precision": "bfloat16", "model.neighborhood": 3, "data.metadata": "site"})
    plan = make_plan(recipe)
    stepped = Step(build_model(plan), plan, join_cluster()).model
    assert (stepped.get_layer("conv2").compute_dtype, stepped.outputs[0].dtype) == (dtype, "float32")
    run = kc.train(recipe, tmp_path / "run", verbose=False)
    assert {layer.compute_dtype for layer in run.model.layers} == {"float32"}
    assert not np.any(run.model.get_layer("conv2").kernel.numpy().view(np.uint32) & 0xFFFF)
    assert run.card["validation"]["auc"] > 0.95


def test_a_model_of_equalised_images_is_never_given_others(recipe, tmp_path):
    run = kc.train(recipe, tmp_path / "run", changes=TINY | {"data.appearance": "equalized", "training.epochs": 1})
    file, source = tmp_path / "run" / "model.keras", recipe.data.source
    for use in (lambda: kc.predict(file, np.zeros((8, 8))), lambda: kc.serving.export(file, tmp_path / "served")):
        with pytest.raises(kc.InputError, match="trained on equalized images"):
            use()
    dataset, _ = kc.evaluation.provenance.read_for(run.model, None, source, {})
    assert dataset.image(0).max() == 255 > kc.data.load(source).image(0).max()


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_run_with_every_term_of_the_loss_learns(recipe, stripes, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(runtime, "_cpu_has", {"AVX512BF16": True}.get)
    (target := tmp_path / "target").mkdir()
    for i in range(2, 30, 3):
        Image.open(stripes.with_name(f"{i}.png")).save(target / f"{i}.png")
    changes = {"data.unlabelled": target, "data.metadata": "site", "training.consistency": 1, "training.epochs": 8}
    run = kc.train(recipe, tmp_path / "run", changes=changes | {"training.precision": precision}, verbose=False)
    last = run.card["run"]["history"][-1]
    assert last.keys() >= {"metadata", "consistency", "adversary"}
    assert last["task"] < 0.9 * np.log(2)
    assert run.card["validation"]["auc"] > 0.95
