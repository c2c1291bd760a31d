"""What a link opens in the module table: a figure of the page, with the parts that it adds up, heaviest first.

The tree may have no row for such a figure: an operator runs in many modules, and a place may have several shapes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

from flopwatch.hardware.roofline import Place, Roofline
from flopwatch.render import summary, units
from flopwatch.render.document import printable
from flopwatch.render.html.modules import Entry, ModuleData, call_of, totals_of
from flopwatch.render.totals import operators_are_timed
from flopwatch.report import paths
from flopwatch.report.records import Row
from flopwatch.report.report import Report

_MOST_PARTS = 50


class _Level(NamedTuple):
    """A way to split rows into parts."""

    key: Callable[[Row], Hashable]
    words: Callable[[Sequence[Row]], tuple[str, str]]
    """A part's name and detail."""


def link(**fields: str) -> str:
    """The fragment that `assets/links.js` follows."""
    return "#" + urlencode({name: printable(text) for name, text in fields.items()}, safe=":,")


class Selections:
    """Each method returns a link, and adds what it opens to `data`."""

    def __init__(self, report: Report, modules: ModuleData) -> None:
        self.data: dict[str, dict[str, Any]] = {}
        self._report, self._modules = report, modules
        self._is_timed = operators_are_timed(report)
        self._column = "Time" if self._is_timed else "Least" if report.hardware else "FLOPs"
        self._by_operator = _Level(lambda row: row.op, lambda rows: (rows[0].op, _calls(rows)))
        self._by_shape = [_Level(call_of, self._shape_words)]
        if len(report.modules) > 1:
            self._by_shape.append(_Level(_like_modules, _module_words))

    def of_place(self, held: Roofline, place: Place) -> str:
        rows = held.rows_of(place)
        name = f"{place.module or summary.ROOT_NAME} {place.op}".strip()
        levels = self._by_shape[:1] if place.op else [self._by_operator, *self._by_shape]
        entries = self._entries("module", name, _joined(place.phase, _alike(place.modules)), rows, levels)
        return self._add(f"{name} {place.phase}", entries, "Least" if held.total.seconds is None else "Lost")

    def of_operator(self, op: str) -> str:
        rows = [row for row in self._report.rows if row.op == op]
        entries = self._entries("operator", op, _calls(rows), rows, self._by_shape, by_flops=True)
        return self._add(op, entries, "Time" if self._is_timed else "FLOPs")

    def of_modules(self, modules: Sequence[str], op: str, phase: str = "") -> str:
        """All their work, or that of one phase, with `op` unfolded."""
        chosen = set(modules)
        inside = {
            path for path in {row.module for row in self._report.rows} if chosen.intersection(paths.lineage(path))
        }
        rows = [row for row in self._report.rows if row.module in inside and phase in ("", row.phase)]
        name = paths.merged_path(modules) or "The whole model"
        levels = [self._by_operator, *self._by_shape]
        entries = self._entries("module", name, _joined(phase, _alike(modules)), rows, levels)
        return self._add(" ".join(filter(None, [name, phase, op])), entries, self._column, printable(op))

    def _add(self, name: str, entries: list[Entry], column: str, marked: str = "") -> str:
        key, selection = printable(name), {"entries": entries, "marked": marked}
        while self.data.setdefault(key, selection) != selection:
            key += "+"
        return link(show=key, column=column)

    def _entries(
        self, kind: str, name: str, detail: str, rows: list[Row], levels: Sequence[_Level], by_flops: bool = False
    ) -> list[Entry]:
        entries: list[Entry] = []

        def weight(rows: list[Row]) -> tuple[float, ...]:
            totals = totals_of(rows)
            least = 0.0 if by_flops else self._modules.limit(rows).least_seconds
            return (totals.seconds or 0.0) * self._is_timed, least, totals.flops, totals.bytes, totals.calls

        def add(parent: int, kind: str, words: tuple[str, str], rows: list[Row], levels: Sequence[_Level]) -> None:
            index, cells = len(entries), self._modules.cells(kind, totals_of(rows), self._modules.limit(rows))
            entries.append([parent, kind, "", *map(printable, words), cells])
            if not levels:
                return
            groups = defaultdict(list)
            for row in rows:
                groups[levels[0].key(row)].append(row)
            parts = sorted(groups.values(), key=weight, reverse=True)
            for part in parts[:_MOST_PARTS]:
                add(index, "operator", levels[0].words(part), part, levels[1:] if any(r.calls for r in part) else ())
            if rest := parts[_MOST_PARTS:]:
                others = [row for part in rest for row in part]
                add(index, "operator", (f"({units.plural(len(rest), 'other')})", ""), others, ())

        add(-1, kind, (name, detail), rows, levels)
        return entries

    def _shape_words(self, rows: Sequence[Row]) -> tuple[str, str]:
        first = rows[0]
        detail = self._modules.operator_detail(first._replace(inputs=""), sum(row.calls for row in rows))
        return (first.inputs, _joined(first.dtype, detail)) if first.inputs else (first.op, detail)


def _like_modules(row: Row) -> str:
    # The children of a bare Sequential are told apart by nothing but their numbers.
    return paths.pattern_of(row.module) if "." in row.module else row.module


def _module_words(rows: Sequence[Row]) -> tuple[str, str]:
    modules = list({row.module: None for row in rows})
    return paths.merged_path(modules) or summary.ROOT_NAME, _joined(_alike(modules), _calls(rows))


def _alike(modules: Sequence[str]) -> str:
    return f"{len(modules):,} alike" if modules[1:] else ""


def _calls(rows: Sequence[Row]) -> str:
    calls = sum(row.calls for row in rows)
    return units.plural(calls, "call") if calls > 1 else ""


def _joined(*words: str) -> str:
    return " · ".join(filter(None, words))
