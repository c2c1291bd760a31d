"""One line of progress on standard error. It stays quiet for short work, and where no terminal shows it."""

from __future__ import annotations

import shutil
import sys
import time

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1


class Progress:
    """Call `update` between pieces of work inside `with Progress() as progress:`. The line is erased at the end.

    No thread draws it, so it takes no time from work that is being timed.
    """

    def __init__(self, quiet_seconds: float = _QUIET_SECONDS) -> None:
        self._start = time.monotonic()
        self._next_draw = self._start + quiet_seconds
        self._stage: str | None = None
        self._width = 0

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def update(self, stage: str, done: int | None = None, total: int | None = None) -> None:
        """Say what comes next, as in "Timing: 3 of 10"."""
        now = time.monotonic()
        is_new_stage = self._stage not in (None, stage)
        if (now < self._next_draw and not is_new_stage) or not _is_terminal():
            return
        self._stage, self._next_draw = stage, now + _REDRAW_SECONDS
        count = "" if done is None else f": {done:,}" if total is None else f": {done:,} of {total:,}"
        line = "".join(filter(str.isprintable, f"{stage}{count} ({now - self._start:.0f} s)"))
        line = line[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line:<{self._width}}", end="", file=sys.stderr, flush=True)
        self._width = len(line)

    def clear(self) -> None:
        """Erase the line, before anything else is printed."""
        if self._width:
            print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)
            self._width = 0


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # No stream, or a closed one.
        return False
