"""A report as advice sees it: the step's time, in pieces that add up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

from flopwatch.advice.work import FUSED_PASSES, Work, neighbours, work_of
from flopwatch.hardware.gpus import gpu_of
from flopwatch.hardware.rates import KernelModel, rates
from flopwatch.hardware.room import room_on
from flopwatch.report import device_time as causes
from flopwatch.report import paths
from flopwatch.report.records import OVERHEAD, Hardware, Row
from flopwatch.report.report import Report

WAITING, LAUNCHING, LAUNCHING_UPDATES, READING, EXPOSED = "waiting", "launching", "updates", "reading", "exposed"
"""The pieces in which the device does not compute: it waits for a batch, for a launch in the model or in the optimizer,
for the host after a read of a value, or for a collective."""


class Step:
    """Its times are the report's own where those are of this device, and else estimates from the counts."""

    def __init__(self, report: Report, hardware: Hardware | None) -> None:
        self.report, self.hardware = report, hardware
        self.room = None if hardware is None else room_on(hardware)
        self.work, self._order = work_of(report)
        self.pieces: dict[Hashable, float] = {}
        """Seconds, under a Work or under one of the names above."""
        on_cpu = report.device_time is None and report.run.device in ("", "cpu")
        gpu = None if hardware is None else gpu_of(hardware)
        self._is_tpu = hardware is not None and hardware.architecture == "tpu"
        # Bare figures that a CPU's times are held against are that CPU's, unless they have a GPU's own dtype.
        names_a_gpu = gpu is not None and not (gpu.is_assumed and report.timing and not _has_tf32(hardware))
        self.is_measured = report.timing is not None and not (on_cpu and (names_a_gpu or self._is_tpu))
        self.is_on_gpu = names_a_gpu or (self.is_measured and not on_cpu)
        self.model = None if hardware is None else KernelModel(hardware, report.run, self.is_on_gpu)
        self._loop = None if report.selection else report.timing
        """A wait for the batch belongs to no part of the step."""
        self.seconds = self._measured() if self.is_measured else self._estimated()
        """The whole step, with any wait for its batch."""
        self.pieces.update({each: each.seconds for each in self.work})

    @property
    def trains(self) -> bool:
        return any(each.row.phase == "backward" for each in self.work)

    @property
    def has_a_cpus_kernels(self) -> bool:
        """It is held against a GPU, which would choose others."""
        run = self.report.run
        return self.is_on_gpu and not self.is_measured and not run.dispatched_as and run.device in ("", "cpu", "meta")

    def is_compiled(self, work: Work) -> bool:
        """Its rows are those of the eager code, which is not what runs."""
        timing, compiled = self.report.timing, self.report.run.compiled
        if self._is_tpu or work.is_update:
            return self._is_tpu
        if timing is not None and timing.breakdown != "operator" and not compiled:
            return True
        return any(paths.is_within(work.row.module, path) for path in compiled)

    @property
    def host_seconds(self) -> float:
        """An estimate of what the launches take."""
        return sum(map(self._launching, self.work))

    def modelled(self, work: Work, row: Row | None = None) -> float:
        """The estimated time of the work, or of `row` in its place."""
        assert self.model is not None
        row = row or work.row
        return self.model.seconds(row, all(width % self.model.alignment(row) == 0 for width in work.odd_widths))

    def share_saved(self, work: Work, seconds: float) -> float:
        """If the work's estimate fell to `seconds`. A measured time falls in proportion, but not below that."""
        before = min(self.modelled(work), work.seconds)
        return max(1 - seconds / before, 0.0) if before else 0.0

    def with_overhead(self, saves: Mapping[Work, float]) -> dict[Hashable, float]:
        """The time between operators goes to calling them and freeing their results, so it shrinks with them."""
        shares: dict[Hashable, float] = dict(saves.items())
        if self.is_on_gpu:
            short = {each: gap for each, gap in self._shortfalls().items() if not each.is_update}
            gone = sum(short.get(each, 0.0) * share for each, share in saves.items())
            return shares | {LAUNCHING: gone / (sum(short.values()) or 1.0)}
        spent: dict[tuple[str, str], float] = defaultdict(float)
        saved = spent.copy()
        for each in self.work:
            if each.row.op != OVERHEAD:
                spent[each.pattern, each.row.phase] += each.seconds
                saved[each.pattern, each.row.phase] += each.seconds * saves.get(each, 0.0)
        gaps = {each: (each.pattern, each.row.phase) for each in self.work if each.row.op == OVERHEAD}
        return shares | {each: saved[place] / spent[place] for each, place in gaps.items() if saved[place]}

    def _measured(self) -> float:
        report, timing = self.report, self.report.timing
        assert timing is not None
        if timing.breakdown == "operator":
            for each in self.work:
                each.seconds = sum(row.seconds or 0.0 for row in each.rows)
        elif self.model is not None:
            self._share_places()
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
        self.pieces[WAITING] = (self._loop and self._loop.data_wait) or 0.0
        sending = [each for each in transfers if each.row.communicated_bytes]
        self.pieces[EXPOSED] = sum(each.seconds for each in sending)
        self._scale(dict.fromkeys(sending, 0.0), 0.0)
        if self.is_on_gpu:
            gaps = [each for each in self.work if each.row.op == OVERHEAD]
            idle_seconds = sum(each.seconds for each in gaps)
            self._scale(dict.fromkeys(gaps, 0.0), 0.0)
            self.pieces[READING] = min(idle_seconds, self._lost_to_reads())
            self._share_idle(idle_seconds - self.pieces[READING])
        return (report.seconds or 0.0) + (self._loop.between_steps if self._loop else 0.0)

    def _share_places(self) -> None:
        """Operators have no times of their own, so they share that of the nearest timed module by estimate."""
        timed: dict[tuple[str, str], float] = {}
        for each in self.work:
            if seconds := sum(row.seconds or 0.0 for row in each.rows):
                timed[each.pattern, each.row.phase] = timed.get((each.pattern, each.row.phase), 0.0) + seconds
        sharing: dict[tuple[str, str], dict[Work, float]] = {}
        for each, estimate in self._estimates().items():
            phases = (each.row.phase, "backward") if each.row.phase == "recompute" else (each.row.phase,)
            places = ((path, phase) for path in paths.lineage(each.pattern) for phase in phases)
            holder = next((place for place in places if place in timed), ("", "forward"))
            sharing.setdefault(holder, {})[each] = estimate
        for holder, weights in sharing.items():
            self._scale(weights, timed.get(holder, 0.0))

    def _estimated(self) -> float:
        if self.model is None:
            return 0.0
        for each, seconds in self._estimates().items():
            each.seconds = 0.0 if each.row.is_transfer else seconds
        device = sum(each.seconds for each in self.work)
        self._share_idle(max(self.host_seconds - device, 0.0))
        self.pieces[READING] = self._lost_to_reads()
        self.pieces[WAITING] = (self._loop and self._loop.data_wait) or 0.0
        return device + sum(self.pieces.values())

    def _estimates(self) -> dict[Work, float]:
        """A compiler makes one kernel of the memory-bound operators between two products."""
        seconds = {each: self.modelled(each) for each in self.work}
        for run in neighbours(self.work, lambda each: self.is_compiled(each) and not each.row.macs):
            largest = max(seconds[each] * len(each.rows) / each.row.calls for each in run)
            share = FUSED_PASSES[run[0].row.phase] * largest / (sum(seconds[each] for each in run) or 1.0)
            seconds.update({each: seconds[each] * min(share, 1.0) for each in run})
        return seconds

    def _launching(self, work: Work) -> float:
        """The host's time."""
        if not self.is_on_gpu or not work.runs_a_kernel or (self.is_compiled(work) and not work.row.macs):
            return 0.0
        return work.row.calls * rates().launch_seconds

    def _shortfalls(self) -> dict[Work, float]:
        """How far kernels fall short of their launches."""
        return {each: max(self._launching(each) - each.seconds, 0.0) for each in self.work}

    def _share_idle(self, seconds: float) -> None:
        """Between the optimizer and the rest."""
        short = self._shortfalls()
        in_updates = sum(gap for each, gap in short.items() if each.is_update)
        self.pieces[LAUNCHING_UPDATES] = seconds * in_updates / (sum(short.values()) or 1.0)
        self.pieces[LAUNCHING] = seconds - self.pieces[LAUNCHING_UPDATES]

    def _lost_to_reads(self) -> float:
        """The host runs ahead of the device, and after each read has to start again from behind."""
        if not self.is_on_gpu or not any(each.reads_a_value for each in self.work):
            return 0.0
        last = max(position for position, (each, _) in enumerate(self._order) if each.reads_a_value)
        costs = {each: (self._launching(each), each.seconds, each.row.calls or 1) for each in self.work}
        host = device = 0.0
        for each, row in self._order[last + 1 :] + self._order[: last + 1]:  # One step runs on into the next.
            launching, running, calls = costs[each]
            share = row.calls / calls
            host += launching * share
            device = max(device + running * share, host)
            if each.reads_a_value:
                host = device = device + row.calls * rates().read_seconds
        return max(device - max(self.host_seconds, sum(each.seconds for each in self.work)), 0.0)

    @staticmethod
    def _scale(weights: dict[Work, float], seconds: float) -> None:
        total = sum(weights.values()) or 1.0
        for each, weight in weights.items():
            each.seconds = seconds * weight / total


def _has_tf32(hardware: Hardware | None) -> bool:
    return hardware is not None and "tf32" in hardware.peak_flops
