"""One line of progress on standard error. It stays quiet for short work, and where no terminal shows it."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from typing import ClassVar

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1


class Progress:
    """Call `update` between pieces of work inside `with Progress() as progress:`. The line is erased at the end.

    A timer draws the line once, in case the first piece is long. After that no thread disturbs work that is timed.
    While one is open that `is_alone`, the updates of any other only keep its clock going.
    """

    _alone: ClassVar[Progress | None] = None

    def __init__(self, quiet_seconds: float = _QUIET_SECONDS, *, is_alone: bool = False) -> None:
        self._is_alone = is_alone
        self._start = time.monotonic()
        self._next_draw = self._start + quiet_seconds
        self._timer = threading.Timer(quiet_seconds, self._draw)
        self._lock = threading.Lock()
        self._stage = self._text = ""
        self._width = 0

    def __enter__(self) -> Progress:
        if self._is_alone and Progress._alone is None:
            Progress._alone = self
        if _is_terminal():
            self._timer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if Progress._alone is self:
            Progress._alone = None
        self._timer.cancel()
        self.clear()

    def update(self, stage: str, done: int | None = None, total: int | None = None) -> None:
        """Say what comes next, as in "Timing: 3 of 10"."""
        if (alone := Progress._alone) is not None and alone is not self:
            if time.monotonic() >= alone._next_draw:
                alone._draw()
            return
        is_stale = self._width > 0 and stage != self._stage
        count = "" if done is None else f": {done:,}" if total is None else f": {done:,} of {total:,}"
        self._stage, self._text = stage, stage + count
        if is_stale or time.monotonic() >= self._next_draw:
            self._draw()

    def clear(self) -> None:
        """Erase the line, before anything else is printed."""
        with self._lock:
            self._text = ""
            if self._width:
                print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)
                self._width = 0

    def _draw(self) -> None:
        with self._lock:
            now = time.monotonic()
            self._next_draw = now + _REDRAW_SECONDS
            if self._text and _is_terminal():
                line = "".join(filter(str.isprintable, f"{self._text} ({now - self._start:.0f} s)"))
                line = line[: shutil.get_terminal_size().columns - 1]
                print(f"\r{line:<{self._width}}", end="", file=sys.stderr, flush=True)
                self._width = len(line)


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # No stream, or a closed one.
        return False
