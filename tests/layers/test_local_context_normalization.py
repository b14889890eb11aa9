import keras
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_condnets.layers import LocalContextNormalization


def by_definition(x, window, members):
    _, height, width, channels = x.shape
    out = np.empty(x.shape)
    for y, column, c in np.ndindex(height, width, channels):
        top, left = (max(0, min(at - (window - 1) // 2, side - window)) for at, side in ((y, height), (column, width)))
        first = c // members * members
        context = x[:, top : top + window, left : left + window, first : first + members].astype("float64")
        out[:, y, column, c] = (x[:, y, column, c] - context.mean((1, 2, 3))) / np.sqrt(context.var((1, 2, 3)) + 1e-5)
    return out


@given(st.integers(2, 19), st.integers(2, 19), st.integers(3, 9), st.sampled_from([2, 3]), st.sampled_from([0, 1000]))
def test_follows_the_definition_at_any_brightness(height, width, window, members, brightness):
    x = np.random.default_rng(height).normal(brightness, 1, (2, height, width, 6)).astype("float32")
    found = LocalContextNormalization(window, members)(x)
    np.testing.assert_allclose(found, by_definition(x, window, members), atol=2e-4)


def test_a_window_larger_than_the_map_is_group_normalization():
    x = np.random.default_rng(0).normal(3, 2, (2, 9, 7, 8)).astype("float32")
    expected = keras.layers.GroupNormalization(4, epsilon=1e-5)(x)
    np.testing.assert_allclose(LocalContextNormalization()(x), expected, atol=1e-5)


def test_flat_regions_stay_finite():
    x = np.zeros((1, 40, 40, 2), "float32")
    x[:, 20:] = 1e4 / 3
    assert np.isfinite(LocalContextNormalization(5)(x)).all()
