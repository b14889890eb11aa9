"""A bounded random sample of unlabelled images, as a model sees them: whole for a classifier, or in tiles."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from keras_condnets.data import ImageSource, ReadOptions
from keras_condnets.data.dataset import digest
from keras_condnets.data.images.raster import small_block_cache
from keras_condnets.data.images.regions import area, fill_nodata, overlap, whole, window_of
from keras_condnets.data.images.volume import Slice
from keras_condnets.data.survey import identity_of
from keras_condnets.errors import InputError
from keras_condnets.inference import Predictor
from keras_condnets.inference.inputs import Item
from keras_condnets.inference.patch_maps import GLASS, LEAST_TISSUE, needs_map
from keras_condnets.inference.predictor import working_image
from keras_condnets.tasks import Task
from keras_condnets.tasks.task import working_size
from keras_condnets.types import Array, Size

FEWEST_IMAGES, FEWEST_PIXELS = 50, 10**6
"""For a classifier, and at working scale for a dense model."""
LARGE, MOST_DECODED = 2**25, 2**31
"""In pixels. No file counts as more than the first, and reading ends at the second."""
FLAT = 1
"""An image whose grey levels span no more than this is empty."""
TRIES = 16
"""How many places of an image are looked at for each tile, since most of a slide or a mosaic may be empty."""


@dataclass(frozen=True)
class Sample:
    """What adaptation learns from.

    Attributes:
        images: `(count, side, side, channels)` pixels in 0..255, all different, in random order.
        valid: `(count, side, side)`, false at nodata and beyond an image's edge.
        digests: Of the images that they come from, as datasets know them. Large rasters have none.
        sources: How many images they come from.
        failures: A message for each image that could not be read.
    """

    images: Array
    valid: Array
    digests: Array
    sources: int
    failures: list[str]


def draw_sample(
    items: list[Item],
    predictor: Predictor,
    reading: ReadOptions,
    *,
    side: int,
    least_side: int,
    count: int,
    seed: int,
    advance: Callable[[int], None] = lambda tiles: None,
) -> Sample:
    """Up to `count` images or tiles, spread evenly over `items`. Empty ones and copies are left out.

    Tiles are `side` pixels across, or down to `least_side` if most images are smaller.
    """
    random, task = np.random.default_rng((seed, 0)), predictor.task
    found: dict[int, Array] = {}
    digests, failures, sources, decoded = [], [], 0, 0
    with small_block_cache():
        for number, i in enumerate(random.permutation(len(items))):
            if len(found) >= count or decoded >= MOST_DECODED:
                break
            try:
                with items[i].open(reading) as source:
                    predictor.notice(source)
                    decoded += (pixels := min(_stored_pixels(source), LARGE))
                    left = min(len(items) - number, 1 + max(MOST_DECODED - decoded, 0) // pixels)
                    quota = math.ceil((count - len(found)) / left)
                    tiles = islice(filter(_has_content, _tiles(task, source, side, quota, random)), quota)
                    own = {digest(tile): tile.astype(np.float16) for tile in tiles}
                    if own and (isinstance(source.stored, Slice) or (pixels < LARGE and not source.stored.is_slide)):
                        digests.append(identity_of(source))
            except InputError as error:
                failures.append(str(error))
                continue
            advance(new := len(own.keys() - found.keys()))
            found |= own
            sources += bool(new)
    kept = list(found.values())
    _require_enough(task, kept, len(items), failures, count)
    side = max(int(np.median([max(tile.shape[:2]) for tile in kept])), least_side)
    filled = (_filled(kept[i][:side, :side], side) for i in random.permutation(len(kept)))
    images, valid = map(np.stack, zip(*filled, strict=True))
    return Sample(images, valid, np.array(digests, np.uint64), sources, failures)


def _stored_pixels(source: ImageSource) -> int:
    return area(whole(source.size)) * (len(source.stored.slices) if isinstance(source.stored, Slice) else 1)


def _tiles(task: Task, source: ImageSource, side: int, quota: int, random: np.random.Generator) -> Iterator[Array]:
    """Pieces of an image, or of a volume's slices, in random order."""
    if not isinstance(source.stored, Slice):
        yield from _cut(task, source, side, quota, random)
        return
    slices = source.stored.slices
    each = math.ceil(quota / len(slices))
    for number in random.permutation(len(slices)):
        yield from islice(_cut(task, ImageSource(slices[number], source.options), side, each, random), each)


def _cut(task: Task, source: ImageSource, side: int, quota: int, random: np.random.Generator) -> Iterator[Array]:
    """Pieces at working scale, with NaN for nodata. Each `quota` of them is read from the top down."""
    description = task.description
    if not task.dense and not needs_map(description, source):
        yield working_image(task, source)
        return
    if not task.dense and description.pixel_size and not source.pixel_size:
        raise InputError("Its file does not say how large its pixels are. Give --pixel-size, as in 0.5um or 40x.")
    size = working_size(
        description if task.dense else replace(description, image_size=None), source.size, source.pixel_size
    )
    read, (tops, lefts) = source.at(size), _corners(size, side)
    is_tissue = source.stored.is_slide or not (task.dense or source.profile)  # As in a map of patches.
    cells = random.choice(len(tops) * len(lefts), min(len(tops) * len(lefts), TRIES * quota), replace=False)
    for start in range(0, len(cells), quota):
        for row, column in (divmod(cell, len(lefts)) for cell in np.sort(cells[start : start + quota])):
            tile = read(overlap(window_of((at, at + side) for at in (tops[row], lefts[column])), whole(size)))
            if not is_tissue or (tile.min(axis=-1) < GLASS).mean() > LEAST_TISSUE:
                yield tile


def _corners(size: Size, side: int) -> list[list[int]]:
    """Along each axis, tiles that reach from edge to edge and overlap as little as they can."""
    return [np.linspace(0, max(n - side, 0), math.ceil(n / side - 0.25) or 1).astype(int).tolist() for n in size]


def _has_content(tile: Array) -> bool:
    """Whether a quarter of it is data, and that is not flat."""
    values = tile[~np.isnan(tile[..., 0])]
    return bool(4 * len(values) >= tile[..., 0].size and np.ptp(values, axis=0).max() > FLAT)


def _filled(tile: Array, side: int) -> tuple[Array, Array]:
    padding = [(0, side - length) for length in tile.shape[:2]]
    pixels = np.pad(fill_nodata(tile.astype(np.float32)), [*padding, (0, 0)], "symmetric")
    return pixels.astype(np.float16), np.pad(~np.isnan(tile[..., 0]), padding)


def _require_enough(task: Task, tiles: list[Array], given: int, failures: list[str], count: int) -> None:
    pixels = sum(np.count_nonzero(~np.isnan(tile[..., 0])) for tile in tiles)
    if len(tiles) >= count or (pixels >= FEWEST_PIXELS if task.dense else len(tiles) >= FEWEST_IMAGES):
        return
    needed, has = (
        (f"{FEWEST_PIXELS / 1e6:g} megapixel at the model's working scale", f"{pixels // 10**4 / 100:g}")
        if task.dense
        else (f"{FEWEST_IMAGES} images", len(tiles))
    )
    unread = f"\n{len(failures):,} could not be read, such as {failures[0]}" if failures else ""
    raise InputError(
        f"Too few images to adapt to: it takes at least {needed}, and the {given:,} given come to {has}, without "
        f"empty ones and copies. Add images from the same source, or use the model as it is.{unread}"
    )
