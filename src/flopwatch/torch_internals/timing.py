"""What timing needs to see: the start of a backward pass, compiled code as it is entered, a running torch.profiler."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from flopwatch.torch_internals.autograd import Node

BACKWARD_ENTRY: tuple[Any, str] = (torch.autograd, "_engine_run_backward")
"""The function that `backward` and `grad` both end in. Its first argument is the roots."""


def nodes_behind(roots: Iterable[Any]) -> set[Node]:
    """The autograd graph behind some tensors or gradient edges."""
    starts = (root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots)
    pending = [node for node in starts if node is not None]
    nodes = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                pending.append(node)
    return nodes


def is_torch_profiler_running() -> bool:
    return bool(torch._C._autograd._profiler_enabled())
