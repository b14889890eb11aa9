"""The type aliases that every folder uses."""

import os
from typing import Any

from numpy.typing import NDArray

type Tensor = Any
"""A tensor of the active backend, or a symbolic Keras one. Images and feature maps are channels-last."""

type Shape = tuple[int | None, ...]


type Array = NDArray[Any]
type Size = tuple[int, int]
"""Height and width."""
type PathLike = str | os.PathLike[str]
