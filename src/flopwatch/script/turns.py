"""Times what a script's loop does beside its steps: waiting for batches, and all else. A turn is a step and its gap.

One turn says little of a loader, whose workers deliver in bursts and fill their queue while a step is counted. So the
turns after the timed one are followed too, with a few marks each.
"""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from flopwatch.capture import LOADING
from flopwatch.render import units
from flopwatch.report.records import OVERHEAD, Row
from flopwatch.report.report import Report, with_notes
from flopwatch.timing.clock import Clock, Mark
from flopwatch.timing.fitting import ALL_OPERATORS

Kind = Literal["waiting", "between", "in_script"]

_MOST_TURNS = 200
_SETTLING_SECONDS = 10.0
# Less time than this is the ordinary cost of a loop's Python.
_LONG_SECONDS, _LONG_SHARE = 0.01, 0.2
_MEAN = "The data wait is the mean of {}, wherever in them the loader was called. Its work is in no row."
_INSIDE = "Inside the step, the script's own code took {} with no operator running. That is taken out of the rows."
_BETWEEN = (
    "The script's{} code between two steps took {}, and is left out of the rows. So is any arithmetic there, such as a "
    "product ahead of the step's first module call."
)
_UNEXPLAINED = (
    "No loader that flopwatch knows explains that time. If it goes to making batches, use a DataLoader or a function "
    "named get_batch, and it is reported as data wait."
)
_UNSETTLED = (
    "The loader's workers had loaded ahead, and too few steps followed to use that up. A long run may wait more."
)


@dataclass
class _Turn:
    step: int
    waiting: float = 0.0
    between: float = 0.0
    in_script: float = 0.0
    """Inside the step, and outside its module calls, backward passes, updates and waits."""
    waits: int = 0


