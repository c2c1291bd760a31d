"""A report held against a device: each part's least time, the limit that sets it, and the places that lose most."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from flopwatch.errors import InputError
from flopwatch.files import PathLike
from flopwatch.hardware.dtypes import peak_for, peak_name
from flopwatch.hardware.lookup import detect, resolve
from flopwatch.report import paths
from flopwatch.report.call import Phase
from flopwatch.report.records import Hardware, Row, Run
from flopwatch.report.report import Report

Bound = Literal["compute", "memory", "communication", "overhead", "unknown"]
_TimedPart = tuple[Any, ...]
"""The finest thing that has a time: a module, a phase, and either an operator with the rest of its row, or ""."""
_Holders = dict[tuple[str, Phase], str] | None
"""Where operators have no times: the compiled block that holds the time of each module that was inlined into it."""

# Outside contractions, PyTorch widens these to float32 before it computes.
_WIDENED = {"bfloat16", "float16", "fp8", "fp4"}
_FLOATING = {"float64", "float32", "tf32", *_WIDENED}
_BY_CUDNN = re.compile("conv|rnn|lstm|gru")
# These show what a device can reach. Attention does not: its kernels skip masked pairs that a dense count holds.
_DOES_ALL_ITS_MACS = re.compile(r"(aten|mkl|mkldnn|onednn|quantized)::.*(mm|linear|conv|rnn|lstm|gru)")
_TOO_LARGE_FOR_CACHES = 2**28
_WIDEST_PATH = 60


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
    unpriced_seconds: float = 0.0
    """The part of it in uncounted rows. Nothing says how long they need, so it is not lost time."""
    communication_seconds: float = 0.0
    """The part of it in collectives and copies to or from the host. Links set that, and compute may hide it."""

    @property
    def priced_seconds(self) -> float | None:
        """The measured time without those two parts: what rates and time lost are over."""
        if self.seconds is None:
            return None
        rest = self.seconds - self.unpriced_seconds - self.communication_seconds
        return rest if rest > 1e-9 * self.seconds else 0.0

    @property
    def intensity(self) -> float | None:
        """FLOPs per byte."""
        return self.flops / self.bytes if self.bytes else None

    @property
    def least_seconds(self) -> float:
        return self.compute_seconds + self.memory_seconds

    @property
    def lost_seconds(self) -> float | None:
        """The priced time beyond the least. Data that stays in a cache can beat the bound, which loses nothing."""
        priced = self.priced_seconds
        return priced and max(priced - self.least_seconds + self.spare_seconds, 0.0)

    @property
    def efficiency(self) -> float | None:
        """The least time over the priced time: 1.0 is on the roofline."""
        return self.least_seconds / self.priced_seconds if self.priced_seconds else None

    @property
    def flops_per_second(self) -> float | None:
        return self.flops / self.priced_seconds if self.priced_seconds else None

    @property
    def bound(self) -> Bound:
        """The limit behind most of the least time. "overhead" is time in which nothing is computed or moved."""
        if 2 * self.unrated_flops > self.flops or (self.uncounted_calls and not self.least_seconds):
            return "unknown"
        if self.compute_seconds > self.memory_seconds:
            return "compute"
        if (self.communicated_bytes or 2 * self.communication_seconds > (self.seconds or 0)) and not self.flops:
            return "communication"
        return "memory" if self.least_seconds else "overhead"


def combined(limits: Iterable[Limit]) -> Limit:
    parts = list(limits) or [Limit()]
    if len(parts) == 1:
        return parts[0]
    *counts, seconds, unpriced, communication = zip(*parts, strict=True)
    measured = [each for each in seconds if each is not None]
    return Limit._make([*map(sum, counts), sum(measured) if measured else None, sum(unpriced), sum(communication)])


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
    seconds = row.seconds or 0.0
    unpriced, sending = seconds * (row.uncounted is not None), seconds * row.is_transfer
    spare = 0.0 if row.seconds is None else max(sum(times) - (seconds - sending), 0.0)
    counts = (unrated, uncounted, row.communicated_bytes)
    return Limit(row.flops, row.bytes, row.calls, *times, *counts, spare, row.seconds, unpriced, sending)


class Place(NamedTuple):
    """One operator, in one module and phase. `op` is empty where times were taken by module or phase only."""

    module: str
    """A path. In a ranking, repeated layers have a range in place of their number: "layers.0-31.mlp"."""
    op: str
    phase: Phase
    limit: Limit
    modules: tuple[str, ...]
    """The paths that `module` stands for."""


@dataclass(frozen=True, repr=False)
class Roofline:
    """What `Report.roofline` returns. Every least time is a lower bound, or `notes` says where it was beaten."""

    report: Report
    hardware: Hardware

    @cached_property
    def total(self) -> Limit:
        return self.limit(self.report.rows)

    @property
    def intensity(self) -> float | None:
        return self.total.intensity

    @property
    def bound(self) -> Bound:
        return self.total.bound

    @property
    def least_seconds(self) -> float:
        return self.total.least_seconds

    @property
    def lost_seconds(self) -> float | None:
        return self.total.lost_seconds

    @cached_property
    def unrated(self) -> dict[str, int]:
        """FLOPs by dtype, for the dtypes whose peak on this device is not known."""
        flops: dict[str, int] = defaultdict(int)
        for row in self.report.rows:
            flops[row.dtype or "work without a dtype"] += self._row_limit(row).unrated_flops
        return {dtype: count for dtype, count in flops.items() if count}

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader must know to trust the figures."""
        notes = []
        if self.unrated:
            notes.append(
                f"No peak is known for {' or '.join(self.unrated)} on {self.hardware.name}, "
                "so the least time holds only the memory traffic of that work."
            )
        if self.total.uncounted_calls:
            and_lost = ", and their time is not lost time" if self.total.unpriced_seconds else ""
            notes.append(f"Uncounted operators add nothing to the least time{and_lost}.")
        if self.total.communicated_bytes:
            notes.append("The least time leaves out the links between devices.")
        if self.total.communication_seconds > 0.01 * (self.total.seconds or 0.0):
            notes.append("The time of collectives and of copies to or from the host is not lost time: links set it.")
        if self.total.seconds is not None and self.report.run.device == "cpu" and self.hardware.origin == "rated":
            notes.append(f"The times are a CPU's, so they do not show what {self.hardware.name} would lose.")
        for name, measured in self.hardware.raised_from.items():
            rate = self.hardware.bandwidth if name == "bandwidth" else self.hardware.peak_flops.get(name, measured)
            notes.append(
                f"The {name} peak is the run's own best, {rate / measured:.2f} times the measured one. "
                "If the machine was busy when that was taken, run `flopwatch hardware --remeasure`."
            )
        if self._beaten:
            notes.append(self._note_on_beaten())
        return tuple(notes)

    def limit(self, rows: Iterable[Row]) -> Limit:
        """Any rows of the report, taken together."""
        limits = ((row, self._row_limit(row)) for row in rows)
        if not self._beaten or not _is_measured_for(self.hardware, self.report):
            return combined(limit for _, limit in limits)
        return combined(_shortened(limit, self._beaten.get(_timed_part(row, self._holders))) for row, limit in limits)

    def by_op(self) -> dict[str, Limit]:
        return self._limits(self.report.by_op())

    def by_module(self, depth: int | None = None) -> dict[str, Limit]:
        return self._limits(self.report.by_module(depth))

    def by_phase(self) -> dict[str, Limit]:
        return self._limits(self.report.by_phase())

    def places(self) -> list[Place]:
        """Every place: most time lost first or, where nothing was timed, the longest least time."""
        return sorted(self._places, key=self._weight, reverse=True)

    def merged_places(self) -> list[Place]:
        """The same, with numbered layers that do the same work as one entry, since one change mends them all."""
        return list(self._merged_places)

    def rows_of(self, place: Place) -> list[Row]:
        """The rows that a place adds up."""
        parts = {(module, place.phase, place.op) for module in place.modules}
        return [row for row in self.report.rows if _timed_part(row, self._holders)[:3] in parts]

    def ranking(self, top: int | None = 5) -> list[Place]:
        """The first of the merged places, without those that lose nothing."""
        if top is not None and top < 0:
            raise InputError(f"top must be 0 or more, or None for all places, not {top}.")
        return [place for place in self._merged_places if self._weight(place)][:top] if top != 0 else []

    def __repr__(self) -> str:
        lost = "" if self.lost_seconds is None else f", {self.lost_seconds:.3g} s lost"
        device = f"{self.hardware.name} ({self.hardware.origin})"
        return f"<Roofline on {device}: at least {self.least_seconds:.3g} s{lost}, bound: {self.bound}>"

    def _row_limit(self, row: Row) -> Limit:
        known, limit = self._row_limits.get(id(row), (None, None))
        return limit if limit and known is row else row_limit(row, self.report.run, self.hardware)

    @cached_property
    def _row_limits(self) -> dict[int, tuple[Row, Limit]]:
        """Each is needed several times. Rows are slow to hash."""
        return {id(row): (row, row_limit(row, self.report.run, self.hardware)) for row in self.report.rows}

    @cached_property
    def _holders(self) -> _Holders:
        return _holders_of(self.report)

    @cached_property
    def _beaten(self) -> dict[_TimedPart, Limit]:
        """The parts that took less than the device's figures allow."""
        limits = {
            part: combined(self._row_limit(row) for row in rows) for part, rows in _timed_parts(self.report).items()
        }
        # In a device's trace, an operator that took no time ran on the host.
        least_time = -1.0 if self.report.device_time is None else 0.0
        return {part: at for part, at in limits.items() if least_time < (at.seconds or 0.0) < at.least_seconds}

    def _note_on_beaten(self) -> str:
        part, _ = max(self._beaten.items(), key=lambda item: item[1].least_seconds - (item[1].seconds or 0.0))
        where = f"{part[2] or part[1]} in {paths.shortened(part[0], _WIDEST_PATH) or 'the model'}"
        if len(self._beaten) > 1:
            where = f"{len(self._beaten):,} places, most of all {where}"
        causes = "That happens when data stays in a cache, a kernel fuses or skips work, or a peak is too low."
        if _is_measured_for(self.hardware, self.report):
            return f"The run beat the measured peaks at {where}. There the least time is the time taken. {causes}"
        return f"The run beat the bound at {where}. {causes} It makes up for no time lost elsewhere."

    @cached_property
    def _places(self) -> list[Place]:
        groups: dict[tuple[str, str, Phase], list[Row]] = defaultdict(list)
        for row in self.report.rows:
            module, phase, op, *_ = _timed_part(row, self._holders)
            groups[module, op, phase].append(row)
        return [Place(*key, self.limit(rows), (key[0],)) for key, rows in groups.items()]

    @cached_property
    def _merged_places(self) -> list[Place]:
        types = {module.path: module.type for module in self.report.modules}
        groups: dict[object, list[Place]] = defaultdict(list)
        for place in self._places:
            # The children of a bare Sequential are told apart by nothing but their numbers.
            pattern = paths.pattern_of(place.module) if "." in place.module else place.module
            work = (place.op, place.phase, place.limit.flops, place.limit.bytes)
            groups[pattern, types.get(place.module), work].append(place)
        return sorted(map(_merged, groups.values()), key=self._weight, reverse=True)

    def _limits(self, parts: dict[str, Report]) -> dict[str, Limit]:
        return {name: self.limit(part.rows) for name, part in parts.items()}

    def _weight(self, place: Place) -> float:
        return place.limit.least_seconds if self.total.seconds is None else place.limit.lost_seconds or 0.0


