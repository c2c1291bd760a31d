"""Works out a report's `device_time` from the kernels and copies of a trace."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter, sub

from flopwatch.importers.trace.host import HostActivity
from flopwatch.importers.trace.kernels import Kernel
from flopwatch.report.device_time import COMMUNICATION, COPY, MOST_EVENTS, DeviceTime, Gap, KernelTime, StepTime, Stream

_GAPS = 10

_Gap = tuple[int, int, Kernel]
"""A start, an end, and the kernel that ends it."""


class Steps:
    """Tells in which ProfilerStep a moment on the host lies."""

    def __init__(self, steps: Mapping[int, tuple[int, int]]) -> None:
        self._steps = sorted((start, end, number) for number, (start, end) in steps.items())
        self._starts = [start for start, _, _ in self._steps]

    def at(self, moment: int | None) -> int | None:
        index = -1 if moment is None else bisect_right(self._starts, moment) - 1
        return self._steps[index][2] if moment is not None and index >= 0 and moment < self._steps[index][1] else None


def device_time(kernels: Iterable[Kernel], steps: Steps, host: HostActivity, step: int | None) -> DeviceTime | None:
    """Of all kernels, or of those that one step launched."""
    everything = sorted(kernels, key=attrgetter("start"))
    by_step: dict[int | None, list[Kernel]] = defaultdict(list)
    for kernel in everything:
        by_step[steps.at(kernel.issued)].append(kernel)
    chosen = everything if step is None else by_step.get(step)
    if not chosen:
        return None
    origin, all_gaps = chosen[0].start, _gaps(everything)
    gaps = all_gaps if step is None else _gaps(chosen)
    idle_before = {end: end - start for start, end, _ in all_gaps}
    numbers = sorted(number for number in by_step if number is not None and step in (None, number))
    totals = _totals(chosen)
    return DeviceTime(
        **_split(chosen),
        launched_earlier=_union(kernel for kernel in chosen if kernel.issued is None) / 1e9,
        outside_steps=0.0
        if step is not None
        else _union(each for each in by_step[None] if each.issued is not None) / 1e9,
        steps=tuple(
            StepTime(
                **_split(by_step[number]),
                number=number,
                start=(by_step[number][0].start - origin) / 1e9,
                idle_before=idle_before.get(by_step[number][0].start, 0) / 1e9,
            )
            for number in numbers
        ),
        idle_by_cause={cause: time / 1e9 for cause, time in _causes(gaps, host).most_common() if time},
        gaps=_longest(gaps, host, origin),
        kernels=totals,
        streams=_streams(chosen, totals) if len(chosen) <= MOST_EVENTS else (),
    )


def _split(kernels: Sequence[Kernel]) -> dict[str, float]:
    """The fields of a TimeSplit. The kernels are in the order of their starts, here and below."""
    running = [kernel for kernel in kernels if kernel.name.kind != COPY]
    computing = [kernel for kernel in running if kernel.name.kind != COMMUNICATION]
    compute = _union(computing)
    nanoseconds = {
        "span": max(map(attrgetter("end"), kernels)) - kernels[0].start,
        "busy": _union(kernels),
        "compute": compute,
        "communication": _union([kernel for kernel in running if kernel.name.kind == COMMUNICATION]),
        "exposed_communication": _union(running) - compute if len(running) > len(computing) else 0,
        "copies": _union([kernel for kernel in kernels if kernel.name.kind == COPY]),
        "unpriced": _union([kernel for kernel in computing if not kernel.is_priced]),
    }
    return {name: time / 1e9 for name, time in nanoseconds.items()}


def _union(kernels: Iterable[Kernel]) -> int:
    """The time in which at least one of them ran."""
    total, reach = 0, -(2**80)
    for kernel in kernels:
        end = kernel.end
        if end > reach:
            total += end - (kernel.start if kernel.start > reach else reach)
            reach = end
    return total


def _gaps(kernels: Sequence[Kernel]) -> list[_Gap]:
    gaps, reach = [], kernels[0].start
    for kernel in kernels:
        if kernel.start > reach:
            gaps.append((reach, kernel.start, kernel))
        if kernel.end > reach:
            reach = kernel.end
    return gaps


def _causes(gaps: Iterable[_Gap], host: HostActivity) -> Counter[str]:
    sums: dict[str, int] = defaultdict(int)
    for gap in gaps:
        for cause, time in host.causes_of(*gap):
            sums[cause] += time
    return Counter(sums)


def _longest(gaps: Sequence[_Gap], host: HostActivity, origin: int) -> tuple[Gap, ...]:
    longest = heapq.nlargest(_GAPS, gaps, key=lambda gap: gap[1] - gap[0])
    return tuple(
        Gap(
            start=(gap[0] - origin) / 1e9,
            seconds=(gap[1] - gap[0]) / 1e9,
            cause=_causes([gap], host).most_common(1)[0][0],
            during=host.innermost(*gap),
        )
        for gap in longest
    )


def _totals(kernels: Sequence[Kernel]) -> tuple[KernelTime, ...]:
    groups: dict[tuple[str, str], list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        groups[kernel.name[:2]].append(kernel)
    totals = (
        KernelTime(
            name=name,
            kind=kind,
            calls=len(group),
            seconds=_sum(group),
            unpriced_seconds=_sum([each for each in group if not each.is_priced]) * (kind not in (COPY, COMMUNICATION)),
            replayed_seconds=_sum([each for each in group if each.launch and each.launch.is_replay]),
        )
        for (name, kind), group in groups.items()
    )
    return tuple(sorted(totals, key=lambda each: -each.seconds))


def _sum(kernels: Sequence[Kernel]) -> float:
    return (sum(map(attrgetter("end"), kernels)) - sum(map(attrgetter("start"), kernels))) / 1e9


def _streams(kernels: Sequence[Kernel], totals: Sequence[KernelTime]) -> tuple[Stream, ...]:
    indices = {(each.name, each.kind): index for index, each in enumerate(totals)}
    by_stream: dict[tuple[object, object], list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        by_stream[kernel.stream].append(kernel)
    streams = []
    for (device, name), members in by_stream.items():
        starts, ends = [kernel.start for kernel in members], [kernel.end for kernel in members]
        waits, lengths = list(map(sub, starts, [kernels[0].start, *starts])), list(map(sub, ends, starts))
        numbers = [indices[kernel.name[:2]] for kernel in members]
        streams.append(Stream.of(str(device), str(name).removeprefix("stream "), waits, lengths, numbers))
    return tuple(sorted(streams, key=lambda each: (len(each.device), each.device, len(each.name), each.name)))
