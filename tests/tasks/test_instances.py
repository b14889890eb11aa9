"""Numbered objects: read from each kind of label, taken through the maps and back, and scored."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

import keras_condnets as kc
from keras_condnets.data import DataOptions
from keras_condnets.layers import Description
from keras_condnets.serving.client import Client
from keras_condnets.tasks.instances import compare_objects
from keras_condnets.tasks.task import stack

TASK = kc.tasks.Instances(Description("instances", ("background", "cell", "boundary")))


def cells(seed, size=(70, 90), count=14, radius=11):
    """Discs that press against each other."""
    random, seeds = np.random.default_rng(seed), np.zeros(size, int)
    grid = np.mgrid[8 : size[0] - 4 : 16, 8 : size[1] - 4 : 16].reshape(2, -1).T
    for number, place in enumerate(random.permutation(grid)[:count], 1):
        seeds[*(place + random.integers(-3, 4, 2))] = number
    distance, nearest = ndimage.distance_transform_edt(seeds == 0, return_indices=True)
    return np.where(distance < radius, seeds[*nearest], 0).astype(np.int32)


def same_objects(first, second):
    pairs = np.unique(np.stack([first.ravel(), second.ravel()]), axis=1)
    return pairs.shape[1] == len(np.unique(first)) == len(np.unique(second)) and ((first > 0) == (second > 0)).all()


def slow_scores(pairs):
    """From a mask for each object: Hungarian matching, and Algorithm 1 of Kumar et al. 2017."""
    matched, found, true, miscounted, ajis = [], 0, 0, 0, []
    for ours, theirs in pairs:
        ours, theirs = ([numbers == n for n in np.unique(numbers) if n] for numbers in (ours, theirs))
        iou = np.array([[(a & b).sum() / (a | b).sum() for a in ours] for b in theirs])
        matched += [value for value in iou[linear_sum_assignment(-iou * (iou > 0.5))] if value > 0.5]
        found, true, miscounted = found + len(ours), true + len(theirs), miscounted + abs(len(ours) - len(theirs))
        common, union, used = 0, 0, set()
        for mask, row in zip(theirs, iou, strict=True):
            partner = ours[row.argmax()] if row.any() else np.zeros_like(mask)
            common, union = common + (mask & partner).sum(), union + (mask | partner).sum()
            used |= {row.argmax()} if row.any() else set()
        ajis.append(common / (union + sum(mask.sum() for i, mask in enumerate(ours) if i not in used)))
    f_score = 2 * len(matched) / (found + true)
    return {
        "f_score": f_score,
        "precision": len(matched) / found,
        "recall": len(matched) / true,
        "panoptic_quality": f_score * np.mean(matched),
        "aji": np.mean(ajis),
        "count_error": miscounted / true,
    }


def test_the_scores_are_those_of_the_slow_definitions():
    pairs = [(np.roll(cells(seed, count=8 + 3 * seed), 2 * seed, 1) * 7, cells(seed)) for seed in range(5)]
    scores = TASK.scores(stack([compare_objects(*pair)[0] for pair in pairs]))
    assert 0.2 < scores["f_score"] < 0.9
    assert scores == pytest.approx(slow_scores(pairs))


def test_what_lies_on_unknown_pixels_is_not_scored_and_an_empty_image_has_no_score():
    found, truth = np.zeros((2, 10, 30), np.int32)
    found[:, :8], found[:, 18:] = 1, 2
    truth[:, :8], truth[:, 20:] = 5, -1
    assert TASK.scores(stack([compare_objects(found, truth)[0]]))["panoptic_quality"] == 1
    assert set(TASK.scores(stack([compare_objects(found * 0, truth * 0)[0]])).values()) == {None}


@pytest.mark.parametrize("zoom", [1, 0.7, 2])
@pytest.mark.parametrize("seed", range(3))
def test_objects_that_touch_come_back_apart(seed, zoom):
    truth = cells(seed)
    assert ndimage.label(truth)[1] < 5
    maps = np.eye(3, dtype="float32")[TASK.encode(truth, truth.shape, (round(70 * zoom), round(90 * zoom)))[..., 0]]
    scores = TASK.scores(stack([TASK.example_stats(maps, truth, truth.shape)]))
    assert (scores["f_score"], TASK.decode(maps, truth.shape).max()) == (1, 14)
    assert scores["aji"] > 0.9


def test_the_threshold_that_parts_objects_best_is_chosen():
    truth = cells(0)
    sharp = np.eye(3, dtype="float32")[TASK.encode(truth, truth.shape, truth.shape)[..., 0]]
    faint = sharp @ np.float32([[1, 0, 0], [0, 0.9, 0.1], [0, 0.7, 0.3]])
    chosen = [TASK.best_threshold(stack([TASK.example_stats(maps, truth, truth.shape)])) for maps in (sharp, faint)]
    assert chosen == [0.5, 0.8]


def test_a_thin_object_keeps_an_interior():
    truth = np.zeros((12, 20), np.int32)
    truth[2:4, 2:18], truth[6:9, 2:18] = 1, 2
    maps = np.eye(3, dtype="float32")[TASK.encode(truth, truth.shape, truth.shape)[..., 0]]
    np.testing.assert_array_equal(TASK.decode(maps, truth.shape), truth)


BOXES = {"tumour": (2, 3, 12, 11), "immune": (12, 3, 20, 11), "tumour ": (24, 14, 30, 22)}


def write_labels(folder, kind):
    """The same three objects, of which two touch."""
    truth = np.zeros((24, 32), np.uint16)
    for number, (left, top, right, bottom) in enumerate(BOXES.values(), 1):
        truth[top:bottom, left:right] = 300 * number
    Image.fromarray((truth // 4).astype("uint8")).save(folder / "a.png")
    if kind == "numbers.png":
        Image.fromarray(truth).save(folder / kind)
    elif kind == "colours.png":
        Image.fromarray(np.uint8([(0, 0, 0), (255, 0, 0), (0, 9, 0), (7, 7, 200)])[truth // 300]).save(folder / kind)
    elif kind == "each":
        (folder / kind).mkdir()
        for number in (300, 600, 900):
            Image.fromarray(truth == number).save(folder / kind / f"{number}.png")
    else:
        rings = {name: [[x, y], [u, y], [u, v], [x, v], [x, y]] for name, (x, y, u, v) in BOXES.items()}
        features = [
            {"geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {"class": name}, "type": "Feature"}
            for name, ring in rings.items()
        ]
        (folder / kind).write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    (folder / "m.csv").write_text(f"image,instances\na.png,{kind}\n")
    return truth


@pytest.mark.parametrize("kind", ["numbers.png", "colours.png", "each", "shapes.geojson"])
def test_every_kind_of_label_gives_the_same_objects(tmp_path, kind):
    truth = write_labels(tmp_path, kind)
    dataset = kc.data.load(tmp_path / "m.csv")
    assert dataset.task == "instances"
    assert same_objects(dataset.target(0), truth)


def test_polygons_keep_their_classes_unless_the_model_has_one(tmp_path):
    write_labels(tmp_path, "shapes.geojson")
    dataset = kc.data.load(tmp_path / "m.csv")
    assert dataset.class_names == ("background", "immune", "tumour", "boundary")
    task, target = kc.tasks.Instances(Description("instances", dataset.class_names)), dataset.target(0)
    encoded = task.encode(target, target.shape, target.shape)[..., 0]
    assert (encoded[7, 7], encoded[7, 16], encoded[18, 27], encoded[7, 12]) == (2, 1, 2, 3)
    for order, accuracy in (([0, 1, 2, 3], 1), ([0, 1, 1, 3], 1 / 3)):
        stats = task.example_stats(np.eye(4, dtype="float32")[order][encoded], target, target.shape)
        assert task.scores(stack([stats]))["class_accuracy"] == accuracy
    assert kc.data.load(tmp_path / "m.csv", class_names=TASK.description.class_names).target(0).max() == 3
    with pytest.raises(kc.InputError, match=r"unknown classes[\s\S]*immune"):
        kc.data.load(tmp_path / "m.csv", class_names=("background", "tumour", "stroma", "boundary"))


def test_a_mask_of_classes_gives_its_blobs_and_stays_segmentation_unless_asked():
    masks = np.zeros((2, 20, 40), "uint8")
    masks[:, 2:6, ::4], masks[:, 10:14, ::4], masks[:, 17:] = 1, 2, 255
    arrays = {"image": masks, "mask": masks}
    target = kc.data.from_arrays("a", arrays, DataOptions(task="instances", ignore=255)).target(0)
    assert (target.max(), (target[17:] == -1).all()) == (20, True)
    assert kc.data.from_arrays("a", arrays).task == "segmentation"


def test_a_detector_is_fine_tuned_to_outline_and_is_scored(tmp_path):
    truth = np.stack([cells(seed, (48, 48), 5, 9) for seed in range(12)])
    images = np.stack([30 * ndimage.distance_transform_edt(~kc.tasks.watershed.outlines(x) & (x > 0)) for x in truth])
    data = {"image": np.clip(images + 60 * (truth > 0), 0, 255).astype("uint8"), "instances": truth}
    start = kc.models.unet(1, channels=1, widths=(8, 8))
    steps = {"training.epochs": 1, "training.steps_per_epoch": 80, "training.learning_rate": 0.02}
    run = kc.train(data, tmp_path / "run", changes={"model.from": start, "augment": {}} | steps, verbose=False)
    assert run.card["validation"]["f_score"] > 0.8
    assert run.card["description"]["diameter"] == pytest.approx(17, abs=2)
    report = kc.evaluate(run, data, tmp_path / "report", split="all", resamples=10)
    found = [result.instances for result in kc.predict(run, data["image"][..., None])]
    assert report["pooled"]["scores"] == pytest.approx(slow_scores(zip(found, truth, strict=True)))
    assert "AJI" in (tmp_path / "report/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_client_makes_the_same_objects_of_a_servers_maps(tmp_path):
    head = keras.layers.Conv2D(3, 1, activation="softmax")
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Rescaling(1 / 255), head])
    head.set_weights([9 * np.eye(3)[None, None], np.zeros(3)])
    model, truth = kc.models.adapt(model, task="instances", class_names=TASK.description.class_names), cells(0)
    image = 255 * np.eye(3, dtype="uint8")[TASK.encode(truth, truth.shape, truth.shape)[..., 0]]
    served = tf.saved_model.load(kc.serving.export(model, tmp_path))

    def transport(signature, content):
        return {name: x.numpy()[0] for name, x in served.signatures[signature](tf.constant([content])).items()}

    result = kc.predict(Client(transport, "served"), image, tile=32)
    assert result.count == 14
    np.testing.assert_array_equal(result.instances, kc.predict(model, image).instances)


def test_the_one_class_of_objects_can_be_named():
    arrays = {"image": np.zeros((2, 8, 8, 3), np.uint8), "mask": np.stack([np.eye(8, dtype=np.uint8)] * 2)}
    dataset = kc.data.from_arrays("roofs", arrays, kc.data.DataOptions(task="instances", classes=("roof",)))
    assert dataset.class_names == ("background", "roof", "boundary")
    with pytest.raises(ValueError, match="two or more"):
        kc.data.DataOptions(task="segmentation", classes=("roof",))
