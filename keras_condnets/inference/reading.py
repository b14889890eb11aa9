"""How one job turns files and arrays into pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

from keras_condnets.data.images.intensity import ValueRange
from keras_condnets.errors import InputError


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
