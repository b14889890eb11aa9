"""What training would make of some data, in words and in one sheet of pictures, without any training."""

import math
import textwrap
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from keras_condnets.data import IGNORE, Dataset, Splits
from keras_condnets.data.dataset import sensors_of
from keras_condnets.data.splits import interleaved
from keras_condnets.errors import InputError, as_path
from keras_condnets.inference.overlays import class_color, overlay
from keras_condnets.layers import Description
from keras_condnets.storage import refuse_to_overwrite, staged, write_json
from keras_condnets.tasks import TASKS, Task
from keras_condnets.training.plan import make_plan, read_data
from keras_condnets.training.recipe import Recipe
from keras_condnets.training.sources import Arguments, RecipeOrData
from keras_condnets.types import Array, PathLike

FORMAT = 1
JSON, SHEET = "check.json", "check.png"
SAMPLED, SHOWN, PANEL = 64, 16, 384
"""How many examples are measured, how many are on the sheet, and their side there."""


@dataclass
class Check:
    """What `check` found. What a problem kept it from finding stays empty.

    Attributes:
        classes: For each, its images or, in a sample of the examples, its pixels or objects. Else None.
        domains: For each, how many examples are in `train`, `validation` and `test`, and how many are `left out`.
        splits: How the data would be divided.
        choices: What training would choose from the data, and why.
        problems: What would stop training.
    """

    name: str = ""
    task: str = ""
    examples: int = 0
    images: str = ""
    scale: str = ""
    brightness: str = ""
    classes: dict[str, int | None] = field(default_factory=dict)
    counted: str = ""
    domains: dict[str, dict[str, int]] = field(default_factory=dict)
    groups: int = 0
    splits: str = ""
    choices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def check(
    recipe: RecipeOrData,
    out: PathLike | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Check:
    """Read, check and split data as `train` would with the same arguments. Nothing is downloaded but a named model.

    With `out`, it writes `check.json` and, if the data can be read, `check.png`: examples with their labels drawn on.
    """
    given, found = Arguments(recipe, changes, overwrite), Check()
    if folder := None if out is None else as_path("out", out):
        refuse_to_overwrite(folder / JSON, folder / SHEET, overwrite=overwrite)
    dataset = splits = None
    with given.active(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", module="rasterio|openpyxl")
        wanted = Recipe.of(given.recipe, given.changes)
        try:
            dataset = read_data(wanted)
            description = Description(dataset.task, dataset.class_names, sensors=sensors_of([dataset]))
            plan = make_plan(wanted, dataset, pretrained=True)
            description, splits, found.splits = plan.description, plan.splits, plan.splits.rule
            dataset = dataset.with_positive(positive) if (positive := plan.recipe.data.positive) else dataset
            found.choices = [f"It starts from {plan.recipe.model.start}.", *plan.reasons]
        except InputError as error:
            found.problems.append(str(error))
    found.warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
    if dataset is not None:
        dataset, task = dataset.read_as(description), TASKS[dataset.task](description)
        _describe(found, dataset, task, splits)
    if folder:
        if dataset is None:
            (folder / SHEET).unlink(missing_ok=True)  # It would pass for this data's.
        else:
            _write_sheet(folder / SHEET, dataset, task)
        write_json(folder / JSON, {"format": FORMAT} | asdict(found))
    return found


def _sample(dataset: Dataset, count: int) -> Array:
    """Random rows, evenly from the domains and the classes."""
    strata = dataset.table["domain"].to_numpy(str)
    if TASKS[dataset.task].target == "label":
        strata = np.char.add(strata, dataset.labels.astype(str))
    order = np.random.default_rng(0).permutation(len(dataset))
    return np.asarray(order[interleaved(strata[order])][:count])


def _span(values: Any, form: str = ",") -> str:
    return " to ".join(dict.fromkeys(format(end, form) for end in (min(values), max(values))))


def _length(metres: float) -> str:
    size, unit = next(pair for pair in ((1e-6, "um"), (1e-3, "mm"), (1, "m")) if metres < 20 * pair[0] or pair[0] == 1)
    return f"{metres / size:.3g} {unit}"


def _describe(found: Check, dataset: Dataset, task: Task, splits: Splits | None) -> None:
    table, rows = dataset.table, _sample(dataset, SAMPLED)
    found.name, found.task, found.examples = dataset.name, dataset.task, len(dataset)
    found.groups = table["group"][table["group"] != ""].nunique()
    found.choices = found.choices or dataset.notes()
    found.images = f"{_span(table['width'])} px wide, {_span(table['height'])} px high, {dataset.channels} channel(s)"
    found.scale, found.brightness = _scale(table["pixel_size"], task.description), _brightness(dataset, rows)

    counts: Any = [None] * task.classes
    if task.target == "label":
        counts, found.counted = np.bincount(dataset.labels, minlength=task.classes).tolist(), "images"
    elif task.dense:
        counts = task.class_counts(map(dataset.target, rows)).tolist()
        found.counted = f"{'objects' if task.target == 'points' else 'pixels'} in {len(rows):,} examples"
    found.classes = dict(zip(dataset.class_names, counts, strict=True))

    parts = {name: Counter(getattr(splits, name).table["domain"]) for name in Splits._fields[:3]} if splits else {}
    for domain, total in sorted(Counter(table["domain"]).items()):
        used = {name: part[domain] for name, part in parts.items()}
        found.domains[domain] = used | {"left out" if splits else "examples": total - sum(used.values())}


def _scale(sizes: pd.Series, description: Description) -> str:
    text = "No pixel size is known."
    if not (known := sizes.dropna()).empty:
        text = f"{' to '.join(dict.fromkeys(map(_length, (known.min(), known.max()))))} per pixel"
        text += f", and unknown for {len(sizes) - len(known):,} examples." if len(known) < len(sizes) else "."
    if description.pixel_size:
        return f"{text} The model works at {_length(description.pixel_size)}."
    return f"{text} The longer side is brought to {description.image_size} px." if description.image_size else text


def _brightness(dataset: Dataset, rows: Array) -> str:
    ranges, ends = Counter[str](), []
    for row in rows:
        with dataset.open(row) as image:
            pixels, valid = image.read(), image.valid()
            ranges["{:g} to {:g}".format(*image.value_range) if image.value_range else "0 to 255 (8 bits)"] += 1
        step = max(1, max(image.size) // 256)
        seen = pixels[::step, ::step] if valid is None else pixels[::step, ::step][valid[::step, ::step]]
        ends += [np.percentile(seen, [1, 99])] if seen.size else []
    low, high = np.median(ends, axis=0) if ends else (0, 0)
    listed = " or ".join(text for text, _ in ranges.most_common(4)) + " or others" * (len(ranges) > 4)
    typical = f"On the model's scale of 0 to 255, a typical image spans {low:.0f} to {high:.0f}."
    return typical if dataset.slicing else f"Black to white is {listed}. {typical}"


def _panel(dataset: Dataset, task: Task, row: int) -> tuple[Image.Image, str]:
    """An example with its label, striped where it counts for nothing."""
    target, title = dataset.target(row), dataset.table["name"][row]
    with dataset.open(row) as image:
        pixels, valid = dataset.image(row), image.valid()  # Of a volume, one slice without its neighbours.
    picture = overlay(pixels, target, task, PANEL)
    if not task.dense:
        label = dataset.class_names[target] if task.target == "label" else np.round(target, 3).tolist()
        return picture, f"{label}: {title}"
    unknown = np.zeros(pixels.shape[:2], bool) if valid is None else ~valid
    if task.target != "points":
        unknown |= target == IGNORE if task.target == "mask" else target < 0
    stripes = np.indices(picture.size[::-1]).sum(axis=0) % 8 < 3
    covered = np.asarray(Image.fromarray(unknown).resize(picture.size, Image.Resampling.NEAREST)) & stripes
    picture.paste((128, 128, 128), mask=Image.fromarray(covered))
    return picture, title


def _write_sheet(path: Path, dataset: Dataset, task: Task) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows = _sample(dataset, SAMPLED)
    if task.dense:  # Most windows of a slide show nothing.
        rows = rows[np.argsort([not np.any(dataset.target(row) % IGNORE) for row in rows], kind="stable")]
    columns = math.ceil(math.sqrt(len(rows := rows[:SHOWN])))
    figure = Figure((max(6, 4 * columns), 4.3 * math.ceil(len(rows) / columns) + 0.5), 100, layout="constrained")
    for place, row in enumerate(rows, 1):
        picture, title = _panel(dataset, task, row)
        axes = figure.add_subplot(math.ceil(len(rows) / columns), columns, place)
        axes.imshow(picture)
        axes.set_axis_off()
        domain = [dataset.table["domain"][row]] * (dataset.table["domain"].nunique() > 1)
        lines = textwrap.wrap(" | ".join([*domain, title]), 52, max_lines=2, placeholder="...")
        axes.set_title("\n".join(lines), fontsize=9, parse_math=False)
    if task.dense:
        named = list(enumerate(dataset.class_names))[1:30] if task.target == "mask" else []
        keys = [Patch(color="#{:02x}{:02x}{:02x}".format(*class_color(i))) for i, _ in named]
        keys.append(Patch(fill=False, hatch="///", color="grey"))
        legend = figure.legend(keys, [*(name for _, name in named), "ignored"], loc="outside lower center", ncols=6)
        for text in legend.get_texts():
            text.set_parse_math(False)
    with staged(path) as draft, warnings.catch_warnings(action="ignore"):  # A glyph that the font lacks is a box.
        figure.savefig(draft)
