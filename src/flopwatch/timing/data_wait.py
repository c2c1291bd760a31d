"""Sets the wait for batches apart from a step's own time, where the step calls its loader."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from flopwatch.capture import LOADING, Observer
from flopwatch.report.report import Report, with_notes
from flopwatch.timing.clock import Clock, Mark

_LEFT_OUT = "The step calls a data loader. That time is the data wait, and the loader's own work is in no row."
_AHEAD = "The loader's workers load ahead while flopwatch counts, so a long loop may wait more than this."


class DataWait(Observer):
    """Adds up waits on the step's clock. On a device's, a wait lasts only while the device has nothing to do."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._laps: list[tuple[Mark, Mark]] = []
        self.workers = 0

    def around_loading(self, proceed: Callable[[], Any]) -> Any:
        start = self._clock.mark()
        try:
            return proceed()
        finally:
            self._laps.append((start, self._clock.mark()))
            self.workers = max(self.workers, LOADING.workers.number)

    @property
    def seconds(self) -> float | None:
        """None if no loader was called."""
        return sum(self._clock.between(*lap) for lap in self._laps) if self._laps else None

    def finish(self, report: Report) -> Report:
        return _with_wait(report, self.seconds, self.workers)


class LoaderLeftOut(Observer):
    """For a count whose times come from other passes."""

    def around_loading(self, proceed: Callable[[], Any]) -> Any:
        return proceed()


def with_mean_wait(report: Report, steps: Sequence[DataWait]) -> Report:
    if all(wait.seconds is None for wait in steps):
        return report
    # Workers deliver in bursts, which a median would miss.
    mean = statistics.fmean(wait.seconds or 0.0 for wait in steps)
    return _with_wait(report, mean, max(wait.workers for wait in steps))


def _with_wait(report: Report, seconds: float | None, workers: int) -> Report:
    if seconds is None or report.timing is None:
        return report
    timing = replace(report.timing, data_wait=seconds, between_steps=seconds, loader_workers=workers)
    return with_notes(replace(report, timing=timing), _LEFT_OUT, *[_AHEAD] * (workers > 0))
