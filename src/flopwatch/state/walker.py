"""The walker: finds what an object holds. It stops at what it has seen, not at a depth.

`leaves_of`, `tensors_of` and `map_tensors` look through data, such as a batch or a model's output. A `Walker` goes on
into modules, tensors, functions and classes, to find all that a step could change.
"""

from __future__ import annotations

import copy
import dataclasses
import dis
import functools
import inspect
import io
import sys
import threading
import traceback
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from enum import Enum
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch
from torch import nn

from flopwatch.state.holders import CONTAINERS, Contents, Variables, contents_of, values_of
from flopwatch.state.own_state import LRU_CACHE, has_own_state, is_unreadable
from flopwatch.torch_internals.autograd import frames_by_thread
from flopwatch.torch_internals.modules import script_attributes
from flopwatch.torch_internals.sharding import is_managed

MAX_ITEMS = 10_000
"""A longer container of other things than modules or weights is data. It is saved, and its items are not searched."""

_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_MANY_NUMBERS = 64
# Of the standard library and of torch, only these hold a model's state. The rest are loggers, queues, process groups.
_OPEN_MODULES = (
    *("types.", "argparse.", "collections.", "functools.", "weakref.", "torch.utils.weak."),
    *("torch.nn.", "torch.optim.", "torch.distributions.", "torch.ao.", "torch.distributed.optim."),
)
_OPEN_CLASSES = (nn.Module, torch.Tensor, torch.optim.Optimizer, torch.amp.GradScaler, threading.local, *CONTAINERS)
_WORKERS = ("threading.", "multiprocessing.", "concurrent.", "asyncio.", "socket.", "subprocess.")
_LINKS: dict[type, Callable[[Any], Iterable[Any]]] = {
    tuple: tuple.__iter__,
    frozenset: frozenset.__iter__,
    MappingProxyType: lambda proxy: proxy.values(),
    MethodType: lambda method: (method.__self__, method.__func__),
    BuiltinMethodType: lambda method: (method.__self__,),
    functools.partial: lambda partial: (partial.func, partial.args, partial.keywords),
    staticmethod: lambda method: (method.__func__,),
    classmethod: lambda method: (method.__func__,),
    property: lambda attribute: (attribute.fget, attribute.fset),
    weakref.ref: lambda reference: (weakref.ref.__call__(reference),),
}
"""What objects of these types refer to, and cannot be made to let go of."""


