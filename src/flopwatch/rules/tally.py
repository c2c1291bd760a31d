"""The Tally: distinct calls, and how often each ran in each place. Live runs and traces both make their rows here."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any, TypeVar

from flopwatch.report import paths
from flopwatch.report.call import Call, Cost
from flopwatch.report.records import OVERHEAD, ModuleRecord, Place, Row
from flopwatch.rules.table import Charge, find, is_forward, price

N = TypeVar("N", int, float)

Entry = tuple[Place, int]
"""A place, and an index into `Tally.calls`."""

BETWEEN_OPERATORS = 0
"""The index that takes a place's time outside its operators."""

_MAX_UNMERGED = 10_000
_new_row = tuple.__new__  # Twice as fast as Row(...), and a large model has 100,000 rows.


class Tally:
    """Calls are alike if they have the same tensors and the same price. Like calls in one place make one row."""

    def __init__(self) -> None:
        self.calls = [Call(OVERHEAD, facts={"declared": Cost()})]
        self.counts: dict[Entry, int] = {}
        """In the order in which they first ran."""
        self._seconds: dict[Entry, float] = {}
        self._indices: dict[Call, int] = {}
        self._prices: dict[int, tuple[Charge, ...]] = {}
        self._merged: dict[Hashable, int] = {}

    def index_of(self, call: Call) -> int:
        """Past a limit like calls share an index, so that a learning rate that changes each step fills no memory."""
        index = self._indices.get(call)
        if index is not None:
            return index
        index = len(self.calls)
        if index < _MAX_UNMERGED:
            self._indices[call] = index
        else:
            charges = price(call)
            index = self._merged.setdefault(_likeness(call, charges), index)
            self._prices[index] = charges
        if index == len(self.calls):
            self.calls.append(call)
        else:
            self.calls[index] = _common_call(self.calls[index], call)
        return index

    def add(self, entry: Entry, times: int = 1, seconds: float | None = None) -> None:
        self.counts[entry] = self.counts.get(entry, 0) + times
        if seconds is not None:
            self._seconds[entry] = self._seconds.get(entry, 0.0) + seconds

    def price(self, index: int) -> tuple[Charge, ...]:
        if index not in self._prices:
            self._prices[index] = price(self.calls[index])
        return self._prices[index]

    def rows(self, counts: Mapping[Entry, int] | None = None, rename: Callable[[str], str] | None = None) -> list[Row]:
        """Of all the counts, or of a part. A fused call's seconds are shared among its parts by FLOPs."""
        counts, times, calls = self._merge(self.counts if counts is None else counts, rename)
        forward_kernels = {index for index in set(map(itemgetter(1), counts)) if is_forward(self.calls[index])}
        rows: list[Row] = []
        for entry, n in counts.items():
            (caller, phase), index = entry
            if index in forward_kernels and phase == "backward":
                phase = "recompute"
            call = (calls and calls.get(entry)) or (self.calls[index] if index else None)
            seconds = times.get(entry) if times else None
            for child, own, op, inputs, dtype, first, macs, other, moved, sent, uncounted in self._prices[index]:
                if n != 1:
                    first, macs, other, moved, sent = n * first, n * macs, n * other, n * moved, n * sent
                path = paths.join(caller, child) if child else caller
                row = (path, own or phase, op, inputs, dtype, first, macs, other, moved, sent, uncounted, seconds, call)
                rows.append(_new_row(Row, row))
            if seconds is not None and (parts := len(self._prices[index])) > 1:
                rows[-parts:] = _sharing(seconds, rows[-parts:])
        return rows

    @staticmethod
    def modules(known: Iterable[ModuleRecord], rows: Iterable[Row] = ()) -> tuple[ModuleRecord, ...]:
        """The whole tree, parents first: with the modules that only a row names. Records of one path add up."""
        tree = {"": ModuleRecord("", "")}

        def make_room(path: str) -> None:
            if (parent := paths.parent_of(path)) not in tree:
                make_room(parent)
                tree[parent] = ModuleRecord(parent, "")

        for record in known:
            if (earlier := tree.get(record.path)) is None:
                make_room(record.path)
            else:  # A wrapper and its content.
                params, trainable, tied = map(sum, zip(record[3:6], earlier[3:6], strict=True))
                kind, shaped = record.type or earlier.type, record.shaped_calls or earlier.shaped_calls
                record = ModuleRecord(record.path, kind, record.calls, params, trainable, tied, None, shaped)
            tree[record.path] = record
        for path in dict.fromkeys(map(itemgetter(0), rows)):
            if path not in tree:
                make_room(path)
                tree[path] = ModuleRecord(path, "")
        return tuple(tree.values())

    def _merge(
        self, counts: Mapping[Entry, int], rename: Callable[[str], str] | None
    ) -> tuple[dict[Entry, int], dict[Entry, float], dict[Entry, Call]]:
        """The counts and the seconds of each row, under its first entry, and the call of each row that has several."""
        firsts: dict[Hashable, int] = {}
        first_like = {
            index: firsts.setdefault(_likeness(self.calls[index], self.price(index)), index)
            for index in dict.fromkeys(map(itemgetter(1), list(counts)))
        }
        merged, seconds = dict(counts), dict(self._seconds)
        calls: dict[Entry, Call] = {}
        if rename is not None:
            merged, seconds = _renamed(merged, rename), _renamed(seconds, rename)
        alike = {index for later, first in first_like.items() if later != first for index in (later, first)}
        rows: dict[Entry, Entry] = {}
        for entry in [entry for entry in merged if entry[1] in alike]:
            if (row := rows.setdefault((entry[0], first_like[entry[1]]), entry)) is not entry:
                calls[row] = _common_call(calls.get(row, self.calls[row[1]]), self.calls[entry[1]])
                merged[row] += merged.pop(entry)
                if entry in seconds:
                    seconds[row] = seconds.get(row, 0.0) + seconds[entry]
        return merged, seconds, calls


def estimated_in(rows: Iterable[Row]) -> tuple[str, ...]:
    """The operators whose arithmetic beside the MACs is an estimate."""
    calls = {row.op: row.call for row in rows if row.other_flops and row.call is not None}
    rules = {op: find(op, call.names, len(call.args)) for op, call in calls.items()}
    return tuple(sorted(op for op, rule in rules.items() if rule is not None and rule.estimate))


def _renamed(amounts: dict[Entry, N], rename: Callable[[str], str]) -> dict[Entry, N]:
    sums: dict[Entry, N] = {}
    for ((path, phase), index), amount in amounts.items():
        entry = ((rename(path), phase), index)
        sums[entry] = sums.get(entry, 0) + amount
    return sums


def _likeness(call: Call, charges: tuple[Charge, ...]) -> Hashable:
    return charges, *call.input_tensors, None, *call.output_tensors


def _common_call(one: Call, other: Call) -> Call:
    if one == other:
        return one
    return replace(one, **{name: _common(getattr(one, name), getattr(other, name)) for name in Call.__slots__[1:]})


def _common(one: Any, other: Any) -> Any:
    """What both have, and None for the rest."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return tuple(map(_common, one, other)) + (None,) * abs(len(one) - len(other))
    if isinstance(one, Mapping):
        return {name: _common(one.get(name), other.get(name)) for name in {**one, **other}}
    return one if one == other else None


def _sharing(seconds: float, parts: list[Row]) -> list[Row]:
    flops = sum(row.flops for row in parts)
    return [row._replace(seconds=seconds * (row.flops / flops if flops else 1 / len(parts))) for row in parts]
