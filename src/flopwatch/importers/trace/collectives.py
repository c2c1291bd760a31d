"""The collectives of a trace: each one's kind, payload, group and time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from flopwatch.importers.trace.arguments import arguments_of
from flopwatch.importers.trace.device import Steps
from flopwatch.importers.trace.kernels import Kernel
from flopwatch.importers.trace.layout import Args, whole_number
from flopwatch.importers.trace.timeline import COLLECTIVE, Event, Label
from flopwatch.report.call import Call, CannotPriceError, TensorSpec, tensors_in
from flopwatch.report.device_time import Collective

UNKNOWN = "unknown"

# Each kind as names spell it without their underscores, and the operator whose rule prices it. The first match holds.
_KINDS = {
    "all-reduce": (r"allreduce|crossdevicereduce", "c10d::allreduce_"),
    "all-gather": (r"allgather", "c10d::_allgather_base_"),
    "reduce-scatter": (r"reducescatter", "c10d::_reduce_scatter_base_"),
    "all-to-all": (r"alltoall|all2all", "c10d::alltoall_base_"),
    "broadcast": (r"broadcast", "c10d::broadcast_"),
    "barrier": (r"barrier", "c10d::barrier"),
    "send and receive": (r"sendrecv", ""),
    "send": (r"send", "c10d::send"),
    "receive": (r"recv", "c10d::recv_"),
    "gather": (r"gather", "c10d::gather_"),
    "scatter": (r"scatter", "c10d::scatter_"),
    "reduce": (r"reduce", "c10d::reduce_"),
}
_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_DTYPES |= {"short": "int16", "char": "int8", "byte": "uint8", "bool": "uint8"}
_DTYPES |= {"complexhalf": "complex32", "complexfloat": "complex64", "complexdouble": "complex128"}
_NO_SIZE = "the trace does not record how much it sends"


class CollectiveCall(NamedTuple):
    """One collective as one rank saw it. A trace's calls are listed in the order in which the host issued them."""

    kind: str
    """Such as "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast", "send", "barrier", "unknown"."""
    payload_bytes: int | None
    group_size: int | None
    is_group_assumed: bool
    group: str
    """The same on all ranks of its process group. Empty where the trace does not name it."""
    step: int | None
    """The ProfilerStep in which it was issued."""
    is_earlier: bool
    """It was issued before the recording began, so other ranks' traces may not have it."""
    nanoseconds: int
    """Of its kernels, or in a trace without any, of its event on the CPU."""


class Recorded(NamedTuple):
    """What a trace says of one collective."""

    kind: str
    sent: TensorSpec | None = None
    received: TensorSpec | None = None
    group_size: int | None = None
    group: str = ""

    @property
    def payload_bytes(self) -> int | None:
        if self.sent is None or self.received is None:
            return None
        return max(self.sent.nbytes, self.received.nbytes)

    def call(self, op: str) -> Call:
        """For a row, where the operator `op` has no price by its own arguments."""
        usual = _KINDS[self.kind][1] if self.kind in _KINDS else ""
        if self.payload_bytes is None or not usual:
            return Call(op, facts={"uncounted": _NO_SIZE})
        return Call(op if op.startswith("c10d::") else usual, (self.received, self.sent))


