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


def neighbourhoods(u, size, include_center):
    """`u` with a margin of zeros, and for each offset the index of every pixel's neighbour in that."""
    radius, (height, width) = size // 2, u.shape[1:3]
    corners = [v for v in itertools.product(range(size), repeat=2) if include_center or v != (radius, radius)]
    padded = np.pad(u, [(0, 0), (radius, radius), (radius, radius), (0, 0)])
    return padded, [np.s_[:, i : i + height, j : j + width] for i, j in corners]


def neighbour_products(u, size, include_center):
    padded, neighbours = neighbourhoods(u, size, include_center)
    return np.stack([(u * padded[neighbour]).sum(-1) for neighbour in neighbours], -1)


def neighbour_products_gradient(u, g, size, include_center):
    """The product rule, one offset at a time: each factor gets the other, times `g`."""
    padded, neighbours = neighbourhoods(u, size, include_center)
    d, inside = np.zeros_like(padded), np.s_[:, size // 2 : -(size // 2), size // 2 : -(size // 2)]
    for v, neighbour in enumerate(neighbours):
        d[inside] += g[..., [v]] * padded[neighbour]
        d[neighbour] += g[..., [v]] * u
    return d[inside]


def similarity(x, size, include_center=False, centering_window=None, epsilon=1e-6):
    c = centred(x, centering_window)
    u = c / np.sqrt((c * c).sum(-1, keepdims=True) + epsilon)
    return neighbour_products(u, size, include_center)
