"""Neighbour products on a map of any size: one small matrix product for each tile, then pick the neighbours."""

from collections.abc import Callable

import numpy as np
from keras import ops

from keras_condnets.ops.types import Tensor


def tile_pairs(u: Tensor, size: int, include_center: bool) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`y(x, v) = <u(x), u(x + v)>` and the function from y's gradient to u's."""
    batch, height, width, channels = ops.shape(u)
    radius, rows = size // 2, _tile_rows(size, channels)
    strips, across = (height + rows - 1) // rows, (width + size - 1) // size
    tile, halo = rows * size, (rows + size - 1) * 2 * size - 1

    pitch = (across + 1) * size
    margins = (radius, strips * rows - height + radius), (radius, pitch - width - radius)
    padded = ops.pad(u, ((0, 0), *margins, (0, 0)))
    padded = ops.reshape(padded, (batch, (strips * rows + 2 * radius) * pitch, channels))
    corners = _range(strips)[:, None, None] * (rows * pitch) + _range(across)[:, None] * size

    def cut(count: int, columns: int, inset: int) -> Tensor:
        row, column = np.divmod(np.arange(count, dtype="int32"), columns)
        index = corners + (ops.convert_to_tensor(row + inset) * pitch + (column + inset))
        return ops.reshape(ops.take(padded, ops.reshape(index, (-1,)), axis=1), (-1, count, channels))

    tiles, halos = cut(tile, size, radius), cut(halo, 2 * size, 0)

    y, x, dy = np.ogrid[:rows, :size, :size]
    run_of = (((y * size + x) * halo + (y + dy) * 2 * size + x) // size).astype("int32")
    runs = rows * halo
    column = _range(width)

    def pull_back(g: Tensor) -> Tensor:
        g = _add_mirror(g, size, include_center, strips * rows, pitch)
        source, used = np.zeros((2, runs), "int32")
        row = np.zeros(runs, "int32")
        source[run_of], row[run_of], used[run_of] = x * size + dy, y, 1
        index = _range(across)[:, None] * size**2 + (ops.convert_to_tensor(row) * (pitch * size) + source)
        index = ops.where(used.astype(bool), index, (width + radius) * size)
        weights = ops.take(ops.reshape(g, (batch * strips, rows * pitch * size, size)), index, axis=1)
        d = ops.matmul(ops.reshape(weights, (-1, tile, halo)), halos)
        index = _range(rows)[:, None] * size + (column // size * tile + column % size)
        d = ops.take(ops.reshape(d, (batch * strips, across * tile, channels)), index, axis=1)
        return ops.reshape(d, (batch, strips * rows, width, channels))[:, :height]

    pairs = ops.matmul(tiles, ops.swapaxes(halos, 1, 2))
    index = ops.take(run_of, column % size, axis=1) + (column // size * runs)[:, None]
    out = ops.take(ops.reshape(pairs, (batch * strips, across * runs, size)), index, axis=1)
    out = ops.reshape(out, (batch, strips * rows, width, size**2))[:, :height]
    if not include_center:
        out = ops.concatenate([out[..., : size**2 // 2], out[..., size**2 // 2 + 1 :]], axis=-1)
    return out, pull_back


def _add_mirror(g: Tensor, size: int, include_center: bool, rows: Tensor, pitch: Tensor) -> Tensor:
    """`g(x, v) + g(x + v, -v)` on a grid of `rows` x `pitch` pixels, for all `size`**2 offsets."""
    batch, height, width, offsets = ops.shape(g)
    radius = size // 2
    g = ops.pad(g, ((0, 0), (radius, rows - height + radius), (0, pitch - width), (0, 0)))
    lines = ops.reshape(ops.swapaxes(g, 2, 3), (batch, (rows + 2 * radius) * offsets, pitch))
    v = np.arange(size**2, dtype="int32")
    channel = v if include_center else v - (v > size**2 // 2)
    kept = ((v != size**2 // 2) | include_center).astype("int32")
    first = _range(rows)[:, None] * offsets
    own = ops.take(lines, (first + (radius * offsets + channel)) * kept, axis=1)
    mirror = ops.take(lines, (first + (v // size * offsets + channel[::-1])) * kept, axis=1)
    mirror = ops.pad(ops.reshape(mirror, (-1, size * pitch)), ((0, 0), (radius, radius + 1)))
    mirror = ops.reshape(mirror, (batch, rows, size**2, pitch + 1))[..., :-1]
    return ops.swapaxes(own + mirror, 2, 3)


def _tile_rows(size: int, channels: int) -> int:
    return 4 if size < 9 else 8


def _range(count: Tensor) -> Tensor:
    return ops.arange(count, dtype="int32")
