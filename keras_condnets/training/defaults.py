"""Filling in what a recipe leaves open, from the training data alone. docs/training.md gives the rules."""

import math
import re
from typing import Any

import keras
import numpy as np

from keras_condnets import models
from keras_condnets.data import Dataset, Splits
from keras_condnets.data.dataset import sensors_of
from keras_condnets.errors import InputError, unknown
from keras_condnets.layers import Description
from keras_condnets.layers.arguments import number
from keras_condnets.layers.sensor import Sensor
from keras_condnets.models import ARCHITECTURES, describe
from keras_condnets.models.description import NEAR
from keras_condnets.tasks import TASKS, Task
from keras_condnets.training.recipe import Recipe
from keras_condnets.training.traits import is_centred, measure_objects, safe_flips
from keras_condnets.types import Array, Size

FEWEST_EPOCHS, MOST_EPOCHS, ENOUGH_STEPS = 10, 200, 1500
MAX_BATCH_PIXELS = 2**28

BACKBONE, PATCH = "dinov2_small", 14
BACKBONE_OPTIONS = {"weights", "fine_tuning", "rank", "enlargement", "centre"}
PRETRAINED = {"label": BACKBONE, "values": BACKBONE, "mask": f"unet_{BACKBONE}", "instances": f"unet_{BACKBONE}"}
"""The default start, by `Task.target`."""
WORK, VALIDATION_WORK = 52e12, 2e12
"""Floating-point operations for training, and for each pass over the validation data. Two cores do 7e12 a minute."""
EPOCHS, MOST_PASSES = 3, 40
FINE_TUNING = {"learning_rate": 3e-4, "layer_decay": 0.8}
THIN, THICK = 8, 24
"""In pixels: objects thinner than the first need full resolution, and those thicker than the second can be shrunk."""
CROP, ENLARGED = 256, 336
MEASURING = {"shift": 0.03}
"""The augmentation for a task that `measures`."""
_NEGATIVE = re.compile(r"(normal|healthy|benign|negative|neg|control|background|clean|other|absent|no[nt]?([ _-].*)?)")


def settle(
    recipe: Recipe, splits: Splits, start: keras.Model | None, pretrained: bool | None
) -> tuple[Recipe, Description, list[str]]:
    """The recipe with nothing left open, the description of its model, and the reasons for what was chosen."""
    train, task, reasons = splits.train, TASKS[splits.train.task], []
    bounded = recipe.model.start is None and _takes_new_default(recipe)
    if recipe.model.start is None:
        name = "unet" if task.dense else "resnet_small"
        if bounded and task.target in PRETRAINED:
            if _has_weights(recipe) if pretrained is None else pretrained:
                name = PRETRAINED[task.target]
            else:
                reasons.append(
                    f"The weights of {BACKBONE} are not on this machine and could not be downloaded, so this run "
                    "starts from scratch, and will generalise less well. To use a copy of the file, pass "
                    "--set model.options.weights=FILE."
                )
        recipe = recipe.updated({"model.from": name})
    if task.target in PRETRAINED and re.fullmatch(r"(unet_)?dinov2_\w+", str(recipe.model.start)):
        recipe = (_for_masks if task.dense else _for_labels)(recipe, train, reasons)
        bounded = False
    elif train.slicing and recipe.model.start == "unet":
        recipe, bounded = _for_slices(recipe, train, reasons), False
    recipe, description = _settle_model(recipe, splits, start)
    return (
        _settle_training(recipe, task(description), train, bounded and not recipe.training.steps_per_epoch),
        description,
        reasons,
    )


def positive_class(recipe: Recipe, dataset: Dataset) -> str | None:
    """For the default start: of two labels, the one that stands beside a word such as "normal"."""
    is_open = recipe.model.start is None and _takes_new_default(recipe) and not recipe.data.classes
    others = [name for name in dataset.class_names if not _NEGATIVE.fullmatch(name.casefold())]
    is_binary = TASKS[dataset.task].target == "label" and len(dataset.class_names) == 2
    return others[0] if is_open and is_binary and others == [dataset.class_names[0]] else None


