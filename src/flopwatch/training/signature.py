"""What a model call's arguments tell of its cost, read with no look at any tensor's values."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from flopwatch.capture.recording.describe import spec_of

_DEPTH = 6
_MANY_ITEMS = 64
_OPAQUE = (nn.Module, type, FunctionType, ModuleType)


class Signature(NamedTuple):
    setting: Hashable
    """The module, its modes and the kinds of its arguments. Calls in one setting can be estimated from each other."""
    shapes: tuple[tuple[int, ...], ...]
    options: tuple[Hashable, ...]
    """Integers and strings, which may be a depth or a task as well as a step number or a file name."""


def signature_of(state: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
    """Floats are left out: a temperature or a noise level changes no shape."""
    kinds: set[Hashable] = set()
    shapes: list[tuple[int, ...]] = []
    options: list[Hashable] = []
    for name, argument in chain(enumerate(args), sorted(kwargs.items())):
        for value in (argument,) if type(argument) is torch.Tensor else leaves_of(argument):
            if isinstance(value, torch.Tensor):
                kinds.add((name, value.dtype, value.ndim, value.requires_grad))
                shapes += spec_of(value).pieces if value.is_nested else (value.shape,)
            elif value is None or isinstance(value, bool):
                kinds.add((name, value))
            elif isinstance(value, int | str):
                options.append((name, value))
    return Signature((state, frozenset(kinds)), tuple(shapes), tuple(options))


def leaves_of(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Also looks into plain objects, such as a batch of graphs or a cache. A long list of numbers gives its length."""
    if isinstance(value, torch.Tensor | int | float | str | None):
        yield value
    elif isinstance(value, list | tuple) and len(value) > _MANY_ITEMS and isinstance(value[0], int | float | str):
        yield len(value)
    elif depth and not isinstance(value, _OPAQUE):
        if not isinstance(value, list | tuple):
            value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
        for item in value:
            yield from leaves_of(item, depth - 1)
