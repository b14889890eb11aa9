"""Neighborhood similarity written from its definition, in NumPy and float64, for a grid of any dimension."""

import itertools

import numpy as np


def centred(x, window=None):
    x = np.asarray(x, "float64")
    axes = tuple(range(1, x.ndim - 1))
    if window is None:
        return x - x.mean(axes, keepdims=True)
    before, after = (window - 1) // 2, window // 2
    mean = np.empty_like(x)
    for pixel in np.ndindex(x.shape[1:-1]):
        mean[:, *pixel] = x[:, *(slice(max(i - before, 0), i + after + 1) for i in pixel)].mean(axes)
    return x - mean


def part(corner, u):
    """The index of a map of `u`'s size that starts at `corner`."""
    return np.s_[:, *(slice(i, i + side) for i, side in zip(corner, u.shape[1:-1], strict=True))]


def neighbourhoods(u, size, include_center):
    """`u` with a margin of zeros, and for each offset the index of every pixel's neighbour in that."""
    radius, dimensions = size // 2, u.ndim - 2
    corners = [v for v in itertools.product(range(size), repeat=dimensions) if include_center or set(v) != {radius}]
    padded = np.pad(u, [(0, 0), *[(radius, radius)] * dimensions, (0, 0)])
    return padded, [part(corner, u) for corner in corners]


def neighbour_products(u, size, include_center):
    padded, neighbours = neighbourhoods(u, size, include_center)
    return np.stack([(u * padded[neighbour]).sum(-1) for neighbour in neighbours], -1)


def neighbour_products_gradient(u, g, size, include_center):
    """The product rule, one offset at a time: each factor gets the other, times `g`."""
    padded, neighbours = neighbourhoods(u, size, include_center)
    d, inside = np.zeros_like(padded), part([size // 2] * (u.ndim - 2), u)
    for v, neighbour in enumerate(neighbours):
        d[inside] += g[..., [v]] * padded[neighbour]
        d[neighbour] += g[..., [v]] * u
    return d[inside]


def similarity(x, size, include_center=False, centering_window=None, epsilon=1e-6):
    c = centred(x, centering_window)
    u = c / np.sqrt((c * c).sum(-1, keepdims=True) + epsilon)
    return neighbour_products(u, size, include_center)
