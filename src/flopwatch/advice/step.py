"""A report as advice sees it: the work of like layers as one, and the step's time in pieces that add up."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from flopwatch.hardware.gpus import gpu_of
from flopwatch.hardware.rates import KernelModel, Product, product_of, rates
from flopwatch.hardware.room import room_on
from flopwatch.report import device_time as causes
from flopwatch.report import paths
from flopwatch.report.call import TensorSpec
from flopwatch.report.records import OVERHEAD, Hardware, Row
from flopwatch.report.report import Report

WAITING, LAUNCHING, LAUNCHING_UPDATES, READING, EXPOSED = "waiting", "launching", "updates", "reading", "exposed"
"""The pieces in which the device does not compute: it waits for a batch, for a launch in the model or in the optimizer,
for the host after a read of a value, or for a collective."""

_READS = re.compile("aten::(_local_scalar_dense|nonzero|masked_select|equal|bincount|_?unique.*)")


@dataclass(eq=False)
class Work:
    """One operator with one set of shapes, in one phase of like layers."""

    pattern: str
    """What their paths share."""
    rows: list[Row]
    seconds: float = 0.0
    odd_widths: set[int] = field(default_factory=set)
    """Those of a product that are no multiple of 8."""

    @cached_property
    def row(self) -> Row:
        """The rows added up."""
        _, _, _, _, _, calls, macs, other_flops, moved, sent, *_ = zip(*self.rows, strict=True)
        sums = (sum(calls), sum(macs), sum(other_flops), sum(moved), sum(sent))
        return Row(*self.rows[0][:5], *sums, *self.rows[0][10:])

    @cached_property
    def product(self) -> Product | None:
        return product_of(self.row)

    @cached_property
    def tensors(self) -> list[TensorSpec]:
        """Those that one call takes and, where that is known, returns."""
        call = self.row.call
        return [] if call is None else call.input_tensors + call.output_tensors

    @property
    def runs_a_kernel(self) -> bool:
        return bool(self.row.bytes or self.row.flops or self.row.uncounted)

    @cached_property
    def reads_a_value(self) -> bool:
        """The host waits for its result, or for the size of it. An optimizer's own counters are on the host."""
        row = self.row
        if row.op == "aten::index" and row.call is not None:
            return any(index.dtype == "bool" for index in row.call.input_tensors[1:])
        return bool(_READS.fullmatch(row.op)) and row.phase != "optimizer"


