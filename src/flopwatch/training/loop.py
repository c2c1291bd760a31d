"""Times what a monitored loop does beside the work of its steps: the gaps between them, and the waits for batches."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from flopwatch.capture import LOADING
from flopwatch.timing.clock import Clock, Mark

_MOST_UNREAD = 64

Modes = tuple[bool, bool]
"""Whether gradients are on, and whether the model is in train mode."""


class Waits:
    """A sum of laps that are read late, so that nothing waits for a device."""

    def __init__(self, clock: Clock) -> None:
        self.last_end: Mark = None
        self._clock = clock
        self._seconds = 0.0
        self._unread: deque[tuple[Mark, Mark]] = deque()

    def add(self, start: Mark, end: Mark) -> None:
        self._unread.append((start, end))
        self.last_end = end
        while len(self._unread) > _MOST_UNREAD and self._clock.has_reached(self._unread[0][1]):
            self._seconds += self._clock.between(*self._unread.popleft())

    def seconds(self) -> float:
        return self._seconds + sum(self._clock.between(*lap) for lap in self._unread)


class Turn(NamedTuple):
    """The marks of one step's surroundings. Read them once the device has finished the step."""

    gap_start: Mark | None
    """None where no step came before."""
    waits: list[Waits] | None
    """In the gap and in the step. None until a step has had a loader."""


class Loop:
    """It hears of loaders from the first step until `stop`, and holds neither the monitor nor the model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._listening: ExitStack | None = None
        self._clock = Clock()
        self._gap_start: Mark | None = None
        self._waits: dict[Modes, Waits] = {}
        """The latest last."""
        self._kept: list[Waits] = []
        self._has_loader = False
        self._only_modes: Modes | None = None
        """Those of all the waits of the gap before, if it had any and they were alike."""

    def begin_step(self, clock: Clock) -> None:
        if self._listening is None:
            self._listening = ExitStack()
            self._listening.enter_context(LOADING.listening(self._load))
        if clock is not self._clock and _source_of(clock) != _source_of(self._clock):
            self.forget_gap()
        self._clock, self._kept = clock, []
        before, self._only_modes = self._only_modes, next(iter(self._waits)) if len(self._waits) == 1 else None
        if self._waits:
            has_gradients, trains = self._modes()
            # Where step after step has no other loader, one without gradients is the training's own.
            needs_gradients = has_gradients and (before is None or before != self._only_modes)
            for (had_gradients, trained), waits in self._waits.items():
                if had_gradients >= needs_gradients and trained >= trains:
                    self._kept.append(waits)
                else:  # An evaluation's loader. The gap is taken to start after it.
                    self._gap_start = waits.last_end
            self._waits = {}

    def end_step(self, end: Mark) -> Turn:
        waits = [*self._kept, *self._waits.values()]
        if waits:
            self._has_loader = True
        turn = Turn(self._gap_start, waits if self._has_loader else None)
        self._gap_start, self._waits = end, {}
        return turn

    def restart_gap(self) -> None:
        """What came since the last step was no part of training."""
        self._gap_start, self._waits = None if self._gap_start is None else self._clock.mark(), {}

    def forget_gap(self) -> None:
        self._gap_start, self._waits = None, {}

    def stop(self) -> None:
        listening, self._listening = self._listening, None
        self.forget_gap()
        if listening is not None:
            listening.close()

    def _load(self, proceed: Callable[[], Any]) -> Any:
        modes, start = self._modes(), self._clock.mark()
        try:
            return proceed()
        finally:
            waits = self._waits[modes] = self._waits.pop(modes) if modes in self._waits else Waits(self._clock)
            waits.add(start, self._clock.mark())

    def _modes(self) -> Modes:
        return torch.is_grad_enabled(), getattr(self._model(), "training", True)


def _source_of(clock: Clock) -> tuple[type, object]:
    """Marks can be compared where this is the same."""
    return type(clock), getattr(clock, "device", None)
