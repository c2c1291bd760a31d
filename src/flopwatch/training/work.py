"""The work of a step or of one model call, reduced to the few numbers that utilisation needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Work(NamedTuple):
    """A time is what the FLOPs would take at the device's peaks: NaN where a peak is not known."""

    matmul_flops: int = 0
    """Forward and backward."""
    recompute_flops: int = 0
    least_seconds: float = 0.0
    least_recompute_seconds: float = 0.0
    communicated_bytes: int = 0
    uncounted: tuple[tuple[str, int], ...] = ()

    def plus(self, other: Work) -> Work:
        uncounted = dict(self.uncounted)
        for op, calls in other.uncounted:
            uncounted[op] = uncounted.get(op, 0) + calls
        return Work(
            self.matmul_flops + other.matmul_flops,
            self.recompute_flops + other.recompute_flops,
            self.least_seconds + other.least_seconds,
            self.least_recompute_seconds + other.least_recompute_seconds,
            self.communicated_bytes + other.communicated_bytes,
            tuple(uncounted.items()),
        )

    def scaled(self, factor: float) -> Work:
        """For other shapes. Most communication is of weights and gradients, and so stays."""
        return self._replace(
            matmul_flops=round(self.matmul_flops * factor),
            recompute_flops=round(self.recompute_flops * factor),
            least_seconds=self.least_seconds * factor,
            least_recompute_seconds=self.least_recompute_seconds * factor,
        )


def total(works: Iterable[Work]) -> Work:
    result = Work()
    for work in works:
        result = result.plus(work)
    return result


class Share(NamedTuple):
    """What one model call adds to a step."""

    whole: Work
    forward: Work
    has_backward: bool

    def scaled(self, factor: float) -> Share:
        return Share(self.whole.scaled(factor), self.forward.scaled(factor), self.has_backward)


class Bill(NamedTuple):
    """What a step did. `work` is None if that is not known."""

    work: Work | None = None
    training: bool = True
    counted: bool = False
    estimated: bool = False
    samples: int | None = None
    tokens: int | None = None
