"""The module tree as the page's data: the entries and columns that `assets/nodes.js` reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from flopwatch.hardware.roofline import Limit, Roofline, combined
from flopwatch.render import summary, units
from flopwatch.render.document import printable
from flopwatch.render.shapes import calls_text
from flopwatch.render.totals import Totals, has_no_counts, modules_are_timed, operators_are_timed
from flopwatch.render.tree import ModuleNode, fold_repeats, walk
from flopwatch.report.call import PHASES
from flopwatch.report.records import OVERHEAD, Row
from flopwatch.report.report import Report, is_trace

Entry = list[Any]
"""[parent's index, kind, path, name, detail, cell numbers]. Parents come first, and operators have no path."""

_BOUNDS = ("overhead", "unknown", "communication", "memory", "compute")
_COUNTED = ("FLOPs", "MACs", "Bytes", "Least", "FLOPs/B")
_TIMED = ("Time", "Priced", "Achieved", "Lost")


@dataclass
class _PageColumn:
    label: str
    hint: str
    read: Callable[[Totals, Limit], Any]
    show: Callable[[Any], str]
    adds_up: bool = True
    whole: float = 0
    cells: dict[Any, int] = field(default_factory=dict)
    """Each distinct value, numbered. Repeated layers share most of theirs, which keeps the page small."""

    def number_of(self, totals: Totals, limit: Limit) -> int:
        value = self.read(totals, limit)
        is_unknown = not value and totals.uncounted_calls and not totals.flops and self.label in _COUNTED
        return self.cells.setdefault(None if is_unknown else value, len(self.cells))

    def cell(self, value: Any) -> list[Any]:
        """A size to sort by, the text, the share, and the exact count."""
        if not value and not isinstance(value, str):
            return [value, units.NOT_MEASURED if value is None else "0"]
        if isinstance(value, str):
            return [_BOUNDS.index(value) + 1, value]
        cell = [float(f"{value:.15g}"), self.show(value), units.share(value, self.whole) if self.adds_up else ""]
        return [*cell, f"{value:,}"] if isinstance(value, int) else cell


class ModuleData:
    def __init__(self, report: Report, root: ModuleNode, roofline: Roofline | None, shapes: bool = False) -> None:
        self._roofline, self._shows_shapes = roofline, shapes
        self._operators_are_timed = operators_are_timed(report)
        self._phases = {row.phase for row in report.rows}
        # A trace without stacks has hundreds of operators in its one module.
        self._longest_first = report.device_time is not None
        self._estimated = set(report.run.estimated)
        self.columns = _columns(report, root.totals, roofline.total if roofline else Limit())
        self._tree, keys = self._entries(root)
        self._merged_tree: list[Entry] | None = None
        self._twins: list[int] = []
        merged = fold_repeats(root)
        if any(node.repeats > 1 for _, node in walk(merged)):
            self._merged_tree, merged_keys = self._entries(merged)
            twins = {(each, call): index for index, (node, call) in enumerate(merged_keys) for each in node.members}
            self._twins = [twins[key] for key in keys]

    def data(self) -> dict[str, Any]:
        """To be asked for last, as the columns hold the cells of all entries. "twins" maps `tree` to `mergedTree`."""
        columns = [{"label": each.label, "cells": list(map(each.cell, each.cells))} for each in self.columns]
        trees = {"tree": self._tree, "mergedTree": self._merged_tree, "twins": self._twins}
        return {"columns": columns, **trees, "onlyPhase": min(self._phases) if len(self._phases) == 1 else ""}

    def _entries(self, root: ModuleNode) -> tuple[list[Entry], list[tuple[ModuleNode, Hashable]]]:
        """With what each stands for: a node, or equal calls in it."""
        nodes = [node for _, node in walk(root)]
        operators = {node: [(rows, self.limit(rows)) for rows in self._operators(node)] for node in nodes}
        limits: dict[ModuleNode, Limit] = {}
        for node in reversed(nodes):
            limits[node] = combined([*(limits[each] for each in node.children), *(each for _, each in operators[node])])

        entries: list[Entry] = []
        keys: list[tuple[ModuleNode, Hashable]] = []
        parents = {root: -1}
        for node in nodes:
            index, kind = len(entries), "own" if node.is_own else "module"
            parents.update(dict.fromkeys(node.children, index))
            words = map(printable, (node.path, node.name, _module_detail(node, self._shows_shapes)))
            entries.append([parents[node], kind, *words, self.cells(kind, node.totals, limits[node])])
            keys.append((node, None))
            for rows, limit in operators[node]:
                totals = totals_of(rows)
                words = map(printable, (rows[0].op, self.operator_detail(rows[0], totals.calls)))
                entries.append([index, "operator", None, *words, self.cells("operator", totals, limit)])
                keys.append((node, call_of(rows[0])))
        return entries, keys

    def _operators(self, node: ModuleNode) -> list[list[Row]]:
        groups = _equal_calls(node.rows)
        if self._longest_first:
            groups.sort(key=lambda rows: -sum(row.seconds or 0.0 for row in rows))
        return groups

    def limit(self, rows: Sequence[Row]) -> Limit:
        return self._roofline.limit(rows) if self._roofline else Limit()

    def cells(self, kind: str, totals: Totals, limit: Limit) -> list[int]:
        if kind != "module" and not self._operators_are_timed:
            # This time paid for the work of other entries too, so it is not all lost.
            limit = limit._replace(seconds=None)
        return [column.number_of(totals, limit) for column in self.columns]

    def operator_detail(self, row: Row, calls: int) -> str:
        words = [
            row.phase if len(self._phases) > 1 else "",
            row.inputs,
            row.dtype if row.inputs else "",
            units.plural(calls, "call") if calls > 1 else "",
            f"{summary.ESTIMATE} estimated FLOPs" if row.op in self._estimated and row.other_flops else "",
            "" if row.uncounted is None else f"uncounted: {row.uncounted}",
        ]
        return " · ".join(filter(None, words))


def _module_detail(node: ModuleNode, shapes: bool) -> str:
    words = [
        "" if node.type == node.name else node.type,
        f"{node.repeats:,} alike" if node.repeats > 1 else "",
        calls_text(node) if shapes else "",
        f"{units.count(node.totals.tied_params)} tied" if node.totals.tied_params and not node.children else "",
        f"{units.plural(node.totals.uncounted_calls, 'call')} without a price" if node.totals.uncounted_calls else "",
    ]
    return " · ".join(filter(None, words))


def totals_of(rows: Sequence[Row]) -> Totals:
    totals = Totals()
    for row in rows:
        totals.add_row(row)
    return totals


def call_of(row: Row) -> Hashable:
    """What rows share that the page shows as one."""
    return row.phase, row.op, row.inputs, row.dtype, row.uncounted


def _equal_calls(rows: Sequence[Row]) -> list[list[Row]]:
    """A merged block holds one row for each of its copies. Overhead comes last in each phase."""
    groups: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        groups[call_of(row)].append(row)
    return sorted(groups.values(), key=lambda group: (PHASES.index(group[0].phase), group[0].op == OVERHEAD))


def _columns(report: Report, totals: Totals, limit: Limit) -> list[_PageColumn]:
    """Those that this report has figures for."""
    time = "Measured time" if report.device_time is None else "Kernel time, added up over the streams"
    columns = [
        _PageColumn("Time", time, lambda t, _: t.seconds, units.seconds),
        _PageColumn("Priced", "Time without uncounted calls and transfers", lambda t, _: _priced(t), units.seconds),
        _PageColumn("FLOPs", "2 x MACs, plus all other arithmetic", lambda t, _: t.flops, units.flops),
        _PageColumn("MACs", "Multiply-adds of matmuls, convolutions and attention", lambda t, _: t.macs, units.macs),
        _PageColumn("Parameters", "A tied weight counts at its first owner", lambda t, _: t.params, units.count),
        _PageColumn("Bytes", "The least memory traffic", lambda t, _: t.bytes, units.size),
        _PageColumn("Sent", "The payload of collectives", lambda t, _: t.communicated_bytes, units.size),
        _PageColumn("Memory", "Live tensors at the peak", lambda t, _: t.held_bytes, units.size),
        _PageColumn("Achieved", "FLOPs over the time of priced work", lambda t, _: t.flop_rate, units.flop_rate, False),
        _PageColumn("Least", "The least time possible: a lower bound", lambda _, at: at.least_seconds, units.seconds),
        _PageColumn("Lost", "The time of priced work beyond the least", lambda _, at: _lost(at), units.seconds),
        _PageColumn("FLOPs/B", "Arithmetic intensity", lambda _, at: at.intensity, units.number, False),
        _PageColumn(
            "Bound",
            "The limit behind most of the least time, unless most time has none",
            lambda _, at: _bound(at),
            str,
            False,
        ),
    ]
    for column in columns:
        column.whole = column.read(totals, limit)
    always = ("FLOPs",) if is_trace(report) else ("FLOPs", "Parameters")
    hidden = set() if modules_are_timed(report) else set(_TIMED)
    if has_no_counts(report):
        hidden.update(_COUNTED, ["Priced"])
    if not totals.unrated_seconds:
        hidden.add("Priced")
    return [each for each in columns if (each.whole or each.label in always) and each.label not in hidden]


def _priced(totals: Totals) -> float | None:
    """Times add up with errors of rounding, which are not priced work."""
    return totals.seconds and round(totals.seconds - totals.unrated_seconds, 12)


def _lost(limit: Limit) -> float | None:
    """Nothing is known of it where all the time is unpriced or in transfers."""
    return None if limit.seconds and not limit.priced_seconds else limit.lost_seconds


def _bound(limit: Limit) -> str | None:
    """The limit of a little priced work does not explain a time that went elsewhere."""
    elsewhere, bound = max((limit.unpriced_seconds, "unknown"), (limit.communication_seconds, "communication"))
    if elsewhere > (limit.priced_seconds or 0.0):
        return bound
    return limit.bound if limit.flops or limit.bytes or limit.uncounted_calls or limit.seconds else None