class Turns:
    """It does nothing before `begin`."""

    def __init__(self) -> None:
        self._clock: Clock | None = None
        self._turns: list[_Turn] = []
        self._is_in_step = self._is_waiting = False
        self._working = 0
        self._lap: tuple[Kind, Mark] | None = None
        self._gap: list[tuple[_Turn, Kind, Mark, Mark]] = []
        """The laps since the step last ran, which an evaluation may turn out to own."""
        self._unread: deque[tuple[_Turn, Kind, Mark, Mark]] = deque()
        self._timed_step = self._batches_ahead = self._workers = 0
        self._timed_at = self._counted_overhead = 0.0

    def begin(self, step: int, clock: Clock) -> None:
        """The counted step starts."""
        self._clock, self._turns, self._timed_step = clock, [_Turn(step)], step
        self._lap, self._gap, self._unread = None, [], deque()

    def counted(self, report: Report) -> None:
        self._counted_overhead = sum(row.seconds or 0.0 for row in _at_root(report) if row.op == OVERHEAD)

    def timed(self, step: int) -> None:
        self._timed_step, self._timed_at = step, time.monotonic()

    def next_turn(self, step: int) -> None:
        self.stop_lap()
        self._keep_gap()
        if self._is_following:
            self._turns.append(_Turn(step))
            self._read(only_finished=True)

    def set_in_step(self, is_in_step: bool) -> None:
        self.stop_lap()
        self._is_in_step = is_in_step
        if is_in_step:
            self._keep_gap()
        self._start_lap()

    def forget_gap(self) -> None:
        """It led to an evaluation."""
        self._gap.clear()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around a top-level call, a backward pass or an update, with flopwatch's own work for it."""
        self.stop_lap()
        self._working += 1
        self._is_waiting = False
        try:
            yield
        finally:
            self._working -= 1
            self._start_lap()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.stop_lap()
        self._is_waiting = True
        self._start_lap()
        try:
            yield
        finally:
            self.stop_lap()
            self._is_waiting = False
            if self._is_following:
                self._batches_ahead = max(self._batches_ahead, LOADING.workers.batches_ahead)
                self._workers = max(self._workers, LOADING.workers.number)
            self._start_lap()

    def stop_lap(self) -> None:
        if self._lap is not None and self._clock is not None:
            (kind, start), self._lap = self._lap, None
            (self._unread if self._is_in_step else self._gap).append((self._turns[-1], kind, start, self._clock.mark()))

    @property
    def is_settled(self) -> bool:
        """Whether more turns would tell little more, or take too long."""
        if not self._batches_ahead or not self._is_following or time.monotonic() - self._timed_at > _SETTLING_SECONDS:
            return True
        return sum(turn.waits for turn in self._steady_turns()) >= 2 * self._batches_ahead

    def added_to(self, report: Report) -> Report:
        if report.timing is None or len(self._turns) < 2:
            return report
        self._read()
        timed = next((turn for turn in self._turns if turn.step == self._timed_step), self._turns[0])
        steady = self._steady_turns()
        turns = steady or self._turns[1:-1] or self._turns[:1]
        wait = statistics.fmean(turn.waiting for turn in turns) if any(turn.waits for turn in turns) else None
        between = statistics.fmean(turn.between for turn in turns)
        long = max(_LONG_SECONDS, _LONG_SHARE * ((report.seconds or 0.0) + between + (wait or 0.0)))

        report, inside = self._without_script_time(report, timed, long)
        notes = [] if wait is None else [_MEAN.format(units.plural(len(turns), "step"))]
        notes += [_UNSETTLED] * (self._batches_ahead > 0 and not steady)
        notes += [f"{_INSIDE.format(units.seconds(inside))} {_UNEXPLAINED}"] * (inside > 0)
        gap = _BETWEEN.format("" if wait is None and not inside else " other", units.seconds(between))
        notes.append(f"{gap} {_UNEXPLAINED}" if between >= long else gap)
        assert report.timing is not None
        outside = between + inside + (wait or 0.0)
        timing = replace(report.timing, data_wait=wait, between_steps=outside, loader_workers=self._workers)
        return with_notes(replace(report, timing=timing), *notes)

    @property
    def _is_following(self) -> bool:
        return 0 < len(self._turns) <= _MOST_TURNS

    def _start_lap(self) -> None:
        if (
            self._clock is not None
            and self._is_following
            and self._lap is None
            and (self._is_waiting or not self._working)
        ):
            kind: Kind = "waiting" if self._is_waiting else "in_script" if self._is_in_step else "between"
            self._lap = kind, self._clock.mark()

    def _keep_gap(self) -> None:
        self._unread += self._gap
        self._gap.clear()

    def _read(self, only_finished: bool = False) -> None:
        clock, unread = self._clock, self._unread
        while clock is not None and unread and (not only_finished or clock.has_reached(unread[0][3])):
            turn, kind, start, end = unread.popleft()
            setattr(turn, kind, getattr(turn, kind) + clock.between(start, end))
            turn.waits += kind == "waiting"

    def _steady_turns(self) -> list[_Turn]:
        """The whole turns from the timed one on, but for those that took what workers had loaded meanwhile."""
        turns = deque(turn for turn in self._turns[:-1] if turn.step >= self._timed_step)
        ready = self._batches_ahead + (turns[0].waits if turns and self._batches_ahead else 0)
        while turns and ready > 0:
            ready -= turns.popleft().waits
        return list(turns)

    def _without_script_time(self, report: Report, timed: _Turn, long: float) -> tuple[Report, float]:
        """A loader that nobody sees would else be the root's overhead. The loss is among the script's own code too."""
        rows = _at_root(report)
        gap = next((row for row in rows if row.op in (OVERHEAD, ALL_OPERATORS)), None)
        if gap is None or report.timing is None:
            return report, 0.0
        operators = sum(row.seconds or 0.0 for row in rows if row is not gap)
        seconds = min(timed.in_script - operators, gap.seconds or 0.0)
        if min(seconds, self._counted_overhead) < long:
            return report, 0.0
        rest = gap._replace(seconds=(gap.seconds or 0.0) - seconds)
        timing = replace(report.timing, repeats=tuple(each - seconds for each in report.timing.repeats))
        return replace(report, rows=tuple(rest if row is gap else row for row in report.rows), timing=timing), seconds


def _at_root(report: Report) -> list[Row]:
    return [row for row in report.rows if (row.module, row.phase) == ("", "forward")]
