"""Runs work again and again until its median is settled: a step to warm it up, whole, by module and by operator."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from flopwatch.capture import COMPILED_CODE, LOADING, Inventory, Session
from flopwatch.progress import Progress
from flopwatch.report.records import Place, Timing
from flopwatch.report.report import Report, with_notes
from flopwatch.state.step import Step
from flopwatch.timing import fitting
from flopwatch.timing.clock import clock_for
from flopwatch.timing.compile_history import CompileHistory
from flopwatch.timing.compiled import EagerStep, KernelTimer, KernelTimes, with_kernel_times
from flopwatch.timing.data_wait import DataWait, LoaderLeftOut, with_mean_wait
from flopwatch.timing.head_start import HeadStart
from flopwatch.timing.timers import ModuleTimer, OperatorTimer
from flopwatch.torch_internals.compile_log import failed_guard_counts
from flopwatch.torch_internals.profiler import is_torch_profiler_running
from flopwatch.torch_internals.sharding import is_distributed


@dataclass(frozen=True, kw_only=True)
class Effort:
    """How long to go on. The seconds are wall-clock time, with whatever surrounds each measurement."""

    at_least: int = 3
    at_most: int = 200
    least_seconds: float = 0.1
    """Short work is repeated this long even if it looks settled, since one disturbance can span many repeats."""
    most_seconds: float = 2.0
    tolerance: float = 0.01
    """The median is settled when its standard error is this share of it."""
    in_lockstep: int = 5
    """The count when several ranks run: each judging for itself, one would wait for ever in a collective."""

    @classmethod
    def exactly(cls, count: int) -> Effort:
        return cls(at_least=count, at_most=count, in_lockstep=count)


def repeat(measure: Callable[[], float], effort: Effort, on_repeat: Callable[[int], None] | None = None) -> list[float]:
    """What `measure` returned each time. `on_repeat` gets the number of each repeat, from 1, before it starts."""
    if _has_other_ranks():
        effort = Effort.exactly(effort.in_lockstep)
    values: list[float] = []
    start = time.perf_counter()
    while not _is_enough(values, time.perf_counter() - start, effort):
        if on_repeat is not None:
            on_repeat(len(values) + 1)
        values.append(measure())
    return values


def _is_enough(values: Sequence[float], elapsed: float, effort: Effort) -> bool:
    if len(values) < effort.at_least:
        return False
    if len(values) >= effort.at_most or elapsed >= effort.most_seconds:
        return True
    return elapsed >= effort.least_seconds and _is_settled(values, effort.tolerance)


def _is_settled(values: Sequence[float], tolerance: float) -> bool:
    if len(values) < 5:
        return False
    low, median, high = statistics.quantiles(values, n=4)
    # For normal noise the median's standard error is 1.253 sigma / sqrt(n), and the quartiles are 1.349 sigma apart.
    return bool(0.93 * (high - low) / len(values) ** 0.5 <= tolerance * median)


def _has_other_ranks() -> bool:
    return is_distributed() and torch.distributed.get_world_size() > 1


T = TypeVar("T")

# The JIT optimises, and CUDA graphs are recorded, in the second call.
_WARM_UP = Effort(at_least=2, at_most=10, least_seconds=0.1, most_seconds=0.1, in_lockstep=3)
_STEPS = Effort()
_SECONDS_PER_BREAKDOWN = 2.0
_RECOMPILED = (
    "Code was compiled again for this profile, which is among the recompilations. If the model had run before, that "
    "may have been with other inputs or in another gradient mode."
)


class Passes:
    """Times a step that has been entered and counted."""

    def __init__(self, step: Step, counted: Report, progress: Progress) -> None:
        self._step = step
        self._counted = counted
        self._progress = progress
        self._clock = clock_for(counted.run.device)
        self._head_start = HeadStart(self._clock)
        self._notes: list[str] = []
        self._operator_notes: list[str] = []
        self._waits: list[DataWait] = []
        self._is_compiled = False

    def timed_report(self, warmup: int | None, repeats: int | None) -> Report:
        failed_guards = failed_guard_counts()
        with COMPILED_CODE.listening(self._note_compiled_code):
            self._repeat("Warming up", self._time_step, _WARM_UP if warmup is None else Effort.exactly(warmup))
            steps = self._repeat("Timing", self._time_step, _STEPS if repeats is None else Effort.exactly(repeats))
        count = max(1, min(len(steps), 5, int(_SECONDS_PER_BREAKDOWN / (statistics.median(steps) or 1.0))))
        effort = replace(Effort.exactly(count), in_lockstep=min(len(steps), 3))
        whole = f"Whole steps in {self._clock.name}, with nothing attached."

        if self._is_compiled:
            report = self._compiled_report(Timing(method=whole, repeats=tuple(steps)), effort)
            self._notes += [_RECOMPILED] * (failed_guard_counts() != failed_guards)
        else:
            method = f"{whole} Modules and operators were timed in further passes, and scaled to add up to it."
            passes = self._collect("Timing operators", self._time_operators, effort)
            operators = fitting.least_disturbed([seconds for seconds, _ in passes])
            places = self._place_seconds(passes[0][1], effort)
            timing = Timing(method=method, repeats=tuple(steps))
            report = fitting.with_operator_times(self._counted, timing, places, operators, self._clock)

        if is_torch_profiler_running():
            self._notes.append("torch.profiler was running, and its overhead is in the times.")
        report = with_notes(report, *self._notes, *self._operator_notes)
        return with_mean_wait(report, self._waits[-len(steps) :])

    def _note_compiled_code(self, runs_compiled: bool) -> None:
        self._is_compiled |= runs_compiled

    def _time_step(self) -> float:
        """The passes that share a step's time out leave the waits for batches out, and so must the whole steps."""
        self._waits.append(wait := DataWait(self._clock))
        self._prepare()
        with LOADING.listening(wait.around_loading):
            seconds = self._clock.time(self._step)
        return seconds - (wait.seconds or 0.0)

    def _place_seconds(self, inventory: Inventory, effort: Effort) -> dict[Place, float]:
        def time_modules() -> dict[Place, float]:
            self._prepare()
            timer = ModuleTimer(inventory, self._clock, may_be_compiled=False)
            with timer.session:
                self._step()
            return timer.seconds()

        return fitting.least_disturbed(self._collect("Timing modules", time_modules, effort))

    def _time_operators(self) -> tuple[dict[fitting.RowKey, float], Inventory]:
        self._prepare()
        timer = OperatorTimer(self._clock, self._head_start)
        with Session(self._step.module, self._step.options, [timer]) as session:
            self._step()
        report = session.report()
        self._operator_notes = timer.notes(report)  # The last pass has the best head starts.
        if abs(report.macs - self._counted.macs) > 0.01 * self._counted.macs:
            self._notes.append("The work changes from step to step, so the timed steps differ from the counted one.")
        return fitting.seconds_by_row(report.rows), session.inventory

    def _compiled_report(self, timing: Timing, effort: Effort) -> Report:
        """Compiled code hides its modules, their names and their order, so an eager pass comes first."""
        self._progress.update("Following modules")
        self._prepare()
        with Session(self._step.module, self._step.options, [eager := EagerStep(), LoaderLeftOut()]) as session:
            self._step()
        operations = eager.operations()

        def time_kernels() -> KernelTimes:
            self._prepare()
            timer = KernelTimer(session.inventory, self._clock)
            with timer.session:
                self._step()
            return timer.times(operations)

        passes = self._collect("Timing kernels", time_kernels, effort)
        report = with_kernel_times(self._counted, timing, passes, "in further passes")
        return CompileHistory().added_to(report, eager.functions(), is_whole_process=False)

    def _prepare(self) -> None:
        self._step.rewind(stays_warm=True)
        self._clock.wait()

    def _repeat(self, stage: str, measure: Callable[[], float], effort: Effort) -> list[float]:
        total = effort.at_most if effort.at_least == effort.at_most else None
        return repeat(measure, effort, lambda number: self._progress.update(stage, number, total))

    def _collect(self, stage: str, run_pass: Callable[[], T], effort: Effort) -> list[T]:
        results: list[T] = []

        def measure() -> float:
            results.append(run_pass())
            return 0.0

        self._repeat(stage, measure, effort)
        return results
