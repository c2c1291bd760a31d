"""The memory of steps, from parts that recipes and batches share.

An optimizer's state lies under all of forward and backward, and its update starts from what backward leaves. Neither
depends on the batch. So the passes run once for all optimizers, and an update is measured once for all passes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from flopwatch.capture import Observer, Options, Proceed, Session, muted
from flopwatch.counting.count import count_step, described, entered
from flopwatch.counting.counter import session_for
from flopwatch.memory.tracker import MemoryTracker
from flopwatch.planning.fitting.search import Levels
from flopwatch.report.records import Row
from flopwatch.report.report import Report
from flopwatch.state.step import Step
from flopwatch.state.update import Update
from flopwatch.targets.target import Inputs, Target
from flopwatch.torch_internals.dispatch import Args, Kwargs, Operator
from flopwatch.torch_internals.tensors import PLAIN_TENSORS, has_storage, storage_key

_COMMON_VIEWS = ("view", "_unsafe_view", "t", "transpose", "detach", "alias", "expand", "slice", "unsqueeze", "permute")
_SPLITS = frozenset({"aten::unbind", "aten::split", "aten::unsafe_split"})
_VIEWS = frozenset(f"aten::{name}" for name in _COMMON_VIEWS)


class UpdateBytes(NamedTuple):
    state: int = 0
    temporary: int = 0


class Passes(NamedTuple):
    """One run of forward, and in training of backward."""

    report: Report
    """For the peak and the notes."""
    at_start: int
    at_end: int
    by_place: Levels
    updates: dict[str | None, UpdateBytes]
    """By optimizer, and for none."""
    operators: int
    """How many calls the run made."""

    def levels(self, optimizer: str | None) -> Levels:
        state = self.updates[optimizer].state
        levels = {place: level + state for place, level in self.by_place.items()}
        return levels | {"passes": (self.report.peak_bytes or 0) + state, "update": self.update_peak(optimizer)}

    def update_peak(self, optimizer: str | None) -> int:
        return self.at_end + sum(self.updates[optimizer])


class PastCeiling(BaseException):
    """Ends a run whose only question is answered. Like Ctrl-C, it is not for the model to catch."""


class TooLong(BaseException):
    """Ends a run that makes more calls than the search can wait for."""


class Bounds(NamedTuple):
    level: float = math.inf
    operators: float = math.inf


class Runner:
    """It remembers updates, which depend only on the optimizer and on the layout of the weights that train."""

    def __init__(self) -> None:
        self._updates: dict[Hashable, UpdateBytes] = {}
        self.rows: tuple[Row, ...] | None = None
        """Of the first run. No later one is priced."""

    def run(
        self, target: Target, inputs: Inputs, options: Options, optimizers: Sequence[str], bounds: Bounds
    ) -> Passes:
        """Raises PastCeiling or TooLong, if it finds that the run has passed one of its bounds."""
        step = Step(target.model, inputs.args, inputs.kwargs, replace(options, memory=False))
        passes = None
        ending: type[BaseException] = PastCeiling
        # The exception ends inside: its frames hold meta tensors, which the weight-free run would search for.
        with entered(step):
            try:
                passes = self._run_entered(step, optimizers, bounds)
            except (PastCeiling, TooLong) as end:
                ending = type(end)
        if passes is None:
            raise ending
        return passes._replace(report=described(passes.report, step))

    def _run_entered(self, step: Step, optimizers: Sequence[str], bounds: Bounds) -> Passes:
        trackers: list[_Tracker] = []

        def observers() -> list[Observer]:
            trackers[:] = [_Tracker((step.args, step.kwargs), bounds)]
            return [*trackers] if self.rows is None else [*trackers, _Muting()]

        report = count_step(step, observers)
        self.rows = report.rows if self.rows is None else self.rows
        trained = [weight for weight in step.snapshot.parameters() if weight.grad is not None] if optimizers else []
        layouts = tuple((_layout(weight), _layout(weight.grad)) for weight in trained)
        updates: dict[str | None, UpdateBytes] = {None: UpdateBytes()}
        for name in optimizers:
            if (name, layouts) not in self._updates:
                self._updates[name, layouts] = _update_bytes(trained, replace(step.options, optimizer=name))
            updates[name] = self._updates[name, layouts]
        tracker = trackers.pop()
        return Passes(report, *tracker.levels(), updates, tracker.operators)


def _layout(tensor: Any) -> tuple[Any, ...]:
    return type(tensor), tensor.dtype, tensor.shape, tensor.stride() if has_storage(tensor) else tensor.layout


def _update_bytes(weights: Sequence[Tensor], options: Options) -> UpdateBytes:
    """Of the second update, since the first also makes the state. The weights have their gradients."""
    update = Update(options)
    update.after_backward(weights)
    with session_for(None, options, MemoryTracker((), update.optimizer), _Muting()) as session:
        update.after_backward(weights)
    update.close()
    memory = session.report().memory
    assert memory is not None
    at_start, peak = memory.curve[0][1], max(level for _, level in memory.curve)
    return UpdateBytes(at_start - memory.parameters - memory.gradients, peak - at_start)


class _Tracker(MemoryTracker):
    """Also keeps the highest level in each place, which two batches share even where their operators differ."""

    def __init__(self, inputs: Any, bounds: Bounds) -> None:
        super().__init__(inputs)
        self._ceiling, self._most_operators = bounds
        self._is_past, self.operators = False, 0
        self._highest: dict[Hashable, int] = {}

    def around_operator(self, proceed: Proceed, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        self.operators += _pieces(operator, args, kwargs) if operator.name in _SPLITS else 1
        if self.operators > self._most_operators:
            self._most_operators = math.inf  # What cleans up on the way out may call more.
            raise TooLong
        if operator.name in _VIEWS and self._knows(args[0]):  # Half of all calls, and none can raise the level.
            return proceed(operator, args, kwargs)
        result = super().around_operator(proceed, operator, args, kwargs)
        place, (at_start, level) = self._place(), self._live.levels()
        if level > self._highest.get(place, 0):
            self._highest[place] = level
            self._is_past |= at_start + level > self._ceiling
        if self._is_past and place[1] == "backward":  # A forward that is cut short may leave a library's state behind.
            raise PastCeiling
        return result

    def levels(self) -> tuple[int, int, Levels]:
        """At the start, at the end, and by place."""
        at_start, more = self._live.levels()
        return at_start, at_start + more, {place: at_start + level for place, level in self._highest.items()}

    def _knows(self, tensor: Tensor) -> bool:
        return type(tensor) in PLAIN_TENSORS and has_storage(tensor) and storage_key(tensor) in self._live.blocks


def _pieces(operator: Operator, args: Args, kwargs: Kwargs) -> int:
    """A loop over tokens often starts with one call that makes a view of each, and that takes as long as many."""
    size = args[1] if "split" in operator.name and len(args) > 1 and isinstance(args[1], int) else 1
    length: int = args[0].shape[operator.argument("dim", args, kwargs) or 0] if args[0].ndim else 1
    return max(1, length // max(1, size))


class _Muting(Observer):
    """Memory needs no tally and no prices, which take a fifth of a count's time."""

    def start(self, session: Session, undo: ExitStack) -> None:
        undo.enter_context(muted())
