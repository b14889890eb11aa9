"""What a user can say about a dataset, beyond where it is."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator

from keras_condnets.data.appearance import Appearance
from keras_condnets.data.columns import ROLES, column_key
from keras_condnets.data.images.geo import parse_pixel_size
from keras_condnets.errors import unknown
from keras_condnets.layers.described import TaskName
from keras_condnets.layers.slicing import Context, Modality, Plane
from keras_condnets.tasks import TASKS


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_MaskValue = int | Annotated[str, Field(pattern="^(#[0-9a-fA-F]{6}|[^#].*|)$")]


class DataOptions(BaseModel):
    """How to read a dataset. Everything is optional, and everything can be written in TOML.

    Attributes:
        columns: The user's column (or, in a folder, subfolder) for a role, as in `{"image": "path"}`. An empty
            name leaves the role unfilled. A template such as "patches/{site}_{uid}.png" is filled from the columns.
        task: Needed only if the data has several kinds of target, or to read masks as instances for detection.
        classes: The class names, in the order wanted. For labels or masks of class indices, the name of each.
        positive: Of two labels, the one that a threshold, AUC and sensitivity are about. It becomes the second class.
        mask_values: For each class, its value(s) or "#rrggbb" colour(s) in the masks, or its name(s) in annotations.
        mask_threshold: Reads masks with soft edges as two classes, split at this value.
        mask_suffix: What a mask's file name adds to its image's, as in "_2ndHO".
        ignore: Mask values, colours or classes of shapes that are neither trained on nor scored.
        class_field: The attribute that names the classes in GeoJSON, a shapefile or a GeoPackage.
        layer: The layer of a GeoPackage that has several.
        regions: The classes of the shapes that outline what is annotated. "" stands for the shapes without a class.
        outside: What lies outside those regions or, if there are none, outside every shape: "ignore" or "background".
        window: Cuts each image into examples of about this side. By default only large images are cut.
        skip_unusable: Leave out the files and shapes that cannot be used, with a warning, instead of stopping.
        value_range: The values that stand for black and white, in every image.
        bands: The bands to use, counted from 1.
        pixel_size: Of every image: metres, or text such as "0.5um". It overrides the files and the manifest.
        modality: Of every volume: "ct" keeps its absolute scale, and "mri" is scaled by volume. By default values tell.
        plane: In which volumes are sliced: "axial", "coronal" or "sagittal". By default as they were acquired.
        context: How many slices on each side come with a volume's slice, as further channels.
        group_pattern: A regular expression that finds the group in an image's path: its first group, or all of it.
        drop_leaks: If a group lies in two splits, leave out its rows on the training side instead of stopping.
        where: Keeps only the rows that have one of these values in each of these columns.
        limit: Keeps only the first so many rows of each split that pass `where`.
        crop: Keeps only a central square of this side. For classification.
        appearance: Changes how every image looks. See `Appearance`.

    >>> DataOptions(columns={"group": "barcode"}, where={"split": "test"})
    """

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    columns: dict[str, str] = {}
    task: TaskName | None = None
    classes: tuple[str, ...] | None = None
    positive: str | None = None
    mask_values: dict[str, Annotated[tuple[_MaskValue, ...], BeforeValidator(_listed)]] = {}
    mask_threshold: PositiveInt | None = None
    mask_suffix: str | None = None
    ignore: _MaskValue | tuple[_MaskValue, ...] | None = None
    class_field: str | None = None
    layer: str | None = None
    regions: Annotated[tuple[str, ...], BeforeValidator(_listed)] | None = None
    outside: Literal["ignore", "background"] | None = None
    window: Annotated[int, Field(ge=32, le=8192)] | None = None
    skip_unusable: bool = False
    value_range: tuple[float, float] | None = None
    bands: tuple[PositiveInt, ...] | None = None
    pixel_size: Annotated[float, BeforeValidator(parse_pixel_size)] | None = None
    modality: Modality | None = None
    plane: Plane | None = None
    context: Context | None = None
    group_pattern: str | None = None
    drop_leaks: bool = False
    where: dict[str, Annotated[tuple[str, ...], BeforeValidator(_listed)]] = {}
    limit: PositiveInt | None = None
    crop: PositiveInt | None = None
    appearance: Appearance | None = None

    @property
    def ignored(self) -> tuple[int | str, ...]:
        return () if self.ignore is None else tuple(_listed(self.ignore))

    @field_validator("columns")
    @classmethod
    def _known_roles(cls, columns: dict[str, str]) -> dict[str, str]:
        for role in columns:
            if column_key(role) not in ROLES:
                raise unknown("column role", role, ROLES)
        return {column_key(role): name for role, name in columns.items()}

    @field_validator("task")
    @classmethod
    def _known_task(cls, task: str | None) -> str | None:
        if task is not None and task not in TASKS:
            raise unknown("task", task, TASKS)
        return task

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: tuple[str, ...] | None, info: ValidationInfo) -> tuple[str, ...] | None:
        task = info.data.get("task")
        least = 1 if task and TASKS[task].target not in ("label", "mask") else 2
        if classes is not None and len(set(classes)) < max(least, len(classes)):
            raise ValueError("Expected different class names: two or more, or one with a `task` such as instances.")
        return classes

    @field_validator("value_range")
    @classmethod
    def _rising(cls, value_range: tuple[float, float] | None) -> tuple[float, float] | None:
        if value_range and not value_range[0] < value_range[1]:
            raise ValueError(f"Expected [black, white] with black below white. Received: {list(value_range)}.")
        return value_range

    @field_validator("group_pattern")
    @classmethod
    def _regular(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"Expected a regular expression. Received: {pattern!r}: {error}.") from error
        return pattern
