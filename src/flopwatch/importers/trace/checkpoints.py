"""Tells which of a backward node's events rerun a checkpointed forward, and at which operator that run stopped.

A non-reentrant checkpoint reruns its forward inside the first node that needs a saved tensor. It stops, by an
exception, as soon as the last such tensor is saved. Arguments are saved inside an operator's event but before its work.
"""

from __future__ import annotations

from collections.abc import Sequence

from flopwatch.importers.trace.composites import MAY_SAVE_RESULT, SAVE_ARGUMENTS
from flopwatch.importers.trace.timeline import BACKWARD_NODE, NONE, Event

_SAVE_ARGUMENTS = {f"aten::{name}" for name in SAVE_ARGUMENTS.split()}
_MAY_SAVE_RESULT = {f"aten::{name}" for name in MAY_SAVE_RESULT.split()}
_SAVING = "aten::detach"  # A rerun does this to each tensor that it saves, if that needs a gradient.
_COPY = "aten::clone"


def recomputed_children(event: Event) -> int:
    """How many of a backward node's first children rerun a checkpointed forward.

    Those run with autograd on, so they have sequence numbers, and the event's own operators after them have none.
    Under `create_graph` all have one, and a node may have no operators. Then the rerun ends with its last saving.
    """
    children, end = event.children, 0
    for index, child in enumerate(children):
        if (child.sequence != NONE or not child.label.op) and _has_number(child):  # The first test spares a call.
            end = index + 1
    if not end:
        return 0
    # An autograd.Function has a number even where autograd is off.
    if any(child.label.op for child in children[end:]) and any(map(_has_numbered_operator, children[:end])):
        return end
    while end and not _saves(children[end - 1]):
        end -= 1
    return end


def stopped_operator(event: Event, has_kernels: bool) -> Event | None:
    """The operator inside a backward node at which a non-reentrant checkpoint stopped, if it never ran.

    On a CPU, many pointwise operators show nothing of their work. The last one is taken to have stopped, as by default.
    """
    end = recomputed_children(event)
    # A graph that is differentiated inside the node was run to its end.
    if not end or any(_is_node(child) for child in event.children[end:]):
        return None
    while end > 1 and event.children[end - 1].label.op == _COPY:  # A GPU's random state is put back.
        end -= 1
    last = _last_operator(event.children[:end])
    if last is None or last.all_kernels():
        return None
    op = last.label.op
    # With its result, an operator would have saved two tensors.
    if op not in _SAVE_ARGUMENTS and not (op in _MAY_SAVE_RESULT and (has_kernels or len(last.children) < 2)):
        return None
    # An in-place operator saves a copy of what it is about to overwrite.
    before_work = (_SAVING, _COPY) if op.endswith("_") else (_SAVING,)
    return last if all(child.label.op in before_work for child in last.children) else None


def _last_operator(events: Sequence[Event]) -> Event | None:
    """The last that autograd saw, inside any modules, composite operators and autocast."""
    last = None
    while inner := next(filter(_has_number, reversed(events)), None):
        if last is not None and last.label.op.endswith("_") and inner.label.op == _COPY:
            break
        last, events = inner, inner.children
    return last


def _is_node(event: Event) -> bool:
    return event.label.name.startswith(BACKWARD_NODE)


def _has_number(event: Event) -> bool:
    """A module has none of its own, but the operators inside it do."""
    if _is_node(event):
        return False
    return event.sequence != NONE or (not event.label.op and any(map(_has_number, event.children)))


def _has_numbered_operator(event: Event) -> bool:
    if event.label.op:
        return event.sequence != NONE
    return not _is_node(event) and any(map(_has_numbered_operator, event.children))


def _saves(event: Event) -> bool:
    """Whether it, or something inside it, saves a tensor as a rerun does: with autograd off for that moment."""
    return _has_number(event) and any(
        (event.sequence != NONE and child.label.op == _SAVING and child.sequence == NONE) or _saves(child)
        for child in event.children
    )