def recorded_in(event: Event | None, kernels: Sequence[Kernel]) -> list[tuple[Recorded, list[Kernel]]]:
    """The collectives that these kernels ran, each with its kernels. They are the event's own, or lie inside it."""
    around: dict[Kernel, tuple[Label, ...]] = dict.fromkeys(kernels, ())
    owners: dict[Kernel, object] = {}
    pending: list[tuple[Event, tuple[Label, ...]]] = [] if event is None else [(event, ())]
    while pending:
        inner, outer = pending.pop()
        labels = (*outer, inner.label)
        annotations = [child.label for child in inner.children if child.label.name.startswith(COLLECTIVE)]
        # An annotation stands for one collective, however many kernels that takes.
        is_one = len(annotations) == 1 or inner.label.name.startswith(COLLECTIVE)
        for kernel in inner.kernels:
            if kernel in around:
                around[kernel], owners[kernel] = (*labels, *annotations[:1]), inner if is_one else kernel
        pending += [(child, labels) for child in inner.children if child.kernels or child.children]
    groups: dict[object, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        groups[owners.get(kernel, kernel)].append(kernel)
    return [(recorded(around[group[0]], group[0]), group) for group in groups.values()]


def recorded(labels: Sequence[Label], kernel: Kernel | None) -> Recorded:
    """From the kernel's arguments, or those of the events around it, outermost first: releases differ in where."""
    described = next(filter(None, [kernel and kernel.collective, *(label.collective for label in labels)]), None)
    names = [str(described.collective) if described else ""]
    names += [label.name for label in labels if label.name.startswith(COLLECTIVE)]
    names += [label.op or label.name for label in labels[:1]] + [kernel.name.short if kernel else ""]
    kind = next(filter(None, map(_kind_in, names)), UNKNOWN)
    return _from_description(kind, described) if described else _from_inputs(kind, labels)


@lru_cache(maxsize=1024)
def _kind_in(name: str) -> str:
    spelled = name.lower().replace("_", "")
    return next((kind for kind, (pattern, _) in _KINDS.items() if re.search(pattern, spelled)), "")


def _from_description(kind: str, args: Args) -> Recorded:
    dtype = _DTYPES.get(name := str(args.dtype).lower(), name)
    has_width = any(map(str.isdigit, dtype))
    counts = [whole_number(args.elements_in), whole_number(args.elements_out)]
    sent, received = (None if count is None or not has_width else TensorSpec((count,), dtype) for count in counts)
    group = f"{args.group_name} {args.group_ranks}".strip()
    return Recorded(kind, sent, received, whole_number(args.group_size) or None, group)


def _from_inputs(kind: str, labels: Sequence[Label]) -> Recorded:
    """An annotation has the input. A c10d operator that gathers or scatters has the output too, and so the group."""
    if kind in ("all-gather", "reduce-scatter"):
        for label in labels:
            tensors = _tensors(label) if label.op.startswith("c10d::") else []
            if len(sizes := sorted(each.numel for each in tensors)) == 2 and sizes[0]:
                return Recorded(kind, tensors[1], tensors[0], sizes[1] // sizes[0])
    annotations = [label for label in labels if label.name.startswith(COLLECTIVE) or not label.op]
    candidates = [*map(_tensors, reversed(annotations)), *(_tensors(label)[:1] for label in labels[:1])]
    tensors = next((each for each in candidates if each), [])
    if not tensors or kind in ("all-gather", "gather"):
        return Recorded(kind)
    sent = tensors[0] if len(tensors) == 1 else TensorSpec((sum(each.numel for each in tensors),), tensors[0].dtype)
    return Recorded(kind, sent, sent)


def _tensors(label: Label) -> list[TensorSpec]:
    with suppress(CannotPriceError):
        return list(tensors_in(arguments_of(label.arguments)))
    return []


class Collectives:
    """Gathers a trace's collectives."""

    def __init__(self, steps: Steps, distributed_info: Any) -> None:
        self._steps = steps
        self._calls: list[tuple[int, CollectiveCall]] = []
        info = distributed_info if isinstance(distributed_info, dict) else {}
        self.rank, self.world_size = whole_number(info.get("rank")), whole_number(info.get("world_size"))
        groups = info["pg_config"] if isinstance(info.get("pg_config"), list) else []
        sizes = {whole_number(each.get("pg_size")) for each in groups if isinstance(each, dict)} - {1}
        self._has_one_size = sizes == {self.world_size}

    def add(self, found: Recorded, issued: int | None, nanoseconds: int, payload_bytes: int | None = None) -> None:
        """`payload_bytes` is that of the operator's rule, for where the events do not give it."""
        size, is_assumed = found.group_size, False
        if size is None and self.world_size:
            size, is_assumed = self.world_size, not self._has_one_size and self.world_size > 2
        payload = payload_bytes if found.payload_bytes is None else found.payload_bytes
        step = self._steps.at(issued)
        call = CollectiveCall(found.kind, payload, size, is_assumed, found.group, step, issued is None, nanoseconds)
        self._calls.append((-(2**80) if issued is None else issued, call))

    @property
    def calls(self) -> list[CollectiveCall]:
        return [call for _, call in sorted(self._calls, key=lambda each: each[0])]


def grouped(calls: Iterable[CollectiveCall]) -> tuple[Collective, ...]:
    times: dict[tuple[str, int | None, int | None, bool], list[int]] = defaultdict(list)
    for call in calls:
        times[call[:4]].append(call.nanoseconds)
    records = (
        Collective(
            kind=kind,
            payload_bytes=payload,
            group_size=size,
            is_group_assumed=is_assumed,
            calls=len(each),
            seconds=sum(each) / 1e9,
            shortest_seconds=min(each) / 1e9,
        )
        for (kind, payload, size, is_assumed), each in times.items()
    )
    return tuple(sorted(records, key=lambda each: -each.seconds))
