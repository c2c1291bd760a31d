"""Live bytes over a run, by part, in bounded space."""

from __future__ import annotations

from typing import NamedTuple

from flopwatch.report.call import Phase
from flopwatch.report.records import Part

MAX_POINTS = 512


class Point(NamedTuple):
    phase: Phase
    level: int
    time: int
    parts: dict[Part, int]


class Curve:
    """Each point is the highest of a stretch of operators, so the peak is never lost."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._stretch = 1
        self._room = 0
        """How many more operators the last point stands for."""

    def add(self, phase: Phase, level: int, time: int, parts: dict[Part, int]) -> None:
        if self._room:
            self._room -= 1
            if level > self.points[-1].level:
                self.points[-1] = Point(phase, level, time, parts.copy())
            return
        if len(self.points) == MAX_POINTS:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [first if first.level >= second.level else second for first, second in pairs]
            self._stretch *= 2
        self.points.append(Point(phase, level, time, parts.copy()))
        self._room = self._stretch - 1

    def move(self, size: int, old: Part, new: Part, first: int, last: int) -> None:
        """These bytes were of another part, from the time `first` to `last`."""
        for point in reversed(self.points):
            if point.time < first:
                break
            if point.time <= last:
                point.parts[old] -= size
                point.parts[new] += size
