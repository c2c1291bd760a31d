"""A device's time as the data that `assets/timeline.js` draws. Its times are nanoseconds from the start of the span."""

from __future__ import annotations

from typing import Any, NamedTuple

from flopwatch.render.document import printable
from flopwatch.report.device_time import COMMUNICATION, COPY, DeviceTime, TimeSplit

# Where kernels overlap, the time goes to the lowest layer, as in `TimeSplit`. All other kinds are compute, layer 0.
_LAYERS = {COMMUNICATION: 1, COPY: 2}


class Part(NamedTuple):
    """Of a span. `style` is the class that gives its colour."""

    name: str
    style: str
    seconds: float


def parts(time: TimeSplit) -> list[Part]:
    """They add up to the span: the three layers in order, then idle time."""
    return [
        Part("compute", "series-0", time.compute),
        Part("exposed communication", "series-1", time.exposed_communication),
        Part("exposed copies", "series-2", time.exposed_copies),
        Part("idle", "idle", time.idle),
    ]


def timeline_data(time: DeviceTime) -> dict[str, Any] | None:
    """The events stay packed, so a million of them cost Python nothing."""
    if not time.streams or not time.span:
        return None
    has_devices = len({stream.device for stream in time.streams}) > 1
    return {
        "span": _nanoseconds(time.span),
        "whole": "All devices" if has_devices else "Device",
        "parts": [part.name for part in parts(time)],
        "kernels": [
            {"name": printable(kernel.name), "kind": printable(kernel.kind), "layer": _LAYERS.get(kernel.kind, 0)}
            for kernel in time.kernels
        ],
        "streams": [
            {
                "name": printable(f"stream {stream.name}" + (f", device {stream.device}" if has_devices else "")),
                "events": stream.events,
                "packed": stream.packed,
            }
            for stream in time.streams
        ],
        "steps": [
            {"name": f"Step {step.number}", **_stretch(step.start, step.span), "wait": _nanoseconds(step.idle_before)}
            for step in time.steps
            if step.span
        ],
        "gaps": [
            {**_stretch(gap.start, gap.seconds), "cause": printable(gap.cause), "during": printable(gap.during)}
            for gap in time.gaps
        ],
    }


def _stretch(start: float, seconds: float) -> dict[str, int]:
    return {"start": _nanoseconds(start), "end": _nanoseconds(start + seconds)}


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
