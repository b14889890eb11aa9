"""How one job turns files and arrays into pixels."""

import os
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_condnets import zoo
from keras_condnets.data.pixels import ValueRange
from keras_condnets.errors import InputError
from keras_condnets.zoo.cards import RECIPE


@dataclass(frozen=True)
class Reading:
    """How files and arrays become pixels. See `predict` for the fields."""

    channels: int
    pixel_size: float | None = None
    bands: Sequence[int] | None = None
    value_range: ValueRange | None = None
    trained_range: ValueRange | None = None
    """The `value_range` that the model was trained with, which holds unless the user gives one."""

    def range_for(self, eight_bit: bool) -> ValueRange | None:
        """Black and white for an image. `eight_bit` says that its values are on the scale of 0..255 already."""
        if self.value_range or not self.trained_range:
            return self.value_range
        if eight_bit and self.trained_range[1] > 255:
            raise InputError(
                f"Its values fit in 8 bits, and the model was trained with white at {self.trained_range[1]:g}. "
                "Say what black and white are here, as in --value-range 0,255."
            )
        return self.trained_range


def recipe_data(model: object) -> dict[str, Any]:
    """The `[data]` table of the recipe behind a zoo name or run folder. Other models have none."""
    if not isinstance(model, str | os.PathLike) or not (path := zoo.locate(model) / RECIPE).is_file():
        return {}
    try:
        return dict(tomllib.loads(path.read_text(encoding="utf-8")).get("data", {}))
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}") from error
