"""The collectives of a trace: each one's kind, payload, group and time."""

from __future__ import annotations

from typing import NamedTuple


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
