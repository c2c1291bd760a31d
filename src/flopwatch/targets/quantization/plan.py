"""Which weights of a model are stored how."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from flopwatch.targets.quantization.bitsandbytes_layers import Bitsandbytes
from flopwatch.targets.quantization.weights import Packing


class Matrix(NamedTuple):
    """A linear layer's weight, or a stack of experts' weights."""

    path: str
    """Of its module."""
    name: str
    kind: Literal["body", "head", "experts"]
    weight: Tensor
    is_turned: bool
    """It has a row for each input."""


class Plan(NamedTuple):
    words: str
    format_of: Callable[[Matrix], Packing | Bitsandbytes | None]
    """None leaves a weight as it is. It raises UnfitError for one that the format should hold and cannot."""
    notes: tuple[str, ...] = ()


class UnfitError(Exception):
    """The message is the reason."""