class Step:
    """Its times are the report's own where those are of this device, and else estimates from the counts."""

    def __init__(self, report: Report, hardware: Hardware | None) -> None:
        self.report, self.hardware = report, hardware
        self.model = None if hardware is None else KernelModel(hardware, report.run)
        self.room = None if hardware is None else room_on(hardware)
        self.work = _gathered(report.rows)
        self.pieces: dict[Hashable, float] = {}
        """Seconds, under a Work or under one of the names above."""
        on_cpu = report.device_time is None and report.run.device in ("", "cpu")
        names_a_gpu = hardware is not None and gpu_of(hardware) is not None
        self.is_measured = report.timing is not None and not (on_cpu and names_a_gpu)
        self.is_on_gpu = names_a_gpu or (self.is_measured and not on_cpu)
        _mark_odd_widths(self.work)
        self.seconds = self._measured() if self.is_measured else self._estimated()
        """The whole step, with any wait for its batch."""
        self.pieces.update({each: each.seconds for each in self.work})

    @property
    def trains(self) -> bool:
        return any(each.row.phase == "backward" for each in self.work)

    def is_compiled(self, work: Work) -> bool:
        """Its rows are those of the eager code, which is not what runs."""
        timing = self.report.timing
        if timing is not None and timing.breakdown != "operator" and not self.report.run.compiled:
            return work.row.phase != "optimizer"
        return work.row.phase != "optimizer" and any(
            paths.is_within(work.row.module, path) for path in self.report.run.compiled
        )

    def modelled(self, work: Work, row: Row | None = None) -> float:
        """The estimated time of the work, or of `row` in its place."""
        assert self.model is not None
        row = row or work.row
        return self.model.seconds(row, all(width % self.model.alignment(row) == 0 for width in work.odd_widths))

    def share_saved(self, work: Work, seconds: float) -> float:
        """If the work's estimate fell to `seconds`. A measured time falls in proportion, but not below that."""
        before = min(self.modelled(work), work.seconds)
        return max(1 - seconds / before, 0.0) if before else 0.0

    def _measured(self) -> float:
        report, timing = self.report, self.report.timing
        assert timing is not None
        if timing.breakdown == "operator":
            for each in self.work:
                each.seconds = sum(row.seconds or 0.0 for row in each.rows)
        elif self.model is not None:  # Operators have no times of their own, so they share the step's by estimate.
            self._scale({each: self.modelled(each) for each in self.work}, report.seconds or 0.0)
        transfers = [each for each in self.work if each.row.is_transfer]
        if (device := report.device_time) is not None:
            computing = {each: each.seconds for each in self.work if not each.row.is_transfer}
            self._scale(computing, min(device.busy, sum(computing.values())))  # Streams may overlap.
            idle = device.idle_by_cause
            self.pieces[WAITING] = idle.get(causes.LOADING, 0.0)
            self.pieces[READING] = idle.get(causes.SYNCHRONISING, 0.0) + idle.get(causes.AFTER_SYNC, 0.0)
            self.pieces[EXPOSED] = device.exposed_communication
            self._share_idle(idle.get(causes.LAUNCHING, 0.0))
            self._scale(dict.fromkeys(transfers, 0.0), 0.0)
            return device.span
        self.pieces[WAITING] = timing.data_wait or 0.0
        sending = [each for each in transfers if each.row.communicated_bytes]
        self.pieces[EXPOSED] = sum(each.seconds for each in sending)
        self._scale(dict.fromkeys(sending, 0.0), 0.0)
        if self.is_on_gpu:
            gaps = [each for each in self.work if each.row.op == OVERHEAD]
            idle_seconds = sum(each.seconds for each in gaps)
            self._scale(dict.fromkeys(gaps, 0.0), 0.0)
            self.pieces[READING] = min(idle_seconds, self._lost_to_reads())
            self._share_idle(idle_seconds - self.pieces[READING])
        return (report.seconds or 0.0) + timing.between_steps

    def _estimated(self) -> float:
        if self.model is None:
            return 0.0
        for each in self.work:
            each.seconds = 0.0 if each.row.is_transfer else self.modelled(each)
        device = sum(each.seconds for each in self.work)
        self._share_idle(max(sum(map(self._launching, self.work)) - device, 0.0))
        self.pieces[READING] = self._lost_to_reads()
        self.pieces[WAITING] = (self.report.timing and self.report.timing.data_wait) or 0.0
        return device + sum(self.pieces.values())

    def _launching(self, work: Work) -> float:
        """The host's time."""
        if not self.is_on_gpu or not work.runs_a_kernel or (self.is_compiled(work) and not work.row.macs):
            return 0.0
        return work.row.calls * rates().launch_seconds

    def _share_idle(self, seconds: float) -> None:
        """Between the optimizer and the rest, by how far each kernel falls short of its launch."""
        short = {each: max(self._launching(each) - each.seconds, 0.0) for each in self.work}
        in_updates = sum(gap for each, gap in short.items() if each.row.phase == "optimizer")
        self.pieces[LAUNCHING_UPDATES] = seconds * in_updates / (sum(short.values()) or 1.0)
        self.pieces[LAUNCHING] = seconds - self.pieces[LAUNCHING_UPDATES]

    def _lost_to_reads(self) -> float:
        """The host runs ahead of the device, and after each read has to start again from behind."""
        if not self.is_on_gpu or not any(each.reads_a_value for each in self.work):
            return 0.0
        host = device = 0.0
        for each in self.work:
            host += self._launching(each)
            device = max(device + each.seconds, host)
            if each.reads_a_value:
                host = device = device + each.row.calls * rates().read_seconds
        unhindered = max(sum(map(self._launching, self.work)), sum(each.seconds for each in self.work))
        return max(device - unhindered, 0.0)

    @staticmethod
    def _scale(weights: dict[Work, float], seconds: float) -> None:
        total = sum(weights.values()) or 1.0
        for each, weight in weights.items():
            each.seconds = seconds * weight / total


def _gathered(rows: tuple[Row, ...]) -> list[Work]:
    """In the order in which they first ran. All that follows is then as quick for 80 layers as for one."""
    patterns = {module: paths.pattern_of(module) for module in {row.module for row in rows}}
    groups: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        if row.inputs or row.seconds or row.bytes or row.uncounted:
            groups.setdefault((patterns[row.module], row[1:5], row.uncounted), []).append(row)
    return [Work(patterns[rows[0].module], rows) for rows in groups.values()]


def _mark_odd_widths(work: list[Work]) -> None:
    """A forward product's depth and columns lie side by side in memory, and its rows do not. Backward turns them."""
    widths: dict[str, set[int]] = {}
    for each in work:
        if (product := each.product) is not None:
            known = widths.setdefault(each.pattern, set())
            if each.row.phase == "forward":
                each.odd_widths = {width for width in product[2:] if width % 8}
                known |= each.odd_widths
            else:
                each.odd_widths = known.intersection(product[1:])
