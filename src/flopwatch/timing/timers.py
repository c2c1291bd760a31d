"""Observers that cut a run into consecutive laps, and charge each to a place or to an operator's call."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from flopwatch.capture import Inventory, Observer, Patch, Proceed, Session
from flopwatch.report import paths
from flopwatch.report.records import OVERHEAD, Place, Timing
from flopwatch.report.report import Report, with_notes
from flopwatch.rules.tally import BETWEEN_OPERATORS, Entry
from flopwatch.timing.clock import Clock, Mark
from flopwatch.timing.head_start import HeadStart
from flopwatch.torch_internals import compiler
from flopwatch.torch_internals.autograd import current_node, is_accumulator, nodes_behind
from flopwatch.torch_internals.dispatch import Args, Kwargs, Operator, without_modes

Lap = tuple[Mark, Mark, float, bool]
"""A start, an end, the seconds between that measuring is known to cost, and whether a launch may lie between."""

_MAX_UNREAD = 2048
# That cost is an estimate, and must not wipe out a lap.
_LEAST_SHARE = 0.1
_KERNELS_ONLY = (
    "The device was kept busy before each operator, so that its launch is not in its time. That also hides most of "
    "the time in which the device would wait for the host, so a step of small kernels reads fast."
)
_NO_RECOMPILING = Patch(
    partial(compiler.in_stance, "eager_on_recompile"),
    'The compiler\'s stance, as `"eager_on_recompile"`',
    during="Timing the modules of compiled code",
    why="Compiled code runs as it is, and the timer's own code is never compiled.",
    module=compiler.COMPILER,
)
_DISABLED_STAYS_EAGER = Patch.replacing(
    *compiler.STANCE_CALLBACK,
    compiler.keeping_disabled,
    during="Timing the modules of compiled code",
    why="That stance would run compiled code inside a block where the compiler is disabled.",
    is_optional=True,
)


class _Timer(Observer):
    """Ends a lap at each move, charges it to the place that is left, and skips its own work. Make it the last observer.

    Laps are read late and in bulk, so that a device is not waited for while it works.
    """

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._place: Place = ("", "forward")
        self._callers: list[Place] = []
        self._unread: deque[tuple[Entry, Lap]] = deque()
        self._seconds: dict[Entry, float] = {}
        self._is_running = False
        self._last: Mark = None
        self._late_seconds = 0.0
        self.module_calls: Counter[str] = Counter()
        self.gradients: list[tuple[int, int]] = []
        """For each backward pass: how many tensors it leads to, and how many of them have a gradient already."""

    def start(self, session: Session, undo: ExitStack) -> None:
        self._session, self._is_running = session, True
        undo.callback(vars(self).update, _is_running=False)
        undo.callback(self.before_move)
        self._skip()

    def before_move(self, own_cost: float = 0.0) -> None:
        self._unread.append(((self._place, BETWEEN_OPERATORS), self._lap(own_cost)))

    def after_move(self, levels: int) -> None:
        if levels > 0:
            self._callers.append(self._place)
        caller = self._callers.pop() if levels < 0 else None
        # Nothing tells when a recomputation ends, so the running node's time goes on after each module.
        self._arrive(caller if current_node() is not None else None)
        if levels > 0:
            self.module_calls[self._place[0]] += 1

    def around_backward(self, proceed: Proceed, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Python sees no node start unless it has a hook, and hooks on modules' tensors miss some."""
        self.before_move()
        caller = self._place
        with ExitStack() as hooks:
            hooks.callback(self._arrive, caller)
            self._follow_graph(roots, hooks)
            hooks.callback(self.before_move)
            self._arrive(caller if self._session.depth else (caller[0], "backward"))
            return proceed(roots, *args, **kwargs)

    def _follow_graph(self, roots: Any, hooks: ExitStack) -> None:
        nodes = nodes_behind(roots)
        for node in nodes:
            hooks.callback(node.register_prehook(self._start_node).remove)
        if current_node() is None:
            leaves = [node.variable for node in nodes if is_accumulator(node)]
            self.gradients.append((len(leaves), sum(leaf.grad is not None for leaf in leaves)))

    def _start_node(self, gradients: object) -> None:
        self.before_move()
        self._arrive()

    def _arrive(self, place: Place | None = None) -> None:
        self._place = place or self._session.place()
        self._skip()

    def _lap(self, own_cost: float = 0.0, may_be_late: bool = False) -> Lap:
        """End the running lap, and start the next. It is late if the device began it before the host ended it."""
        start, self._last = self._last, self.clock.mark()
        return start, self._last, own_cost, may_be_late and self.clock.has_reached(start)

    def _skip(self) -> None:
        """Throw the running lap away: it was flopwatch's own work."""
        if len(self._unread) > _MAX_UNREAD:
            self._read(only_finished=True)
        self._last = self.clock.mark()

    def _read(self, only_finished: bool = False) -> dict[Entry, float]:
        unread, totals, clock = self._unread, self._seconds, self.clock
        while unread and (not only_finished or clock.has_reached(unread[0][1][1])):
            entry, (start, end, own_cost, is_late) = unread.popleft()
            seconds = clock.between(start, end)
            seconds = max(seconds - own_cost, seconds * _LEAST_SHARE)
            totals[entry] = totals.get(entry, 0.0) + seconds
            self._late_seconds += seconds * is_late
        return totals


