"""From what the user names to a list of images, each with a name of its own for its results."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from keras_condnets.data.files import find_files, stem_of, suffix_of
from keras_condnets.data.images.nifti import is_nifti
from keras_condnets.data.images.picture import from_pillow
from keras_condnets.data.images.series import find_series, is_dicom
from keras_condnets.data.images.source import (
    IMAGE_SUFFIXES,
    ImageSource,
    ReadOptions,
    format_of,
    open_stored,
    read_volume_files,
)
from keras_condnets.data.images.stored import ArrayImage
from keras_condnets.data.images.vrt import checked, is_vrt
from keras_condnets.errors import InputError, naming
from keras_condnets.layers import Description
from keras_condnets.types import Array, PathLike

type Inputs = PathLike | Array | Image.Image | Iterable[PathLike | Array | Image.Image]

UNREADABLE = frozenset({".heic", ".avif", ".czi", ".nd2", ".mrxs"})
"""Images that cannot be read here. In a folder they fail like any bad file, so that none is skipped unnoticed."""
_SUFFIXES = IMAGE_SUFFIXES | UNREADABLE
TABLE, NOVELTY = "predictions", "novelty"
EXTRAS = ("instances", NOVELTY, "overlay", "probabilities")
"""These results are named `<name>.<extra>.<suffix>`, so no other image may get the name `<name>.<extra>`."""


@dataclass(frozen=True, eq=False)
class Item:
    """One image: a file, a page of one, or an array. Or one volume, which opens as its middle slice."""

    name: str
    """The path of its results in the output folder, without a suffix."""
    path: Path | None = None
    page: int | None = None
    """Counted from 0, in a stack."""
    array: ArrayImage | None = None
    volume: tuple[Path, ...] = ()
    """The files of a volume."""

    @property
    def files(self) -> list[Path]:
        """Those that hold its pixels."""
        if self.path and is_vrt(self.path):
            return list(checked(self.path).files)
        return list(self.volume or filter(None, [self.path]))

    @contextmanager
    def open(self, options: ReadOptions) -> Iterator[ImageSource]:
        """Inside, a failure to read the image is an `InputError` that starts with its name."""
        with naming(str(self)):
            given = self.array
            if self.volume:
                slices = options.cut(read_volume_files(self.volume))
                given = slices[len(slices) // 2]
            with nullcontext(given) if given else open_stored(self.path or "", self.page) as stored:
                yield ImageSource(stored, options)

    def __str__(self) -> str:
        return f"{self.path or self.name}{'' if self.page is None else f'#{self.page + 1}'}"


def is_single(inputs: Inputs) -> bool:
    """Whether `inputs` names one image rather than a collection, which may happen to hold one."""
    if isinstance(inputs, str | os.PathLike):
        return Path(inputs).expanduser().is_file()
    return isinstance(inputs, Image.Image) or getattr(inputs, "ndim", None) in (2, 3)


def list_items(inputs: Inputs, is_result: Callable[[Path], bool], model: Description | None = None) -> list[Item]:
    """The images in the order given. Folders and patterns leave out files for which `is_result`.

    A file that is named twice is listed twice, as one item. A DICOM series is one item, if the `model` takes it.
    """
    alone = isinstance(inputs, str | os.PathLike | Image.Image) or _is_array(inputs) or not isinstance(inputs, Iterable)
    given: list[Any] = [inputs] if alone or isinstance(inputs, bytes | Mapping) else list(inputs)  # type: ignore[arg-type]
    items = [
        x for one in given for x in (_files(one, is_result) if isinstance(one, str | os.PathLike) else _arrays(one))
    ]
    found: dict[object, list[Item]] = {}
    order = []
    for item in _with_series(items, model) if model else items:
        # A link keeps its own name.
        key = os.path.abspath((item.volume or [item.path])[0]) if item.path else len(found)  # noqa: PTH100
        if key not in found:
            found[key] = _pages(item) if item.path else [replace(item, name=f"image{len(found)}")]
        order += found[key]
    if not found:
        raise InputError("Expected one or more images. Received none.")
    distinct = list(dict.fromkeys(order))
    named = dict(zip(distinct, _named(distinct), strict=True))
    return [named[item] for item in order]


def _with_series(items: list[Item], model: Description) -> list[Item]:
    """With each DICOM series in the place of its first file, under the name of its folder if it has that to itself.

    A model that was trained on single images takes even stacks, if it segments and has no range that they must fit.
    """
    if not model.slicing and (model.task != "segmentation" or model.sensors):
        return items
    files = dict.fromkeys(item.path for item in items if item.path)
    stacks = [series.files for series in find_series(files) if model.slicing or series.is_even]
    stack_of, shared = {file: stack for stack in stacks for file in stack}, Counter(x[0].parent for x in stacks)
    joined = []
    for item in items:
        if not item.path or not (stack := stack_of.get(item.path)):
            joined.append(item)
        elif item.path == stack[0] and (len(stack) == 1 or shared[item.path.parent] > 1):
            joined.append(replace(item, volume=stack))
        elif item.path == stack[0]:
            folder = item.path.parent
            joined.append(Item(item.name.rpartition("/")[0] or folder.resolve().name, folder, volume=stack))
    return joined


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and np.asarray(value).dtype.kind not in "OU"


def _arrays(value: Any) -> list[Item]:
    if isinstance(value, Image.Image):
        return [Item("", array=from_pillow(ImageOps.exif_transpose(value)))]
    with naming("The input"):
        array = np.asanyarray(value)
    if array.ndim not in (2, 3, 4) or array.dtype.kind not in "buif" or not array.size:
        raise InputError(
            "Expected a path, or an array of shape (height, width), (height, width, channels) or (images, height, "
            f"width, channels). Received: {type(value).__name__} of shape {array.shape} and type {array.dtype}"
        )
    return [Item("", array=image) for image in (ArrayImage.split(array) if array.ndim == 4 else [ArrayImage(array)])]


def _files(given: PathLike, is_result: Callable[[Path], bool]) -> list[Item]:
    path = Path(given).expanduser()
    if path.is_dir():
        items = _folder(path, path)
    elif path.exists() or not (magic := [i for i, part in enumerate(path.parts) if glob.escape(part) != part]):
        return [Item(_stem(path), path)]
    else:
        root, items = Path(*path.parts[: magic[0]]), []
        for match in map(Path, sorted(glob.glob(str(path), recursive=True))):  # noqa: PTH207  It may be absolute.
            if match.is_dir():
                items += _folder(match, root)
            elif _is_image(match):
                items.append(Item(_stem(match), match))
    if not (items := [item for item in items if item.path and not is_result(item.path)]):
        raise InputError(f"No images in {given}. Expected files that end in {', '.join(sorted(IMAGE_SUFFIXES))}.")
    return items


def _folder(folder: Path, root: Path) -> list[Item]:
    files = filter(_is_image, find_files(folder))
    return [Item(_inside(file.relative_to(root).with_name(_stem(file)).parts), file) for file in files]


def _is_image(file: Path) -> bool:
    return suffix_of(file) in _SUFFIXES or (_is_bare(file) and is_dicom(file))


def _is_bare(file: Path) -> bool:
    """Scanners name their files with no suffix, or by numbers with dots between them."""
    return not file.suffix.strip(".0123456789")


def _stem(file: Path) -> str:
    return file.name if _is_bare(file) else stem_of(file)


def _inside(parts: Iterable[str]) -> str:
    """A relative path that cannot lead out of the output folder."""
    return "/".join(part for part in parts if part.strip("."))


def _pages(item: Item) -> list[Item]:
    if item.path and is_nifti(item.path):
        return [replace(item, volume=(item.path,))]
    if item.volume:
        return [item]
    pages = 1
    with suppress(InputError), naming(str(item)):  # A file that does not open fails later, by itself.
        pages = format_of(path := item.path or Path()).pages(path)
    if pages == 1:
        return [item]
    return [replace(item, name=f"{item.name}_page{page + 1:04}", page=page) for page in range(pages)]


def _named(items: list[Item]) -> list[Item]:
    """Names that differ even where letter case does not count. All that share a stem get a longer one."""
    spellings = [_spellings(item) for item in items]
    uses = Counter(key for names in spellings for key in {name.casefold() for name in names})
    uses.update([TABLE, NOVELTY, *(f"{item.name}.{extra}".casefold() for item in items for extra in EXTRAS)])
    numbers = count(1)

    def unique(item: Item, names: list[str]) -> Item:
        name = next((name for name in names if uses[name.casefold()] == 1), None)
        while name is None or (name not in names and name.casefold() in uses):
            name = f"{item.name}_{next(numbers)}"
        return item if name == item.name else replace(item, name=name)

    return list(map(unique, items, spellings, strict=True))


def _spellings(item: Item) -> list[str]:
    """The names that an image may get, the shortest first."""
    if item.path is None:
        return [item.name]
    *folders, _ = Path(os.path.abspath(item.path)).parts[1:]  # noqa: PTH100
    stem = item.name.rpartition("/")[2]
    depths = range(item.name.count("/"), len(folders) + 1)
    places = [_inside([*folders[len(folders) - depth :], stem]) for depth in depths]
    return [name for place in places for name in (place, f"{place}_{item.path.suffix[1:]}")] or [item.name]
