"""The shapes of the tensors that a module is given and returns.

This runs in every module call, on whatever the user passes. So it goes by types alone, and reads what is stored: a
property, a proxy or an `__iter__` of the user's could raise, or do work that would be counted.
"""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Iterable
from contextlib import suppress
from inspect import getattr_static
from itertools import islice
from types import MemberDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from flopwatch.capture.describe import spec_of
from flopwatch.report.call import Shape
from flopwatch.report.records import Shapes
from flopwatch.torch_internals.dispatch import without_modes
from flopwatch.torch_internals.tensors import as_plain_tensors

_DEEPEST = 5
_MOST_ITEMS = 256
"""Of one container. Each module's call pays for this search, and an argument may be a vocabulary."""
_MOST_CONTAINERS = 256
"""Of one search, as lists of lists multiply."""
_HOLD_NO_TENSOR = frozenset({type(None), bool, int, float, str})
_WHOLE_NUMBERS = frozenset({int})


def can_read_shapes() -> bool:
    """Under `torch.jit.trace`, sizes are tensors, and reading them is traced."""
    return not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def shapes_in(values: Iterable[Any]) -> Shapes:
    """In their order, through tuples, lists, dictionaries and dataclasses. A cache object is not looked into."""
    found: list[Shape] = []
    if can_read_shapes():
        _search(values, found, _DEEPEST, _MOST_CONTAINERS)
    return tuple(found)


def _search(values: Iterable[Any], found: list[Shape], depth: int, containers: int) -> int:
    """Returns how many more `containers` may be opened."""
    for value in values:
        kind = type(value)
        if type(kind) is type and kind in _HOLD_NO_TENSOR:  # A metaclass can make a class unhashable.
            continue
        if issubclass(kind, Tensor):
            shape = tuple(value.shape) if kind is Tensor and not value.is_nested else _shape_of(value)
            # To compare or convert a symbolic size would fix it, or raise.
            if shape is not None and _WHOLE_NUMBERS.issuperset(map(type, shape)):
                found.append(shape)
        elif depth and containers and (parts := _parts_of(value)):
            containers = _search(parts, found, depth - 1, containers - 1)
    return containers


def _shape_of(tensor: Tensor) -> Shape | None:
    """A nested tensor has the shape that padding would give it. None where a shape cannot be read."""
    if issubclass(type(tensor), UninitializedParameter | UninitializedBuffer):
        return None
    with suppress(Exception):  # A subclass may raise anything.
        with as_plain_tensors():
            if not tensor.is_nested:
                return tuple(Tensor.size(tensor))
        with without_modes():
            return spec_of(tensor).shape
    return None


def _parts_of(value: Any) -> list[Any]:
    kind = type(value)
    parts: Iterable[Any] = ()
    if issubclass(kind, tuple):
        parts = tuple.__iter__(value)
    elif issubclass(kind, list):
        parts = list.__iter__(value)
    elif issubclass(kind, dict):
        parts = dict.values(value)
    elif dataclasses.is_dataclass(kind):
        parts = (_stored(value, field.name) for field in dataclasses.fields(kind))
    elif UserDict in kind.__mro__ and type(held := _stored(value, "data")) is dict:
        parts = held.values()
    return list(islice(parts, _MOST_ITEMS))


def _stored(value: Any, name: str) -> Any:
    held = getattr_static(value, name, None)
    if type(held) is MemberDescriptorType:
        with suppress(AttributeError):  # An empty slot.
            return held.__get__(value)
    return held
