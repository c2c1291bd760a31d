"""A module's own parts, read directly: the public iterators cost more than a small model's forward pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from flopwatch.report import paths

_EXPORT_GUARDS = "_guards_fn"
BOOKKEEPING = frozenset(vars(nn.Module()))
"""The attributes that every module has."""
_MANAGED = frozenset({"_local_tensor", "_is_flat_param", "_fsdp_flattened", "ds_id"})
_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def walk(root: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """As `named_modules`, but a wrapper (compiled, checkpointed, data-parallel) shares its content's path."""
    found = []
    seen = set()
    pending = [(prefix, root)]
    while pending:
        path, module = entry = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        found.append(entry)
        if children := module._modules:
            content = "module" if isinstance(module, _DATA_PARALLEL) else None
            pending += [
                (path if name in paths.WRAPPED or name == content else paths.join(path, name), child)
                for name, child in reversed(list(children.items()))
                if child is not None and name != _EXPORT_GUARDS
            ]
    return found


def own_parameters(module: nn.Module) -> Any:
    """A live mapping of name to parameter or None."""
    return module._parameters


def own_buffers(module: nn.Module) -> Any:
    return module._buffers


def registries(module: nn.Module) -> tuple[Any, ...]:
    """The dictionaries in which a forward pass may register something."""
    return module._parameters, module._buffers, module._modules, module._forward_hooks, module._forward_pre_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    shared = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
    )


def script_owner(method: Any) -> nn.Module | None:
    """The module of a TorchScript method, such as `scripted.forward`."""
    return torch.jit._recursive.wrap_cpp_module(method.owner) if isinstance(method, torch.ScriptMethod) else None


def is_managed(parameter: torch.Tensor) -> bool:
    """Sharding wrappers swap such a parameter and its data in and out, and keep their own record of which is in."""
    return hasattr(type(parameter), "_local_tensor") or not _MANAGED.isdisjoint(vars(parameter))


def packed_objects(module: nn.Module) -> Iterator[Any]:
    """The opaque objects in which a quantized module keeps its weights."""
    if isinstance(module, torch.jit.ScriptModule):
        values = [
            module._c.getattr(name) for name in ("_packed_params", "_packed_weight", "param") if module._c.hasattr(name)
        ]
    else:
        values = list(vars(module).values())
    return (value for value in values if type(value) is torch.ScriptObject)
