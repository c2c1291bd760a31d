"""The shapes of the tensors that a module is given and returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from flopwatch.capture.describe import spec_of
from flopwatch.report.call import Shape
from flopwatch.report.records import Shapes
from flopwatch.torch_internals.dispatch import without_modes

_DEEPEST = 5
_MOST_ITEMS = 256
"""Of one container. Each module's call pays for this search, and an argument may be a vocabulary."""
_HOLD_NO_TENSOR = frozenset({type(None), bool, int, float, str})


def shapes_in(values: Iterable[Any], depth: int = _DEEPEST) -> Shapes:
    """In their order, through tuples, lists, dictionaries and dataclasses. A cache object is not looked into."""
    found: list[Shape] = []
    for value in values:
        kind = type(value)
        if kind is Tensor and not value.is_nested:
            found.append(value.shape)
        elif kind in _HOLD_NO_TENSOR:
            continue
        elif isinstance(value, Tensor):
            found += _shape_of(value)
        elif depth:
            found += shapes_in(islice(_parts_of(value), _MOST_ITEMS), depth - 1)
    return tuple(found)


def plain(shapes: Shapes) -> Shapes:
    """As tuples of integers, in place of `torch.Size`."""
    return tuple([tuple(map(int, shape)) for shape in shapes])


def _shape_of(tensor: Tensor) -> list[Shape]:
    """A nested tensor has the shape that padding would give it. Nothing where a shape cannot be read."""
    with suppress(RuntimeError), without_modes():
        return [] if is_lazy(tensor) else [spec_of(tensor).shape if tensor.is_nested else tensor.shape]
    return []


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return dict.values(value)
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    held = getattr(value, "__dict__", {}).get("data") if isinstance(value, Mapping) else None  # As in a UserDict.
    return held.values() if isinstance(held, dict) else ()