def _takes_new_default(recipe: Recipe) -> bool:
    """A recipe of format 1, or one that shapes the small networks, means those."""
    model = recipe.model
    shapes = (
        model.options.keys() - BACKBONE_OPTIONS or model.groups or model.normalization or model.parallel is not None
    )
    return recipe.format > 1 and not shapes


def _has_weights(recipe: Recipe) -> bool:
    if recipe.model.options:  # The user asks for the backbone, so its absence is an error.
        return True
    try:
        models.fetch_weights(BACKBONE)
    except models.WeightsUnavailable:
        return False
    return True


def _forward_work(side: float) -> float:
    """The operations that the default backbone takes for one square image."""
    tokens, width = (side / PATCH) ** 2 + 1, 384
    return 12 * (24 * tokens * width**2 + 4 * tokens**2 * width)


def _for_labels(recipe: Recipe, train: Dataset, reasons: list[str]) -> Recipe:
    """A linear probe, and then the backbone's blocks at a low rate."""
    wanted = recipe.model
    has_classes = TASKS[train.task].target == "label"  # The probe and the tests of layout go by them.
    options = {"fine_tuning": "full"} | wanted.options
    has_view = wanted.input_size or wanted.pixel_size or recipe.data.crop or "centre" in options
    if has_classes and not has_view and not train.slicing and is_centred(train):
        options["centre"] = 0.5
        reasons.append(
            "Each image has a small object at its centre, so the model looks at the middle half of each side. "
            "If the label depends on the surroundings, pass --set model.options.centre=1."
        )
    centre = number("centre", options.get("centre", 1), 0.1, 1)
    seen = PATCH * int(np.clip(round(_median_side(train) * centre / PATCH), 6, 12))
    side = wanted.input_size or round(seen / centre)
    work, size = _forward_work(side * centre), recipe.training.batch_size or 16
    probe = min(len(train), 150 * len(train.class_names), int(WORK / 4 / work)) * has_classes
    steps = min((WORK - probe * work) / (3 * work), MOST_PASSES * train.depths.sum()) / size
    flip = recipe.augment.flip if recipe.augment else safe_flips(train, dense=False) if has_classes else "none"
    if not recipe.augment:
        reasons.append(_FLIP_REASONS[flip])
    if not recipe.training.steps_per_epoch:
        first = "The head is fitted first, and then the" if probe else "The"
        reasons.append(f"Images are resized to {side} px. {first} backbone is fine-tuned.")
    training = _schedule(steps, size, VALIDATION_WORK / work) | {"probe": probe} | FINE_TUNING
    if has_classes and recipe.training.balance_classes is None:  # Each step then has rare examples to learn from.
        training |= {"oversample": 1, "balance_classes": 0}
    recipe = _with_defaults(recipe, "model", {"input_size": side}).updated({"model.options": options})
    varied = {"flip": flip, "shift": 0.06 * centre, "zoom": 0.15, "color": 0.6, "blur": 0.1}
    augment = MEASURING if TASKS[train.task].measures else varied
    return _with_defaults(recipe if recipe.augment else recipe.updated({"augment": augment}), "training", training)


