"""Neighborhood similarity written from its definition, in NumPy and float64."""

import itertools

import numpy as np


def centred(x, window=None):
    x = np.asarray(x, "float64")
    if window is None:
        return x - x.mean((1, 2), keepdims=True)
    before, after = (window - 1) // 2, window // 2
    mean = np.empty_like(x)
    for i, j in np.ndindex(x.shape[1:3]):
        mean[:, i, j] = x[:, max(i - before, 0) : i + after + 1, max(j - before, 0) : j + after + 1].mean((1, 2))
    return x - mean


def neighbour_products(a, b, size, include_center):
    radius, (height, width) = size // 2, a.shape[1:3]
    b = np.pad(b, [(0, 0), (radius, radius), (radius, radius), (0, 0)])
    offsets = [v for v in itertools.product(range(size), repeat=2) if include_center or v != (radius, radius)]
    return np.stack([(a * b[:, i : i + height, j : j + width]).sum(-1) for i, j in offsets], -1)


def similarity(x, size, include_center=False, centering_window=None, epsilon=1e-6):
    c = centred(x, centering_window)
    u = c / np.sqrt((c * c).sum(-1, keepdims=True) + epsilon)
    return neighbour_products(u, u, size, include_center)
