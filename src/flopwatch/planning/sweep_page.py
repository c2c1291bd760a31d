"""A sweep as a page: how work, memory and the least time grow with the length, and then the table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flopwatch.hardware.room import room_on
from flopwatch.render import units
from flopwatch.render.document import Section, Table, as_text
from flopwatch.render.html import plots_page
from flopwatch.render.html.axes import Label, size_axis, value_axis
from flopwatch.render.html.plots import Dot, Line, Plot
from flopwatch.report.records import Hardware

# Of the largest peak. A device's limit above this would flatten the curve.
_HIGHEST_LIMIT = 4


class _Chart(NamedTuple):
    heading: str
    axis: str
    label: Label
    lines: Mapping[str, str]
    """Their names, by the key of a sweep's row."""


_CHARTS = {
    "work": _Chart("Work", "FLOPs per step", units.flops, {"flops": "All FLOPs"}),
    "memory": _Chart("Memory", "Bytes", units.size, {"peak_bytes": "Peak memory", "cache_bytes": "KV cache"}),
    "time": _Chart("Least time", "Time per step, a lower bound", units.seconds, {"least_seconds": "Least time"}),
}


def sweep_page(section: Section, rows: Sequence[Mapping[str, Any]], hardware: Hardware | None, is_decode: bool) -> str:
    """`section` is what the terminal prints."""
    length = "context length" if is_decode else "sequence length"
    room = room_on(hardware) if hardware else None
    ordered = sorted(rows, key=lambda row: row["seq"])
    plots = {}
    for name, chart in _CHARTS.items():
        usable = room.usable_bytes if room and name == "memory" else None
        if plot := _plot(chart, ordered, f"{length.capitalize()}, in tokens", usable):
            plots[name] = (chart.heading, plot)
    lead = Section("", [block for block in section.blocks if not isinstance(block, Table)])
    table = Section(f"By {length}, in tokens", [block for block in section.blocks if isinstance(block, Table)])
    return plots_page(f"{as_text(section.title).text}, by {length}", lead, plots, [table])


def _plot(chart: _Chart, rows: Sequence[Mapping[str, Any]], x_title: str, usable: int | None) -> Plot | None:
    lines, dots, legend = [], [], []
    for series, (key, name) in enumerate(chart.lines.items()):
        if known := [(row["seq"], row[key]) for row in rows if row.get(key)]:
            lines.append(Line([(float(seq), float(value)) for seq, value in known], series))
            dots += [
                Dot(seq, float(value), series, name, f"{chart.label(value)} at {seq:,} tokens") for seq, value in known
            ]
            legend.append((name, series))
    if not dots:
        return None
    x = size_axis(x_title, [(float(row["seq"]), f"{row['seq']:,}") for row in rows])
    values = [dot.y for dot in dots]
    if usable and usable <= _HIGHEST_LIMIT * max(values):
        lines.append(Line([(x.low, usable), (x.high, usable)], None, f"Usable: {units.size(usable)}", dashed=True))
        values.append(usable)
    y = value_axis(chart.axis, values, chart.label, is_binary=chart.label is units.size)
    return Plot(
        x=x, y=y, lines=lines, dots=dots, legend=legend, hint="Point at a dot, or use the arrow keys.", height=260
    )
