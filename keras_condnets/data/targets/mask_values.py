"""What the values in a dataset's masks mean. It is settled from all of them at once, so no single mask can sway it."""

import warnings
from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from keras_condnets.data.columns import one_spelling, text_key
from keras_condnets.data.options import DataOptions
from keras_condnets.data.targets.labels import class_indices, in_class_order
from keras_condnets.errors import InputError
from keras_condnets.tasks.task import IGNORE

type Value = int | str  # A number, a "#rrggbb" colour that is not grey, or the class name of a polygon.

BINARY = ("background", "foreground")
_MOST_GUESSED_CLASSES = 64
_FIX = "Say what each value means with `mask_values`"


class Mark(NamedTuple):
    """One of the distinct things that a mask holds: a value, and its index if it came through a palette."""

    value: Value
    entry: int | None = None
    nodata: bool = False
    """Whether the file declares that it is no measurement."""


class ValueCounts(NamedTuple):
    """What one mask holds."""

    pixels: Mapping[Mark, int]
    solid: Collection[Mark]  # The marks that cover an area somewhere, and not only a line.


def colour_value(red: int, green: int, blue: int) -> Value:
    """A grey is its level, so that a mask means the same when saved as RGB."""
    return red if red == green == blue else f"#{red:02x}{green:02x}{blue:02x}"


def _is_colour(value: Value) -> bool:
    return isinstance(value, str) and value.startswith("#")


def _given(value: Value) -> Value:
    return colour_value(*bytes.fromhex(str(value)[1:])) if _is_colour(value) else value


@dataclass(frozen=True)
class Encoding:
    """The class index of each value that may occur. Any other value is a stray."""

    class_names: tuple[str, ...]
    indices: Mapping[Value, int]
    by_entry: bool
    despite_nodata: Collection[Value] = ()
    """The values that are classes although files declare them as nodata."""
    advice: str = ""
    """What to do about a value that has no class."""
    lacking: Mapping[Value, str] = field(default_factory=dict)
    """The values that have a class which the model, or `classes`, lacks."""

    def complaint(self, mark: Mark) -> str:
        """What is wrong with a stray, and what to do."""
        if (value := self.value(mark)) in self.lacking:
            return (
                f"The class {self.lacking[value]!r} is not among those of the model or of `classes`, which are "
                f"{', '.join(self.class_names[:20])} (leave it out with `ignore`, or count it as one of those)"
            )
        if value == "":
            return (
                'Shapes without a class, beside others that have one (give them one, or set `ignore = ""`; '
                'if they outline what is annotated, set `regions = ""`)'
            )
        expected = ", ".join(map(repr, list(self.indices)[:12])) + (", ..." if len(self.indices) > 12 else "")
        return f"Stray mask values (expected {expected}; {self.advice})"

    def value(self, mark: Mark) -> Value:
        return _value(mark, self.by_entry)

    def index(self, mark: Mark) -> int | None:
        value = self.value(mark)
        return IGNORE if mark.nodata and value not in self.despite_nodata else self.indices.get(value)


def _value(mark: Mark, by_entry: bool) -> Value:
    return mark.entry if by_entry and mark.entry is not None else mark.value


def _palette_holds_indices(marks: set[Mark]) -> bool:
    """Whether palette entries are class indices, as in Pascal VOC, and not just the way an editor stored colours."""
    entries = {mark.entry: mark.value for mark in marks if mark.entry is not None}
    return (
        all(mark.value == 0 if mark.entry is None else entries[mark.entry] == mark.value for mark in marks)
        and all(entry < _MOST_GUESSED_CLASSES or entry == IGNORE for entry in entries)
        and all(entry in (0, IGNORE) for entry, value in entries.items() if value == 0)
        and any(isinstance(value, str) for value in entries.values())
    )


