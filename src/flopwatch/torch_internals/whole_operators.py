"""Operators as a model calls them: `linear` and `batch_norm`, before autograd takes them apart."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from flopwatch.torch_internals.dispatch import Operator

_SCALAR = torch.empty((), device="meta")


def without_autograd() -> AbstractContextManager[Any]:
    """Composite operators reach a mode whole. Unlike inference mode, it leaves no special tensors in caches."""
    return torch._C._AutoDispatchBelowAutograd()  # type: ignore[no-any-return,attr-defined]


def named_arguments(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """In schema order, with defaults filled in. A number that stands for a tensor becomes one, as in a trace."""
    if operator.is_higher_order:
        return {str(position): value for position, value in enumerate(args)}
    named = {}
    for position, argument in enumerate(operator.function._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
        if isinstance(value, int | float) and str(argument.type) == "Tensor":
            value = _SCALAR
        named[argument.name] = value
    return named
