"""Tells a position whom DDP and FSDP work for. They work in hooks on whichever autograd node is at hand."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from flopwatch.capture.events import Event, Proceed
from flopwatch.capture.position import Position
from flopwatch.torch_internals import gradient_sync
from flopwatch.torch_internals.autograd import is_accumulator, nodes_behind
from flopwatch.torch_internals.sharding import is_managed

UNIT_WORK = tuple(
    Event(
        *function,
        during="Any session in a process group",
        why="FSDP's collectives belong to the module whose weights they carry.",
        is_optional=True,
    )
    for function in gradient_sync.UNIT_FUNCTIONS
)


def run_for_unit(position: Position, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    """Runs one of the UNIT_WORK."""
    path = position.inventory.path_of.get(id(gradient_sync.module_of_unit(*args, **kwargs)))
    if path is None:
        return proceed(*args, **kwargs)
    with position.working_for(path):
        return proceed(*args, **kwargs)


def run_backward(position: Position, proceed: Proceed, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A bucket holds the gradients of many layers, so filling, reducing and emptying it is the root's work."""
    if not kwargs.get("accumulate_grad"):
        return proceed(roots, *args, **kwargs)
    with ExitStack() as undo:
        _follow_gradients(position, roots, undo)
        _follow_callbacks(position, roots, undo)
        return proceed(roots, *args, **kwargs)


def _follow_gradients(position: Position, roots: Any, undo: ExitStack) -> None:
    def hand_over_if_unused(leaf: Tensor, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is None:  # It may complete a bucket, and older releases then skip the leaf's hooks.
            position.hand_over(leaf)

    position.hand_over(None)
    undo.callback(position.hand_over, None)
    for node in filter(is_accumulator, nodes_behind(roots)):
        if isinstance(leaf := node.variable, nn.Parameter) and leaf.requires_grad and not is_managed(leaf):
            undo.enter_context(node.register_prehook(partial(hand_over_if_unused, leaf)))
            undo.enter_context(gradient_sync.after_accumulation(leaf, position.hand_over))


def _follow_callbacks(position: Position, roots: Any, undo: ExitStack) -> None:
    """DDP waits for its buckets after the last node. The first node queues a callback that runs ahead of that."""

    def start() -> None:
        undo.enter_context(position.working_for("", ends_backward=True))

    for root in roots:
        if (node := root.grad_fn if isinstance(root, Tensor) else root.node) is not None:
            undo.enter_context(node.register_prehook(lambda _: gradient_sync.at_end_of_backward(start)))