def _for_masks(recipe: Recipe, train: Dataset, reasons: list[str]) -> Recipe:
    """A decoder on the frozen backbone, at a scale that suits the objects."""
    wanted, table = recipe.model, train.table
    thickness, are_framed = measure_objects(train)
    has_boundaries = TASKS[train.task].target == "instances"
    longer, pixel_size = (
        float(table[["height", "width"]].max(axis=1).median()),
        table["pixel_size"].median(skipna=False),
    )
    zoom, model = min(1, max(THICK / thickness, CROP / longer)), dict[str, Any]()
    if wanted.pixel_size and pixel_size > 0:
        zoom = pixel_size / wanted.pixel_size
    elif wanted.image_size:
        zoom = wanted.image_size / longer
    elif pixel_size > 0:
        model["pixel_size"] = float(f"{pixel_size / zoom:.3g}")
        reasons.append(f"Images are brought to {model['pixel_size']:.3g} m per pixel.")
    elif are_framed and not wanted.pixel_size and not has_boundaries:
        zoom = min(zoom, max(3 * CROP / longer, 3 / thickness))
        model["image_size"] = round(longer * zoom)
        reasons.append(
            f"No object touches an edge, so these are whole images. Each is brought to {model['image_size']} px."
        )
    else:
        zoom = 1
    thickness, longer = thickness * zoom, longer * zoom
    if is_thin := thickness < THIN or has_boundaries:
        side = wanted.input_size or min(
            16 * math.ceil(np.clip(4 * thickness, 8 * PATCH, CROP) / 16), 16 * math.ceil(longer / 16)
        )
        options: dict[str, Any] = {"widths": [16, 32, 32], "enlargement": 1.0}
    else:
        # With no scale to shrink them by, thick objects get their context from larger crops.
        side = wanted.input_size or 16 * math.ceil(min(longer, CROP * np.clip(thickness / THICK, 1, 2)) / 16 - 0.01)
        options = {
            "widths": [],
            "enlargement": round(min(ENLARGED / side, max(4 * THIN / thickness, CROP / side), 2), 3),
        }
    options |= wanted.options
    if not wanted.input_size:
        need = "a convolutional path at full resolution" if is_thin else "context more than detail"
        thin = "Boundaries are thin" if has_boundaries else f"Objects are about {thickness:.0f} px thick"
        reasons.append(f"{thin}, so they need {need}. Crops are {side} px.")
    flip = recipe.augment.flip if recipe.augment else safe_flips(train, dense=True)
    if not recipe.augment:
        reasons.append(_FLIP_REASONS[flip])

    # A step's own work, as measured: per pixel for the convolutional path, and an eighth of the backbone's otherwise.
    features, size = _forward_work(side * options["enlargement"]), recipe.training.batch_size or 8
    rest = features / 12 + 3e5 * side**2 * bool(options["widths"])
    is_frozen = options.get("fine_tuning", "frozen") == "frozen" and options.get("weights", True)
    reuse = recipe.training.reuse or (4 if is_frozen else 1)
    crops = train.depths.sum() * max(1, (longer / side) ** 2)
    steps = min(WORK / (rest + features * (1 / reuse if is_frozen else 3)), 10 * MOST_PASSES * crops) / size
    overlap = 1 if longer <= side else 4
    training = _schedule(steps, size, VALIDATION_WORK / (features + rest / 3) / overlap)
    recipe = _with_defaults(recipe, "model", model | {"input_size": side}).updated({"model.options": options})
    turn = {"rotate": 10, "shift": 0.05} if flip != "all" else {"rotate": 45} if is_thin else {}
    augment = {"flip": flip, **turn, "zoom": 0.3, "color": 0.6, "blur": 0.2, "noise": 0.04}
    return _with_defaults(
        recipe if recipe.augment else recipe.updated({"augment": augment}), "training", training | {"reuse": reuse}
    )


