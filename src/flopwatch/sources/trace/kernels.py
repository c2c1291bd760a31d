"""Work on a GPU, and the join of each kernel to the event on the CPU that launched it."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Kernel(NamedTuple):
    """A kernel or a copy. Times are in nanoseconds."""

    name: str
    start: int
    end: int
    device: int
    copied_bytes: int | None
    """None for a kernel that computes."""
    external_id: int
    correlation: int


class Kernels:
    def __init__(self) -> None:
        self.all: list[Kernel] = []
        self.earlier = 0
        """How many were launched before the recording began. Known after `join`, which leaves them out."""

    def add(self, name: str, *facts: int | None) -> None:
        self.all.append(Kernel._make((sys.intern(name), *facts)))

    def join(self, events: Iterable[tuple[int, bool, int]]) -> tuple[dict[int, list[Kernel]], list[Kernel]]:
        """The kernels of each CPU event, and those of none.

        An event is given as its row, whether it is a launch, and its id: a launch's correlation, else its External id.
        """
        operators: dict[int, list[int]] = {kernel.external_id: [] for kernel in self.all}
        launches: dict[int, list[int]] = {kernel.correlation: [] for kernel in self.all}
        first_launch = None
        for row, is_launch, id_ in events:
            if is_launch and (first_launch is None or id_ < first_launch):
                first_launch = id_
            rows = (launches if is_launch else operators).get(id_)
            if rows is not None:
                rows.append(row)

        launched: dict[int, list[Kernel]] = defaultdict(list)
        strays = []
        for kernel in self.all:
            named, launch = operators[kernel.external_id], launches[kernel.correlation]
            # Some releases repeat the correlation as the External id, which then names an unrelated operator.
            is_certain = len(named) == 1 and kernel.external_id != kernel.correlation
            rows = named if is_certain else launch or named
            if rows:
                launched[rows[0]].append(kernel)
            # Launches are numbered in order, and a GPU may still be busy with the warm-up when the recording begins.
            elif first_launch is not None and 0 <= kernel.correlation < first_launch:
                self.earlier += 1
            else:
                strays.append(kernel)
        return launched, strays
