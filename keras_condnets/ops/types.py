"""Names for the values that Keras leaves untyped."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
"""A tensor of the active backend, or a symbolic Keras one. Images and feature maps are channels-last."""

Shape: TypeAlias = tuple[int | None, ...]
