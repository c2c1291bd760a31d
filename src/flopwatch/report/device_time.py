"""Where a device's time went, as a trace recorded it. These records are part of the saved format: see `saved.py`.

Times are in seconds. Those of `TimeSplit` are by the clock, so that streams which overlap count once.
"""

from __future__ import annotations

import base64
import struct
import sys
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

COMMUNICATION, COPY = "communication", "copy"
"""The two kinds of kernel that do not count as compute."""
OTHER_COMMUNICATION = "compute or communication"
"""Other libraries' kernels that exchange data between devices. Many compute too, and all count as compute."""

LONGEST_LAUNCH = 0.001
"""Seconds between two launches, beyond which the host was not just launching. No kernel takes that long to start."""

LAUNCHING, HOST_WORK, LOADING, COMPILING = "launching", "other host work", "loading data", "compiling"
SYNCHRONISING, AFTER_SYNC, COPYING, ALLOCATING = "synchronising", "after synchronising", "copying", "allocating"
SLOW_LAUNCH = "in a slow launch"
QUEUED, LONG_QUEUED, NOT_RECORDED = "ahead of the device", "far ahead of the device", "not recorded"
"""The keys of `DeviceTime.idle_by_cause`."""

MOST_EVENTS = 20_000_000
"""In all of a report's streams. A trace of more kernels, some 15 GB, gets no timeline."""

# What crosses the slowest link for each byte of payload, as NCCL's benchmarks define bus bandwidth: a factor, and
# whether a rank's own share of the payload stays where it is.
_BUS_TRAFFIC = {
    "all-reduce": (2, True),
    "all-gather": (1, True),
    "reduce-scatter": (1, True),
    "all-to-all": (1, True),
    "gather": (1, True),
    "scatter": (1, True),
    "broadcast": (1, False),
    "reduce": (1, False),
    "send": (1, False),
    "receive": (1, False),
}


@dataclass(frozen=True, kw_only=True)
class TimeSplit:
    """The span is compute, exposed communication, exposed copies and idle time, added up."""

    span: float = 0.0
    """From the start of the first kernel or copy to the end of the last."""
    busy: float = 0.0
    """While any of them ran."""
    compute: float = 0.0
    """While a kernel ran that is no communication."""
    communication: float = 0.0
    exposed_communication: float = 0.0
    """While communication ran, and no compute."""
    copies: float = 0.0
    """While a copy or a memset ran."""
    unpriced: float = 0.0
    """While a compute kernel ran that has no price."""

    @property
    def idle(self) -> float:
        return _rest(self.span, self.busy)

    @property
    def exposed_copies(self) -> float:
        """While nothing but copies ran."""
        return _rest(self.busy, self.compute + self.exposed_communication)

    @property
    def priced_share(self) -> float | None:
        """Of the compute time. None if there was none."""
        return _rest(self.compute, self.unpriced) / self.compute if self.compute else None


@dataclass(frozen=True, kw_only=True)
class StepTime(TimeSplit):
    """The kernels and copies that were launched in one ProfilerStep."""

    number: int
    start: float = 0.0
    """Of its span, from the start of the whole span."""
    idle_before: float = 0.0
    """The gap that its first kernel ends. That is in no step's span, and is where a step waits for its batch."""


@dataclass(frozen=True, kw_only=True)
class Gap:
    """A stretch in which the device ran nothing."""

    start: float
    """From the start of the span."""
    seconds: float
    cause: str
    """The key of `DeviceTime.idle_by_cause` that has most of it."""
    during: str = ""
    """The innermost operator, annotation or Python function that covers most of it."""


@dataclass(frozen=True, kw_only=True)
class KernelTime:
    """All launches of one kernel or copy. Their times are added up, also where they overlap."""

    name: str
    """Without its parameter list, and with little of its template's arguments."""
    kind: str
    """Told from the name: "matmul", "attention", "communication", "copy" and so on."""
    calls: int = 0
    seconds: float = 0.0
    unpriced_seconds: float = 0.0
    replayed_seconds: float = 0.0
    """In replays of a CUDA or HIP graph."""


