import json
import re

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets.data import ReadOptions
from keras_condnets.data.leakage import earlier_uses
from keras_condnets.inference.inputs import list_items
from keras_condnets.models.description import seen_images
from keras_condnets.training import self_training
from keras_condnets.training.adapt_check import Judge, find_symmetries
from keras_condnets.training.adapt_sample import draw_sample
from keras_condnets.training.adapt_teachers import (
    LabelTeacher,
    MapTeacher,
    Symmetries,
    agreement,
    matching_threshold,
    vote,
)
from keras_condnets.training.loop import Checkpoint
from keras_condnets_cli.main import app

SIDE = 12


def stripes(count, noise=0, seed=0):
    """Lying and upright stripes in turn."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    wave = np.sin(np.arange(SIDE)[:, None] + random.uniform(0, 7, (count, 1, 1))) * np.ones(SIDE)
    pattern = np.where(labels[:, None, None], wave.swapaxes(1, 2), wave)[..., None]
    return random.normal(128 + 60 * pattern, noise + 1).clip(0, 255).astype("uint8"), labels


def edge_counter():
    """A stock model that sets the edges across an image against those down it."""
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((SIDE, SIDE, 1)),
            layers.Rescaling(1 / 64, -2),
            layers.Conv2D(4, 2, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(2, activation="softmax"),
        ],
        name="edges",
    )
    down = np.array([[1, 1], [-1, -1]]) / 2
    kernel = np.stack([down, -down, down.T, -down.T], axis=-1)[:, :, None]
    model.set_weights([kernel, np.zeros(4), np.array([[2, -2], [2, -2], [-2, 2], [-2, 2]]), np.zeros(2)])
    return model


def discs(count, side, contrast=120, seed=0):
    random, (y, x) = np.random.default_rng(seed), np.mgrid[:side, :side]
    masks = np.stack([(x + a) % 32 + (y + b) % 32 < 20 for a, b in random.integers(32, size=(count, 2))])
    return random.normal(20 + contrast * masks, 1).astype("uint8")[..., None], masks


def thresholder(task):
    """Finds what is brighter than 60."""
    classes = {"segmentation": 2, "detection": 1}[task]
    head = keras.layers.Conv2D(classes, 1, activation="softmax" if classes == 2 else "sigmoid")
    model = keras.Sequential([keras.Input((None, None, 1)), keras.layers.Rescaling(1 / 4, -15), head])
    head.set_weights([np.reshape([0, 1][-classes:], (1, 1, 1, -1)), np.zeros(classes)])
    return kc.models.adapt(model, input_size=32)


@pytest.fixture
def lenient(monkeypatch):
    """The checks pass whatever a few steps do."""
    for name, value in {"steady": 1, "most_unsteadiness": 1e9}.items():
        monkeypatch.setattr(LabelTeacher, name, value)


def test_an_adapted_run_is_an_ordinary_one_and_resumes_to_the_same_weights(tmp_path, lenient, monkeypatch):
    model, (images, labels), out = edge_counter(), stripes(60, noise=30), tmp_path / "images" / "run"
    model.save(parent := tmp_path / "edges.keras")
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := tmp_path / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(folder / f"{i:02}.png")
    dataset = kc.data.load(tmp_path / "images")
    (tmp_path / "images" / "broken.png").write_bytes(b"not an image")
    arguments = ["adapt", str(parent), str(tmp_path / "images"), "--steps", "6", "--out"]
    result = CliRunner().invoke(app, [*arguments, str(tmp_path / "unbroken")], catch_exceptions=False)
    assert "Adapted" in result.stdout
    assert "broken.png" in result.stderr

    def write_and_die(state, path, write=Checkpoint.write):
        write(state, path)
        if len(state.history) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "write", write_and_die)
    assert CliRunner().invoke(app, [*arguments, str(out)]).exit_code == 130
    assert not out.exists()
    assert "Resuming after step 2" in CliRunner().invoke(app, [*arguments, str(out)]).stderr
    resumed, unbroken = (kc.zoo.load(folder).get_weights() for folder in (out, tmp_path / "unbroken"))
    assert all(map(np.array_equal, resumed, unbroken, strict=True))
    assert not np.array_equal(resumed[0], model.get_weights()[0])

    record = kc.zoo.card(out)["adaptation"]
    assert (record["parent"], record["adapted"], record["images"]) == ("edges.keras", True, 60)
    assert set(earlier_uses(dataset, seen_images(kc.zoo.load(out)))) == {"adapted"}
    assert kc.evaluate(out, stripes(20, seed=1), resamples=0)["pooled"]["scores"]["accuracy"] == 1
    assert "edges.keras" in (kc.serving.publish(out, tmp_path / "entry") / "README.md").read_text()

    written = (out / "card.json").stat().st_mtime_ns
    assert CliRunner().invoke(app, [*arguments, str(out)]).exit_code == 0
    assert "in the images, seed." in CliRunner().invoke(app, [*arguments, str(out), "--seed", "1"]).stderr
    assert (out / "card.json").stat().st_mtime_ns == written
    with pytest.raises(kc.InputError, match="holds the model to adapt"):
        kc.adapt_to(out, images, out, overwrite=True)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("rate", "verdict"), [(1e3, "collapse|drifted"), (1e38, "diverged")])
def test_a_run_that_goes_astray_keeps_the_original(rate, verdict, tmp_path, lenient, monkeypatch):
    monkeypatch.setattr(LabelTeacher, "learning_rate", rate)
    model = edge_counter()
    run = kc.adapt_to(model, stripes(60, noise=30)[0], tmp_path / "run", steps=4, verbose=False)
    assert not run.card["adaptation"]["adapted"]
    assert re.search(verdict, run.card["adaptation"]["verdict"])
    for kept in (model, run.model):
        assert all(map(np.array_equal, kept.get_weights(), edge_counter().get_weights(), strict=True))
    assert not len(seen_images(run.model))


def test_a_segmenter_learns_to_find_what_only_another_view_showed_it(tmp_path, monkeypatch):
    monkeypatch.setattr(MapTeacher, "learning_rate", 0.2)
    model, (image,), (mask,) = thresholder("segmentation"), *discs(1, 96, contrast=30, seed=1)
    bright, dim = discs(1, 800)[0][0], discs(1, 800, contrast=30)[0][0]
    monkeypatch.setattr(self_training, "LARGEST_SAMPLE", 60)
    run = kc.adapt_to(model, [bright, dim], tmp_path / "run", steps=60, verbose=False)
    assert not kc.predict(model, image).mask.any()
    assert (kc.predict(run, image).mask == mask).mean() > 0.99, run.card["adaptation"]


def test_a_detector_that_finds_nothing_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(self_training, "LARGEST_SAMPLE", 20)
    run = kc.adapt_to(thresholder("detection"), discs(1, 400, contrast=0)[0], tmp_path / "run", verbose=False)
    record = json.loads((run.path / "card.json").read_text())["adaptation"]
    assert (record["adapted"], record["steps"]) == (False, 0)
    assert "finds nothing" in record["verdict"]


@pytest.mark.parametrize(
    ("model", "images", "message"),
    [
        (edge_counter, stripes(49)[0], "at least 50 images, and the 49 given come to 49"),
        (edge_counter, stripes(5)[0].repeat(20, axis=0), "100 given come to 5"),
        (edge_counter, np.arange(200, dtype="uint8")[:, None, None, None] * np.ones((9, 9, 1), "uint8"), "come to 0"),
        (lambda: thresholder("segmentation"), discs(3, 128)[0], "at least 1 megapixel"),
        (lambda: kc.models.adapt(edge_counter(), task="regression"), stripes(60)[0], "is for regression"),
    ],
)
def test_what_cannot_be_adapted_is_refused_and_leaves_nothing(model, images, message, tmp_path):
    with pytest.raises(kc.InputError, match=message):
        kc.adapt_to(model(), images, tmp_path / "run", verbose=False)
    assert not any(tmp_path.iterdir())


def test_a_sample_is_spread_over_the_images_at_working_scale_and_leaves_nodata_out():
    model = kc.models.adapt(thresholder("segmentation"), pixel_size=1.0)
    scenes = np.ma.array([discs(1, 1024, seed=seed)[0][0] + 50 * seed for seed in range(2)], dtype="uint8")
    scenes[:, :, 700:] = np.ma.masked
    items, predictor = list_items(scenes, bool), kc.inference.Predictor(model)
    sample = draw_sample(items, predictor, ReadOptions(pixel_size=0.5), side=64, least_side=32, count=80, seed=0)
    assert sample.images.shape == (80, 64, 64, 1)
    assert np.count_nonzero(sample.images.min(axis=(1, 2, 3)) > 50) == 40
    assert set(sample.valid.all(axis=1).sum(axis=1)) == {64, 351 - 320}
    inside = sample.images[sample.valid.all(axis=(1, 2))][:, 2:-2, 2:-2].astype(float)
    assert np.abs(inside[:, 16:] - inside[:, :-16]).max() < 8, "the pattern repeats after half as many pixels"


def test_votes_are_those_of_the_nearest_other_images():
    random = np.random.default_rng(0)
    features, probabilities = random.normal(3, 1, (1100, 6)).astype("f"), random.dirichlet(np.ones(3), 1100)
    distances, nearest = NearestNeighbors(n_neighbors=4, metric="cosine").fit(features - features.mean(0)).kneighbors()
    weights = np.exp(-distances / 0.1)[..., None]
    expected = (weights * probabilities[nearest]).sum(axis=1) / weights.sum(axis=1)
    np.testing.assert_allclose(vote(probabilities, features, 4, 0.1), expected, atol=1e-4)


def test_a_rare_class_keeps_its_targets():
    images, labels = stripes(400, noise=10)
    rows = (labels == 0) | (np.arange(400) < 8)
    targets = LabelTeacher(edge_counter()).targets(images[rows], Symmetries("none", False), 0)
    assert [np.count_nonzero(targets[labels[rows] == k] == k) for k in (0, 1)] == [100, 2]


def test_a_turn_that_changes_the_class_is_no_symmetry():
    assert find_symmetries(LabelTeacher(edge_counter()), stripes(40)[0]) == Symmetries("horizontal", True)


def test_each_way_of_going_astray_is_named():
    constant = np.tile([0.99, 0.01], (30, 1))
    assert agreement(constant, constant) == pytest.approx(0)
    model = edge_counter()
    judge = Judge(LabelTeacher(model), stripes(40)[0], 10)
    assert "no sign of a gain" in judge.reason_to_undo()
    model.layers[-1].kernel.assign(model.layers[-1].kernel / 20)
    assert "drifted" in judge.reason_to_undo()
    model.layers[-1].bias.assign([50, 0])
    assert "sure was '1'" in judge.reason_to_undo()
    model.layers[-1].bias.assign([np.nan, 0])
    assert "diverged" in judge.reason_to_undo()


@pytest.mark.parametrize("threshold", [1e-3, 0.3, 0.9, 1 - 1e-9])
def test_two_classes_keep_their_shares(threshold):
    random = np.random.default_rng(0)
    before, after = random.dirichlet([1, 1], 200), random.dirichlet([3, 0.7], 200)
    assert (after[:, 1] >= matching_threshold(before, after, threshold)).sum() == (before[:, 1] >= threshold).sum()


def test_the_glass_of_a_slide_is_not_sampled():
    slide = np.random.default_rng(0).integers(235, 245, (30 * SIDE, 30 * SIDE, 1), "uint8")
    slide[: 10 * SIDE] -= 120
    predictor = kc.inference.Predictor(kc.models.adapt(edge_counter(), pixel_size=5e-7))
    sample = draw_sample(
        list_items(slide, bool), predictor, ReadOptions(pixel_size=5e-7), side=SIDE, least_side=SIDE, count=99, seed=0
    )
    assert len(sample.images) == 99
    assert sample.images.max() < 130


def test_unfamiliar_images_are_reported_and_the_summary_follows_the_new_weights(tmp_path, lenient):
    model, (images, _) = kc.models.adapt(edge_counter()), stripes(90, noise=10)
    kc.fit_novelty(model, images, views=200)
    strange = np.random.default_rng(0).choice(np.uint8([0, 255]), (40, SIDE, SIDE, 1))
    with pytest.warns(UserWarning, match="% of these images are unfamiliar"):
        run = kc.adapt_to(model, [images[:60], strange], tmp_path / "run", steps=2, verbose=False)
    assert run.card["adaptation"]["adapted"]
    assert run.card["adaptation"]["unfamiliar"] == pytest.approx(0.4, abs=0.05)
    assert [result.unfamiliar for result in kc.predict(run, [images[-1], strange[0]])] == [False, True]
