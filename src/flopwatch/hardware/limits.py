"""The least time that some work can take on a device, and which of the device's limits sets it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from flopwatch.hardware.dtypes import peak_for, peak_name
from flopwatch.report.records import Hardware, Row, Run

Bound = Literal["compute", "memory", "communication", "overhead", "unknown"]

# Outside contractions, PyTorch widens these to float32 before it computes.
_WIDENED = {"bfloat16", "float16", "fp8", "fp4"}
_FLOATING = {"float64", "float32", "tf32", *_WIDENED}
_BY_CUDNN = re.compile("conv|rnn|lstm|gru")


class Limit(NamedTuple):
    """Some rows against a device's limits. Each row meets its own limit, and the rows' times add up."""

    flops: int = 0
    bytes: int = 0
    calls: int = 0
    compute_seconds: float = 0.0
    """The least time of the compute-bound rows."""
    memory_seconds: float = 0.0
    """The least time of the other rows."""
    unrated_flops: int = 0
    """FLOPs in a dtype whose peak is not known. They add nothing to the least time."""
    uncounted_calls: int = 0
    communicated_bytes: int = 0
    spare_seconds: float = 0.0
    """By how much rows beat their bound. That makes up for no other row's loss."""
    seconds: float | None = None
    """The measured time, if there is one."""

    @property
    def intensity(self) -> float | None:
        """FLOPs per byte."""
        return self.flops / self.bytes if self.bytes else None

    @property
    def least_seconds(self) -> float:
        return self.compute_seconds + self.memory_seconds

    @property
    def lost_seconds(self) -> float | None:
        """The time beyond the least. Data that stays in a cache can beat the bound, which loses nothing."""
        return None if self.seconds is None else max(self.seconds - self.least_seconds + self.spare_seconds, 0.0)

    @property
    def efficiency(self) -> float | None:
        """The least time over the measured time: 1.0 is on the roofline."""
        return self.least_seconds / self.seconds if self.seconds else None

    @property
    def flops_per_second(self) -> float | None:
        return self.flops / self.seconds if self.seconds else None

    @property
    def bound(self) -> Bound:
        """The limit behind most of the least time. "overhead" is time in which nothing is computed or moved."""
        if 2 * self.unrated_flops > self.flops or (self.uncounted_calls and not self.least_seconds):
            return "unknown"
        if self.compute_seconds > self.memory_seconds:
            return "compute"
        if self.communicated_bytes and not self.flops:
            return "communication"
        return "memory" if self.least_seconds else "overhead"


def combined(limits: Iterable[Limit]) -> Limit:
    parts = list(limits) or [Limit()]
    if len(parts) == 1:
        return parts[0]
    *counts, seconds = zip(*parts, strict=True)
    measured = [each for each in seconds if each is not None]
    return Limit._make([*map(sum, counts), sum(measured) if measured else None])


def row_peak_name(row: Row, run: Run) -> str:
    """The peak that a row's contractions run at. PyTorch has one TF32 switch for cuDNN and one for matmuls."""
    name = peak_name(row.dtype)
    if name != "float32" or not row.macs:
        return name
    return "tf32" if ("convolution" if _BY_CUDNN.search(row.op) else "matmul") in run.tf32 else name


def row_limit(row: Row, run: Run, hardware: Hardware) -> Limit:
    name = row_peak_name(row, run)
    matmul_peak = peak_for(hardware, name)
    # Other arithmetic gets the fastest rate that it could run at, so that the bound stays a lower one.
    other_peak = max(matmul_peak or 0.0, hardware.peak_flops.get("float32", 0.0) if name in _WIDENED else 0.0)

    computing, unrated = 0.0, 0
    if matmul_peak:
        computing += 2 * row.macs / matmul_peak
    else:
        unrated += 2 * row.macs
    if other_peak:
        computing += row.other_flops / other_peak
    elif name in _FLOATING:  # Arithmetic on indices and masks has no peak to miss.
        unrated += row.other_flops

    moving = row.bytes / hardware.bandwidth
    times = (computing, 0.0) if computing > moving else (0.0, moving)
    uncounted = 0 if row.uncounted is None else row.calls
    spare = 0.0 if row.seconds is None else max(sum(times) - row.seconds, 0.0)
    counts = (unrated, uncounted, row.communicated_bytes)
    return Limit(row.flops, row.bytes, row.calls, *times, *counts, spare, row.seconds)
