"""`torch.profiler`, with FLOPs for every operator that flopwatch has a rule for.

    from flopwatch.compat.torch_profiler import ProfilerActivity, profile, schedule

Nothing runs beside the profiler while it records: the FLOPs are worked out afterwards, from the recorded shapes.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

import msgspec
import torch.profiler
from torch.profiler import (
    DeviceType,
    ExecutionTraceObserver,
    ProfilerAction,
    ProfilerActivity,
    kineto_available,
    record_function,
    schedule,
    supported_activities,
    tensorboard_trace_handler,
)

from flopwatch.errors import InputError, UncountedWarning
from flopwatch.importers.trace import TraceReader, left_out
from flopwatch.importers.trace.calls import TimelineCalls, TracedCall, may_compute
from flopwatch.importers.trace.layout import Entry
from flopwatch.importers.trace.timeline import Timeline
from flopwatch.torch_internals.profiler import chrome_events, recorded_cycle

__all__ = [
    "DeviceType",
    "ExecutionTraceObserver",
    "ProfilerAction",
    "ProfilerActivity",
    "kineto_available",
    "profile",
    "record_function",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]


class profile(torch.profiler.profile):
    """Takes the arguments of `torch.profiler.profile`, and differs from it only under `with_flops=True`.

    Then `event.flops`, the tables and exported traces hold flopwatch's FLOPs, once for each piece of work.
    """

    _priced_cycle: object = None
    _warned_of: frozenset[str] = frozenset()

    def events(self) -> Any:
        events = super().events()
        cycle = recorded_cycle(self)
        if self.with_flops and cycle is not None and cycle is not self._priced_cycle:
            self._priced_cycle = cycle
            self._warn(_set_flops(events, cycle))
        return events

    def key_averages(self, *args: Any, **kwargs: Any) -> Any:
        if recorded_cycle(self) is not None:
            self.events()
        return super().key_averages(*args, **kwargs)

    def stop_trace(self) -> None:
        super().stop_trace()
        # The next cycle adds to these events, and discards the raw ones that they are priced from.
        if self.with_flops and self.acc_events and not getattr(self.experimental_config, "trace_only", False):
            self.events()

    def export_chrome_trace(self, path: str, *args: Any, **kwargs: Any) -> None:
        super().export_chrome_trace(os.fspath(path), *args, **kwargs)
        if not self.with_flops:
            return
        try:
            reader = TraceReader(path, step=None, max_gb=math.inf, annotate=path)
            reader.write_annotated()
        except InputError as error:  # This must not end a training run, and torch's own file is still there.
            warnings.warn(f"The exported trace carries no FLOPs. {error}", stacklevel=2)
        else:
            self._warn(reader.report.uncounted_reasons)

    def _warn(self, reasons: Mapping[str, str]) -> None:
        """Only FLOPs are shown here, so a copy of unknown size leaves nothing out."""
        new = {op: reason for op, reason in reasons.items() if op not in self._warned_of and may_compute(op)}
        if new:
            self._warned_of |= new.keys()
            warnings.warn(left_out(new), UncountedWarning, stacklevel=3)


def _set_flops(events: Any, cycle: Any) -> dict[str, str]:
    """Replace torch's figures in the events of one cycle. Returns the uncounted operators, with the reasons."""
    listed = {(event.id, event.trace_name): event for event in events if event.device_type == DeviceType.CPU}
    recorded = list(chrome_events(cycle))
    by_position: dict[int | None, Any] = {}
    for position, entry in enumerate(recorded):
        if (event := listed.get((entry["args"]["External id"], entry["name"]))) is not None:
            event.flops = 0
            by_position[position] = event

    def add_flops(work: TracedCall) -> None:
        # torch lists an operator and its only child as one event, if their names are the same.
        carrier = next((by_position[each] for each in work.positions if each in by_position), None)
        if carrier is not None:
            carrier.flops += work.flops

    timeline = Timeline(keeps_positions=True)
    timeline.add(msgspec.json.decode(msgspec.json.encode(recorded), type=list[Entry]))
    calls = TimelineCalls(timeline, listener=add_flops)
    calls.count(timeline.nest())
    return {row.op: row.uncounted for row in calls.tally.rows() if row.uncounted}
