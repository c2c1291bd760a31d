"""Holds a written `flops()` against the count, and names the convention or the mistake behind a difference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from flopwatch.bench.settings import Mode
from flopwatch.bench.work import Work, count_work
from flopwatch.report.report import Report

_TOLERANCE = 0.02
_MASKING = ("masked_fill", "where", "tril", "triu")
# Attention has two products forward and four backward. A fused backward pass computes one of the two again.
_WITH_RECOMPUTE = {Mode.BWD: 5 / 4, Mode.FWD_BWD: 7 / 6}

_SKIPS_MASKED = "leaves out the query-key pairs that the mask hides, while the count is dense"
_ADDS_RECOMPUTE = "adds the scores that a fused attention kernel computes again (backward as 2.5 times forward)"
_SKIPS_RECOMPUTE = "leaves out what the backward pass computes again"


class Verdict(NamedTuple):
    is_mismatch: bool
    explanation: str


class FormulaCheck:
    """For a `Work` whose FLOPs are known."""

    def __init__(self, work: Work, counted: int) -> None:
        self._work = work
        self._report = work.report
        self._counted = counted

    def verdict(self, written: float) -> Verdict | None:
        """None where they agree. A formula may count the contractions alone, or any of the other arithmetic too."""
        if self._counted * (1 - _TOLERANCE) <= written <= self._report.flops * (1 + _TOLERANCE):
            return None
        ratio = written / self._counted
        for factor, conventions in self._conventions():
            if _is_near(ratio, factor):
                return Verdict(False, f"It {', and '.join(conventions)}.")
        return Verdict(True, self._likely_cause(ratio))

    def _conventions(self) -> Iterator[tuple[float, list[str]]]:
        """The usual other ways to count this work, each as a factor on the count."""
        recomputing: list[tuple[float, list[str]]] = [(1.0, [])]
        mode = self._work.fn.operator.mode
        if recomputed := self._report.phase("recompute").macs:
            recomputing.append((1 - recomputed / self._report.macs, [_SKIPS_RECOMPUTE]))
        elif self._is_attention and mode in _WITH_RECOMPUTE:
            recomputing.append((_WITH_RECOMPUTE[mode], [_ADDS_RECOMPUTE]))
        yield from recomputing[1:]
        for share in self._masked_shares:
            yield from ((share * factor, [_SKIPS_MASKED, *said]) for factor, said in recomputing)

    @cached_property
    def _is_attention(self) -> bool:
        return bool(self._report.macs) and _ran(self._report, "attention", "attn", "softmax")

    @cached_property
    def _masked_shares(self) -> list[float]:
        if not self._is_attention:
            return []
        masked = count_work(self._work.fn, "masked").report.macs / self._report.macs
        if masked < 1:
            # A causal mask keeps its diagonal, which formulas round away.
            return [masked, 0.5] if 0.5 <= masked <= 0.6 else [masked]
        return [0.5] if _ran(self._report, *_MASKING) else []

    def _likely_cause(self, ratio: float) -> str:
        mode = self._work.fn.operator.mode
        if not self._report.macs:
            return "With no contraction conventions vary: the count weighs each operator by flopwatch's table."
        if mode.has_backward and ratio < 1:
            return (
                f"It must give the FLOPs of mode {mode.value}, at 2 per multiply-add: nothing scales it for backward."
            )
        if any(_is_near(ratio, share / 2) for share in (1, *self._masked_shares)):
            return "It may have forgotten that a multiply-add is 2 FLOPs."
        if mode.has_backward:
            return "The count holds only the gradients of inputs that require one."
        return "A multiply-add is 2 FLOPs."


def _ran(report: Report, *words: str) -> bool:
    return any(word in row.op for row in report.rows for word in words)


def _is_near(ratio: float, factor: float) -> bool:
    return math.isclose(ratio, factor, rel_tol=_TOLERANCE)
