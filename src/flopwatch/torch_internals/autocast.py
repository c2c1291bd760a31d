"""A place for kernels that run above autograd, as autocast's do, also on meta tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch._C import DispatchKey

# No released backend uses this key. Like its kin, it is switched off inside kernels and dispatch modes.
_KEY = DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_ONLY_KEY = torch._C.DispatchKeySet(_KEY)


@cache
def autocast_operators(backend: str) -> tuple[Any, ...]:
    """The overloads of aten for which "CPU" or "CUDA" has a kernel that casts."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{backend}")
    parts = (name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::"))
    return tuple(getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts)


@contextmanager
def above_autograd(kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Process-wide: each runs in the place of its overload, on threads that have called `use_kernels`."""
    with torch.library._scoped_library("_", "IMPL") as others, torch.library._scoped_library("aten", "IMPL") as aten:
        others.fallback(torch.library.fallthrough_kernel, _KEY.name)
        for overload, kernel in kernels.items():
            aten.impl(overload, kernel, _KEY.name)
        with _passed_by_higher_order_operators():
            yield


@contextmanager
def _passed_by_higher_order_operators() -> Iterator[None]:
    """They are dispatched in Python, and refuse a key that they do not know. Some are defined only on first use."""
    defaults = torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(_KEY)
    defaults.append(_KEY)
    try:
        yield
    finally:
        defaults.remove(_KEY)
        for operator in torch._ops._higher_order_ops.values():
            operator.non_fallthrough_keys = operator.non_fallthrough_keys.add(_KEY)


def use_kernels(are_used: bool) -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, are_used)
    torch._C._dispatch_tls_set_dispatch_key_excluded(_KEY, not are_used)


def without_kernels() -> Any:
    """A block in which calls pass them by."""
    return torch._C._ExcludeDispatchKeyGuard(_ONLY_KEY)
