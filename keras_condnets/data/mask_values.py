"""What the values in a dataset's masks mean. It is settled from all of them at once, so no single mask can sway it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from keras_condnets.data.dataset import IGNORE
from keras_condnets.data.labels import class_indices, in_class_order
from keras_condnets.data.options import DataOptions
from keras_condnets.errors import InputError

Value: TypeAlias = int | str  # A number, a "#rrggbb" colour that is not grey, or the class name of a polygon.

BINARY = ("background", "foreground")
_MOST_GUESSED_CLASSES = 64
_FIX = "Say what each value means with `mask_values`"


class Mark(NamedTuple):
    """One of the distinct things that a mask holds: a value, and its index if it came through a palette."""

    value: Value
    entry: int | None = None


def colour_value(red: int, green: int, blue: int) -> Value:
    """A grey is its level, so that a mask means the same when saved as RGB."""
    return red if red == green == blue else f"#{red:02x}{green:02x}{blue:02x}"


def _given(value: Value) -> Value:
    return colour_value(*bytes.fromhex(value[1:])) if isinstance(value, str) else value


@dataclass(frozen=True)
class Encoding:
    """The class index of each value that may occur. Any other value is a stray."""

    class_names: tuple[str, ...]
    indices: Mapping[Value, int]
    by_entry: bool

    def value(self, mark: Mark) -> Value:
        return _value(mark, self.by_entry)

    def index(self, mark: Mark) -> int | None:
        return self.indices.get(self.value(mark))


def _value(mark: Mark, by_entry: bool) -> Value:
    return mark.entry if by_entry and mark.entry is not None else mark.value


def _palette_holds_indices(marks: set[Mark]) -> bool:
    """Whether palette entries are class indices, as in Pascal VOC, and not just the way an editor stored colours."""
    entries = {mark.entry: mark.value for mark in marks if mark.entry is not None}
    return (
        all(mark.value == 0 if mark.entry is None else entries[mark.entry] == mark.value for mark in marks)
        and all(entry < _MOST_GUESSED_CLASSES or entry == IGNORE for entry in entries)
        and all(entry in (0, IGNORE) for entry, value in entries.items() if value == 0)
        and not set(entries.values()) <= {0, 255}
    )


def settle_encoding(
    masks: Sequence[Mapping[Mark, int]], options: DataOptions, class_names: Sequence[str] | None, *, drawn: bool
) -> Encoding:
    """Decide what the marks mean, from how many pixels each has in each mask.

    Args:
        masks: For each mask, the number of pixels of each mark.
        options: What the user said about values and classes.
        class_names: Those of an existing model. Named classes are matched by name, and bare indices are kept.
        drawn: Whether the masks were drawn from polygons, so that their text values are class names.
    """
    stated = {name: [_given(value) for value in values] for name, values in options.mask_values.items()}
    written = [options.ignore, *(value for values in options.mask_values.values() for value in values)]
    by_colour = any(isinstance(value, str) for value in written)
    by_entry = not by_colour and _palette_holds_indices({mark for mask in masks for mark in mask})
    ignored = {} if options.ignore is None else {_given(options.ignore): IGNORE}
    counts: list[Counter[Value]] = [Counter() for _ in masks]
    for count, mask in zip(counts, masks, strict=True):
        for mark, pixels in mask.items():
            if _value(mark, by_entry) not in ignored:
                count[_value(mark, by_entry)] += pixels

    wanted = tuple(class_names or options.classes or ())
    if stated:
        named, numbered = {value: name for name, values in stated.items() for value in values}, False
    elif drawn:
        named, numbered = _polygon_classes(counts)
    else:
        named, numbered = _guess_classes(counts, len(options.classes or wanted), options.ignore is not None)
    if numbered and options.classes:
        named = {value: options.classes[i] for i, value in enumerate(named) if i < len(options.classes)}
        numbered = False
    own = tuple(dict.fromkeys(named.values()))
    names = wanted or own
    if len(names) > IGNORE:
        raise InputError(f"A mask can have at most {IGNORE} classes, got {len(names)}.")
    positions = class_indices(own, names)
    if numbered and len(positions) < len(own):
        positions = {name: i for i, name in enumerate(own) if i < len(names)}
    elif drawn and not stated:
        positions.setdefault(BINARY[0], 0)
    indices = {value: positions[name] for value, name in named.items() if name in positions}
    # Beside class indices, 255 means ignore. As a class of its own it is in `indices`, which overrides this.
    spare: dict[Value, int] = {} if IGNORE in named or not (numbered or 1 in named) else {IGNORE: IGNORE}
    return Encoding(names, spare | indices | ignored, by_entry)


def _polygon_classes(counts: Sequence[Counter[Value]]) -> tuple[dict[Value, str], bool]:
    found = {value for count in counts for value in count if isinstance(value, str)} - {""}
    if not found:
        return {0: BINARY[0], "": BINARY[1]}, True
    return {0: BINARY[0], **{name: name for name in in_class_order(found)}}, False


def _guess_classes(counts: Sequence[Counter[Value]], classes: int, told_ignore: bool) -> tuple[dict[Value, str], bool]:
    """A name for each value that is a class, in class order, and whether that order is all that the names tell.

    `classes` is how many there should be, or 0 if that is not known.
    """
    files = Counter(value for count in counts for value in count)
    marked = [set(count) - {0} for count in counts if set(count) - {0}]
    for white in (255, 65535):
        if sum(values == {white} for values in marked) > len(marked) / 2 and (classes <= 2 or 1 not in files):
            if classes > 2 and files.keys() <= {0, white}:
                raise InputError(f"The masks hold only 0 and {white}, but there are {classes} classes. {_FIX}.")
            if classes <= 2:
                return {0: BINARY[0], white: BINARY[1]}, True
    if len(files) > max(_MOST_GUESSED_CLASSES, classes + 1):
        raise InputError(
            f"The masks hold {len(files):,} different values. If they have soft edges, set `mask_threshold`. If they "
            'number objects, set `task = "detection"`. If these are all classes, list them in `classes`.'
        )
    if files.keys() - {0} == {1, 255} and {1, 255} not in marked and not told_ignore:
        raise InputError(
            "Some masks hold 0 and 1, and others 0 and 255. If 255 means ignore, set `ignore = 255`. If both mark the "
            "object, set `mask_values = {background = 0, foreground = [1, 255]}`."
        )

    def is_rare(value: Value) -> bool:
        return len(marked) > 1 and files[value] <= max(1, len(marked) // 100)

    numbers = sorted(value for value in files if isinstance(value, int) and value not in (0, IGNORE))
    if not marked or (numbers and 0 < numbers[0] < max(classes, 8)):
        # Class indices run without a gap. One beyond a gap is a class only if it is in regular use.
        top = 1
        for value in numbers:
            if value == top + 1 or (top < value < _MOST_GUESSED_CLASSES and not is_rare(value)):
                top = value
        count = classes or top + 1
        return {i: BINARY[i] if count == 2 else str(i) for i in range(count)}, True

    def is_speck(value: Value) -> bool:
        return is_rare(value) and all(count[value] < count.total() / 100 for count in counts)

    shades = sorted((value for value in files if not is_speck(value)), key=lambda value: (str(type(value)), value))
    if len(shades) == 2 and shades[0] == 0 and classes <= 2:
        return dict(zip(shades, BINARY, strict=True)), True
    return {shade: str(shade) for shade in shades}, False
