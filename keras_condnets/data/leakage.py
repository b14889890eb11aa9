"""Leakage: what ties examples together across a split, and which examples a model has already seen."""

from collections.abc import Iterable
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd

from keras_condnets.data.dataset import Dataset
from keras_condnets.data.images.geo import earth_centred, east_and_north
from keras_condnets.data.listing import Problems
from keras_condnets.types import Array

GROUP_ROLES = ("group", "source_image")
_SLACK = 1.05  # Coordinates and pixel sizes come rounded.
_FINEST_MAP = 1e-3  # Metres per pixel. With a finer image, coordinates are those of a laboratory, not of a tile.

Use = Literal["trained", "validated", "adapted"]
_TAGS: dict[Use, int] = {"trained": 0, "validated": 0x9E3779B97F4A7C15, "adapted": 0xC2B2AE3D27D4EB4F}
"""A model carries one set of numbers: each image's digest XOR the tag of its use. Saved models fix these values."""
HAS_VALIDATION = np.uint64(_TAGS["validated"])
"""In that set, it says that validation images are recorded. The runs of format 1 recorded training images only."""


def tagged(digests: Array, use: Use) -> Array:
    """The numbers under which a model records this use of these images. Tagging them again gives the digests back."""
    return np.asarray(digests ^ np.uint64(_TAGS[use]))


def earlier_uses(dataset: Dataset, seen: Array) -> Array:
    """For each example, how the model that carries `seen` has used it.

    That is the first that applies of "trained", "validated", "same_group" (the example is new, but shares a group with
    one in `dataset` that was trained on), "adapted" (it was used without its label) and "".
    """
    trained, validated, adapted = (dataset.is_among(tagged(seen, use)) for use in _TAGS)
    same_group = np.zeros(len(dataset), bool)
    for codes in group_codes(dataset.table).values():
        same_group |= outranked(codes, trained.astype(int))
    uses = {"trained": trained, "validated": validated, "same_group": same_group, "adapted": adapted}
    return np.select(list(uses.values()), list(uses), "")


def group_codes(table: pd.DataFrame) -> dict[str, Array]:
    """For each column that names groups, a number for each row, or -1 where the cell is empty."""
    return {
        role: np.where(table[role] == "", -1, pd.factorize(table[role])[0]) for role in GROUP_ROLES if role in table
    }


def same_code(codes: Array) -> Array:
    """(n, 2) pairs of rows: enough of them to connect all the rows that share a code other than -1."""
    rows = np.flatnonzero(codes >= 0)
    first = np.zeros(codes.max(initial=0) + 1, int)
    first[codes[rows[::-1]]] = rows[::-1]
    pairs: Array = np.column_stack([first[codes[rows]], rows])
    return pairs.compress(pairs[:, 0] != pairs[:, 1], axis=0)


def connect(count: int, pairs: Iterable[Array]) -> Array:
    """A number for each of `count` rows, shared by those that a chain of pairs connects."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.concatenate([np.empty((0, 2), int), *pairs])
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1])


def outranked(codes: Array, ranks: Array) -> Array:
    """Which rows share their code with a row of higher rank."""
    highest = np.zeros(codes.max(initial=0) + 1, int)
    np.maximum.at(highest, codes[codes >= 0], ranks[codes >= 0])
    return np.asarray((codes >= 0) & (ranks < highest[codes]))


def report_divided_groups(table: pd.DataFrame, sides: pd.Series, problems: Problems) -> None:
    """Note each group whose rows have more than one value in `sides`."""
    kind = "Groups in two splits (move them, or leave out their rows on the training side with --drop-leaks)"
    ranks = pd.factorize(sides)[0]
    reported = np.zeros(len(table), bool)
    for role, codes in group_codes(table).items():
        divided = np.unique(codes[outranked(codes, ranks) & ~reported])

        def describe(code: int, role: str = role, codes: Array = codes) -> str:
            members = sides[codes == code]
            firsts = members.drop_duplicates().items()
            found = (f"{side} ({problems.place(row) or table['name'][row]})" for row, side in firsts)
            return f"{table[role][members.index[0]]} is in {' and in '.join(found)}"

        problems.add_all(kind, divided, describe)
        reported |= np.isin(codes, divided)


class Tiles:
    """Which examples are map tiles that touch or overlap, given `Dataset.footprints`.

    Attributes:
        spots: For each row, the number of its footprint, or -1. Rows with equal footprints share one.
        centres: (rows, 3) positions in metres, NaN for a row that is no tile.
    """

    def __init__(self, footprints: Array) -> None:
        mapped = ~np.isnan(footprints).any(axis=1) & (footprints[:, 2] >= _FINEST_MAP)
        self.centres = np.where(mapped[:, None], earth_centred(footprints[:, 0], footprints[:, 1]), np.nan)
        footprints, numbers = np.unique(footprints[mapped], axis=0, return_inverse=True)
        self.spots = np.full(len(mapped), -1)
        self.spots[mapped] = numbers
        self._rows = np.zeros(len(footprints), int)
        self._rows[numbers] = np.flatnonzero(mapped)
        self._touching = _touching(footprints) if mapped.any() else np.empty((0, 2), int)

    def pairs(self) -> Array:
        """(n, 2) pairs of rows: enough of them to connect all the tiles that touch."""
        return np.concatenate([same_code(self.spots), self._rows[self._touching]])

    def beside(self, chosen: Array) -> Array:
        """Which rows touch one of the `chosen` rows without being one of them."""
        taken = np.zeros(len(self._rows) + 1, bool)  # Index -1 falls on the spare entry.
        taken[self.spots[chosen & (self.spots >= 0)]] = True
        near = taken.copy()
        near[self._touching[taken[self._touching].any(axis=1)]] = True
        return np.asarray(near[self.spots] & ~chosen)


def _touching(footprints: Array) -> Array:
    from scipy.spatial import KDTree

    latitude, longitude = footprints[:, :2].T
    centres, extents = earth_centred(latitude, longitude), footprints[:, 3:] * _SLACK
    # Each tile searches as far as its own diagonal, so the larger of two that touch always finds the smaller.
    nearby = KDTree(centres).query_ball_point(centres, np.hypot(*extents.T), return_sorted=False)
    one = np.repeat(np.arange(len(centres)), [len(found) for found in nearby])
    other = np.fromiter(chain.from_iterable(nearby), int, len(one))
    apart = np.abs(east_and_north(centres[other] - centres[one], latitude[one], longitude[one]))
    touch = (one != other) & (apart <= (extents[one] + extents[other]) / 2).all(axis=1)
    return np.column_stack([one[touch], other[touch]])