def leaves_of(value: Any, in_objects: bool = True) -> Iterator[Any]:
    """What containers and dataclasses hold, in order, and other plain objects too. A long list of numbers is a leaf."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        parts = None if type(item) in _ATOMS or isinstance(item, torch.Tensor) else _data_in(item, in_objects)
        if parts is None:
            yield item
        elif id(item) not in seen:
            seen[id(item)] = item
            pending += reversed([part for _, part in parts])


def tensors_of(value: Any, in_objects: bool = False) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value, in_objects) if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any, _around: tuple[int, ...] = ()) -> Any:
    """`value` with the tensors in its containers changed. A container is copied only if something in it changes."""
    if isinstance(value, torch.Tensor):
        return change(value)
    items = list(() if id(value) in _around else _data_in(value, in_objects=False) or ())
    inside = (*_around, id(value))
    changed = {key: new for key, item in items if (new := map_tensors(change, item, inside)) is not item}
    if not changed:
        return value
    if isinstance(value, tuple | list):
        return rebuilt(value, [changed.get(key, item) for key, item in items])
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return {**value, **changed}
    duplicate = copy.copy(value)
    for key, new in changed.items():
        if isinstance(duplicate, MutableMapping | deque):
            duplicate[key] = new
        else:
            object.__setattr__(duplicate, key, new)
    return duplicate


def rebuilt(like: Any, items: list[Any]) -> Any:
    """A tuple or a list of the same class."""
    return like._make(items) if hasattr(like, "_fields") else type(like)(items)


def _data_in(value: Any, in_objects: bool) -> Iterable[tuple[Any, Any]] | None:
    """Each part with its key. None for a leaf."""
    if isinstance(value, tuple | list | deque):
        return None if len(value) > _MANY_NUMBERS and isinstance(value[0], int | float | str) else enumerate(value)
    if isinstance(value, Mapping):
        try:
            return list(value.items())
        except NotImplementedError:  # As the pools of an HTTP session, which the hub's client keeps in a cache.
            return None
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if not in_objects or issubclass(kind, nn.Module | type) or not _is_open(kind):
        return None
    in_slots: Any = contents_of(Variables.in_slots(value, _slots_of(kind)))
    return [*(_attributes_of(value) or {}).items(), *in_slots.items()] or None  # An array is a leaf.


@dataclasses.dataclass
class Found:
    """What one walk found that no earlier one of the same walker had."""

    holders: list[tuple[Any, Contents]] = dataclasses.field(default_factory=list)
    empty: list[Any] = dataclasses.field(default_factory=list)
    """Holders too, but a module has a dozen of them."""
    objects: list[tuple[Any, type, dict[str, Any]]] = dataclasses.field(default_factory=list)
    """Each with its class and its `__dict__`, which can be exchanged as well."""
    globals: list[Variables] = dataclasses.field(default_factory=list)
    """The holders of globals and of class attributes."""
    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)
    modules: list[nn.Module] = dataclasses.field(default_factory=list)
    with_own_state: list[Any] = dataclasses.field(default_factory=list)
    """Random generators, arrays and `lru_cache`s, whose state lies in no holder."""
    closed: list[Any] = dataclasses.field(default_factory=list)
    """Iterators, and objects that work with a thread or a connection. Turning back a part of them would break them."""
    unsearched: list[Any] = dataclasses.field(default_factory=list)


class Walker:
    """Globals, class attributes and data sets are followed in the user's code, not in installed libraries."""

    def __init__(self, before_module: Callable[[nn.Module], None] | None = None) -> None:
        self.seen: dict[int, Any] = {}
        """By `id`. It keeps them alive, so ids stay unique."""
        self._before_module = before_module
        self._readers: dict[type, Callable[[Walker, Any], None]] = {}
        self._entry_points: list[dict[str, Any]] = []

    def walk(self, *roots: Any) -> Found:
        """A function among the roots counts as the user's code, wherever it is installed."""
        functions = (inspect.unwrap(root) for root in roots if type(root) is FunctionType)
        self._entry_points += [getattr(each, "__globals__", {}) for each in functions if not _is_core(each.__module__)]
        self._found = found = Found()
        self._pending = pending = list(roots)
        seen, readers = self.seen, self._readers
        for value in pending:  # It grows meanwhile.
            if id(value) not in seen:
                seen[id(value)] = value
                kind = type(value)
                if kind not in readers:
                    readers[kind] = self._reader_for(kind)
                readers[kind](self, value)
        return found

    def _reader_for(self, kind: type) -> Callable[[Walker, Any], None]:
        """By class, never by `isinstance`, which would wake a lazy proxy."""
        if kind in _PLAIN_CONTAINERS or kind is CellType:
            return Walker._hold
        if kind is FunctionType:
            return Walker._read_function
        if issubclass(kind, type):
            return Walker._read_class
        if kind in weakref.ProxyTypes:
            return Walker._read_proxy
        if kind is LRU_CACHE or has_own_state(kind):
            return Walker._read_own_state
        links = next((links for base, links in _LINKS.items() if issubclass(kind, base)), None)
        if is_unreadable(kind) and not _is_users(kind.__module__):
            return lambda walker, value: walker._found.closed.append(value)
        if not _is_open(kind):
            return lambda walker, value: walker._pending.extend(links(value) if links else ())
        self._pending.append(kind)
        if issubclass(kind, torch.jit.ScriptModule):
            return Walker._read_script
        is_tensor, is_module = issubclass(kind, torch.Tensor), issubclass(kind, nn.Module)
        is_container, slots = issubclass(kind, CONTAINERS), _slots_of(kind)
        may_be_closed = not issubclass(kind, _OPEN_CLASSES)

        def read(walker: Walker, value: Any) -> None:
            found, attributes = walker._found, value.__dict__ if is_tensor or is_module else _attributes_of(value)
            if is_tensor:
                found.tensors.append(value)
                if attributes and is_managed(value):
                    return
            elif is_module:
                found.modules.append(value)
                if walker._before_module is not None:
                    walker._before_module(value)
            elif may_be_closed and attributes and _works_with_outside(kind, attributes):
                found.closed.append(value)
                return
            if is_container:
                walker._hold(value)
            if links:
                walker._pending += links(value)
            if slots:
                walker._hold(Variables.in_slots(value, slots))
            if attributes is not None:
                found.objects.append((value, kind, attributes))
                if not attributes:
                    found.empty.append(attributes)
                elif id(attributes) not in walker.seen:
                    walker.seen[id(attributes)] = attributes
                    walker._hold(attributes, has_names=True)

        return read

    def _hold(self, holder: Any, has_names: bool = False) -> None:
        contents = holder.copy() if type(holder) is dict else contents_of(holder)
        found, pending = self._found, self._pending
        found.holders.append((holder, contents))
        items: Any = contents
        if type(contents) is dict:
            items = contents.values() if has_names or type(holder) is Variables else (*contents, *contents.values())
        if len(contents) > _MANY_NUMBERS:
            kinds = set(map(type, items)) - _ATOMS
            if not kinds or (
                len(contents) > MAX_ITEMS and not any(issubclass(kind, nn.Module | nn.Parameter) for kind in kinds)
            ):
                found.unsearched += [holder] if kinds - {torch.Tensor} else []
                return
        empty = found.empty
        for item in items:
            kind = type(item)
            if kind in _PLAIN_CONTAINERS:
                (pending if item else empty).append(item)
            elif kind not in _ATOMS:
                pending.append(item)

    def _hold_globals(self, variables: Variables) -> None:
        self._found.globals.append(variables)
        self._hold(variables)

    def _read_function(self, function: FunctionType) -> None:
        namespace = function.__globals__
        home = str(namespace.get("__name__"))
        if home.startswith("flopwatch."):
            return
        self._pending += (*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__)
        if _is_users(home) or any(namespace is entry for entry in self._entry_points):
            variables, attributes = _names_in(function.__code__)
            self._hold_globals(Variables.among(namespace, variables))
            self._pending.append(vars(function))
            for module in map(namespace.get, variables):  # As in `settings.step += 1`.
                if type(module) is ModuleType and _is_users(module.__name__):
                    self._hold_globals(Variables.among(vars(module), attributes & vars(module).keys()))

    def _read_class(self, kind: type) -> None:
        self._pending += kind.__bases__
        if not _is_users(kind.__module__) or not _is_open(kind):
            own = (item.__func__ if type(item) in (staticmethod, classmethod) else item for item in vars(kind).values())
            self._pending += [item for item in own if type(item) is LRU_CACHE]
        elif issubclass(kind, torch.autograd.Function):  # Its `forward` may be patched just now.
            self._pending += vars(kind).values()
        else:
            self._hold_globals(Variables.of_class(kind))

    def _read_own_state(self, value: Any) -> None:
        self._found.with_own_state.append(value)
        if type(value) is LRU_CACHE:
            self._pending.append(value.__wrapped__)

    def _read_proxy(self, proxy: Any) -> None:
        with suppress(ReferenceError):
            self._pending.append(getattr(proxy.__dir__, "__self__", None))

    def _read_script(self, module: torch.jit.ScriptModule) -> None:
        self._found.modules.append(module)
        self._pending += module.children()
        owner, names = script_attributes(module)
        self._hold(Variables(module, names.__iter__, owner.getattr, owner.setattr, lambda name: None))


