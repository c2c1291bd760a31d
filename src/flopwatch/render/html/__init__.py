"""Pages that are one file each: a template of `assets/`, with its style, script and data inside.

A report's page has the terminal's sections, with charts, and a module tree that can be explored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from flopwatch.hardware.roofline import Limit, Roofline, combined
from flopwatch.hardware.room import room_on
from flopwatch.render import device_time, memory, sections, summary, units
from flopwatch.render.document import Section, as_text, printable
from flopwatch.render.html.plots import BOUND_SERIES, PART_SERIES, memory_plot, roofline_plot
from flopwatch.render.html.timeline import parts, timeline_data
from flopwatch.render.totals import (
    TIME_COLUMNS,
    Totals,
    has_no_counts,
    modules_are_timed,
    operators_are_timed,
    phase_totals,
    shown_path,
    totals_table,
)
from flopwatch.render.tree import ModuleNode, fold_repeats, module_tree, walk
from flopwatch.report.call import PHASES
from flopwatch.report.records import OVERHEAD, Row
from flopwatch.report.report import Report, is_trace
from flopwatch.version import __version__

_PLACES = 6
_HOLDERS = 8
_OPERATORS = 15
_GAPS = 6
_KERNELS = 12
_STEPS = 200
_COLLECTIVES = 50
_WIDEST_PATH = 110
_MEASURES = ("Time", "FLOPs", "Parameters", "Bytes", "Memory")

_TIMELINE_SCRIPTS = ("streams.js", "viewport.js", "timeline.js")

_BOUNDS = ("overhead", "unknown", "communication", "memory", "compute")
_COUNTED = ("FLOPs", "MACs", "Bytes", "Least", "FLOPs/B")
_TIMED = ("Time", "Priced", "Achieved", "Lost")


def render_page(
    template: str, *, title: str, data: Any, styles: Sequence[str] = (), scripts: Sequence[str] = (), **context: Any
) -> str:
    """`template` extends "shell.html". The scripts run in order after `shell.js`, and find `data` in `DATA`."""
    style = Markup("\n".join(map(_asset, ["shell.css", *styles])))
    script = Markup("\n".join(map(_asset, ["shell.js", *scripts])))
    page = _environment().get_template(template)
    return page.render(title=title, data=data, style=style, script=script, version=__version__, **context)


def sections_page(title: str, sections: Sequence[Section]) -> str:
    """A page of plain sections, with no charts."""
    return render_page("sections.html", title=title, data={}, sections=sections)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    # The tojson filter escapes "<", so no name can close the script element that holds the data.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["as_text"] = as_text
    return environment


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def html_page(report: Report) -> str:
    """One file that needs no network. A section whose data the report lacks is left out."""
    tree = module_tree(report)
    held = report.roofline() if report.hardware and not has_no_counts(report) else None
    modules = ModuleData(report, tree, held)
    plots = {
        "roofline": held and roofline_plot(held),
        "memory": report.memory and memory_plot(report.memory, room_on(report.hardware) if report.hardware else None),
    }
    phases = phase_totals(report)
    phase_columns = ("MACs", "FLOPs", "% FLOPs", "Bytes", *(TIME_COLUMNS if report.timing else ()))
    phase_table = totals_table("Phase", phases.items(), tree.totals, phase_columns, ("MACs", "% FLOPs", "Bytes"))
    present = {column.label for column in modules.columns if column.whole}
    timeline = report.device_time and timeline_data(report.device_time)
    drawn = {name: asdict(plot) for name, plot in plots.items() if plot}
    return render_page(
        "report.html",
        title=summary.title(report),
        data={**modules.data(), "plots": drawn, "timeline": timeline},
        styles=["report.css", *(["device.css"] if report.device_time else [])],
        scripts=["plot.js", "nodes.js", "icicle.js", "table.js", "report.js", *(_TIMELINE_SCRIPTS if timeline else ())],
        report=report,
        parts=report.device_time and parts(report.device_time),
        device=device_time.overview(report),
        steps=device_time.steps(report, _STEPS),
        idle=device_time.idle(report, _GAPS),
        kernels=device_time.kernels(report, _KERNELS),
        summary=summary,
        whole=tree.totals,
        units=units,
        bound_series=BOUND_SERIES,
        uncounted=sections.uncounted(report, top=None if has_no_counts(report) else len(report.rows)),
        phases=phase_table if len(phases) > 1 else None,
        phase_names=list(phases),
        limits=sections.roofline(report, top=0),
        ranking=_ranking(held) if held else [],
        measures=[measure for measure in _MEASURES if measure in present],
        memory=memory.section(report, tree, _HOLDERS),
        memory_parts=[
            (memory.PART_NAMES[part], PART_SERIES[part], size)
            for part, size in (memory.split(report.memory) if report.memory else {}).items()
            if size
        ],
        columns=modules.columns,
        operators=sections.operators(report, tree.totals, _OPERATORS),
        collectives=sections.collectives(report, _COLLECTIVES),
    )


def _ranking(held: Roofline) -> list[dict[str, Any]]:
    """Each place with the widths of its bar, in percent: the least time, then the time lost."""
    places = held.ranking(_PLACES)
    lengths = [(place.limit.least_seconds, place.limit.lost_seconds or 0.0) for place in places]
    longest = max(map(sum, lengths), default=0)
    return [
        {
            "place": place,
            "path": shown_path(held.report, place.module, _WIDEST_PATH),
            "least": 100 * least / longest,
            "lost": 100 * lost / longest,
        }
        for place, (least, lost) in zip(places, lengths, strict=True)
    ]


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
    """The module tree as the page's data: the entries and columns that `assets/nodes.js` reads."""

    def __init__(self, report: Report, root: ModuleNode, roofline: Roofline | None) -> None:
        self._roofline = roofline
        self._operators_are_timed = operators_are_timed(report)
        self._names_phases = len({row.phase for row in report.rows}) > 1
        # A trace without stacks has hundreds of operators in its one module.
        self._longest_first = report.device_time is not None
        self._estimated = set(report.run.estimated)
        self.columns = _columns(report, root.totals, roofline.total if roofline else Limit())
        self.tree = self._entries(root)
        merged = fold_repeats(root)
        self.merged_tree = self._entries(merged) if any(node.repeats > 1 for _, node in walk(merged)) else None

    def data(self) -> dict[str, Any]:
        columns = [{"label": each.label, "cells": list(map(each.cell, each.cells))} for each in self.columns]
        return {"columns": columns, "tree": self.tree, "mergedTree": self.merged_tree}

    def _entries(self, root: ModuleNode) -> list[list[Any]]:
        """[parent's index, kind, path, name, detail, cell numbers], parents first. Operators have no path."""
        nodes = [node for _, node in walk(root)]
        operators = {node: [(rows, self._limit(rows)) for rows in self._operators(node)] for node in nodes}
        limits: dict[ModuleNode, Limit] = {}
        for node in reversed(nodes):
            limits[node] = combined([*(limits[each] for each in node.children), *(each for _, each in operators[node])])

        entries: list[list[Any]] = []
        parents = {root: -1}
        for node in nodes:
            index, kind = len(entries), "own" if node.is_own else "module"
            parents.update(dict.fromkeys(node.children, index))
            words = map(printable, (node.path, node.name, _module_detail(node)))
            entries.append([parents[node], kind, *words, self._cells(kind, node.totals, limits[node])])
            for rows, limit in operators[node]:
                totals = Totals()
                for row in rows:
                    totals.add_row(row)
                words = map(printable, (rows[0].op, self._operator_detail(rows[0], totals.calls)))
                entries.append([index, "operator", None, *words, self._cells("operator", totals, limit)])
        return entries

    def _operators(self, node: ModuleNode) -> list[list[Row]]:
        groups = _equal_calls(node.rows)
        if self._longest_first:
            groups.sort(key=lambda rows: -sum(row.seconds or 0.0 for row in rows))
        return groups

    def _limit(self, rows: Sequence[Row]) -> Limit:
        return self._roofline.limit(rows) if self._roofline else Limit()

    def _cells(self, kind: str, totals: Totals, limit: Limit) -> list[int]:
        if kind != "module" and not self._operators_are_timed:
            # This time paid for the work of other entries too, so it is not all lost.
            limit = limit._replace(seconds=None)
        return [column.number_of(totals, limit) for column in self.columns]

    def _operator_detail(self, row: Row, calls: int) -> str:
        words = [
            row.phase if self._names_phases else "",
            row.inputs,
            row.dtype if row.inputs else "",
            units.plural(calls, "call") if calls > 1 else "",
            f"{summary.ESTIMATE} estimated FLOPs" if row.op in self._estimated and row.other_flops else "",
            "" if row.uncounted is None else f"uncounted: {row.uncounted}",
        ]
        return " · ".join(filter(None, words))


def _module_detail(node: ModuleNode) -> str:
    words = [
        "" if node.type == node.name else node.type,
        f"{node.repeats:,} alike" if node.repeats > 1 else "",
        f"{units.count(node.totals.tied_params)} tied" if node.totals.tied_params and not node.children else "",
        f"{units.plural(node.totals.uncounted_calls, 'call')} without a price" if node.totals.uncounted_calls else "",
    ]
    return " · ".join(filter(None, words))


def _equal_calls(rows: Sequence[Row]) -> list[list[Row]]:
    """A merged block holds one row for each of its copies. Overhead comes last in each phase."""
    groups: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.phase, row.op, row.inputs, row.dtype, row.uncounted].append(row)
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