def roofline(report: Report, hardware: Hardware | PathLike | None = None) -> Roofline:
    """With no `hardware`, take the report's own, or else the device of this machine that the run was on."""
    dtypes = peaks_needed(report)
    if hardware is None:
        hardware = report.hardware
    if hardware is not None:
        return Roofline(report, raised_to_run(resolve(hardware, dtypes), report))
    if not report.run.device:
        raise InputError('This report does not say where it ran. Name the hardware, as in roofline("h100-sxm").')
    return Roofline(report, raised_to_run(detect(report.run.device, dtypes), report))


def raised_to_run(hardware: Hardware, report: Report) -> Hardware:
    """A measured device with its figures raised to what the run reached, which it evidently can."""
    if not _is_measured_for(hardware, report):
        return hardware
    measured = {**hardware.peak_flops, "bandwidth": hardware.bandwidth}
    best = dict(measured)
    for rows in _timed_parts(report).values():
        seconds = sum(row.seconds or 0.0 for row in rows)
        work: dict[str, int] = defaultdict(int)
        for row in rows:
            if row.macs and _DOES_ALL_ITS_MACS.match(row.op):
                work[row_peak_name(row, report.run)] += row.flops
            # Compiled code does not move the bytes that were counted.
            if row.seconds and row.bytes >= _TOO_LARGE_FOR_CACHES * row.calls:
                work["bandwidth"] += row.bytes
        for name in work.keys() & best.keys() if seconds else ():
            if work[name] / best[name] > seconds:
                best[name] = work[name] / seconds * (1 + 1e-9)  # Rounding must not put the bound above the time.
    raised_from = {name: rate for name, rate in measured.items() if best[name] > rate} | hardware.raised_from
    bandwidth = best.pop("bandwidth")
    return replace(hardware, peak_flops=best, bandwidth=bandwidth, raised_from=raised_from)


