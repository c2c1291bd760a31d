"""Counter and Profiler: watch any code as it really runs."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Any

from torch import nn

from flopwatch.capture import Observer, Options, Scope, Session
from flopwatch.counting.compiled import CompiledModules
from flopwatch.counting.experts import ActiveParameters
from flopwatch.counting.model_parallel import ModelParallel
from flopwatch.counting.reads import Reads
from flopwatch.counting.written_attention import WrittenAttention
from flopwatch.errors import FlopwatchError, UncountedError, UncountedWarning
from flopwatch.memory.tracker import MemoryTracker
from flopwatch.report.records import Attention
from flopwatch.report.report import Report
from flopwatch.state.batch import FirstBatch
from flopwatch.state.step import Step
from flopwatch.timing.clock import clock_of
from flopwatch.timing.data_wait import DataWait
from flopwatch.timing.head_start import HeadStart
from flopwatch.timing.timers import OperatorTimer
from flopwatch.torch_internals.sharding import is_distributed
from flopwatch.weight_free.run import current_weight_free


def session_for(model: nn.Module | None, options: Options, *more: Observer, step: Step | None = None) -> Session:
    """A session with the observers that a whole report needs. It is weight-free inside a weight-free run."""
    observers: list[Observer] = [FirstBatch()]
    if step is not None:
        observers = [step.snapshot, FirstBatch(step.args, step.kwargs, step.padding)]
    observers += [ActiveParameters(), Reads()]
    observers.append(CompiledModules(step and step.function))
    if is_distributed():
        observers.append(ModelParallel(() if step is None else (step.args, step.kwargs)))
    if options.attention == "masked":
        observers.append(WrittenAttention())
    if (weight_free := current_weight_free()) is not None:
        observers.append(weight_free)
    if options.memory:
        observers.append(MemoryTracker() if step is None else MemoryTracker((step.args, step.kwargs), step.optimizer))
    return Session(model, options, [*observers, *more])


def announce_uncounted(report: Report, strict: bool, stacklevel: int = 3) -> None:
    """Raise or warn, once, if the totals are incomplete. `stacklevel=3` points at the caller's caller."""
    uncounted = report.uncounted
    if not uncounted:
        return
    reasons = report.uncounted_reasons
    listing = "; ".join(f"{op} x{calls} ({reasons[op]})" for op, calls in uncounted.items())
    message = f"The totals leave out {listing}. Price the work with flopwatch.rule or flopwatch.declare."
    if strict:
        raise UncountedError(message)
    warnings.warn(message, UncountedWarning, stacklevel=stacklevel)


class Counter(Scope):
    """Counts the operators that this thread runs inside a `with` block, and changes nothing about them.

    `model` gives the modules their names. Without it, the modules that the block calls are named as they come.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        attention: Attention = "dense",
        memory: bool = False,
        strict: bool = False,
    ) -> None:
        self._model = model
        self._options = Options(attention=attention, memory=memory, strict=strict)
        self._session: Session | None = None
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        """The last block's work. Inside the block, the work so far."""
        if self._session is not None:
            return self._session.report()
        if self._report is None:
            raise FlopwatchError("Nothing has been counted yet. Run the model inside `with counter:` first.")
        return self._report

    def _set_up(self, undo: ExitStack) -> None:
        if self._session is not None:
            raise FlopwatchError("This Counter is already counting. Make a second one to count a part of the block.")
        session = session_for(self._model, self._options, *self._timers())
        undo.callback(self._finish, session)
        self._session = undo.enter_context(session)

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        if self._session is not None:
            super().__exit__(kind, error, trace)
            if kind is None:
                announce_uncounted(self.report, self._options.strict)

    def _finish(self, session: Session) -> None:
        self._session = None
        self._report = session.report()

    def _timers(self) -> list[Observer]:
        return []


class Profiler(Counter):
    """A Counter that also times the block: by module, operator and phase.

    The times come from the one pass that is counted, in which compiled code runs eagerly. Where a step can be repeated,
    `profile` is more exact.
    """

    def _timers(self) -> list[Observer]:
        if current_weight_free() is not None:
            return []
        clock = clock_of(self._model)
        return [OperatorTimer(clock, HeadStart(clock)), DataWait(clock)]
