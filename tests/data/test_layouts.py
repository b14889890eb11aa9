import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from keras_condnets import data
from keras_condnets.data import DataOptions
from keras_condnets.data.readers.public import field_of_view
from keras_condnets.errors import InputError

IN_VIEW = np.arange(16) >= 4


def columns(dataset, *names):
    return list(dataset.table[list(names)].itertuples(index=False, name=None))


@pytest.mark.parametrize("name", ["drive", "stare", "chase_db1"])
def test_vessels_count_only_inside_the_field_of_view(publish, name):
    assert_array_equal(data.load(publish(name)).target(0), np.where(IN_VIEW, np.eye(12, 16), 255))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("drive", {"mask_suffix": "_manual2", "where": {"split": "test"}}),
        ("stare", {"mask_suffix": ".vk"}),
        ("chase_db1", {"mask_suffix": "_2ndHO"}),
    ],
)
def test_the_second_observer_can_be_chosen(publish, name, options):
    mask = data.load(publish(name), DataOptions(**options)).target(0)
    assert_array_equal(mask[:, 4:].sum(axis=1), [12] + [0] * 11)


def test_the_field_of_view_keeps_dark_lesions_and_drops_the_scanned_label():
    y, x = np.mgrid[:50, :60]
    disc = np.hypot(y - 25, x - 30) < 27  # Cut off above and below, so the surround is in two pieces.
    pixels = np.where(disc[..., None], [120, 30, 0], 20)
    pixels[20:25, 20:25], pixels[:3, :3] = 0, 255
    assert_array_equal(field_of_view(pixels, darkest=45), disc)


def test_drive_has_its_official_split_and_leaves_out_a_test_set_without_labels(publish):
    folder = publish("drive")
    assert columns(data.load(folder), "id", "split") == [("01", "test"), ("21", "train"), ("22", "train")]
    assert len(data.load(folder / "training")) == 2
    shutil.rmtree(folder / "test/1st_manual")
    assert data.load(folder).table.split.tolist() == ["train", "train"]
    assert len(data.load_unlabelled(folder)) == 3


def test_both_eyes_of_a_child_stay_on_one_side(publish):
    folder = publish("chase_db1")
    for file in folder.glob("Image_01*"):
        file.rename(file.with_name(file.name.upper()))
    dataset = data.load(folder)
    for seed in range(5):
        train, validation = (set(part.table.name.str[6:8]) for part in data.split(dataset, seed=seed)[:2])
        assert len(train) + len(validation) == 7


def test_inria_validates_on_the_first_five_tiles_of_each_city(publish):
    folder = publish("inria")
    dataset = data.load(folder)
    expected = [("austin", "validation"), ("austin", "train"), ("tyrol-w", "validation"), ("tyrol-w", "train")]
    assert columns(dataset, "domain", "split") == expected
    assert dataset.table.latitude.between(45, 46).all()
    assert columns(data.load_unlabelled(folder, DataOptions(where={"split": "test"})), "domain") == [("tyrol-e",)]


def test_til_patches_have_their_study_and_patient(publish):
    dataset = data.load(publish("tcga_tils", "outer/inner").parent)
    assert columns(dataset, "split", "domain", "group")[2] == ("validation", "brca", "TCGA-00-0002")
    assert dataset.labels.tolist() == [0, 1, 0, 1]


def test_cell_tracking_keeps_sequences_whole_and_names_several_experiments(publish):
    folder = publish("cell_tracking")
    one = data.load(folder / "Fluo-N2DL-HeLa")
    assert columns(one, "domain", "group", "frame") == [("01", "01", "0"), ("01", "01", "11"), ("02", "02", "0")]
    assert one.target(1).tolist() == [[3, 2], [10, 7]]
    stretches = data.load(folder / "Fluo-N2DL-HeLa", DataOptions(columns={"group": "stretch"}))
    assert [len(part) for part in data.split(stretches, hold_out=["02"])[:3]] == [1, 1, 1]
    shutil.copytree(folder / "Fluo-N2DL-HeLa", folder / "Fluo-N2DH-GOWT1")
    both = data.load(folder).table
    assert (set(both.domain), both.group.nunique()) == ({"Fluo-N2DL-HeLa", "Fluo-N2DH-GOWT1"}, 4)


def test_image_size_stands_for_the_experiment_in_dsb(publish):
    dataset = data.load(publish("dsb2018"))
    assert columns(dataset, "domain", "split") == [("16x12", "train"), ("14x12", "train")]
    assert dataset.target(1).tolist() == [[3, 2], [10, 7]]


def test_a_file_unpacked_beside_its_archive_is_one_image(publish, save):
    folder = publish("stare")
    before = data.load(folder)
    save("downloaded/stare-images/im0001.ppm", before.image(0))
    assert data.load(folder).fingerprint() == before.fingerprint()


def test_all_that_is_wrong_with_a_download_is_reported_together(publish, save, noise):
    folder = publish("stare")
    save("downloaded/stare-images/mine.png", noise())
    save("downloaded/labels-ah/im0002.ah.ppm", noise()[..., 0] > 9)
    (folder / "labels-ah/im0001.ah.ppm.gz").unlink()
    packed = folder / "stare-images/im0077.ppm.gz"
    packed.write_bytes(packed.read_bytes()[:100])
    expected = r"(?s)without an image.*im0002.*not named.*mine.png.*im0077.ppm.gz: Cannot.*im0001.ppm.gz has no mask"
    with pytest.raises(InputError, match=expected):
        data.load(folder)


def test_a_folder_of_ones_own_is_not_taken_for_a_published_one(tmp_path, save, noise):
    for name in ["austin1", "paris1"]:
        save(f"train/images/{name}.png", noise())
        save(f"train/gt/{name}.png", noise()[..., 0] > 99)
    assert data.load(tmp_path).table.split.tolist() == ["train", "train"]
