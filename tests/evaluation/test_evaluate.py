import json
from html.parser import HTMLParser

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import keras_condnets as kc


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def pictures(self):
        return [attributes["src"] for tag, attributes in self.tags if tag == "img"]


def manifest(patches, name, **columns):
    folder, table = patches
    table.assign(**columns).to_csv(folder / name, index=False)
    return folder / name


@pytest.fixture(scope="module")
def written(classifier, patches, tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    return kc.evaluate(classifier, patches[0] / "all.csv", out, examples=4), out


def test_scores_agree_with_scikit_learn_pooled_and_by_domain(written, patches):
    report, table = written[0], patches[1]
    for summary, rows in [(report["pooled"], table), *((report["domains"][k], v) for k, v in table.groupby("site"))]:
        truth = rows["label"] == "light"
        assert summary["examples"] == len(rows)
        assert summary["scores"]["auc"] == pytest.approx(metrics.roc_auc_score(truth, rows["expected"]))
        assert summary["scores"]["accuracy"] == pytest.approx(metrics.accuracy_score(truth, rows["expected"] > 0.5))
    truth, answer = table["label"] == "light", table["expected"] > 0.5
    assert report["classes"]["light"]["precision"] == pytest.approx(metrics.precision_score(truth, answer))
    assert report["classes"]["light"]["recall"] == pytest.approx(metrics.recall_score(truth, answer))
    assert report["worst_domain"] == next(iter(report["domains"])) == "c"


def test_intervals_are_drawn_by_patient(written):
    report = written[0]
    low, high = report["pooled"]["intervals"]["auc"]
    assert low < report["pooled"]["scores"]["auc"] < high
    assert (report["bootstrap"]["unit"], report["pooled"]["units"]) == ("patient", 18)


def test_without_a_card_nothing_is_claimed_about_seen_domains(written):
    assert written[0]["gap"] is None
    assert {domain["seen"] for domain in written[0]["domains"].values()} == {None}


def test_the_worst_examples_are_the_surest_mistakes_of_each_domain(written, patches):
    table = patches[1].assign(error=lambda t: abs((t["label"] == "light") - t["expected"]))
    wrong = table[table["error"] > 0.5].sort_values("error", ascending=False)
    names = [example["name"] for example in written[0]["worst_examples"]]
    assert len(names) == 4
    assert names == [name for name in wrong["image"] if name in names]
    assert set(wrong.groupby("site")["image"].first()) <= set(names)


def test_the_json_is_the_report_and_the_page_needs_no_other_file(written):
    report, out = written
    assert json.loads((out / "report.json").read_text(encoding="utf-8")) == report
    assert report["format"] == 2
    page = Page(out / "report.html")
    assert [source[:11] for source in page.pictures] == ["data:image/"] * 4
    assert not {tag for tag, _ in page.tags} & {"link", "script"}
    assert f"{100 * report['pooled']['scores']['auc']:.1f}" in page.text


def test_an_earlier_report_is_kept_unless_overwriting(classifier, patches, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(kc.InputError, match="--overwrite"):
        kc.evaluate(classifier, patches[0] / "all.csv", tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
    kc.evaluate(classifier, patches[0] / "all.csv", tmp_path, overwrite=True, resamples=0, examples=0)
    assert not Page(tmp_path / "report.html").pictures


def test_names_stay_text_in_the_page(by_brightness, patches, tmp_path):
    label, site = '"><i>dark', "<script>alert(1)</script>{{ 7 * 7 }}"
    data = manifest(patches, "odd.csv", label=lambda t: t["label"].replace("dark", label), site=[site, "b"] * 36)
    kc.evaluate(by_brightness("classification", (label, "light")), data, tmp_path, resamples=10)
    page = Page(tmp_path / "report.html")
    assert label in page.text
    assert site in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "i"}


@pytest.mark.parametrize(
    ("marks", "asked", "scored", "count"),
    [
        (("train", "val", "test"), None, "test", 24),
        (("train", "train", "val"), None, "validation", 24),
        (("train", "train", "train"), None, "all", 72),
        (("train", "train", "test"), "train", "train", 48),
        (("train", "val", "test"), "ALL", "all", 72),
    ],
)
def test_the_split_column_decides_the_rows(classifier, patches, marks, asked, scored, count):
    report = kc.evaluate(classifier, manifest(patches, "marked.csv", split=marks * 24), split=asked, resamples=0)
    assert (report["data"]["split"], report["pooled"]["examples"]) == (scored, count)
    assert str(count) in report["data"]["rule"]


def test_a_domain_with_one_class_has_no_auc_and_is_not_the_worst(classifier, patches, tmp_path):
    data = manifest(patches, "lone.csv", site=["only dark"] + ["mixed"] * 71)
    report = kc.evaluate(classifier, data, tmp_path, resamples=10)
    assert report["domains"]["only dark"]["scores"]["auc"] is None
    assert report["worst_domain"] == "mixed"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "test"}, "no test rows"),
        ({"split": "tset"}, "Did you mean 'test'"),
        ({"metric": "dice"}, "Unknown classification metric"),
        ({"changes": {"data.band": [1]}}, "Did you mean 'data.bands'"),
        ({"changes": {"data.limit": -1}}, "data.limit"),
        ({"changes": ["data.limit"]}, "`changes` as a dict"),
        ({"changes": {1: 2}}, "`changes` as a dict"),
        ({"changes": {"data.bands.first": 2}}, "data.bands"),
        ({"examples": "3"}, "`examples` as a whole number"),
        ({"resamples": 10**12}, "`resamples` as a whole number"),
        ({"seed": -1}, "`seed` as a whole number"),
        ({"split": 1}, "`split` as text"),
        ({"metric": ["auc"]}, "`metric` as text"),
        ({"overwrite": "no"}, "`overwrite` as True or False"),
        ({"data": None}, "`data` as a manifest"),
        ({"model": 42}, "`model` as a Keras model"),
        ({"out": 3}, "`out` as a path"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(classifier, patches, tmp_path, arguments, message):
    with pytest.raises(kc.InputError, match=message):
        kc.evaluate(**{"model": classifier, "data": patches[0] / "all.csv", "out": tmp_path / "out"} | arguments)
    assert not (tmp_path / "out").exists()


def test_a_dataset_with_its_classes_in_another_order_is_matched_by_name(classifier, patches):
    dataset = kc.data.load(source := patches[0] / "all.csv", class_names=["light", "dark"])
    assert kc.evaluate(classifier, dataset)["pooled"] == kc.evaluate(classifier, source)["pooled"]
    with pytest.raises(kc.InputError, match="class_names"):
        kc.evaluate(classifier, kc.data.load(source, class_names=["light", "dark", "grey"]))


def test_a_model_that_gives_logits_is_refused(classifier, patches):
    logits = keras.Model(classifier.input, keras.ops.log(classifier.output))
    with pytest.raises(kc.InputError, match="softmax"):
        kc.evaluate(logits, patches[0] / "all.csv", changes={"data.classes": ["dark", "light"]})


def test_black_and_white_masks_score_a_model_with_named_classes(by_brightness, tmp_path):
    random = np.random.default_rng(0)
    masks = random.random((6, 12, 16)) < 0.4
    bright = masks ^ (random.random(masks.shape) < np.linspace(0.02, 0.4, 6)[:, None, None])
    for i in range(6):
        Image.fromarray(bright[i] * np.uint8(255)).save(tmp_path / f"{i}.png")
        Image.fromarray(masks[i] * np.uint8(255)).save(tmp_path / f"{i}_mask.png")
    report = kc.evaluate(by_brightness("segmentation", ("tissue", "artery")), tmp_path, tmp_path / "out", examples=2)
    assert report["pooled"]["scores"]["dice"] == pytest.approx(metrics.f1_score(masks.ravel(), bright.ravel()))
    assert report["pooled"]["scores"]["iou"] == pytest.approx(metrics.jaccard_score(masks.ravel(), bright.ravel()))
    assert report["classes"]["artery"]["count"] == masks.sum()
    dice = [metrics.f1_score(mask.ravel(), found.ravel()) for mask, found in zip(masks, bright, strict=True)]
    assert [example["name"] for example in report["worst_examples"]] == [f"{i}.png" for i in np.argsort(dice)[:2]]
    assert len(set(Page(tmp_path / "out/report.html").pictures)) == 6


def test_detection_counts_matched_missed_and_false_points(by_brightness, tmp_path):
    cases = {"good": ([(5, 5), (25, 20)], [(6, 5), (25, 20)]), "bad": ([(5, 5), (25, 5)], [(5, 5), (5, 25), (25, 25)])}
    for name, (lit, true) in cases.items():
        image = np.zeros((32, 32), "uint8")
        image[tuple(np.transpose(lit)[::-1])] = 255
        Image.fromarray(image).save(tmp_path / f"{name}.png")
        np.savetxt(tmp_path / f"{name}.csv", true, "%d", ",", header="x,y", comments="")
    (tmp_path / "cells.csv").write_text("image,points\ngood.png,good.csv\nbad.png,bad.csv\n")
    report = kc.evaluate(by_brightness("detection", ("cell",)), tmp_path / "cells.csv", tmp_path / "out")
    assert report["pooled"]["scores"] == pytest.approx({"precision": 3 / 4, "recall": 3 / 5, "f_score": 2 / 3})
    assert [example["name"] for example in report["worst_examples"]] == ["bad.png"]
    assert report["pooled"]["intervals"]["f_score"] is None
