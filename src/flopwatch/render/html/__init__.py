"""Pages that are one file each: a template of `assets/`, with its style, script and data inside.

A report's page has the terminal's sections, with charts, and a module tree that can be explored.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from flopwatch.hardware.roofline import Roofline
from flopwatch.hardware.room import room_on
from flopwatch.render import advice, compilation, device_time, memory, sections, summary, units
from flopwatch.render.document import Section, Table, as_text, printable
from flopwatch.render.html.changes import changes
from flopwatch.render.html.modules import ModuleData
from flopwatch.render.html.plots import BOUND_SERIES, PART_SERIES, Plot, memory_plot, roofline_plot
from flopwatch.render.html.selections import Selections, link
from flopwatch.render.html.timeline import parts, timeline_data
from flopwatch.render.totals import TIME_COLUMNS, has_no_counts, phase_totals, shown_path, totals_table
from flopwatch.render.tree import module_tree
from flopwatch.report.report import Report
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

_REPORT_SCRIPTS = ("plot.js", "nodes.js", "search.js", "icicle.js", "table.js", "links.js", "report.js")
_TIMELINE_SCRIPTS = ("streams.js", "viewport.js", "timeline.js")


def render_page(
    template: str, *, title: str, data: Any, styles: Sequence[str] = (), scripts: Sequence[str] = (), **context: Any
) -> str:
    """`template` extends "shell.html". The scripts run in order after `shell.js`, and find `data` in `DATA`."""
    style = Markup("\n".join(map(_asset, ["shell.css", *styles])))
    script = Markup("\n".join(map(_asset, ["shell.js", "columns.js", *scripts])))
    page = _environment().get_template(template)
    return page.render(title=title, data=data, style=style, script=script, version=__version__, **context)


def sections_page(title: str, sections: Sequence[Section]) -> str:
    """A page of plain sections, with no charts."""
    return render_page("sections.html", title=title, data={}, sections=sections)


def plots_page(title: str, lead: Section, plots: Mapping[str, tuple[str, Plot]], tables: Sequence[Section]) -> str:
    """What ran, then a card for each plot, which has a name and a heading, and then the figures."""
    data = {"plots": {name: asdict(plot) for name, (_, plot) in plots.items()}}
    headings = {name: heading for name, (heading, _) in plots.items()}
    return render_page(
        "plots.html", title=title, data=data, scripts=["plot.js"], lead=lead, headings=headings, tables=tables
    )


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


def html_page(report: Report, shapes: bool = False) -> str:
    """One file that needs no network. A section whose data the report lacks is left out."""
    tree = module_tree(report)
    held = report.roofline() if report.hardware and not has_no_counts(report) else None
    modules = ModuleData(report, tree, held, shapes)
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
    idle, collectives = device_time.idle(report, _GAPS), sections.collectives(report, _COLLECTIVES)
    peak, operators = memory.section(report, tree, _HOLDERS), sections.operators(report, tree.totals, _OPERATORS)

    selections = Selections(report, modules)
    ranking = _ranking(held, selections) if held else []
    ops = {row.op for row in report.rows}
    named = {name: name if name in ops else name.removesuffix(f" {summary.ESTIMATE}") for name in _names(operators)}
    operator_links = {name: selections.of_operator(op) for name, op in named.items() if op in ops}
    advised = advice.advised(report)
    shown = {"idle": idle, "timeline": timeline, "collectives": collectives, "memory": peak}
    targets = [name for name, section in shown.items() if section]
    to_change = changes(report, advised.advice, selections, targets) if advised else []
    return render_page(
        "report.html",
        title=summary.title(report),
        data={**modules.data(), "selections": selections.data, "plots": drawn, "timeline": timeline},
        styles=["report.css", *(["device.css"] if report.device_time else [])],
        scripts=[*_REPORT_SCRIPTS, *(_TIMELINE_SCRIPTS if timeline else ())],
        report=report,
        advised=advised,
        changes=to_change,
        parts=report.device_time and parts(report.device_time),
        device=device_time.overview(report),
        steps=device_time.steps(report, _STEPS),
        idle=idle,
        kernels=device_time.kernels(report, _KERNELS),
        compilation=compilation.section(report, _KERNELS),
        summary=summary,
        whole=tree.totals,
        units=units,
        bound_series=BOUND_SERIES,
        uncounted=sections.uncounted(report, top=None if has_no_counts(report) else len(report.rows)),
        phases=phase_table if len(phases) > 1 else None,
        phase_names=list(phases),
        limits=sections.roofline(report, top=0),
        ranking=ranking,
        measures=[measure for measure in _MEASURES if measure in present],
        memory=peak,
        holder_links={name: link(find=name, column="Memory") for name in _names(peak, memory.HOLDERS_HEADER)},
        memory_parts=[
            (memory.PART_NAMES[part], PART_SERIES[part], size)
            for part, size in (memory.split(report.memory) if report.memory else {}).items()
            if size
        ],
        columns=modules.columns,
        operators=operators,
        operator_links=operator_links,
        collectives=collectives,
    )


def _names(section: Section | None, header: str = "Operator") -> list[str]:
    """The first column of the section's table that begins with this header."""
    tables = [each for each in (section.blocks if section else ()) if isinstance(each, Table)]
    return [as_text(row[0]).text for table in tables if table.headers[0] == header for row in table.rows]


def _ranking(held: Roofline, selections: Selections) -> list[dict[str, Any]]:
    """Each place with the widths of its bar, in percent: the least time, then the time lost."""
    places = held.ranking(_PLACES)
    lengths = [(place.limit.least_seconds, place.limit.lost_seconds or 0.0) for place in places]
    longest = max(map(sum, lengths), default=0)
    return [
        {
            "place": place,
            "path": shown_path(held.report, place.module, _WIDEST_PATH),
            "link": selections.of_place(held, place),
            "least": 100 * least / longest,
            "lost": 100 * lost / longest,
        }
        for place, (least, lost) in zip(places, lengths, strict=True)
    ]
