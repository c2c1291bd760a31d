"""Profiler: counts and times a step that cannot be repeated."""

from __future__ import annotations

from torch import nn

from flopwatch.capture.counter import Counter
from flopwatch.capture.timing.clock import Clock, clock_for
from flopwatch.capture.timing.operators import TimedWatch
from flopwatch.capture.watch import Watch


class Profiler(Counter):
    """A Counter that also times the block: by module, operator and phase.

    The times come from the one pass that is counted, in which compiled code runs eagerly. Where a step can be repeated,
    `profile` is more exact.
    """

    def _make_watch(self) -> Watch:
        return TimedWatch(self._model, self._attention, clock_of(self._model))


def clock_of(model: nn.Module | None) -> Clock:
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    return clock_for(None if weight is None else weight.device)