def _is_measured_for(hardware: Hardware, report: Report) -> bool:
    """A GPU's times say nothing of a CPU's peaks. Every measured GPU has one for TF32."""
    is_other_device = report.run.device.startswith("cuda") and "tf32" not in hardware.peak_flops
    return hardware.origin == "measured" and not is_other_device


def _holders_of(report: Report) -> _Holders:
    if report.timing is None or report.timing.breakdown == "operator":
        return None
    timed = {(row.module, row.phase) for row in report.rows if row.seconds is not None}
    holders = {}
    for module, phase in {(row.module, row.phase) for row in report.rows}:
        holder = module
        while holder != report.root and (holder, phase) not in timed:
            holder = paths.parent_of(holder)
        holders[module, phase] = holder
    return holders


def _timed_part(row: Row, holders: _Holders) -> _TimedPart:
    if holders is None:
        return row.module, row.phase, row.op, row.inputs, row.dtype, row.flops, row.bytes, row.seconds
    return holders.get((row.module, row.phase), row.module), row.phase, ""


def _timed_parts(report: Report) -> dict[_TimedPart, list[Row]]:
    holders, parts = _holders_of(report), defaultdict(list)
    for row in report.rows if report.timing else ():
        parts[_timed_part(row, holders)].append(row)
    return {part: rows for part, rows in parts.items() if any(row.seconds is not None for row in rows)}


def _shortened(limit: Limit, beaten: Limit | None) -> Limit:
    """A row's limit, where the part that it was timed with took less than its least time."""
    if beaten is None:
        return limit
    share = (beaten.seconds or 0.0) / beaten.least_seconds * (1 - 1e-9)
    computing, moving = limit.compute_seconds * share, limit.memory_seconds * share
    return limit._replace(compute_seconds=computing, memory_seconds=moving, spare_seconds=0.0)


def peaks_needed(report: Report) -> set[str]:
    """The `dtypes` to give `detect` or `resolve`, so that no more is measured than this report needs."""
    return {row_peak_name(row, report.run) for row in report.rows if row.flops}


def _merged(places: list[Place]) -> Place:
    if len(places) == 1:
        return places[0]
    names = tuple(place.module for place in places)
    return Place(
        paths.merged_path(names), places[0].op, places[0].phase, combined(each.limit for each in places), names
    )
