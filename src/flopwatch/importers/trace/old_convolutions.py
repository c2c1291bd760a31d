"""Prices convolutions in traces of releases before 2.1, which record no stride and no padding.

The size of the result stands in for them. Backward has it, as the gradient of the node with the same sequence number.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from flopwatch.importers.trace.arguments import call_of
from flopwatch.importers.trace.timeline import BACKWARD_NODE, NONE, Event, Label
from flopwatch.report.call import TensorSpec

_FORWARD = "aten::convolution"
_TRANSPOSED = 6
_KERNELS = ("aten::cudnn_convolution", "aten::miopen_convolution")
# The positions of the input and of the result's gradient. The weight comes third.
_BACKWARD = {f"{kernel}{kind}_backward": (0, 1) for kernel in _KERNELS for kind in ("", "_transpose")}
_BACKWARD["aten::convolution_backward"] = (1, 0)


def add_results(roots: Sequence[Event]) -> None:
    """Gives the convolutions whose backward is in the trace labels with whole calls."""
    arguments, completed = cache(_arguments), cache(_completed)
    forwards: dict[object, Event] = {}
    for event, node in _events(roots, None):
        op = event.label.op
        if op == _FORWARD and len(args := arguments(event.label)) > _TRANSPOSED and args[_TRANSPOSED] is None:
            forwards |= {each.sequence: event for each in (event, *event.descendants()) if each.sequence is not NONE}
        elif op in _BACKWARD and len(args := arguments(event.label)) > 2 and isinstance(weight := args[2], TensorSpec):
            x, gradient = (args[position] for position in _BACKWARD[op])
            forward = forwards.pop(node and node.sequence, None)
            is_same = forward is not None and _shapes(arguments(forward.label)[:2]) == _shapes((x, weight))
            if forward is not None and is_same and isinstance(gradient, TensorSpec):
                kernels = (each.label.op for each in forward.descendants() if each.label.op.startswith(_KERNELS))
                transposed = next(("transpose" in kernel for kernel in kernels), None)
                forward.label = completed(forward.label, TensorSpec(gradient.shape, gradient.dtype), transposed)
            for inner in event.children:
                if inner.label.op.endswith("_backward_weight"):
                    inner.label = completed(inner.label, weight, None)


def _events(events: Sequence[Event], node: Event | None) -> Iterator[tuple[Event, Event | None]]:
    """Each with the backward node that it is in."""
    for event in events:
        yield event, node
        if event.children:
            yield from _events(event.children, event if event.label.name.startswith(BACKWARD_NODE) else node)


def _arguments(label: Label) -> tuple[object, ...]:
    return call_of(label.op, label.arguments, "float32").args


def _shapes(tensors: Sequence[object]) -> list[object]:
    return [tensor.shape if isinstance(tensor, TensorSpec) else None for tensor in tensors]


def _completed(label: Label, result: TensorSpec, transposed: bool | None) -> Label:
    call = call_of(label.op, label.arguments, "float32")
    args = call.args if transposed is None else (*call.args[:_TRANSPOSED], transposed, *call.args[_TRANSPOSED + 1 :])
    return replace(label, completed=replace(call, args=args, outputs=(result,)))
