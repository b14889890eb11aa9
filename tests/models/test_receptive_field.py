"""The halo against the pixels that a tile's values really depend on, which the gradient shows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import keras_condnets as kc
from keras_condnets.models.receptive_field import receptive_fields


def true_halo(model, grid, room):
    """Along the width, for a tile with `room` pixels on each side."""
    for weight in model.weights:  # Zeros would hide paths.
        weight.assign(np.abs(weight) + 0.01 if weight.ndim == 1 else weight + keras.random.normal(weight.shape) / 5)
    start = -(-room // grid) * grid
    x = keras.random.uniform((4, 2 * grid, 2 * start + grid, model.inputs[0].shape[-1]), 0, 255)
    with tf.GradientTape() as tape:
        tape.watch(x)
        tile = model(x)[:, :, start : start + grid, -1] ** 2
    felt = np.flatnonzero(np.any(tf.convert_to_tensor(tape.gradient(tile, x)), axis=(0, 1, 3)))
    return max(start - felt[0], felt[-1] + 1 - start - grid, 0)


def field_of(model):
    return receptive_fields(model)[id(model.outputs[0])]


@given(
    sizes=st.lists(st.integers(1, 5), min_size=5, max_size=5),
    step=st.integers(2, 3),
    dilation=st.integers(1, 2),
    down=st.integers(0, 4),
    up=st.integers(0, 3),
)
def test_the_halo_holds_all_that_a_tile_depends_on(sizes, step, dilation, down, up):
    size, up_size = sizes[0], sizes[1] + step - 1
    downs = [
        [layers.Conv2D(2, size, step, "same")],
        [layers.AveragePooling2D(size, step, "same")],
        [layers.ZeroPadding2D(size // 2), layers.Conv2D(2, size, step)],
        [layers.ZeroPadding2D(((0, size), (0, size))), layers.DepthwiseConv2D(size, step)],
        [layers.Conv2D(2, 2), layers.Conv2D(2, size, step, "same")],
    ]
    ups = [layers.Conv2DTranspose(2, up_size, step, padding) for padding in ("same", "valid")]
    ups += [layers.UpSampling2D(step, interpolation=kind) for kind in ("nearest", "bilinear")]
    first, middle, last = (layers.Conv2D(2, side, padding="same", dilation_rate=dilation) for side in sizes[2:])
    model = keras.Sequential([keras.Input((None, None, 1)), first, *downs[down], middle, ups[up], last])
    field = field_of(model)
    assert true_halo(model, 3 * field.grid, room=72) <= field.halo() < 72


@pytest.mark.parametrize(
    "options",
    [
        {"widths": (8, 8, 8), "neighborhood": 3},
        {"widths": (8, 8), "metadata": {"site": ["a", "b"]}},
        {"widths": (8, 8, 8), "encoder": "resnet18", "metadata": {"site": ["a", "b"]}},
    ],
)
def test_a_unet_gets_no_cell_more_than_it_needs(options):
    model = kc.models.unet(**options)
    for layer in model.layers:
        if layer.name == "probabilities":
            layer.activation = keras.activations.linear  # A saturated softmax would pass no gradient.
    halo = kc.models.describe(model).halo
    assert halo - 16 < true_halo(model, 16, halo + 16) <= halo


def test_a_convolution_after_windowed_statistics_reaches_the_whole_next_window():
    norm = kc.layers.ConditionalNormalization(window=3, cell=4)
    model = keras.Sequential(
        [keras.Input((None, None, 1)), layers.Conv2D(4, 3, padding="same"), norm, layers.Conv2D(2, 3, padding="same")]
    )
    assert true_halo(model, 4, room=16) == field_of(model).halo() == 9
