"""A batch of images as one tall sheet, with zeros around each image, cut into bands that fit in a processor's cache.

Working band by band keeps large intermediate results out of memory. The bands are unrolled, because a loop whose
results have an unknown shape does not convert to LiteRT's built-in operators.
"""

import numpy as np
from keras import ops

from keras_condnets.types import Tensor

_BAND_NUMBERS = 2**20


class Bands:
    """The bands for maps of the batch, height and width of `like`. Sizes are ints if known and scalar tensors if not.

    Args:
        like: A map (B, H, W, C).
        radius: The rows and columns of margin that each band needs around its own pixels.
        pitch: The width of a band, at least `radius + W`.
        step: A band's own height is a multiple of this.
        work: How many numbers the caller's intermediate results hold for each pixel.
        most: The largest number of bands, since each adds to the graph. A map of unknown size gets half as many.
    """

    def __init__(self, like: Tensor, radius: int, pitch: Tensor, step: int, work: int, most: int) -> None:
        self.shape = batch, height, _ = ops.shape(like)[:3]
        self.radius, self.pitch = radius, pitch
        period = radius + height
        numbers = batch * period * pitch * work
        known = isinstance(numbers, int)
        count = min(numbers // _BAND_NUMBERS + 1, most) if known else most // 2
        self.height = (batch * period // (count * step) + 1) * step
        self._tops = [i * self.height for i in range(count)]

        # For each row of the sheet, how many rows of the images lie above it. JAX needs these as plain numbers.
        xp = np if known else ops
        row = xp.arange(count * self.height + 2 * radius + 1, dtype="int32") + height
        self._above = xp.minimum((row // period - 1) * height + xp.minimum(row % period, height), batch * height)

    def split(self, x: Tensor) -> list[Tensor]:
        """(B, H, W, D) to bands (radius + height + radius, pitch, D), in which the images start at column `radius`."""
        batch, height, width = self.shape
        rows = ops.reshape(x, (batch * height, width, x.shape[-1]))
        margins = (1, 0), (self.radius, self.pitch - width - self.radius), (0, 0)

        def band(above: Tensor) -> Tensor:
            # Row 0 is blank, and stands in wherever the sheet has no row of an image.
            index = (above[1:] - above[0]) * (above[1:] - above[:-1])
            return ops.take(ops.pad(rows[above[0] : above[-1]], margins), index, axis=0)

        return [band(self._above[top : top + self.height + 2 * self.radius + 1]) for top in self._tops]

    def join(self, bands: list[Tensor], row_starts: Tensor, columns: Tensor) -> Tensor:
        """Bands (..., D) to (B, H, W, D). A band's own pixel (y, x) is its number `row_starts[y] + columns[x]`."""
        batch, height, _ = self.shape
        sheet_rows = ops.reshape(column(batch) * (height + self.radius) + line(height), (-1,))
        starts = ops.expand_dims(ops.take(row_starts, sheet_rows % self.height), 1)

        def pixels(band: Tensor, top: Tensor) -> Tensor:
            first, stop = self._above[top + self.radius], self._above[top + self.radius + self.height]
            return ops.take(flatten(band), starts[first:stop] + columns, axis=0)

        return ops.reshape(ops.concatenate(list(map(pixels, bands, self._tops))), (*self.shape, bands[0].shape[-1]))


def flatten(x: Tensor) -> Tensor:
    """(..., D) to (pixels, D)."""
    return ops.reshape(x, (-1, x.shape[-1]))


def line(count: Tensor) -> Tensor:
    """The indices below `count`, as (count,)."""
    return ops.arange(count, dtype="int32")


def column(count: Tensor) -> Tensor:
    """The indices below `count`, as (count, 1)."""
    return ops.expand_dims(line(count), 1)
