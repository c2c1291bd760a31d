"""Joins counts and times from separate passes into one report whose rows add up to the step.

Each finer pass disturbs the step more, so it only says how the coarser pass's time is shared: the step's among places,
and a place's among its operators.
"""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from flopwatch.report import paths
from flopwatch.report.records import OVERHEAD, Place, Row, Timing
from flopwatch.report.report import Report
from flopwatch.timing.clock import Clock

ALL_OPERATORS = "(all operators)"
"""The `op` of rows that hold a module's whole time, where operators have none of their own."""

K = TypeVar("K", bound=Hashable)
RowKey = tuple[Any, ...]
"""Module, phase, operator, shapes, dtype, and the cost of one call."""


def least_disturbed(passes: Sequence[Mapping[K, float]]) -> dict[K, float]:
    """Each key's shortest time. A few passes are too few for a median to be rid of other programs' interruptions."""
    keys = dict.fromkeys(key for seconds in passes for key in seconds)
    return {key: min(seconds[key] for seconds in passes if key in seconds) for key in keys}


def seconds_by_row(rows: Iterable[Row]) -> dict[RowKey, float]:
    return _summed((_key_of(row), row.seconds or 0.0) for row in rows)


def _key_of(row: Row) -> RowKey:
    return *row[:5], row.flops // (row.calls or 1), row.bytes // (row.calls or 1)


def with_operator_times(
    counted: Report, timing: Timing, places: Mapping[Place, float], operators: Mapping[RowKey, float], clock: Clock
) -> Report:
    totals = _scaled(counted, timing, places)
    known = {module.path for module in counted.modules}
    rows = _joined(counted.rows, operators)
    # On a device, the time between operators in their pass is not the step's. It is what they leave of a place's time.
    between = {key[:2]: seconds * clock.is_host for key, seconds in operators.items() if key[2] == OVERHEAD}
    overhead: dict[Place, float] = dict.fromkeys(totals, 0.0)
    overhead.update({place: seconds for place, seconds in between.items() if place[0] in known})  # type: ignore[misc]

    weighed = [*(((row.module, row.phase), row.seconds or 0.0) for row in rows), *overhead.items()]
    holders = {place: holder_of(place, totals) for place, _ in weighed}
    weights = _summed((holders[place], seconds) for place, seconds in weighed)
    for place, total in totals.items():
        if weights[place] < total and not (clock.is_host and weights[place]):
            overhead[place] += total - weights[place]
            weights[place] = total

    def fitted(row: Row) -> Row:
        holder = holders[row.module, row.phase]
        share = (row.seconds or 0.0) / weights[holder] if weights[holder] else 0.0
        return row._replace(seconds=share * totals[holder])

    gaps = (fitted(Row(*place, OVERHEAD, calls=0, seconds=seconds)) for place, seconds in overhead.items())
    return replace(counted, rows=(*map(fitted, rows), *(row for row in gaps if row.seconds)), timing=timing)


def with_module_times(counted: Report, timing: Timing, places: Mapping[Place, float]) -> Report:
    """For compiled code, whose fused kernels are not the operators that were counted."""
    totals = _scaled(counted, timing, places)
    times = [Row(*place, ALL_OPERATORS, calls=0, seconds=seconds) for place, seconds in totals.items()]
    timing = replace(timing, breakdown="module" if any(row.module for row in times) else "phase")
    return replace(counted, rows=(*counted.rows, *times), timing=timing)


def _scaled(counted: Report, timing: Timing, places: Mapping[Place, float]) -> dict[Place, float]:
    """The places' shares of the median step."""
    known = {module.path for module in counted.modules}
    totals: dict[Place, float] = {("", "forward"): 0.0}
    totals.update({place: seconds for place, seconds in places.items() if place[0] in known})
    scale = statistics.median(timing.repeats) / (sum(totals.values()) or 1.0)
    return {place: seconds * scale for place, seconds in totals.items()}


def holder_of(place: Place, timed: Mapping[Place, float]) -> Place:
    """The nearest place that was timed: a fused kernel or a scripted module does work for modules never called."""
    path, phase = place
    while True:
        if (path, phase) in timed:
            return path, phase
        if phase == "recompute" and (path, "backward") in timed:
            return path, "backward"
        if not path:
            return "", "forward"
        path = paths.parent_of(path)


def _joined(rows: Sequence[Row], operators: Mapping[RowKey, float]) -> list[Row]:
    """The rows with their measured seconds. Where shapes differ between passes, an operator's go by bytes moved."""
    seconds = _summed((key[:3], spent) for key, spent in operators.items())
    keys = list(map(_key_of, rows))
    reshaped, namesakes = {key[:3] for key in keys if key not in operators}, Counter(keys)
    weights = [
        float(row.bytes or 1) if key[:3] in reshaped else operators[key] / namesakes[key]
        for row, key in zip(rows, keys, strict=True)
    ]
    sums = _summed((row[:3], weight) for row, weight in zip(rows, weights, strict=True))
    return [
        row._replace(seconds=seconds[row[:3]] * weight / sums[row[:3]] if weight else 0.0)
        for row, weight in zip(rows, weights, strict=True)
    ]


def _summed(amounts: Iterable[tuple[K, float]]) -> dict[K, float]:
    sums: dict[K, float] = defaultdict(float)
    for key, amount in amounts:
        sums[key] += amount
    return sums
