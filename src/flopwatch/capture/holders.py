"""Finds tensors inside plain objects, such as the key-value cache that a decode step is given."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

_DEPTH = 6


def may_hold_tensors(value: Any) -> bool:
    """Loggers, queues and torch's distributed state are not a model's to restore."""
    home = str(type(value).__module__)
    is_foreign = home.partition(".")[0] in sys.stdlib_module_names or home.startswith(("torch.", "flopwatch."))
    is_plain = not is_foreign or home in ("types", "argparse", "collections", "__main__")
    return is_plain and not isinstance(value, type | ModuleType) and type(getattr(value, "__dict__", None)) is dict


def held_tensors(value: Any, depth: int = _DEPTH, is_inside: bool = False) -> Iterator[tuple[Any, Any]]:
    """Each as its container, and the tensor's key in it. Tensors outside any object are left out."""
    if not depth or isinstance(value, torch.Tensor | nn.Module):
        return
    if not isinstance(value, dict | list | tuple):
        if may_hold_tensors(value):
            yield from held_tensors(vars(value), depth, True)
        return
    for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
        if not isinstance(item, torch.Tensor):
            yield from held_tensors(item, depth - 1, is_inside)
        elif is_inside:
            yield value, key
