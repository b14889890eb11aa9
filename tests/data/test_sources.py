import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_condnets import data
from keras_condnets.data import DataOptions
from keras_condnets.data.readers import manifest
from keras_condnets.errors import InputError

CLEAN = "image,label,site,dose\nim/a.png,01,x,0.5\nim/b.png,NA,y,1.25\nim/é c.png,1,x,\n"


@pytest.fixture
def pictures(save, noise):
    pictures = [noise() for _ in range(3)]
    for name, picture in zip(["a", "b", "é c"], pictures, strict=True):
        save(f"im/{name}.png", picture)
    return pictures


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("0.5", "0,5").replace("1.25", "1,250"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("image,label,site,dose", "File Name, CLASS ,Site,Dose"),
        "Images, 2024,,\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("1,x,\n", "1,X\n"),
        CLEAN + CLEAN.splitlines()[0],
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_a_manifest_as_people_save_it_reads_like_a_clean_one(save, pictures, text):
    dataset = data.load(save("m.csv", text))
    assert [dataset.class_names[label] for label in dataset.labels] == ["01", "NA", "1"]
    assert dataset.table.domain.tolist() == ["x", "y", "x"]
    assert_array_equal(dataset.metadata(["Dose"])["Dose"], [0.5, 1.25, np.nan])
    assert_array_equal([dataset.image(i) for i in range(3)], pictures)


def test_all_problems_come_at_once_with_their_rows(save, pictures):
    save("im/broken.png", "not a picture")
    rows = [
        "A title",
        "image,label,split,patient,pixel_size,lat",
        "im/a.png,cat,train,p1,,",
        "",
        "im/gone.png,dog,train,p2,,",
        "im/broken.png,dog,train,p2,,",
        "im/b.png,bird,test,P1,,",
        "im/b.png,,tset,p3,big,95",
        "im/b.png,cat,train,p4,,,surplus",
    ]
    with pytest.raises(InputError) as caught:
        data.load(save("m.csv", "\n".join(rows)), class_names=["cat", "dog"])
    for expected in [
        "m.csv has 9 problems",
        "row 5: im/gone.png",
        "row 6: im/broken.png: Not an image",
        "row 7: 'bird'",
        "p1 is in train (row 3) and in test (row 7)",
        "row 8: im/b.png",
        "row 8: 'tset'",
        "row 8: 'big'",
        "row 8: '95'",
        "row 9: ",
    ]:
        assert expected in str(caught.value)


def test_a_flood_of_problems_is_counted_not_listed(save):
    with pytest.raises(InputError, match="and 4,990 more") as caught:
        data.load(save("m.csv", "image,label\n" + "".join(f"{i}.png,{i % 2}\n" for i in range(5000))))
    assert len(str(caught.value).splitlines()) < 20


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        ("image,label\n", {}, "no rows"),
        ("photo,label\nim/a.png,a", {}, "--column image="),
        ("image,grade\nim/a.png,a", {}, "--column label="),
        ("path,file,label\nim/a.png,a.png,a", {}, "--column image=path"),
        ("image,label,Label\nim/a.png,a,b", {}, "more than one column label"),
        ("image,label,mask\nim/a.png,a,im/b.png", {}, "classification and segmentation"),
        ('image,label\nim/a.png,"a\nim/b.png,b\n', {}, "Row 2 has a quotation mark"),
        ("image,label\nim/a.png,a", {}, "Every image has the label 'a'"),
        (CLEAN, {"columns": {"domain": "sight"}}, "Did you mean 'site'"),
        (CLEAN, {"where": {"site": "z"}}, "Unknown site 'z'"),
        (CLEAN, {"where": {"split": "train"}, "columns": {"split": ""}}, "split, which is empty in every row"),
        (CLEAN, {"crop": 13}, "too small"),
    ],
)
def test_a_manifest_that_cannot_be_used_says_why(save, pictures, text, options, message):
    with pytest.raises(InputError, match=message):
        data.load(save("m.csv", text), DataOptions(**options))


def test_other_encodings_and_too_many_rows_are_refused(save, monkeypatch):
    path = save("m.csv", CLEAN * 30)
    monkeypatch.setattr(manifest, "MAX_ROWS", 10)
    with pytest.raises(InputError, match="120 rows"):
        data.load(path)
    path.write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(InputError, match="CSV UTF-8"):
        data.load(path)


def test_labels_are_matched_to_a_model_by_name(save, pictures):
    path = save("m.csv", "image,label\nim/a.png,Tumour\nim/b.png,normal\nim/b.png,2.0")
    assert data.load(path, class_names=["tumour", "2", "other", "normal"]).labels.tolist() == [0, 3, 1]


