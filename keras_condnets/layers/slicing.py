"""How a model's training volumes were cut into images, which it carries so that all volumes are cut alike."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, TypeAdapter, ValidationError

from keras_condnets.errors import InputError


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Plane = Annotated[Literal["axial", "coronal", "sagittal"], BeforeValidator(_lower)]
Modality = Annotated[Literal["ct", "mri"], BeforeValidator(_lower)]
Context = Annotated[int, Field(ge=0, le=7)]


@dataclass(frozen=True)
class Slicing:
    """`data.images.volume.Slices` applies it.

    Attributes:
        plane: Of the slices. By default the one in which each volume was acquired.
        modality: CT keeps its absolute scale, and MRI is scaled by volume. By default each volume's values tell.
        window: The Hounsfield units that stand for black and white. By default the whole scale.
        context: How many slices on each side come with a slice, as further channels.
        step: The distance between those, in metres. By default each volume's own.
    """

    plane: Plane | None = None
    modality: Modality | None = None
    window: tuple[FiniteFloat, FiniteFloat] | None = None
    context: Context = 0
    step: Annotated[FiniteFloat, Field(gt=0)] | None = None


_ADAPTER = TypeAdapter(Slicing | None)


def as_slicing(value: Any) -> Slicing | None:
    """A checked `Slicing`, from one or from a dict of its fields."""
    try:
        return _ADAPTER.validate_python(vars(value) if isinstance(value, Slicing) else value)
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0] if first["loc"] else "slicing"
        raise InputError(f"`{name}`: {first['msg']}. Received: {first['input']!r:.100}") from None
