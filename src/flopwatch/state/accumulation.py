"""Runs the batches whose gradients add up to one update, and no more of them than a count needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from flopwatch.capture import Session

_BATCHES_TO_COMPARE = 3
"""The first makes the gradients, and so differs. The next two show whether the later ones are alike."""


def run_batches(run_batch: Callable[[], None], batches: int, session: Session | None) -> int:
    """Where the second and the third do the same work, the rest are counted as that. Returns how many ran."""
    if session is None or batches <= _BATCHES_TO_COMPARE:
        for _ in range(batches):
            run_batch()
        return batches
    run_batch()
    tables: list[dict[Any, int]] = [session.tally.counts, session.inventory.calls]
    second, third = _added_by(run_batch, tables), _added_by(run_batch, tables)
    rest = batches - _BATCHES_TO_COMPARE
    if second != third:
        return _BATCHES_TO_COMPARE + run_batches(run_batch, rest, None)
    for table, added in zip(tables, third, strict=True):
        for key, times in added.items():
            table[key] += rest * times
    return _BATCHES_TO_COMPARE


def _added_by(run_batch: Callable[[], None], tables: list[dict[Any, int]]) -> list[Counter[Any]]:
    before = [Counter(table) for table in tables]
    run_batch()
    return [Counter(table) - earlier for table, earlier in zip(tables, before, strict=True)]