def settle_encoding(
    masks: Sequence[ValueCounts], options: DataOptions, class_names: Sequence[str] | None, *, drawn: bool
) -> Encoding:
    """Decide what the marks mean.

    Args:
        masks: What each mask holds.
        options: What the user said about values and classes.
        class_names: Those of an existing model. Named classes are matched by name, and bare indices are kept.
        drawn: Whether the masks were drawn from polygons, so that their text values are class names.
    """
    stated = [*options.ignored, *(value for values in options.mask_values.values() for value in values)]
    marks = {mark for mask in masks for mark in mask.pixels}
    by_colour = any(map(_is_colour, stated))
    by_entry = not by_colour and _palette_holds_indices({mark for mark in marks if not mark.nodata})
    despite_nodata = _classes_declared_as_nodata(marks, by_entry, options)
    masks = [
        mask._replace(
            pixels={m: n for m, n in mask.pixels.items() if not m.nodata or _value(m, by_entry) in despite_nodata}
        )
        for mask in masks
    ]
    ignored = {_given(value): IGNORE for value in options.ignored}
    usage = _Usage(masks, by_entry, ignored)
    wanted = tuple(class_names or options.classes or ())

    named: dict[Value, str]
    if options.mask_values:
        named = {_given(value): name for name, values in options.mask_values.items() for value in values}
        numbered = False
        if drawn:  # Its shapes have their new names already.
            merged = {name: name for name in options.mask_values}
            named = _background(usage, options) | named | _polygon_names(usage) | merged
    elif drawn:
        named, numbered = _polygon_classes(usage, options, wanted)
    else:
        named, numbered = _guess_classes(usage, options.classes or wanted, told_ignore=bool(ignored))
    if numbered and options.classes:
        named, numbered = dict(zip(named, options.classes, strict=False)), False
    own = tuple(dict.fromkeys(named.values()))
    names = wanted or own
    if drawn and not wanted and not usage.marked:
        raise InputError("No annotation file outlines anything on its image, so there is nothing to learn.")
    if masks and not wanted and not usage.marked:
        raise InputError(
            "Every mask is empty, so there is nothing to learn. "
            "Transparency and nodata do not count, unless `mask_values` names the value."
        )
    if len(names) > IGNORE:
        raise InputError(f"A mask can have at most {IGNORE} classes. Received: {len(names)}.")

    positions = class_indices(own, names)
    if numbered and len(positions) < len(own):
        positions = {name: i for i, name in enumerate(own) if i < len(names)}
    elif drawn and (options.outside != "ignore" or 0 in usage.files):
        positions.setdefault(BINARY[0], 0)
    indices = {value: positions[name] for value, name in named.items() if name in positions}
    beside_indices: dict[Value, int] = {IGNORE: IGNORE} if 1 in named and IGNORE not in named else {}
    if drawn and len(names) < 2:
        raise InputError("With all that is outside the shapes ignored, one class is left. Annotate another one too.")
    lacking = {value: name for value, name in named.items() if name not in positions}
    if options.mask_values:
        advice = "add them to a class in `mask_values`, or to `ignore`"
    else:
        advice = "`mask_values`, `ignore` or `mask_threshold` can say otherwise"
    return Encoding(names, indices | beside_indices | ignored, by_entry, despite_nodata, advice, lacking)


def _classes_declared_as_nodata(marks: set[Mark], by_entry: bool, options: DataOptions) -> set[Value]:
    """GIS programs tag 0 as nodata by default. Beside a single class, or where the user names it, it is a class."""
    named = {_given(value) for values in options.mask_values.values() for value in values}
    if named or not any(mark.nodata and _value(mark, by_entry) == 0 for mark in marks):
        return named
    if options.classes or len({_value(mark, by_entry) for mark in marks if not mark.nodata} - {0, IGNORE}) < 2:
        return {0}
    if 0 not in options.ignored:
        warnings.warn(
            "The masks declare 0 as nodata, so it is ignored. If it is a class, list all in `classes`.", stacklevel=2
        )
    return set()


