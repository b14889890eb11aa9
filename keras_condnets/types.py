"""The type aliases that every folder uses."""

import os
from typing import Any, TypeAlias

from numpy.typing import NDArray

Tensor: TypeAlias = Any
"""A tensor of the active backend, or a symbolic Keras one. Images and feature maps are channels-last."""

Shape: TypeAlias = tuple[int | None, ...]


Array: TypeAlias = NDArray[Any]
Size: TypeAlias = tuple[int, int]
"""Height and width."""
PathLike: TypeAlias = str | os.PathLike[str]
