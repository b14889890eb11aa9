"""What the three ways to compute neighbour products have in common."""

from collections.abc import Callable
from typing import TypeAlias

from keras_condnets.types import Tensor

Pullback: TypeAlias = Callable[[Tensor], Tensor]
"""From the gradient at a function's output to the gradient at its input."""

Products: TypeAlias = tuple[Tensor, Pullback]
"""`y(x, v) = <u(x), u(x + v)>`, and its pullback `d(x) = sum over v of (g(x, v) + g(x + v, -v)) * u(x + v)`."""