class _Usage:
    """How the values are used across a dataset, leaving out those that the user wants ignored."""

    def __init__(self, masks: Sequence[ValueCounts], by_entry: bool, ignored: Container[Value]) -> None:
        self.files: Counter[Value] = Counter()
        self.marked: list[set[Value]] = []  # The values other than 0, for each mask that has any.
        self.solid = {_value(mark, by_entry) for mask in masks for mark in mask.solid}
        self._largest_share: dict[Value, float] = {}
        for mask in masks:
            area = sum(mask.pixels.values())
            shares = {v: n / area for mark, n in mask.pixels.items() if (v := _value(mark, by_entry)) not in ignored}
            self.files.update(shares.keys())
            self._largest_share |= {v: max(share, self._largest_share.get(v, 0)) for v, share in shares.items()}
            if values := shares.keys() - {0}:
                self.marked.append(values)

    def is_rare(self, value: Value) -> bool:
        return len(self.marked) > 1 and self.files[value] <= max(1, len(self.marked) // 100)

    def is_speck(self, value: Value) -> bool:
        return self.is_rare(value) and self._largest_share[value] < 0.01


def _polygon_names(usage: _Usage) -> dict[Value, str]:
    """Each name, and the first of its spellings, in class order."""
    found = in_class_order(value for value in usage.files if isinstance(value, str) and value)
    return dict(zip(found, one_spelling(pd.Series(found, dtype=str), _spelling), strict=True))


def _spelling(name: str) -> str:
    return text_key(name) if len(name) > 1 else name


def _background(usage: _Usage, options: DataOptions) -> dict[Value, str]:
    """It is no class if all that lies outside the shapes is ignored."""
    return {} if options.outside == "ignore" and 0 not in usage.files else {0: BINARY[0]}


def _polygon_classes(usage: _Usage, options: DataOptions, wanted: Sequence[str]) -> tuple[dict[Value, str], bool]:
    found, background = _polygon_names(usage), _background(usage, options)
    if background and (not found or (len({*found.values()}) == 1 and wanted == BINARY)):
        return background | dict.fromkeys(found or [""], BINARY[1]), len(wanted) <= 2
    return background | found, False


def _guess_classes(usage: _Usage, wanted: Sequence[str], *, told_ignore: bool) -> tuple[dict[Value, str], bool]:
    """A name for each value that is a class, in class order, and whether that order is all that the names tell."""
    values, classes = usage.files.keys(), len(wanted)
    if wanted and all(str(value) in wanted for value in values):
        return {value: str(value) for value in values}, False
    for white in (255, 65535):
        if classes <= 2 and usage.marked.count({white}) > len(usage.marked) / 2:
            return {0: BINARY[0], white: BINARY[1]}, True
        if values - {0} == {white}:
            raise InputError(f"The masks hold only 0 and {white}, but there are {classes} classes. {_FIX}.")
    if len(values) > max(_MOST_GUESSED_CLASSES, classes + 1):
        raise InputError(
            f"The masks hold {len(values):,} different values. If they have soft edges, set `mask_threshold`. If they "
            "number objects, set `task` to instances or detection. If these are all classes, list them in `classes`."
        )
    if values - {0} == {1, 255} and {1, 255} not in usage.marked and not told_ignore:
        raise InputError(
            "Some masks hold 0 and 1, and others 0 and 255. If 255 means ignore, set `ignore = 255`. If both mark the "
            "object, set `mask_values = {background = 0, foreground = [1, 255]}`."
        )

    numbers = sorted(value for value in values if isinstance(value, int) and value > 0 and value != IGNORE)
    if not usage.marked or (numbers and numbers[0] < max(classes, 8) and (classes or not usage.is_speck(numbers[0]))):
        count = classes or _highest_index(numbers, usage) + 1
        return {i: BINARY[i] if count == 2 else str(i) for i in range(count)}, True

    # Grey levels or colours. One that never fills two by two pixels is the blur along an edge.
    real = [value for value in values if value in usage.solid and not usage.is_speck(value)]
    shades: list[Value] = [*sorted(v for v in real if isinstance(v, int) and v >= 0)]
    shades += sorted(value for value in real if isinstance(value, str))
    if len(shades) == 2 and shades[0] == 0 and classes <= 2:
        return dict(zip(shades, BINARY, strict=True)), True
    return {shade: str(shade) for shade in shades}, False


def _highest_index(numbers: Sequence[int], usage: _Usage) -> int:
    """Class indices run without a gap. One beyond a gap is a class only if it is in regular use."""
    top = 1
    for value in numbers:
        if value < _MOST_GUESSED_CLASSES and not (usage.is_speck if value == top + 1 else usage.is_rare)(value):
            top = value
    return top
