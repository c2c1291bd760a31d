"""What decides the cost of a model call, read cheaply as the call begins and with no look at any tensor's values."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from itertools import chain
from operator import itemgetter
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from flopwatch.capture.describe import spec_of
from flopwatch.capture.run_facts import tf32_uses
from flopwatch.torch_internals.modules import own_parameters, walk
from flopwatch.torch_internals.training import children_of

_DEPTH = 6
_MANY_ITEMS = 64
_OPAQUE = (nn.Module, type, FunctionType, ModuleType)
_training_flag = itemgetter("training")


class Modes(NamedTuple):
    """The state that a call runs in."""

    training: tuple[bool, ...]
    trainable: tuple[bool, ...]
    checkpointing: tuple[bool, ...]
    weights: tuple[torch.dtype, torch.device] | None
    grad: bool
    autocast: torch.dtype | None
    tf32: tuple[str, ...]


class Signature(NamedTuple):
    setting: Hashable
    """The module, its modes and the kinds of its arguments. Calls in one setting can be estimated from each other."""
    shapes: tuple[tuple[int, ...], ...]
    options: tuple[Hashable, ...]
    """Integers and strings, which may be a depth or a task as well as a step number or a file name."""


class Switches:
    """Reads the modes of a module and its descendants. It holds their dictionaries, and not the module itself."""

    def __init__(self, module: nn.Module) -> None:
        self._index(module)

    def read(self, module: nn.Module) -> tuple[object, Modes]:
        """Also a token that changes when a submodule is replaced, as by an adapter."""
        if self._list_children() != self._children:
            self._index(module)
        weights = self._list_weights()
        first = (weights[0].dtype, weights[0].device) if weights else None
        return self._structure, Modes(
            (*map(_training_flag, self._attributes), module.training),
            tuple([weight.requires_grad for weight in weights]),
            tuple([bool(attributes.get(name)) for attributes, name in self._checkpointing]),
            first,
            torch.is_grad_enabled(),
            autocast_dtype(first[1].type if first else "cpu"),
            tf32_uses(),
        )

    def put(self, modes: Modes) -> None:
        """Set the train or eval modes, and freeze the weights, as they were read."""
        for attributes, flag in zip(self._attributes, modes.training, strict=False):
            attributes["training"] = flag
        for weight, flag in zip(self._list_weights(), modes.trainable, strict=False):
            if weight.requires_grad != flag:
                weight.requires_grad_(flag)

    def _index(self, module: nn.Module) -> None:
        modules = [each for _, each in walk(module)]
        self._structure = object()
        self._attributes = [vars(each) for each in modules if "training" in vars(each)]
        self._parameters = [own for each in modules if len(own := own_parameters(each))]
        self._parents = [children for each in modules if isinstance(children := children_of(each), dict) and children]
        self._children = self._list_children()
        # The switches of Transformers, Diffusers and timm.
        self._checkpointing = [
            (attributes, name)
            for attributes in self._attributes
            for name, value in attributes.items()
            if "checkpointing" in name and type(value) is bool
        ]

    def _list_children(self) -> list[nn.Module]:
        return list(chain.from_iterable(map(dict.values, self._parents)))

    def _list_weights(self) -> list[torch.Tensor]:
        return [weight for own in self._parameters for weight in own.values() if weight is not None]


def autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def signature_of(state: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
    """Floats are left out: a temperature or a noise level changes no shape."""
    kinds: set[Hashable] = set()
    shapes: list[tuple[int, ...]] = []
    options: list[Hashable] = []
    for name, argument in chain(enumerate(args), sorted(kwargs.items())):
        for value in leaves_of(argument):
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