class ModuleTimer(_Timer):
    """Times places inside `with timer.session:`, which counts nothing.

    `inventory` is that of a session that has been reported, so that both give modules the same names.
    """

    def __init__(self, inventory: Inventory, clock: Clock, may_be_compiled: bool = True) -> None:
        super().__init__(clock)
        self._may_be_compiled = may_be_compiled
        self.session = Session(observers=[self], inventory=inventory)

    def start(self, session: Session, undo: ExitStack) -> None:
        if self._may_be_compiled:
            undo.enter_context(_NO_RECOMPILING)
            undo.enter_context(_DISABLED_STAYS_EAGER)
        super().start(session, undo)

    def seconds(self) -> dict[Place, float]:
        """Each place that was really called. It holds the time of the submodules that were inlined into it."""
        places: dict[Place, float] = {}
        for (charged, _), seconds in self._read().items():
            place = self._called_place(charged)
            places[place] = places.get(place, 0.0) + seconds
        return places

    def _called_place(self, place: Place) -> Place:
        path, phase = place
        while path and path not in self.module_calls:  # Gradients accumulate at a weight's owner, called or not.
            path = paths.parent_of(path)
        return self.session.inventory.final_path(path), phase


class ModeCosts(NamedTuple):
    """The seconds that a dispatch mode adds to each call, where no clock in its handler can tell them apart."""

    reaching_handler: float = 0.0
    calling_operator: float = 0.0


class OperatorTimer(_Timer):
    """Gives a session's report the times of the one pass that it saw."""

    def __init__(self, clock: Clock, head_start: HeadStart | None = None, costs: ModeCosts | None = None) -> None:
        super().__init__(clock)
        self._head_start = head_start
        self._hides_launches = head_start is not None and head_start.is_given
        if not clock.is_host:  # What the host spends on a call is no part of the device's time.
            costs = ModeCosts(calling_operator=head_start.marks_cost if head_start else 0.0)
        self._costs = measured_mode_costs() if costs is None else costs
        self._unclaimed: list[Lap] = []
        """Laps whose call is not known yet."""

    def around_recording(self, proceed: Callable[[], Any], is_operator: bool) -> Any:
        own_cost = self._costs.reaching_handler * is_operator
        if is_operator and not self._session.is_muted:
            self.before_move(own_cost)
        else:  # Declared work: all of its time goes to the call that follows.
            self._unclaimed.append(self._lap(own_cost, self._hides_launches))
        try:
            return proceed()
        finally:
            if self._unclaimed and not self._session.is_muted:
                self.after_call((self._place, BETWEEN_OPERATORS))
            self._skip()

    def around_operator(self, proceed: Proceed, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        if self._head_start is not None:
            self._head_start.give(operator.name)
        self._skip()
        result = proceed(operator, args, kwargs)
        *_, is_late = lap = self._lap(self._costs.calling_operator, self._hides_launches)
        self._unclaimed.append(lap)
        if is_late and self._head_start is not None:
            self._head_start.lengthen(operator.name)
        return result

    def after_call(self, entry: Entry, *call: Any) -> None:  # type: ignore[override]
        self._unread += [(entry, lap) for lap in self._unclaimed]
        self._unclaimed.clear()

    def before_report(self) -> None:
        if self._is_running:
            self.before_move()
        for entry, seconds in self._read().items():
            self._session.tally.add(entry, times=0, seconds=seconds)
        self._seconds.clear()

    def finish(self, report: Report) -> Report:
        method = f"One pass, in {self.clock.name}, timed while it was counted, and so run eagerly. "
        if self._hides_launches:
            method += _KERNELS_ONLY
        else:
            method += "The counter's own work is left out, but a step of small operators still reads slow."
        timing = Timing(method=method, repeats=(sum(row.seconds or 0.0 for row in report.rows),))
        self._skip()
        return with_notes(replace(report, timing=timing), *self.notes(report))

    def notes(self, report: Report) -> list[str]:
        """What the times of this pass's operators hold beside their kernels."""
        in_operators = sum(row.seconds or 0.0 for row in report.rows if row.op != OVERHEAD)
        late_share = min(self._late_seconds / (in_operators or 1.0), 1.0)
        return [] if self._head_start is None else self._head_start.notes(late_share)


@cache
def measured_mode_costs() -> ModeCosts:
    """Compares a trivial operator with and without a session. The quickest of a few rounds is the least disturbed."""
    calls, rounds = 30, []
    with without_modes(), torch.inference_mode(False):
        tensor = torch.ones(1, device="cpu", dtype=torch.float32)
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(calls):
                tensor.add(tensor)
            plain = time.perf_counter() - start
            with Session(observers=[timer := OperatorTimer(Clock(), costs=ModeCosts())]):
                timer._skip()
                for _ in range(calls):
                    tensor.add(tensor)
                seconds = dict(timer._read())
            rounds.append((plain, seconds.pop((timer._place, BETWEEN_OPERATORS)), sum(seconds.values())))
    plain, between, within = (min(column) / calls for column in zip(*rounds, strict=True))
    return ModeCosts(between, max(within - plain, 0.0))
