"""What the host was doing while the device was idle."""

from __future__ import annotations

import re
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING

from flopwatch.importers.trace.kernels import Kernel
from flopwatch.report import device_time as causes

if TYPE_CHECKING:
    from flopwatch.importers.trace.timeline import Event

Stretch = tuple[int, int, str]
"""A start and an end in nanoseconds, and a name."""

_ANNOTATIONS = {
    causes.LOADING: re.compile(r"data_?load|load_?(batch|data)|(get|next)_?batch", re.IGNORECASE),
    causes.COMPILING: re.compile(r"\(dynamo_timed\)"),
}
_RUNTIME_CALLS = {
    causes.SYNCHRONISING: re.compile(r"[sS]ynchronize|Memcpy(?!.*Async)"),
    causes.COPYING: re.compile(r"Memcpy"),
    causes.ALLOCATING: re.compile(r"(Malloc|Free)(?!.*Async)|Host(Alloc|Register)|Mem(Create|Map|Unmap|Release)"),
}


@lru_cache(maxsize=1024)
def activity_of_annotation(name: str) -> str:
    return next((cause for cause, pattern in _ANNOTATIONS.items() if pattern.search(name)), "")


@lru_cache(maxsize=1024)
def activity_of_runtime_call(name: str) -> str:
    return next((cause for cause, pattern in _RUNTIME_CALLS.items() if pattern.search(name)), "")


class HostActivity:
    """A gap is explained by the thread that launched the kernel after it. A prefetcher, say, held nothing up."""

    def __init__(self) -> None:
        self._activities: dict[object, list[Stretch]] = defaultdict(list)
        self._frames: dict[object, list[Stretch]] = defaultdict(list)
        self._outermost: dict[object, Sequence[Event]] = {}
        self._ordered: dict[object, tuple[list[int], list[Stretch]]] = {}

    def add_activity(self, thread: object, start: int, end: int, cause: str) -> None:
        self._activities[thread].append((start, end, cause))

    def add_frame(self, thread: object, start: int, end: int, name: str) -> None:
        self._frames[thread].append((start, end, sys.intern(name)))

    def add_outermost(self, thread: object, events: Sequence[Event]) -> None:
        self._outermost[thread] = events

    def loading(self, window: tuple[int, int] | None) -> list[Stretch]:
        """The waits for a batch of the threads that run operators."""
        stretches = (each for thread in self._outermost for each in self._order(thread)[1])
        found = (each for each in stretches if each[2] == causes.LOADING)
        return [each for each in found if window is None or window[0] <= each[0] < window[1]]

    def causes_of(self, start: int, end: int, next_kernel: Kernel) -> Iterator[tuple[str, int]]:
        """The parts of a gap, in nanoseconds."""
        launch = next_kernel.launch
        if launch is None:
            yield causes.NOT_RECORDED, end - start
            return
        if launch.end < end:
            queued = end - max(launch.end, start)
            yield causes.QUEUED if queued < causes.LONGEST_LAUNCH * 1e9 else causes.LONG_QUEUED, queued
            end = launch.end
        if end <= start:
            return
        ends, activities = self._ordered.get(launch.thread) or self._order(launch.thread)
        rest, follows_sync = end - start, False
        index = bisect_right(ends, start - 1)
        while index < len(ends) and activities[index][0] < end:
            begun, ended, cause = activities[index]
            follows_sync |= begun <= start and cause == causes.SYNCHRONISING
            overlap = min(ended, end) - max(begun, start)
            rest -= overlap
            index += 1
            yield cause, overlap
        is_long = rest >= causes.LONGEST_LAUNCH * 1e9
        yield causes.AFTER_SYNC if follows_sync else causes.HOST_WORK if is_long else causes.LAUNCHING, rest

    def innermost(self, start: int, end: int, next_kernel: Kernel) -> str:
        """The name of the shortest event that covers most of a gap. Such an event holds the gap's middle."""
        thread, middle = next_kernel.launch and next_kernel.launch.thread, (start + end) // 2
        around = [frame for frame in self._frames.get(thread, ()) if frame[0] <= middle <= frame[1]]
        # Each level is in the order of its starts, so only the last event that began before the middle can hold it.
        events = self._outermost.get(thread, ())
        while (index := bisect_right(events, middle, key=attrgetter("start"))) and events[index - 1].end >= middle:
            event = events[index - 1]
            around += [(event.start, event.end, event.label.name)] if event.label.name else []
            events = event.children
        covering = [each for each in around if 2 * (min(each[1], end) - max(each[0], start)) > end - start]
        return min(covering, key=lambda each: each[1] - each[0], default=(0, 0, ""))[2]

    def _order(self, thread: object) -> tuple[list[int], list[Stretch]]:
        """A thread's activities with none inside another, and their ends."""
        apart: list[Stretch] = []
        for start, end, cause in sorted(self._activities.get(thread, ()), key=lambda each: (each[0], -each[1])):
            if not apart or end > apart[-1][1]:
                apart.append((max(start, apart[-1][1]) if apart else start, end, cause))
        self._ordered[thread] = [end for _, end, _ in apart], apart
        return self._ordered[thread]
