"""The memory of training steps, from parts that recipes and batches share.

An optimizer's state lies under all of forward and backward, and its update starts from what backward leaves. Neither
depends on the batch. So the passes run once for all optimizers, and each update is measured once for all passes.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from flopwatch.capture import Observer, Options, Proceed, Session, muted
from flopwatch.counting.count import count_step, described, entered
from flopwatch.counting.counter import session_for
from flopwatch.memory.tracker import MemoryTracker
from flopwatch.planning.fitting.search import Levels
from flopwatch.report.report import Report
from flopwatch.state.step import Step
from flopwatch.state.update import Update
from flopwatch.targets.target import Inputs, Target
from flopwatch.torch_internals.dispatch import Args, Kwargs, Operator


class UpdateBytes(NamedTuple):
    state: int
    temporary: int


class Passes(NamedTuple):
    """One run of forward and backward."""

    peak: int
    at_start: int
    at_end: int
    by_place: Levels
    updates: dict[str, UpdateBytes]

    def levels(self, optimizer: str) -> Levels:
        state = self.updates[optimizer].state
        levels = {place: level + state for place, level in self.by_place.items()}
        return levels | {"passes": self.peak + state, "update": self.update_peak(optimizer)}

    def update_peak(self, optimizer: str) -> int:
        return self.at_end + sum(self.updates[optimizer])


class Trainer:
    """Runs one loaded model, before and after checkpointing or a chunked loss is put in."""

    def __init__(self, options: Options, optimizers: Sequence[str]) -> None:
        self._options = replace(options, backward=True, memory=False)
        self._optimizers = optimizers
        self._updates: dict[Hashable, dict[str, UpdateBytes]] = {}
        self.report: Report | None = None
        """Of the first run, for its notes. Later ones price nothing, which saves a fifth of their time."""

    def run(self, target: Target, inputs: Inputs) -> Passes:
        step = Step(target.model, inputs.args, inputs.kwargs, self._options)
        trackers: list[_Tracker] = []

        def observers() -> list[Observer]:
            trackers.append(_Tracker((step.args, step.kwargs)))
            return [trackers[-1], *([] if self.report is None else [_Muting()])]

        with entered(step):
            report = count_step(step, observers)
            # Some ways of checkpointing cut weights off from their gradients.
            trained = tuple(weight.grad is not None for weight in step.snapshot.parameters())
            if trained not in self._updates:
                self._updates[trained] = {name: _update_bytes(step, name) for name in self._optimizers}
        self.report = self.report or described(report, step)
        assert report.peak_bytes is not None
        return Passes(report.peak_bytes, *trackers[-1].levels(), self._updates[trained])


def _update_bytes(step: Step, optimizer: str) -> UpdateBytes:
    """Of the second update, since the first also makes the state. The weights have their gradients."""
    update = Update(replace(step.options, optimizer=optimizer))
    update.after_backward(step.snapshot.parameters())
    with session_for(None, step.options, MemoryTracker((), update.optimizer), _Muting()) as session:
        update.after_backward(())
    update.close()
    memory = session.report().memory
    assert memory is not None
    at_start, peak = memory.curve[0][1], max(level for _, level in memory.curve)
    return UpdateBytes(at_start - memory.parameters - memory.gradients, peak - at_start)


class _Tracker(MemoryTracker):
    """Also keeps the highest level in each place, which two batches share even where their operators differ."""

    def __init__(self, inputs: Any) -> None:
        super().__init__(inputs)
        self._highest: dict[Hashable, int] = {}

    def around_operator(self, proceed: Proceed, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        result = super().around_operator(proceed, operator, args, kwargs)
        if not operator.returns_aliases:
            place, level = self._place(), self._live.levels()[1]
            if level > self._highest.get(place, 0):
                self._highest[place] = level
        return result

    def levels(self) -> tuple[int, int, Levels]:
        """At the start, at the end, and by place."""
        at_start, more = self._live.levels()
        return at_start, at_start + more, {place: at_start + level for place, level in self._highest.items()}


class _Muting(Observer):
    def start(self, session: Session, undo: ExitStack) -> None:
        undo.enter_context(muted())