def test_numbered_classes_keep_their_order_and_letters_their_case(noise):
    dataset = data.from_arrays("d", {"image": noise((6, 4, 4)), "label": ["10", "9", "a", "A", "Cat", "cat"]})
    assert dataset.class_names == ("9", "10", "A", "a", "Cat")


def test_metadata_is_numeric_only_for_quantities_and_agrees_across_selections(noise):
    count = 30
    columns = {
        "stage": np.arange(count) % 3,
        "age": ["NA", *range(31, 60)],
        "patient": np.arange(count),
        "height": np.linspace(1.5, 2, count),
        "lat": np.arange(count) % 3,
        "stain": ["", "NA"] * 15,
        "dose": ["1.5"] * 29 + ["1.5 mg"],
    }
    dataset = data.from_arrays("d", {"image": noise((count, 4, 4)), "label": np.arange(count) % 2} | columns)
    found = dataset.select([0, 1]).metadata(["stage", "age", "patient", "height", "stain"])
    assert found["stage"].tolist() == found["patient"].tolist() == ["0", "1"]
    assert found["stain"].tolist() == [None, "NA"]
    assert_array_equal(found["age"], [np.nan, 31])
    assert found["height"][0] == 1.5
    assert dataset.metadata(["lat"])["lat"].dtype == np.float64
    with pytest.raises(InputError, match=r"1\.5 mg"):
        dataset.metadata(["dose"])


def test_selections_keep_rows_pixels_and_domains_together(save, pictures):
    dataset = data.load(save("m.csv", CLEAN))
    chosen = dataset.select([2, 1, 0]).select(np.array([True, False, True])).with_domain("dose")
    assert chosen.table.domain.tolist() == ["unknown", "0.5"]
    assert chosen.as_one_domain("all").table.domain.tolist() == ["all", "all"]
    assert_array_equal(chosen.image(0), pictures[2])
    assert chosen.target(0) == chosen.labels[0] == dataset.target(2)
    assert len(dataset.select([])) == 0


def test_the_fingerprint_follows_content_not_place(tmp_path, tmp_path_factory, save, pictures, noise):
    original = data.load(save("m.csv", CLEAN)).fingerprint()
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("elsewhere") / "copy")
    assert data.load(moved).fingerprint() == original
    assert (
        data.load(save("n.csv", CLEAN.replace(",01,", ",?,").replace(",NA,", ",01,").replace("?", "NA"))).fingerprint()
        != original
    )
    save("im/a.png", noise())
    assert data.load(tmp_path / "m.csv").fingerprint() != original


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["car/1", "train/1"], [("", "car"), ("", "train")]),
        (["Train/a/1", "val/b/1"], [("train", "a"), ("validation", "b")]),
        (["x/a/1", "y/b/1"], [("", "a", "x"), ("", "b", "y")]),
        (["x/test/a/1", "y/train/b/1"], [("test", "a", "x"), ("train", "b", "y")]),
        (["images/no_mask/1", "images/with_mask/1"], [("", "no_mask"), ("", "with_mask")]),
    ],
)
def test_folders_give_split_class_and_domain(tmp_path, save, noise, names, expected):
    for name in names:
        save(f"{name}.png", noise())
    table = data.load(tmp_path).table[["split", "label", "domain"][: len(expected[0])]]
    assert list(table.itertuples(index=False, name=None)) == expected


def test_a_misplaced_image_is_reported(tmp_path, save, noise):
    for name in ["a/1", "a/2", "b/1", "b/old/1", "loose"]:
        save(f"{name}.png", noise())
    with pytest.raises(InputError, match=r"(?s)2 problems.*loose\.png.*b/old/1\.png"):
        data.load(tmp_path)


def test_grey_among_colour_becomes_colour_but_other_bands_are_reported(tmp_path, save, save_raster, noise):
    for name, shape in [("a/1", (8, 8)), ("a/2", (8, 8)), ("b/1", (8, 8, 3))]:
        save(f"{name}.png", noise(shape))
    assert data.load(tmp_path).image(0).shape == (8, 8, 3)
    assert data.load(tmp_path, channels=1).image(2).shape == (8, 8, 1)
    save_raster("b/2.tif", noise((8, 8, 5)), (9, 9))
    with pytest.raises(InputError, match=r"(?s)Received: 5.*b/2\.tif"):
        data.load(tmp_path)


