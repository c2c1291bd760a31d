"""The figures of one step, and their means over many."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from flopwatch.render.units import ratio
from flopwatch.training.work import Bill, Work


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One step, or the mean of several. A figure is None where it is not known."""

    seconds: float
    matmul_flops: int | None = None
    """Forward and backward."""
    recompute_flops: int | None = None
    mfu: float | None = None
    """A fraction: the time that `matmul_flops` would take at the peak, over `seconds`."""
    hfu: float | None = None
    """The same with `recompute_flops` added."""
    communicated_bytes: int | None = None
    samples: float | None = None
    tokens: float | None = None
    uncounted: dict[str, int] = field(default_factory=dict)
    """Calls by operator name, of whatever the FLOPs leave out for want of a rule."""
    steps: int = 1
    training: bool = True
    """False for a step with no backward."""
    counted: bool = False
    """The step was counted as well as timed, so it took longer than its like will."""
    estimated: bool = False
    """The FLOPs were inferred from other steps."""

    @property
    def flops_per_second(self) -> float | None:
        return ratio(self.matmul_flops, self.seconds)

    @property
    def samples_per_second(self) -> float | None:
        return ratio(self.samples, self.seconds)

    @property
    def tokens_per_second(self) -> float | None:
        return ratio(self.tokens, self.seconds)

    @property
    def peak_flops(self) -> float | None:
        """The FLOP/s that MFU is a share of. With several dtypes, the rate at which their mix would run."""
        return ratio(self.flops_per_second, self.mfu)

    def metrics(self) -> dict[str, float]:
        """For a logger. What is not known is left out."""
        metrics = {
            "mfu": self.mfu,
            "hfu": self.hfu,
            "step_seconds": self.seconds,
            "matmul_flops": self.matmul_flops,
            "flops_per_second": self.flops_per_second,
            "samples_per_second": self.samples_per_second,
            "tokens_per_second": self.tokens_per_second,
            "flops_estimated": self.estimated,
            "uncounted_calls": sum(self.uncounted.values()) or None,
        }
        return {name: float(value) for name, value in metrics.items() if value is not None}


class Sum:
    """Like steps, added up. Its size is fixed."""

    def __init__(self) -> None:
        self._steps = self._samples = self._tokens = 0
        self._seconds = 0.0
        self._work = Work()
        self._estimated = False
        self._latest = Bill()

    def add(self, bill: Bill, seconds: float) -> Sum:
        self._steps += 1
        self._seconds += seconds
        self._samples += bill.samples or 0
        self._tokens += bill.tokens or 0
        self._work = self._work.plus(bill.work or Work())
        self._estimated |= bill.estimated
        self._latest = bill
        return self

    def mean(self) -> Figures:
        work, steps, is_known = self._work, self._steps, self._latest.work is not None
        return Figures(
            seconds=self._seconds / steps,
            matmul_flops=work.matmul_flops // steps if is_known else None,
            recompute_flops=work.recompute_flops // steps if is_known else None,
            mfu=self._utilisation(work.least_seconds) if is_known else None,
            hfu=self._utilisation(work.least_seconds + work.least_recompute_seconds) if is_known else None,
            communicated_bytes=work.communicated_bytes // steps if is_known else None,
            samples=_mean_count(self._samples, steps),
            tokens=_mean_count(self._tokens, steps),
            uncounted={op: math.ceil(calls / steps) for op, calls in work.uncounted},
            steps=steps,
            training=self._latest.training,
            counted=self._latest.counted,
            estimated=self._estimated,
        )

    def _utilisation(self, least_seconds: float) -> float | None:
        return None if math.isnan(least_seconds) else ratio(least_seconds, self._seconds)


class Means:
    """Keeps unlike steps apart: training from evaluation, and counted steps, which are slow, from the others."""

    def __init__(self) -> None:
        self._sums: dict[tuple[bool, bool, bool], Sum] = {}

    def add(self, bill: Bill, seconds: float) -> None:
        kind = (bill.work is not None, bill.training, not bill.counted)
        if kind not in self._sums:
            self._sums[kind] = Sum()
        self._sums[kind].add(bill, seconds)

    def best(self, evaluation_only: bool = False) -> Figures | None:
        """Of the most telling kind that there is: steps of known work, then training ones, then those only timed."""
        kinds = [kind for kind in self._sums if not (evaluation_only and kind[1])]
        return self._sums[max(kinds)].mean() if kinds else None


def _mean_count(amount: int, steps: int) -> float | None:
    return (amount / steps if amount % steps else amount // steps) or None