def holders_within(holders: list[Any]) -> set[int]:
    """The ids of these holders, and of the containers in them or in their plain objects, such as registries."""
    pending = list(holders)
    ids = set()
    for holder in pending:
        if id(holder) not in ids:
            ids.add(id(holder))
            contents = contents_of(holder)
            for item in values_of(contents) if len(contents) <= MAX_ITEMS else ():
                is_plain = type(item) not in _ATOMS and not issubclass(type(item), (type, *_OPEN_CLASSES))
                inner = (_attributes_of(item) or {}).values() if is_plain and _is_open(type(item)) else (item,)
                pending += [each for each in inner if issubclass(type(each), CONTAINERS)]
    return ids


def _attributes_of(value: Any) -> dict[str, Any] | None:
    if any(isinstance(vars(base).get("__dict__"), property) for base in type(value).__mro__):  # It is made on demand.
        return None
    get = getattr if issubclass(type(value), threading.local) else object.__getattribute__
    try:
        attributes = get(value, "__dict__")
    except Exception:
        return None
    return attributes if issubclass(type(attributes), dict) else None


def _slots_of(kind: type) -> list[Any]:
    with_slots = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [item for own in with_slots for item in own.values() if type(item) is MemberDescriptorType]


def _is_open(kind: type) -> bool:
    """Whether the attributes of its instances may be a model's state."""
    if issubclass(kind, _OPEN_CLASSES):
        return True
    if issubclass(kind, Enum | ModuleType | threading.Thread):
        return False
    if issubclass(kind, torch.utils.data.Dataset):
        return _is_users(kind.__module__)
    return f"{kind.__module__}.".startswith(_OPEN_MODULES) or not _is_core(kind.__module__)


def _is_core(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package in ("torch", "flopwatch") or (package in sys.stdlib_module_names and not _is_own_file(str(module)))


def _is_own_file(module: str) -> bool:
    """A user's `code.py` or `profile.py` hides the standard library's."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (isinstance(file, str) and not file.startswith((sys.base_prefix, sys.prefix)))


def _is_users(module: object) -> bool:
    file = getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__")
    return not _is_core(module) and "-packages" not in str(file)


def used_by_other_threads(but: int | None = None) -> list[Any]:
    """The values that the user's code on other threads has in its variables, or refers to as globals."""
    tops = [frame for thread, frame in frames_by_thread().items() if thread not in (threading.get_ident(), but)]
    frames = [frame for top in tops for frame, _ in traceback.walk_stack(top)]
    return [
        value
        for frame in frames
        if _is_users(frame.f_globals.get("__name__"))
        for value in (*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names))
    ]


def _works_with_outside(kind: type, attributes: dict[str, Any]) -> bool:
    """A library's object that has a lock or a file is a logger or a client. The user's may be a cache."""
    kinds = set(map(type, attributes.values())) - _ATOMS - _PLAIN_CONTAINERS
    if any(issubclass(each, threading.Thread) for each in kinds):
        return True
    shares = (
        f"{each.__module__}.".startswith((*_WORKERS, "_thread.")) or issubclass(each, io.IOBase) for each in kinds
    )
    return any(shares) and not _is_users(kind.__module__)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code uses, and all its names."""
    variables = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return (
        frozenset(variables.union(*(names for names, _ in inner))),
        frozenset(code.co_names).union(*(names for _, names in inner)),
    )


def mentions(function: Any, name: str) -> bool:
    """Whether a function's own code has this name in it, as a variable or an attribute."""
    return type(function) is FunctionType and name in _names_in(function.__code__)[1]