def test_geotiffs_say_where_they_are_from_any_thread(tmp_path, save_raster, noise):
    save_raster("a/1.tif", noise((10, 20, 3)), (15, 45), 1e-4, "EPSG:4326")
    save_raster("b/1.tif", noise((10, 20, 3)), (500_000, 0), 0.5)
    dataset = data.load(tmp_path)
    assert_allclose(dataset.table.loc[0, ["latitude", "longitude"]].tolist(), [44.9995, 15.001])
    assert dataset.table.pixel_size[1] == pytest.approx(0.5, rel=1e-3)
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(lambda _: dataset.locate(0, 9.5, -0.5), range(20))), [(45, 15.001)] * 20)
    assert_allclose(data.load(tmp_path, DataOptions(crop=4)).locate(0, 1.5, 1.5), (44.9995, 15.001))
    save_raster("b/2.tif", noise(), (500_000, 4_000_000), crs="EPSG:4326")
    with pytest.raises(InputError, match=r"b/2\.tif: Its coordinates"):
        data.load(tmp_path)


def test_archives_give_splits_by_file_or_by_key(tmp_path, noise):
    images, labels = noise((6, 8, 8)), np.array([0, 1, 2, 0, 1, 2])
    (tmp_path / "set").mkdir()
    np.savez(tmp_path / "set/train.npz", image=images[:4], label=labels[:4])
    np.savez(tmp_path / "set/test.npz", images=images[4:], labels=labels[4:, None].astype(float))
    np.savez(
        tmp_path / "keras.npz", x_test=images[4:], y_test=np.eye(3)[labels[4:]], x_train=images[:4], y_train=labels[:4]
    )
    for source in ("set", "keras.npz"):
        dataset = data.load(tmp_path / source, DataOptions(limit=3, crop=4))
        assert dataset.table.split.tolist() == ["train"] * 3 + ["test"] * 2
        assert dataset.labels.tolist() == [0, 1, 2, 1, 2]
        assert_array_equal(dataset.image(4), images[5, 2:6, 2:6, None])
    assert len(data.load(tmp_path / "set", DataOptions(where={"split": "Test"}))) == 2


def test_a_dark_image_in_a_stack_stays_dark():
    images = np.stack([np.ones((4, 4)), np.full((4, 4), 200.0)])
    assert data.from_arrays("d", {"image": images, "label": [0, 1]}).image(0).max() == 1


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": np.array([{}, {}]), "label": [0, 1]}, "pickle"),
        ({"image": np.zeros((2, 4, 4)), "label": [0, 1, 0]}, "2 images"),
        ({"image": np.zeros((2, 3, 32, 32)), "label": [0, 1]}, "last axis"),
        ({"arr_0": np.zeros((2, 4, 4))}, "--column image="),
    ],
)
def test_an_archive_that_cannot_be_used_says_why(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        data.load(tmp_path / "a.npz")


def test_unlabelled_images_load_from_a_folder_or_a_file(tmp_path, pictures):
    dataset = data.load_unlabelled(tmp_path, channels=1)
    assert dataset.table.name.tolist() == ["im/a.png", "im/b.png", "im/é c.png"]
    assert dataset.image(0).shape == (12, 16, 1)
    assert_array_equal(data.load_unlabelled(tmp_path / "im/b.png").image(0), pictures[1])


@pytest.mark.parametrize(
    "options",
    [
        {"colums": {}},
        {"columns": {"imgae": "x"}},
        {"value_range": [9, 1]},
        {"pixel_size": "big"},
        {"group_pattern": "("},
    ],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(pydantic.ValidationError):
        DataOptions(**options)


def test_options_survive_being_written_out():
    options = DataOptions(where={"site": 3}, pixel_size="0.5um", mask_values={"a": 0, "b": [1, "#ff0000"]})
    assert options.where == {"site": ("3",)}
    assert DataOptions(**options.model_dump(mode="json")) == options


@pytest.mark.parametrize("text", ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1"])
def test_formulas_stay_text(text):
    assert data.spreadsheet_text(text) == "'" + text


@pytest.mark.parametrize("value", ["a=b.png", "-1", -0.5, "01"])
def test_plain_text_and_numbers_are_left_alone(value):
    assert data.spreadsheet_text(value) == str(value)


@pytest.mark.parametrize("written", ["1,234.5", "1.234,5", "1 234,5", "1\N{NO-BREAK SPACE}234.5", "1234,5"])
def test_grouped_digits_are_numbers(save, pictures, written):
    dataset = data.load(save("m.csv", CLEAN.replace("1.25", f'"{written}"')))
    assert_array_equal(dataset.metadata(["dose"])["dose"], [0.5, 1234.5, np.nan])


def test_a_comma_that_could_mean_either_is_refused(save, pictures):
    with pytest.raises(InputError, match="'1,234' is unclear"):
        data.load(save("m.csv", CLEAN.replace("1.25", '"1,234"'))).metadata(["dose"])
