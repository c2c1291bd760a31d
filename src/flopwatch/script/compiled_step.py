"""The compiled code of a script. Clocks at its kernels would slow the timed step, so they go on a later one like it."""

from __future__ import annotations

from collections.abc import Mapping

from flopwatch.report.records import Place, Timing
from flopwatch.report.report import Report
from flopwatch.timing.compile_history import CompileHistory, Functions
from flopwatch.timing.compiled import NO_KERNELS, EagerStep, KernelTimer, with_coarse_times, with_kernel_times
from flopwatch.timing.origins import Operation
from flopwatch.torch_internals.inductor import has_wrappers

_NO_LATER_STEP = "The parts of compiled modules have no times. That takes one more step like the timed one."


class CompiledStep:
    def __init__(self) -> None:
        self.history = CompileHistory()
        self._eager: EagerStep | None = None
        self._functions: Functions = {}
        self._operations: list[Operation] = []
        self._waiting: tuple[Report, Timing] | None = None

    @property
    def wants_kernels(self) -> bool:
        """The step has its time, and waits for that of its parts."""
        return self._waiting is not None

    def observer(self) -> EagerStep:
        """For the counted step."""
        self._eager, self._waiting = EagerStep(), None
        return self._eager

    def counted(self) -> None:
        eager, self._eager = self._eager, None  # It would keep the model alive.
        if eager is not None and eager.has_compiled_code:
            self._functions, self._operations = eager.functions(), eager.operations()

    def timed(self, counted: Report, timing: Timing, places: Mapping[Place, float]) -> Report:
        """The report that stands unless `with_kernels` follows."""
        self._waiting = (counted, timing) if has_wrappers() else None
        return with_coarse_times(counted, timing, places, _NO_LATER_STEP if self._waiting else NO_KERNELS)

    def with_kernels(self, timer: KernelTimer, step: int) -> Report:
        assert self._waiting is not None
        return with_kernel_times(*self._waiting, [timer.times(self._operations)], f"in step {step}")

    def added_to(self, report: Report, step: int) -> Report:
        self.history.step_ended(step)
        if not self._functions and not report.run.compiled:
            return report
        return self.history.added_to(report, self._functions, is_whole_process=True)
