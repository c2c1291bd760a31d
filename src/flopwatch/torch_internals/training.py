"""What the training monitor needs: a tap on module calls, and a mode that starts or stops in the middle of a step."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule, eval_frame

TAP = "_compiled_call_impl"
"""A module that holds a function under this name calls it in place of its hooks and its forward.

Unlike a hook, it is outside compiled code, is neither copied nor pickled, and leaves the Transformer fast path on.
"""
UNTAPPED = "_call_impl"

mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
is_any_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled


def children_of(module: nn.Module) -> Any:
    """A live mapping of name to submodule."""
    return module._modules


def is_compiled(module: nn.Module) -> bool:
    """Another monitor's tap is no plain function."""
    return isinstance(module, OptimizedModule) or inspect.isfunction(vars(module).get(TAP))


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside torch.compile and the data-parallel wrappers."""
    if isinstance(module, OptimizedModule):
        return unwrapped(module._orig_mod)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return module


def gradient_carrier(tensor: torch.Tensor) -> torch.Tensor | None:
    """Where a hook sees this result's gradient. Writing to a view in place drops the view's own hooks."""
    base = tensor._base
    if base is not None and base.grad_fn is not None:
        return base
    return None if tensor.grad_fn is None else tensor


@contextmanager
def out_of_turn(context: AbstractContextManager[Any]) -> Iterator[None]:
    """For a context that sets the compiler's stance, and need not nest with the user's `set_stance` blocks."""
    before = ours = now = eval_frame._stance
    try:
        with context:
            ours = now = eval_frame._stance
            try:
                yield
            finally:
                now = eval_frame._stance
    finally:
        if now is not ours and eval_frame._stance is not ours:
            vars(ours).update(vars(before))  # A block that is still open will put this one back.
            eval_frame._stance = now