def _for_slices(recipe: Recipe, train: Dataset, reasons: list[str]) -> Recipe:
    """A U-Net from scratch, for the slices of volumes."""
    wanted, pixel_size = recipe.model, float(train.table["pixel_size"].median())
    zoom = min(1, max(THICK / 2 / measure_objects(train).thickness, CROP / 2 / _median_side(train)))
    model = {} if wanted.image_size else {"pixel_size": wanted.pixel_size or float(f"{pixel_size / zoom:.3g}")}
    side = wanted.input_size or min(CROP // 2, 16 * math.ceil(_median_side(train) * zoom / 16))
    flip = recipe.augment.flip if recipe.augment else safe_flips(train, dense=True)
    if not recipe.augment:
        reasons.append(_FLIP_REASONS[flip])
    size, work = recipe.training.batch_size or 16, 3e5 * side**2
    steps = min(WORK / work, 10 * MOST_PASSES * train.depths.sum()) / size
    recipe = _with_defaults(recipe, "model", model | {"input_size": side})
    augment = {"flip": flip, "rotate": 10, "zoom": 0.15, "color": 0.3, "blur": 0.15, "noise": 0.1}
    recipe = recipe if recipe.augment else recipe.updated({"augment": augment})
    return _with_defaults(recipe, "training", _schedule(steps, size, 3 * VALIDATION_WORK / work))


_FLIP_REASONS = {
    "all": "The data has no orientation, so it is flipped and turned in training.",
    "horizontal": "The data has an up but no left or right, so it is only mirrored in training.",
    "none": "Flips could change the labels, so there are none.",
}


def _schedule(steps: float, batch_size: int, validation_crops: float) -> dict[str, Any]:
    return {
        "epochs": EPOCHS,
        "steps_per_epoch": max(1, round(steps / EPOCHS)),
        "batch_size": batch_size,
        "precision": "bfloat16",
        "validation_crops": max(8, int(validation_crops)),
    }


def _median_side(train: Dataset) -> float:
    return float(np.median(np.sqrt(train.table["height"] * train.table["width"])))


def working_sizes(dataset: Dataset, task: Task) -> list[Size]:
    rows = dataset.table[["height", "width", "pixel_size"]].itertuples(index=False)
    return [task.working_size((height, width), pixel_size) for height, width, pixel_size in rows]


def crops_per_example(sizes: list[Size], task: Task) -> Array:
    """How many crops cover each example once, given their working sizes. For a classifier that is one."""
    areas: Array = np.prod(sizes, axis=1)
    return np.clip(areas / (task.description.input_size or 1) ** 2, 1, None)


def _settle_model(recipe: Recipe, splits: Splits, start: keras.Model | None) -> tuple[Recipe, Description]:
    train = splits.train
    sensors: tuple[Sensor, ...] = ()
    dense, table, wanted = TASKS[train.task].dense, train.table, recipe.model
    side = _median_side(train)
    defaults: dict[str, Any] = {"channels": train.channels, "conditional": bool(recipe.data.metadata)}
    if start:
        known = describe(start)
        kept = ["input_size", "point_radius"] if dense else ["input_size"]
        if set(train.class_names) <= set(known.class_names):
            # Images far below the model's size are patches of such images, and enlarging them would change their scale.
            are_whole = table[["height", "width"]].max(axis=1).median() >= (known.image_size or 0) / NEAR
            # A classifier resizes whatever it is given, so patches of another size change its scale.
            is_alike = dense or (
                table["pixel_size"].isna().any() and 1 / NEAR <= side / (known.input_size or side) <= NEAR
            )
            kept += ["pixel_size"] * bool(is_alike) + ["image_size"] * bool(are_whole)
        sensors = known.sensors
        defaults |= {key: value for key in kept if (value := getattr(known, key)) is not None}
        if not dense and known.input_size and wanted.input_size not in (None, known.input_size):
            raise InputError(f"{wanted.start} resizes to {known.input_size} px, which model.input_size cannot change.")
    defaults.setdefault("input_size", min(128, 16 * math.ceil(side / 16)) if dense else int(np.clip(side, 28, 224)))
    if wanted.image_size or wanted.pixel_size:
        defaults = {key: value for key, value in defaults.items() if key not in ("image_size", "pixel_size")}
    elif table["pixel_size"].notna().all() and "image_size" not in defaults:
        zoom = 1 if dense else side / (wanted.input_size or defaults["input_size"])
        spans = table[["height", "width"]].max(axis=1) * table["pixel_size"]
        # An image that is two patches across gets a map and not a label, which must not happen to one like these.
        if dense or spans.max() < 1.9 * side * table["pixel_size"].median():
            defaults.setdefault("pixel_size", float(f"{table['pixel_size'].median() * zoom:.3g}"))

    recipe = _with_defaults(recipe, "model", defaults)
    # Weights that were trained on frozen statistics fail within a few steps on those of a batch.
    if start and describe(start).frozen_statistics and not wanted.freeze:
        recipe = _with_defaults(recipe, "training", {"freeze_statistics": 1})
    elif not recipe.training.freeze_statistics:
        recipe = recipe.updated({"training.freeze_statistics": None})
    if recipe.model.conditional and not recipe.data.metadata:
        raise InputError("A conditional model learns from metadata. Name a column with --metadata or data.metadata.")
    scale = recipe.model.model_dump(
        include={"input_size", "image_size", "pixel_size", "point_radius"}, exclude_none=True
    )
    reading = recipe.data.model_dump(include={"bands", "value_range", "crop"})
    reading["sensors"] = sensors_of([train, splits.validation], sensors)
    reading["slicing"] = train.slicing
    appearance = recipe.data.appearance
    preprocessing = appearance.kind if appearance and appearance.is_preprocessing else None
    return recipe, Description(train.task, train.class_names, **scale, **reading, preprocessing=preprocessing)


def _settle_training(recipe: Recipe, task: Task, train: Dataset, bounded: bool) -> Recipe:
    wanted, start = recipe.training, recipe.model.start
    if wanted.sensitivity and task.classes > 2:
        raise InputError(f"training.sensitivity is for a task of two classes, and {train.name} has {task.classes}.")
    if wanted.loss not in (None, *task.losses):
        raise unknown(f"{task.name} loss", wanted.loss, task.losses)
    if wanted.metric not in (None, *task.rankings):
        raise unknown(f"{task.name} metric", wanted.metric, task.rankings)
    batch_size = wanted.batch_size or (8 if task.dense else 32)
    if (pixels := batch_size * (task.description.input_size or 1) ** 2) > MAX_BATCH_PIXELS:
        raise InputError(
            f"A batch would have {pixels:,} pixels, and the limit is {MAX_BATCH_PIXELS:,}. "
            "Lower training.batch_size or model.input_size."
        )
    steps = wanted.steps_per_epoch or math.ceil(
        crops_per_example(working_sizes(train, task), task) @ train.depths / batch_size
    )
    steps = min(steps, ENOUGH_STEPS // FEWEST_EPOCHS) if bounded else steps
    fine_tuning = start not in ARCHITECTURES and not recipe.model.freeze
    defaults = {
        "batch_size": batch_size,
        "steps_per_epoch": steps,
        "epochs": int(np.clip(math.ceil(ENOUGH_STEPS / steps), FEWEST_EPOCHS, MOST_EPOCHS)),
        "learning_rate": {"adamw": 3e-3, "sgd": 1e-2}[wanted.optimizer] / (10 if fine_tuning else 1),
        "loss": task.losses[0],
        "precision": "float32",
        "metric": task.metric,
        "balance_classes": 0 if task.dense else 0.5,
    }
    recipe = _with_defaults(recipe, "training", defaults)
    # A flip can change a class (6 and 9, left and right lung), and seldom changes what a pixel is.
    augment = {"flip": "all", "color": 0.3} if task.dense else {"shift": 0.06, "zoom": 0.15, "color": 0.3}
    augment = MEASURING if task.measures else augment
    return recipe if recipe.augment else recipe.updated({"augment": augment})


def _with_defaults(recipe: Recipe, table: str, defaults: dict[str, Any]) -> Recipe:
    given = getattr(recipe, table).model_dump(by_alias=True, exclude_none=True)
    return recipe.updated({table: defaults | given})
