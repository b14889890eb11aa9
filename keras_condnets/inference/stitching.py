"""Objects that are found block by block, joined across the seams and measured, without the image in memory."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from keras_condnets.data.images.regions import Window
from keras_condnets.types import Array, Size


class Measures(NamedTuple):
    """A value for each object. The one at position `i` has the number `i + 1`."""

    areas: Array
    kinds: Array
    confidences: Array


class Stitcher:
    """Hands out provisional numbers to the pieces of objects, and learns which of them belong together."""

    def __init__(self, size: Size) -> None:
        self._width, self._count = size[1], 0
        self._seams: dict[Hashable, tuple[Array, Array | int]] = {}
        self._links: list[Array] = [np.zeros((2, 0), np.int32)]
        self._pieces: list[pd.DataFrame] = []

    def fresh(self, numbers: Array) -> Array:
        """`numbers`, with those above 0 moved past all that were handed out before."""
        moved = np.where(numbers > 0, numbers + self._count, 0).astype(np.int32)
        self._count += int(numbers.max(initial=0))
        return moved

    def link(self, seam: Hashable, line: Array, kinds: Array | int = 0) -> None:
        """Call it from both sides of a seam. Numbers at the same place and of the same kind are one object."""
        if seam not in self._seams:
            self._seams[seam] = line.copy(), np.copy(kinds)
            return
        other, other_kinds = self._seams.pop(seam)
        self._links.append(
            np.unique(np.stack([line, other])[:, (line > 0) & (other > 0) & (kinds == other_kinds)], axis=1)
        )

    def measure(self, block: Window, numbers: Array, kinds: Array, confidences: Array) -> None:
        """Count the pixels of one block.

        `kinds` and `confidences` have a value for each pixel that is not 0, row by row. A kind of -1 casts no vote.
        """
        pixels = np.flatnonzero(numbers)
        codes, keys = pd.factorize(numbers.take(pixels).astype(np.int64) << 32 | kinds.astype(np.int64) + 1)
        first = np.full(len(keys), numbers.size)
        np.minimum.at(first, codes, pixels)
        rows, columns = np.divmod(first, numbers.shape[1])
        piece = {"piece": keys >> 32, "kind": (keys & 0xFFFFFFFF) - 1}
        piece["place"] = (rows + block[0].start) * self._width + columns + block[1].start
        self._pieces.append(pd.DataFrame(piece | {"area": np.bincount(codes), "sure": np.bincount(codes, confidences)}))

    def add_regions(self, block: Window, classes: Array, probabilities: Array) -> Array:
        """Number, link and measure the connected areas of each class but 0. `probabilities` begin with class 1."""
        from skimage.measure import label

        numbers = self.fresh(label(classes, connectivity=1))
        for axis, span in enumerate(block):
            for place, line in ((span.start, 0), (span.stop, -1)):
                self.link((axis, place, block[1 - axis].start), numbers.take(line, axis), classes.take(line, axis))
        rows, columns = np.nonzero(numbers)
        kinds = classes[rows, columns] - 1
        self.measure(block, numbers, kinds, probabilities[rows, columns, kinds])
        return numbers

    def finish(self, least_area: float) -> tuple[Array, Measures]:
        """The final number of each provisional one, in the order of a row-by-row scan, and 0 for a speck."""
        links, pieces = np.concatenate(self._links, axis=1), pd.concat(self._pieces, ignore_index=True)
        graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(self._count + 1,) * 2)
        count, owners = connected_components(graph, directed=False)
        pieces["owner"] = owners[pieces["piece"]]
        objects = pieces.groupby("owner").agg({"area": "sum", "sure": "sum", "place": "min"})
        votes = pieces[pieces["kind"] >= 0].groupby(["owner", "kind"], as_index=False)["area"].sum()
        most = votes.sort_values("area", ascending=False, kind="stable").drop_duplicates("owner")
        objects["kind"] = most.set_index("owner")["kind"]
        objects = objects[objects["area"] >= least_area].sort_values("place")
        numbers = np.zeros(count, np.int32)
        numbers[objects.index] = np.arange(len(objects)) + 1
        areas = objects["area"].to_numpy()
        return numbers[owners], Measures(
            areas, objects["kind"].fillna(0).to_numpy(int), objects["sure"].to_numpy() / areas
        )
