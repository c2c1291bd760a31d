"""Where DDP and FSDP communicate: after a gradient is in place, at the end of backward, and in FSDP's own functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

_FSDP1 = "torch.distributed.fsdp._runtime_utils"
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
UNIT_FUNCTIONS = (
    *((_FSDP1, name) for name in ("_unshard", "_reduce_grad", "_reduce_grad_no_shard")),
    *((_FSDP2, f"FSDPParamGroup.{name}") for name in ("unshard", "wait_for_unshard", "post_backward")),
)
"""Each gathers the weights of one FSDP unit, or reduces its gradients."""


def module_of_unit(*args: Any, **kwargs: Any) -> nn.Module | None:
    """From the arguments of one of the UNIT_FUNCTIONS: FSDP1's handle, or FSDP2's group."""
    given = (*args, *kwargs.values())
    for each in given:
        if (module := getattr(each, "_fully_sharded_module", None)) is not None:
            return module  # type: ignore[no-any-return]
    modules = getattr(given[0], "modules", None)
    return modules[0] if isinstance(modules, list | tuple) else None


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """For a hook. Such callbacks run in the order in which they came, after the last node."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def after_accumulation(leaf: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """The hook runs after the leaf's own hooks, and before those on its node, as DDP's are."""
    had_table = leaf._post_accumulate_grad_hooks is not None
    try:
        with leaf.register_post_accumulate_grad_hook(hook):
            yield
    finally:
        if not (had_table or leaf._post_accumulate_grad_hooks):
            leaf._post_accumulate_grad_hooks = None  # type: ignore[assignment]
