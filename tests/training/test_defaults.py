"""What the default run chooses from the data. A tiny transformer with made-up weights stands in for DINOv2."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import recall_score

import keras_condnets as kc
from keras_condnets.training import Recipe, loop
from keras_condnets.training.backbone_features import probe, reused_batches
from keras_condnets.training.batches import batches
from keras_condnets.training.build import build_model
from keras_condnets.training.plan import make_plan
from keras_condnets.training.traits import is_centred, measure_objects, safe_flips
from tests.training.test_step import moves

BRIEF = {"training.epochs": 2, "training.steps_per_epoch": 3}


def labelled(images, labels):
    return kc.data.from_arrays("made up", {"image": np.uint8(images), "label": labels})


def plan_for(folder, changes=None, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return make_plan(Recipe.of(folder / "data.npz", changes))


def discs(count, side, radius, spread):
    """Images and masks of one disc each, up to `spread` of the side away from the centre."""
    random, (y, x) = np.random.default_rng(0), np.mgrid[:side, :side]
    centres = side * (0.5 + random.uniform(-spread, spread, (count, 2, 1, 1)))
    masks = np.uint8(np.hypot(y - centres[:, 0], x - centres[:, 1]) < radius)
    return {"image": np.uint8(random.integers(40, size=masks.shape) + 200 * masks), "mask": masks}


def test_only_flips_that_keep_every_class_alike_are_used():
    random, labels = np.random.default_rng(0), np.arange(200) % 2
    texture = random.uniform(0, 100, (200, 24, 24)) * (1 + labels[:, None, None])
    sky, (y, x) = np.linspace(50, 0, 24)[:, None], np.mgrid[:24, :24]
    slanted = 20 * np.sin(np.where(labels[:, None, None], x + y, x - y) + random.uniform(0, 6, (200, 1, 1)))
    digits = load_digits()
    assert safe_flips(labelled(texture, labels), dense=False) == "all"
    assert safe_flips(labelled(texture + sky, labels), dense=False) == "horizontal"
    assert safe_flips(labelled(texture / 9 + slanted + 50, labels), dense=False) == "none"
    assert safe_flips(labelled(digits.images * 15, digits.target), dense=False) == "none"
    assert safe_flips(labelled(texture[:10], labels[:10]), dense=False) == "none"


def test_masks_with_a_left_and_a_right_class_are_not_mirrored():
    arrays = discs(20, 64, 20, 0.1)
    arrays["mask"][:, :, 32:] *= 2
    assert safe_flips(kc.data.from_arrays("organs", arrays), dense=True) == "none"


@pytest.mark.parametrize(("radius", "spread", "framed"), [(5, 0.2, True), (20, 0.1, True), (12, 0.6, False)])
def test_the_thickness_of_a_disc_is_its_radius(radius, spread, framed):
    found = measure_objects(kc.data.from_arrays("discs", discs(40, 96, radius, spread)))
    assert found == (pytest.approx(radius, rel=0.1), framed)


def test_large_objects_are_shrunk_and_thin_ones_keep_their_resolution(online, tmp_path):
    large, thin = (plan_for(tmp_path, **discs(8, 512, radius, 0.1)).recipe.model for radius in (120, 3))
    assert (large.image_size, large.input_size, large.options["widths"]) == (256, 256, [])
    assert (thin.image_size, thin.input_size, bool(thin.options["widths"])) == (512, 112, True)
    assert plan_for(tmp_path, **discs(24, 256, 40, 0.6)).recipe.model.image_size is None


def test_the_length_of_a_run_and_of_its_validation_does_not_grow_with_the_data(online, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(24_000, 4, 4), dtype="uint8")
    small, large = (plan_for(tmp_path, image=images[:n], label=np.arange(n) % 3) for n in (12_000, 24_000))
    assert (small.steps, len(small.splits.validation)) == (large.steps, len(large.splits.validation))
    longer = plan_for(tmp_path, {"training.epochs": 6}, image=images[:12_000], label=np.arange(12_000) % 3)
    assert longer.steps == 2 * small.steps


def test_of_a_large_validation_image_only_the_centre_is_scored():
    arrays = discs(2, 40, 9, 0.3)
    part = kc.data.from_arrays("discs", arrays).central(21)
    np.testing.assert_array_equal(part.image(1)[..., 0], arrays["image"][1, 9:30, 9:30])
    np.testing.assert_array_equal(part.target(1), arrays["mask"][1, 9:30, 9:30])
    assert part.table[["height", "width"]].to_numpy().tolist() == [[21, 21]] * 2


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({}, "dinov2_small"),
        ({"model.neighborhood": 3, "data.metadata": "site"}, "dinov2_small"),
        ({"format": 1}, "resnet_small"),
        ({"model.options": {"stages": 1}}, "resnet_small"),
        ({"model.normalization": "group"}, "resnet_small"),
    ],
)
def test_a_recipe_for_the_small_networks_means_what_it_meant(online, stripes, changes, start):
    recipe = make_plan(Recipe.of(stripes, changes)).recipe
    assert recipe.model.start == start
    assert recipe.training.precision == ("bfloat16" if start == "dinov2_small" else "float32")
    assert make_plan(recipe).recipe == recipe


def test_with_no_network_it_says_so_and_starts_from_scratch(stripes):
    plan = make_plan(Recipe.of(stripes))
    assert plan.recipe.model.start == "resnet_small"
    assert "could not be downloaded" in plan.reasons[0]


def test_a_run_that_began_from_scratch_resumes_from_scratch(stripes, tmp_path, request, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loop.Monitor, "epoch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            kc.train(stripes, tmp_path / "run", changes=BRIEF, verbose=False)
    request.getfixturevalue("online")
    assert (
        kc.train(stripes, tmp_path / "run", changes=BRIEF, verbose=False).card["run"]["started_from"] == "resnet_small"
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_the_probe_alone_gives_a_working_classifier(online, tmp_path, classes):
    labels = np.arange(90) % classes
    images = np.uint8(np.random.default_rng(0).uniform(0, 60, (90, 8, 8, 3)) + 150 * np.eye(3)[labels][:, None, None])
    plan = plan_for(tmp_path, image=images, label=labels)
    model = build_model(plan)
    assert probe(model, plan) == (1, 0.2)
    assert (model.predict(images, verbose=0).argmax(-1) == labels).all()


def test_training_changes_the_blocks_and_not_the_patch_embedding(stripes, online, tmp_path):
    run = kc.train(stripes, tmp_path / "run", changes=BRIEF, verbose=False)
    start = kc.models.classifier(2, backbone="dinov2_small", channels=run.card["channels"])
    for name, changes in (("vit_patches", False), ("vit_tokens", False), ("vit_0_qkv", True)):
        before, after = (model.get_layer(name).get_weights()[0] for model in (start, run.model))
        assert (before != after).any() == changes, name


def test_each_block_learns_at_a_share_of_the_rate_of_the_one_above(stripes, online):
    changes = {"training.layer_decay": 0.5, "training.weight_decay": 0, "training.precision": "float32"}
    (move,) = moves(Recipe.of(stripes, changes), [3])
    # Adam's first step moves a weight by the learning rate.
    largest = [np.abs(move[f"vit_{block}_fc2/kernel"]).max() for block in range(4)]
    assert largest / np.abs(move["head/kernel"]).max() == pytest.approx(0.1 * 0.5 ** np.arange(4)[::-1], rel=0.05)


def test_the_default_draws_a_rare_class_as_often_as_a_common_one(online, tmp_path, noise):
    plan = plan_for(tmp_path, BRIEF, image=noise((100, 8, 8)), label=np.arange(100) % 5 == 0)
    assert np.mean([batch["targets"] for batch in batches(plan, build_model(plan))]) == pytest.approx(0.5, abs=0.1)


def test_reused_batches_keep_their_features_and_survive_a_resume(online, tmp_path):
    changes = BRIEF | {"training.steps_per_epoch": 7, "training.batch_size": 2}
    plan = plan_for(tmp_path, changes, **discs(8, 32, 9, 0.2))
    model = build_model(plan)
    whole, resumed = list(reused_batches(plan, model, 0)), list(reused_batches(plan, model, 1))
    images = np.concatenate([batch["images"] for batch in whole])
    assert (len(whole), len(np.unique(images, axis=0))) == (14, 8)
    features = np.concatenate([batch["images_features"] for batch in whole])
    np.testing.assert_allclose(features, kc.models.split_frozen(model)[0](images), atol=5e-3)
    np.testing.assert_array_equal([batch["targets"] for batch in resumed], [batch["targets"] for batch in whole[7:]])
    share = [batch["targets"] for batch in reused_batches(plan, model, 1, slice(1, 2))]
    np.testing.assert_array_equal(share, [batch["targets"][1:] for batch in resumed])


@pytest.mark.parametrize(
    "more", [{}, pytest.param({"data.metadata": "site", "training.consistency": 1}, marks=pytest.mark.slow)]
)
def test_the_default_learns_masks_and_its_run_needs_no_network(online, tmp_path, more):
    arrays = discs(16, 48, 12, 0.2)
    np.savez(tmp_path / "data.npz", **arrays, site=np.arange(16) % 2)
    changes = {"training.epochs": 1, "training.steps_per_epoch": 80, "training.learning_rate": 0.01, "augment": {}}
    run = kc.train(tmp_path / "data.npz", tmp_path / "run", changes=changes | more, verbose=False)
    online()
    assert run.card["run"]["started_from"] == "unet_dinov2_small"
    assert (kc.predict(run, arrays["image"][0]).mask == arrays["mask"][0]).mean() > 0.9


@pytest.mark.parametrize(
    ("names", "changes", "positive"),
    [
        (["atypical", "normal"], {}, "atypical"),
        (["cat", "dog"], {}, "dog"),
        (["cat", "dog"], {"data.positive": "Cat"}, "cat"),
        (["atypical", "normal"], {"format": 1}, "normal"),
    ],
)
def test_the_positive_class_is_the_second(tmp_path, noise, names, changes, positive):
    plan = plan_for(tmp_path, changes, image=noise((40, 8, 8)), label=np.resize(names, 40))
    train = plan.splits.train
    assert plan.description.class_names[1] == positive
    assert [train.class_names[train.target(i)] for i in range(len(train))] == train.table["label"].tolist()


def test_a_threshold_gives_the_sensitivity_asked_for_or_the_best_balanced_accuracy():
    random = np.random.default_rng(0)
    truth = (random.random(4000) < 0.2).astype(int)
    positive = 1 / (1 + np.exp(-random.normal(2 * truth - 2, 1)))  # The classes' densities cross at log-odds of -1.
    stats = {"truth": truth, "probabilities": np.column_stack([1 - positive, positive])}
    task = kc.tasks.Classification(kc.layers.Description("classification", ("a", "b")))
    assert task.best_threshold(stats) == pytest.approx(1 / (1 + np.e), abs=0.03)
    threshold = task.threshold_at(stats, 0.95)
    assert recall_score(truth, positive >= threshold) >= 0.95 > recall_score(truth, positive > threshold)


def test_a_threshold_that_is_right_already_seldom_follows_the_noise_of_a_small_sample():
    random, truth = np.random.default_rng(0), np.arange(200) % 2
    task = kc.tasks.Classification(kc.layers.Description("classification", ("a", "b")))
    scores = 1 / (1 + np.exp(-random.normal(2 * truth - 1, 1.4, (50, 200))))
    chosen = [task.best_threshold({"truth": truth, "probabilities": np.column_stack([1 - p, p])}) for p in scores]
    assert chosen.count(0.5) > 30


@pytest.mark.slow
def test_a_run_has_the_sensitivity_asked_for_on_its_validation_data(online, stripes, tmp_path):
    changes = BRIEF | {"training.sensitivity": 0.99, "data.positive": "lying"}
    run = kc.train(stripes, tmp_path / "run", changes=changes, verbose=False)
    assert run.card["description"]["threshold"] != 0.5
    assert kc.evaluate(run, stripes, resamples=0)["classes"]["lying"]["recall"] == 1


def cells(radius=6, spread=0.02, corner=0):
    """Patches of clutter around a bright disc. In the second class, a corner is brighter by `corner`."""
    random, labels = np.random.default_rng(1), np.arange(80) % 2
    images = random.uniform(0, 70, (80, 8, 8)).repeat(8, 1).repeat(8, 2) + 150 * discs(80, 64, radius, spread)["mask"]
    images[labels == 1, :12, :12] += corner
    return {"image": np.uint8(images), "label": labels}


def test_only_a_small_object_that_is_always_in_the_middle_counts_as_centred():
    assert is_centred(labelled(*cells().values()))
    for other in (cells(spread=0.4), cells(radius=0), cells(radius=18), cells(corner=120)):
        assert not is_centred(labelled(*other.values()))
    assert not is_centred(labelled(load_digits().images * 15, load_digits().target))


def test_the_model_of_centred_patches_ignores_their_margin_at_any_size(tmp_path, online):
    plan = plan_for(tmp_path, **cells())
    model, images = build_model(plan), np.random.default_rng(0).uniform(0, 255, (1, 200, 200, 1)).repeat(3, 0)
    images[1, :45], images[2, 55:100] = 0, 0
    same, margin, middle = np.asarray(model(images))
    np.testing.assert_allclose(margin, same, atol=1e-6)
    assert np.abs(middle - same).max() > 1e-4
    assert make_plan(plan.recipe).recipe == plan.recipe
    assert plan_for(tmp_path, {"model.options.centre": 1}, **cells()).input_size == plan.input_size / 2