@dataclass(frozen=True, kw_only=True)
class Stream:
    """What ran on one stream, for the timeline."""

    device: str
    name: str
    events: int = 0
    packed: str = field(default="", repr=False)
    """Base64 of zlib of three columns of little-endian int64, each `events` long, in the order of the starts.

    They hold the nanoseconds since the previous start (for the first, since the start of the span), the nanoseconds
    that the event took, and its index in `DeviceTime.kernels`.
    """

    @classmethod
    def of(cls, device: str, name: str, waits: Sequence[int], lengths: Sequence[int], kernels: Sequence[int]) -> Stream:
        columns = b"".join(struct.pack(f"<{len(column)}q", *column) for column in (waits, lengths, kernels))
        packed = base64.b64encode(zlib.compress(columns, 1)).decode()
        return cls(device=device, name=name, events=len(waits), packed=packed)

    def columns(self) -> tuple[array[int], ...]:
        """The three columns. Raises ValueError if `packed` is damaged."""
        size = 24 * min(self.events, MOST_EVENTS)
        try:
            content = zlib.decompressobj().decompress(base64.b64decode(self.packed, validate=True), size + 1)
        except zlib.error as error:
            raise ValueError(error) from None
        if not self.events or len(content) != 24 * self.events:
            raise ValueError("the columns do not have the stated length")
        columns = tuple(array("q", content[start : start + size // 3]) for start in range(0, size, size // 3))
        for column in columns if sys.byteorder == "big" else ():
            column.byteswap()
        return columns


@dataclass(frozen=True, kw_only=True)
class DeviceTime(TimeSplit):
    """`Report.device_time`. It covers every device and stream in the trace."""

    launched_earlier: float = 0.0
    """The busy time of kernels that were launched before the recording began. They are in no row, and unpriced."""
    outside_steps: float = 0.0
    """The busy time of those that were launched during the recording, and in no ProfilerStep."""
    steps: tuple[StepTime, ...] = ()
    idle_by_cause: dict[str, float] = field(default_factory=dict)
    """What the host did while the device was idle, the longest first. It adds up to `idle`."""
    gaps: tuple[Gap, ...] = ()
    """The longest few, the longest first."""
    kernels: tuple[KernelTime, ...] = field(default=(), repr=False)
    """The longest first."""
    streams: tuple[Stream, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        by_length = sorted(self.idle_by_cause.items(), key=lambda item: -item[1])  # A tool may reorder a file's keys.
        object.__setattr__(self, "idle_by_cause", dict(by_length))


@dataclass(frozen=True, kw_only=True)
class Collective:
    """A trace's collectives of one kind, payload and group size. Their times include waiting for other ranks."""

    kind: str
    """Such as "all-reduce", or "unknown"."""
    payload_bytes: int | None = None
    """Of one call: the whole tensor, before scattering or after gathering. None where the trace does not hold it."""
    group_size: int | None = None
    is_group_assumed: bool = False
    """The trace names no group for it, so the size is that of the whole job."""
    calls: int = 1
    seconds: float = 0.0
    shortest_seconds: float = 0.0

    @property
    def bus_bytes(self) -> float | None:
        """What one call sends over the slowest link."""
        if self.payload_bytes is None or self.kind not in _BUS_TRAFFIC:
            return None
        factor, keeps_share = _BUS_TRAFFIC[self.kind]
        if not keeps_share:
            return float(self.payload_bytes)
        return factor * self.payload_bytes * (self.group_size - 1) / self.group_size if self.group_size else None

    @property
    def bus_bandwidth(self) -> float | None:
        """Bytes per second over all calls, to hold against a link's rate."""
        sent = self.bus_bytes
        return sent * self.calls / self.seconds if sent and self.seconds else None


def _rest(whole: float, part: float) -> float:
    """A trace's times are whole nanoseconds, so anything finer is an error of rounding."""
    return max(round(whole - part, 9), 0.0)
