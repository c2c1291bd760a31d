"""Tells which of a backward node's events rerun a checkpointed forward."""

from __future__ import annotations

from flopwatch.importers.trace.timeline import BACKWARD_NODE, NONE, Event


def recomputed_children(event: Event) -> int:
    """How many of a backward node's first children rerun a checkpointed forward.

    Those run with autograd on, so they have sequence numbers, and the event's own operators after them have none.
    Under `create_graph` all have one.
    """
    numbered = [
        index
        for index, child in enumerate(event.children)
        if child.sequence != NONE and not child.label.name.startswith(BACKWARD_NODE)
    ]
    if not numbered or not any(child.label.op for child in event.children[numbered[-1] + 1 :]):
        return 0
    return numbered[-1] + 1


def stopped_operator(event: Event, has_kernels: bool) -> Event | None:
    """The operator inside a backward node at which a non-reentrant checkpoint stopped, if it never ran."""
    return None
