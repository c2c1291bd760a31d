"""What a trace's report says of its own figures. A function gives an empty text where it has nothing to say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from flopwatch.importers.trace.collectives import CollectiveCall
from flopwatch.importers.trace.timeline import Timeline
from flopwatch.render import units
from flopwatch.report.records import Row

_CLOCK_ERROR = 50_000
"""Nanoseconds by which a kernel may seem to start before its launch without changing much."""
_NAMED_CLASSES = 3


def on_steps(working: Sequence[int], step: int | None) -> str:
    """`working` are the steps that hold any work. The profiler often ends on one that has none."""
    if step is not None:
        return f"The totals cover ProfilerStep#{step} alone{'' if step in working else ', which holds no work'}."
    if len(working) < 2:
        return ""
    numbers = f"ProfilerStep#{min(working)} to #{max(working)}"
    return f"The totals cover all {len(working)} steps, {numbers}. To pick one, use --step."


def on_kernels(timeline: Timeline, rows: Sequence[Row], step: int | None) -> Iterator[str]:
    kernels = timeline.kernels
    if step is None and (earlier := sum(kernel.issued is None for kernel in kernels)):
        yield f"Left out: {units.plural(earlier, 'kernel')} launched before the recording began."
    if timeline.kernels_without_time:
        yield f"Left out: {units.plural(timeline.kernels_without_time, 'kernel')} whose time was not recorded."
    lead = max((kernel.launch.start - kernel.start for kernel in kernels if kernel.launch), default=0)
    if lead > _CLOCK_ERROR:
        yield (
            f"Kernels start up to {units.seconds(lead / 1e9)} before their launches, so the device's clock is not the "
            "host's. What the host did in a gap may be off by as much."
        )
    untimed, flops = sum(row.flops for row in rows if not row.seconds), sum(row.flops for row in rows)
    if kernels and untimed > 0.01 * flops:
        yield (
            f"{units.share(untimed, flops)} of the FLOPs are of operators that launched no kernel: they ran on the "
            "host, or the trace lacks their kernels. They are in the totals, and in no rate."
        )


def on_waits(loading_seconds: float, collectives: Sequence[CollectiveCall]) -> Iterator[str]:
    """For a trace without a device, whose rows are the CPU's events."""
    if loading_seconds:
        yield f"Loading data took {units.seconds(loading_seconds)}. Of that, only its operators are in the times below."
    if seconds := sum(call.nanoseconds for call in collectives) / 1e9:
        yield (
            f"Collectives took {units.seconds(seconds)} on threads of their own. Where a module waited for one, that "
            "is its (overhead), and lowers its rate."
        )


def on_rank(rank: int | None, world_size: int | None) -> str:
    if rank is None or not world_size or world_size < 2:
        return ""
    return f"This is rank {rank} of {world_size:,}. Give all the ranks' traces to find a straggler."


def on_shared_modules(classes: Sequence[str]) -> str:
    if not classes:
        return ""
    named = ", ".join(classes[:_NAMED_CLASSES]) + (" and more" if classes[_NAMED_CLASSES:] else "")
    return f"A module that several others call has all its work under the first of them: {named}."


def on_what_is_missing(timeline: Timeline) -> str:
    """And how to record it."""
    if not timeline.has_operators and all(kernel.is_replayed for kernel in timeline.kernels):
        return "All of the work is a graph's replay, so the trace gives times and no FLOPs. For those, run it eagerly."
    if not timeline.has_operators:
        return (
            "The trace holds the device's activity alone, so it gives times and no FLOPs. For those, record it with "
            "ProfilerActivity.CPU among the activities, and record_shapes=True."
        )
    if not timeline.has_shapes:
        return (
            "The trace holds no shapes, so it gives times and no FLOPs. For those, record it with record_shapes=True."
        )
    if timeline.has_modules:
        return "A trace does not hold parameters."
    return "A trace does not hold parameters, and names modules only if it is recorded with with_stack=True."
