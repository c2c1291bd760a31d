"""A report as one page: the terminal's sections, with charts, and a module tree that can be explored."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from flopwatch.hardware.roofline import Roofline
from flopwatch.render import summary, units
from flopwatch.render.html import charts
from flopwatch.render.html.modules import ModuleData
from flopwatch.render.html.shell import render_page
from flopwatch.render.sections import memory, operators, overview, roofline
from flopwatch.render.sections.columns import TIME_COLUMNS, totals_table
from flopwatch.render.totals import phase_totals
from flopwatch.render.tree import module_tree
from flopwatch.report.report import Report

_PLACES = 6
_HOLDERS = 6
_OPERATORS = 15
_MEASURES = ("Time", "FLOPs", "Parameters", "Bytes", "Memory")


def html_page(report: Report) -> str:
    """One file that needs no network. A section whose data the report lacks is left out."""
    tree = module_tree(report)
    held = report.roofline() if report.hardware else None
    modules = ModuleData(report, tree, held)
    plots = {
        "roofline": held and charts.roofline_plot(held),
        "memory": report.memory and charts.memory_plot(report.memory),
    }
    phases = phase_totals(report)
    phase_columns = ("MACs", "FLOPs", "% FLOPs", "Bytes", *(TIME_COLUMNS if report.timing else ()))
    phase_table = totals_table("Phase", phases.items(), tree.totals, phase_columns, ("MACs", "% FLOPs", "Bytes"))
    present = {column.label for column in modules.columns if column.whole}
    return render_page(
        "report.html",
        title=summary.title(report),
        data={**modules.data(), "plots": {name: asdict(plot) for name, plot in plots.items() if plot}},
        styles=["report.css"],
        scripts=["plot.js", "nodes.js", "icicle.js", "table.js", "report.js"],
        report=report,
        summary=summary,
        units=units,
        charts=charts,
        uncounted=overview.uncounted(report, top=len(report.rows)),
        phases=phase_table if len(phases) > 1 else None,
        phase_names=list(phases),
        limits=roofline.roofline(report, top=0),
        ranking=_ranking(held) if held else [],
        measures=[measure for measure in _MEASURES if measure in present],
        memory=memory.memory(report, tree, _HOLDERS),
        columns=modules.columns,
        operators=operators.operators(report, tree.totals, _OPERATORS),
        collectives=operators.collectives(report),
    )


def _ranking(held: Roofline) -> list[dict[str, Any]]:
    """Each place with the widths of its bar, in percent: the least time, then the time lost."""
    places = held.ranking(_PLACES)
    lengths = [(place.limit.least_seconds, place.limit.lost_seconds or 0.0) for place in places]
    longest = max(map(sum, lengths), default=0)
    return [
        {"place": place, "least": 100 * least / longest, "lost": 100 * lost / longest}
        for place, (least, lost) in zip(places, lengths, strict=True)
    ]
