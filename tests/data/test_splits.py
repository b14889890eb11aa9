import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_condnets import data
from keras_condnets.data import DataOptions
from keras_condnets.errors import InputError


def make(count, options=None, pictures=None, **columns):
    """A dataset of `count` images. Equal numbers in `pictures` give equal pixels."""
    images = np.random.default_rng(0).integers(0, 256, (count, 4, 4), dtype=np.uint8)
    arrays = {"image": images if pictures is None else images[pictures], "label": np.arange(count) % 2} | columns
    return data.from_arrays("set", arrays, DataOptions(**options or {}))


def rows(dataset):
    return dataset.table.name.astype(int).to_numpy()


@given(st.integers(0, 1000))
def test_nothing_that_belongs_together_is_divided(seed):
    random = np.random.default_rng(seed)
    ties = {"pictures": random.integers(0, 200, 200), "source_image": np.arange(200), "patient": np.arange(200)}
    ties["source_image"][:40], ties["patient"][20:70] = random.integers(0, 20, 40), random.integers(0, 20, 50)
    train, validation, test, _ = data.split(make(200, **ties), seed=seed)
    assert sorted([*rows(train), *rows(validation)]) == list(range(200))
    assert 20 <= len(validation) <= 40
    assert len(test) == 0
    for values in ties.values():
        assert set(values[rows(train)]).isdisjoint(values[rows(validation)])


def test_validation_is_even_over_classes_and_domains_and_follows_the_seed():
    dataset = make(1000, label=np.arange(1000) % 10 == 0, site=np.repeat(["a", "b"], [800, 200]))
    drawn = [data.split(dataset, validation=0.2, seed=seed).validation for seed in (0, 0, 1)]
    assert np.abs(pd.crosstab(drawn[0].table.site, drawn[0].labels).to_numpy() - [[144, 16], [36, 4]]).max() <= 2
    assert rows(drawn[0]).tolist() == rows(drawn[1]).tolist() != rows(drawn[2]).tolist()


def test_the_last_example_of_a_class_stays_in_training():
    for seed in range(10):
        assert 0 in rows(data.split(make(8, label=[2, 0, 0, 0, 0, 1, 1, 1]), validation=0.6, seed=seed).train)


@pytest.mark.parametrize(("domains", "expected"), [(3, 40), (20, 18)])
def test_whole_domains_serve_when_none_can_be_divided(domains, expected):
    each = np.arange(120) * domains // 120
    assert len(data.split(make(120, domain=each, group=each)).validation) == expected


def test_given_splits_and_held_out_domains_are_honoured():
    dataset = make(12, split=["Training", "val", "test", ""] * 3, site=np.repeat(["a", "b", "C"], 4))
    train, validation, test, rule = data.split(dataset, hold_out=["c"])
    assert [rows(part).tolist() for part in (train, validation, test)] == [[0, 3, 4, 7], [1, 5], [2, 6, 8, 9, 10, 11]]
    assert rule == (
        "The test set is the held-out domain C and the rows marked test. "
        "The validation set is the rows marked validation."
    )


def test_a_group_shared_with_a_held_out_domain_stops_the_split_or_is_dropped():
    columns = {"site": np.repeat(["a", "b"], 10), "patient": [*range(19), 3]}
    with pytest.raises(InputError, match=r"(?s)--drop-leaks.*3 is in train \(3\) and in held-out or test data \(19\)"):
        data.split(make(20, **columns), hold_out=["b"])
    train, validation, test, rule = data.split(make(20, {"drop_leaks": True}, **columns), hold_out=["b"])
    assert {*rows(train), *rows(validation)} == set(range(10)) - {3}
    assert len(test) == 10
    assert "share a group" in rule


def test_a_copy_of_a_test_image_is_not_trained_on():
    dataset = make(20, pictures=[*range(19), 3], site=np.repeat(["a", "b"], 10))
    train, _, test, rule = data.split(dataset, hold_out=["b"], validation=0)
    assert (set(rows(train)), len(test)) == (set(range(10)) - {3}, 10)
    assert "duplicate" in rule


def test_blank_images_are_not_copies_of_each_other():
    dataset = data.from_arrays("set", {"image": np.zeros((20, 4, 4), np.uint8), "label": np.arange(20) % 2})
    assert 2 <= len(data.split(dataset).validation) <= 4


def assert_apart(train, validation, side):
    """No tile of one part is among the eight neighbours of a tile of the other, on a grid `side` wide."""
    one, other = (np.column_stack(np.divmod(part, side)) for part in (train, validation))
    assert np.abs(one[:, None] - other).max(axis=-1).min() > 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("west", [10, 179.9996])
def test_one_mosaic_is_cut_with_a_gap(seed, west):
    north, east = np.divmod(np.arange(144), 12)
    longitude = (west + east * 4 / 55_800 + 180) % 360 - 180
    dataset = make(144, {"pixel_size": 1}, lat=60 + north * 4 / 111_412, lon=longitude)
    train, validation, _, rule = data.split(dataset, seed=seed)
    assert_apart(rows(train), rows(validation), 12)
    assert len(validation) == 22
    assert len(train) > 100
    assert "touching map tiles" in rule


def test_tiles_that_do_not_touch_are_free():
    dataset = make(40, {"pixel_size": 1}, lat=np.arange(40) * 5 / 110_574, lon=np.zeros(40))
    assert data.split(dataset).rule.endswith("stratified by class.")


def test_geotiffs_with_oblong_pixels_are_seen_to_touch(tmp_path, save_raster, noise):
    for i in range(36):
        corner = (10 + i % 6 * 8e-5, 60 - i // 6 * 8e-5)
        save_raster(f"{i % 2}/{i}.tif", noise((8, 8, 3)), corner, 1e-5, "EPSG:4326")
    parts = data.split(data.load(tmp_path))[:2]
    assert_apart(*(part.table.name.str.extract(r"/(\d+)")[0].astype(int).to_numpy() for part in parts), 6)


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({"site": ["north", "south"] * 3}, {"hold_out": ["nort"]}, "Did you mean 'north'"),
        ({"ward": ["north", "south"] * 3}, {"hold_out": ["north"]}, "--column domain=ward"),
        ({"site": ["north", "south"] * 3}, {"hold_out": ["north", "south"]}, "left to train on"),
        ({"split": ["test"] * 6}, {}, "left to train on"),
        ({"group": ["p"] * 6}, {}, "No validation set.*groups"),
        ({}, {"validation": 15}, "such as 0.15"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(columns, arguments, message):
    with pytest.raises(InputError, match=message):
        data.split(make(6, **columns), **arguments)
