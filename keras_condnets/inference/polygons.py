"""Polygons around numbered pixels, counted from a pixel's corner: traced block by block, simplified and squared."""

from collections import defaultdict

import numpy as np
import shapely

from keras_condnets.data.images.regions import Window
from keras_condnets.types import Array

LEAST_OVERLAP = 0.85
"""The IoU that a squared outline must have with the traced one. A disc and a square have 0.83 at best."""
SHORTEST_WALL = 3
"""In tolerances."""
MOST_WALLS = 200
"""A ring with more is no building."""


class Outliner:
    """Keeps the pieces of an object until all its pixels have come. `areas` has their number, from object 1 on."""

    def __init__(self, areas: Array) -> None:
        self._missing, self._waiting = np.append(0, areas), defaultdict[int, list[shapely.Geometry]](list)

    def add(self, block: Window, numbers: Array) -> tuple[Array, Array]:
        """The numbers and the outlines of the objects that this block completes."""
        owners, pieces = _pieces(block, numbers) if numbers.any() else (np.zeros(0, int), np.zeros(0, object))
        np.subtract.at(self._missing, owners, np.rint(shapely.area(pieces)).astype(int))
        for owner, piece in zip(owners.tolist(), pieces, strict=True):
            self._waiting[owner].append(piece)
        done = np.unique(owners[self._missing[owners] == 0])
        return done, np.array([_joined(self._waiting.pop(owner)) for owner in done.tolist()], object)


def _pieces(block: Window, numbers: Array) -> tuple[Array, Array]:
    from rasterio.features import shapes

    found = list(shapes(numbers, mask=numbers > 0))
    rings = [ring for shape, _ in found for ring in shape["coordinates"]]
    corners = np.add([corner for ring in rings for corner in ring], (block[1].start, block[0].start))
    lengths = list(map(len, rings)), [len(shape["coordinates"]) for shape, _ in found]
    pieces = shapely.from_ragged_array(shapely.GeometryType.POLYGON, corners, [np.cumsum([0, *n]) for n in lengths])
    return np.array([number for _, number in found], int), valid(pieces)


def _joined(pieces: list[shapely.Geometry]) -> shapely.Geometry:
    return pieces[0] if len(pieces) == 1 else shapely.union_all(pieces).simplify(0)


def scaled(shapes: Array, factors: tuple[float, float]) -> Array:
    return np.asarray(shapely.transform(shapes, lambda xy: xy * factors))


def valid(shapes: Array) -> Array:
    """`shapes`, with any that is not valid by the OGC's rules repaired."""
    shapes, broken = shapes.copy(), ~shapely.is_valid(shapes)
    shapes[broken] = shapely.make_valid(shapes[broken], method="structure", keep_collapsed=False)
    return shapes


def simplified(shapes: Array, tolerance: float) -> Array:
    """By Douglas and Peucker's method. A small shape gets a smaller tolerance, or it would end as a triangle."""
    tolerances = np.minimum(tolerance, np.sqrt(shapely.area(shapes)) / 8)
    return np.asarray(shapely.simplify(shapes, tolerances)) if tolerance else shapes


def squared(shapes: Array, tolerance: float, ground: Array) -> Array:
    """With right angles, wherever that stays true to the shape. The others are `simplified`.

    Args:
        ground: The 2 x 2 matrix, of determinant 1 or -1, that takes pixels to where angles are true.
    """
    shapes = shapely.transform(shapes, lambda xy: xy @ ground)
    result = simplified(shapes, tolerance).copy()
    for i in np.flatnonzero(shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON):
        shape = shapes[i]
        sides = np.diff(_as_complex(shape.exterior.simplify(2 * tolerance)))
        # Four times the angle is the same for all the sides of a rectangle. Long sides are measured best.
        turn = np.exp(1j * np.angle(np.sum(sides**4 / np.abs(sides) ** 2)) / 4)
        shell, *holes = (_squared_ring(ring, turn, tolerance) for ring in shapely.get_rings(shape))
        if shell is not None and (square := shapely.Polygon(shell, [x for x in holes if x is not None])).is_valid:
            common = square.intersection(shape).area
            if common >= LEAST_OVERLAP * (square.area + shape.area - common):
                result[i] = square
    return np.asarray(shapely.transform(result, lambda xy: xy @ np.linalg.inv(ground)))


def _as_complex(line: shapely.Geometry) -> Array:
    return np.asarray(shapely.get_coordinates(line) @ (1, 1j))


def _squared_ring(ring: shapely.LinearRing, turn: complex, tolerance: float) -> Array | None:
    """Walls along `turn` and across it, each fitted by least squares to the part of the ring that is nearest to it."""
    if (walls := _walls(_as_complex(ring.simplify(tolerance)) / turn, tolerance)) is None:
        return None
    (places, is_level), outline = walls, _as_complex(ring.segmentize(tolerance / 2))
    for _ in range(3):
        points, ends = outline[:, None] / turn, np.sort([np.roll(places, 1), np.roll(places, -1)], axis=0)
        along, across = np.where(is_level, points.real, points.imag), np.where(is_level, points.imag, points.real)
        distances = np.hypot(across - places, along - along.clip(*ends))
        is_own = distances == distances.min(axis=1, keepdims=True)
        # Corners come out of a network rounded, so they have almost no say.
        weights = is_own * (np.minimum(along - ends[0], ends[1] - along).clip(0, 3 * tolerance) + 1e-3) ** 2 + 1e-12
        middles, places = (np.average(x, axis=0, weights=weights) for x in (along, across))
        corners = np.where(is_level, np.roll(places, -1) + 1j * places, places + 1j * np.roll(places, -1)) * turn
        slopes = weights * (along - middles) * (across - places) * np.where(is_level, 1, -1)
        turn *= np.exp(1j * slopes.sum() / np.sum(weights * (along - middles) ** 2))
    return np.column_stack([corners.real, corners.imag])


def _walls(corners: Array, tolerance: float) -> tuple[Array, Array] | None:
    """Each stretch of a ring as a level or upright wall, without the shortest: where it lies, and which it is."""
    steps, middles = np.diff(corners), (corners[1:] + corners[:-1]) / 2
    is_level = np.abs(steps.real) > np.abs(steps.imag)
    starts = np.flatnonzero(is_level != np.roll(is_level, 1))
    if not 4 <= len(starts) <= MOST_WALLS:
        return None
    lengths = np.abs(np.where(is_level, steps.real, steps.imag))
    sums = np.stack([lengths * np.where(is_level, middles.imag, middles.real), lengths], axis=1)
    walls, is_level = np.add.reduceat(np.roll(sums, -starts[0], axis=0), starts - starts[0]), is_level[starts]
    while True:
        places = walls[:, 0] / walls[:, 1]
        spans = np.abs(np.roll(places, 1) - np.roll(places, -1))
        if len(walls) == 4 or spans[shortest := int(spans.argmin())] >= SHORTEST_WALL * tolerance:
            return places, is_level
        walls[shortest - 1] += walls[after := (shortest + 1) % len(walls)]
        walls, is_level = (np.delete(x, [shortest, after], axis=0) for x in (walls, is_level))
