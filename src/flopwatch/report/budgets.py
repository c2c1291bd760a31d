"""Limits on a report's figures, or on their growth, and whether a diff keeps them."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from flopwatch.errors import InputError
from flopwatch.report.differences import Change, Diff, grew_past
from flopwatch.report.report import is_trace


class Budget(NamedTuple):
    figure: str
    """A key of `Diff.totals`."""
    limit: Fraction
    is_growth: bool
    """The limit is a share of the old figure, by which the new one may exceed it. Else it is the most allowed."""


class Outcome(NamedTuple):
    budget: Budget
    change: Change

    @property
    def is_over(self) -> bool:
        (_, limit, is_growth), change = self
        return grew_past(change, limit) if is_growth else change.new > limit


def compares_params(diff: Diff) -> bool:
    return not (is_trace(diff.old) or is_trace(diff.new))


def check(diff: Diff, budget: Budget) -> Outcome:
    """A figure that cannot be compared never passes."""
    if budget.figure == "params" and not compares_params(diff):
        raise InputError(
            "The budget for params cannot be checked: a trace holds no parameters. "
            "Compare the reports of `flopwatch count`."
        )
    if budget.figure not in ("peak_bytes", "params"):
        diff.grown_past(0)  # It raises where the counts are not compared.
    if budget.figure not in diff.totals:
        side = "new" if diff.new.peak_bytes is None else "old"
        raise InputError(
            f"The budget for memory cannot be checked: the {side} report has no peak. Count with --memory."
        )
    return Outcome(budget, diff.totals[budget.figure])
