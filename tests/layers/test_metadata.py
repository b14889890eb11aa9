import numpy as np
import pandas as pd
import pytest

import keras_condnets as kc
from keras_condnets.layers.metadata import Column


@pytest.mark.parametrize(
    ("values", "categories"),
    [
        (["b", "a", None, "b", ""], ("a", "b")),
        ([3, 1, 2], ("1", "2", "3")),
        (np.array([1, 2, 1, np.nan]), ("1", "2")),
        (pd.Series([1, None, 2], dtype="Int64"), ("1", "2")),
        (np.array([b"x", b"y"]), ("x", "y")),
        ([True, False], ("False", "True")),
        ((-90, 90), ()),
        ([-90.0, 90.0], ()),
        ([0.5, 1, 1], ()),
        (range(20, 90), ()),
        (range(21), ()),
        (range(10, 30), tuple(map(str, range(10, 30)))),
    ],
)
def test_categories_are_told_from_quantities(values, categories):
    assert Column.of("x", values).categories == categories


@pytest.mark.parametrize("values", [["a", "a", None], [4.5, 4.5], [], [np.nan], (3, 3), [0.5, np.inf]])
def test_a_column_with_nothing_to_learn_is_refused(values):
    with pytest.raises(kc.InputError, match="'x' needs at least two different values"):
        Column.of("x", values)


def test_numbers_are_scaled_and_come_back_in_their_own_units():
    column = Column.of("latitude", [10.5, 30.5, 20.0])
    encoded = column.encode([10.5, 30.5, None, 25.5])
    np.testing.assert_array_equal(encoded, [-1, 1, np.nan, 0.5])
    np.testing.assert_allclose(column.decode(encoded[:, None]), [10.5, 30.5, np.nan, 25.5])


def test_categories_are_matched_however_a_number_is_typed():
    column = Column.of("site", [1, 2, 3])
    np.testing.assert_array_equal(column.encode(["3", 2.0, np.int8(1), None]), [2, 1, 0, np.nan])
    with pytest.raises(kc.InputError, match="Unknown site '4'"):
        column.encode([1, 4])
