"""A comparison as a page: lines over the swept size, or else the models against each other, and then the table."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from flopwatch.hardware.room import room_on
from flopwatch.planning.comparing.columns import COLUMNS
from flopwatch.planning.comparing.entry import Entry
from flopwatch.planning.comparing.grid import spec_of
from flopwatch.render import units
from flopwatch.render.document import Section, Table, Text, printable
from flopwatch.render.html import plots_page
from flopwatch.render.html.axes import Axis, size_axis, value_axis
from flopwatch.render.html.plots import Dot, Line, Plot
from flopwatch.targets.notation import parse_size

if TYPE_CHECKING:
    from flopwatch.planning.comparing.table import Comparison

# Of the largest peak. A device's limit above this would flatten the curve.
_HIGHEST_LIMIT = 4
_COLOURS = (0, 1, 2, 3, 5, 6, 7, 8, 4)
_LONGEST_NAME = 30
_HINT = "Point at a dot, or use the arrow keys."


class _Chart(NamedTuple):
    heading: str
    axis: str
    keys: tuple[str, ...]


_CHARTS = {
    "macs": _Chart("MACs", "MACs per step", ("macs",)),
    "work": _Chart("Work", "FLOPs per step", ("flops", "matmul_flops", "model_flops")),
    "params": _Chart("Parameters", "Parameters", ("params", "active_params", "trainable_params")),
    "traffic": _Chart("Bytes moved", "Bytes per step", ("bytes",)),
    "memory": _Chart("Memory", "Bytes", ("peak_bytes", "cache_bytes")),
    "time": _Chart("Least time", "Time per step, a lower bound", ("least_seconds",)),
    "measured": _Chart("Measured time", "Time per step", ("seconds",)),
}


def page_of(table: Comparison, title: str, heading: str, plotted: Sequence[str]) -> str:
    """`heading` is that of the figures, and `plotted` are the columns to draw."""
    counted = [entry for entry in table.entries if entry.cause is None]
    axis = _swept_size(table, counted)
    curves: dict[str, list[Entry]] = defaultdict(list)
    for entry in sorted((entry for entry in counted if axis in entry.point), key=lambda entry: _place(axis, entry)):
        curves[table.name_of(entry, without=axis)].append(entry)
    devices = {entry.convention["hardware"]: entry.basis.hardware for entry in counted if entry.basis}
    device = next(iter(devices.values())) if len(devices) == 1 else None
    room = room_on(device) if device else None

    plots = {}
    for name, chart in _CHARTS.items():
        keys = [key for key in chart.keys if key in plotted and any(entry.figure(key) for entry in counted)]
        if not keys:
            continue
        chart = chart._replace(keys=tuple(keys))
        grows = any(len({entry.figure(key) for entry in each}) > 1 for each in curves.values() for key in keys)
        others = {table.name_of(entry): entry for entry in counted if axis not in entry.point}
        if grows or (curves and name != "params" and all(each[0].figure(keys[0]) for each in curves.values())):
            usable = room.usable_bytes if room and name == "memory" else None
            plots[name] = (chart.heading, _lines(chart, curves, axis, _axis_title(table, axis), usable))
            if any(entry.figure(key) for entry in others.values() for key in keys):
                plots[f"{name}-rows"] = (
                    f"{chart.heading}, by row",
                    _bars(chart, {table.name_of(e): e for e in counted}),
                )
        else:
            plots[name] = (chart.heading, _bars(chart, {label: each[0] for label, each in curves.items()} | others))
    blocks = [block for block in table.sections()[0].blocks if block != Text("")]
    lead = Section("", [block for block in blocks if not isinstance(block, Table)])
    return plots_page(title, lead, plots, [Section(heading, [block for block in blocks if isinstance(block, Table)])])


def _swept_size(table: Comparison, entries: Sequence[Entry]) -> str:
    """The axis of numbers with the most values. Empty if there is none."""
    values = {}
    for axis in table.axes:
        places = {_place(axis, entry) for entry in entries if axis in entry.point}
        distinct = {entry.point[axis] for entry in entries if axis in entry.point}
        if not any(map(math.isnan, places)) and len(places) == len(distinct) > 1:
            values[axis] = len(places)
    return max(reversed(values), key=values.__getitem__, default="")


def _place(axis: str, entry: Entry) -> float:
    value: Any = entry.point[axis]
    if axis == "input":
        return float(sum(math.prod(spec_of(text).shape) for text in value.split("; ")))
    if axis == "size":
        return math.sqrt(math.prod(parse_size(str(value))))
    return float(value) if type(value) in (int, float) else math.nan


def _axis_title(table: Comparison, axis: str) -> str:
    name = table.axis_name(axis)
    if axis == "seq":
        return f"{'Context' if name == 'Context' else 'Sequence'} length, in tokens"
    return {"size": "Image size, in pixels", "input": "Input, by its number of elements"}.get(axis, printable(name))


def _lines(chart: _Chart, curves: Mapping[str, list[Entry]], axis: str, x_title: str, usable: int | None) -> Plot:
    lines: list[Line] = []
    dots, legend, ticks = [], [], {}
    label = COLUMNS[chart.keys[0]].text
    for curve, entries in curves.items():
        for key in chart.keys:
            if not (known := [entry for entry in entries if entry.figure(key)]):
                continue
            header = COLUMNS[key].header
            name = printable(header if len(curves) == 1 else curve if len(chart.keys) == 1 else f"{curve}: {header}")
            round_, colour = divmod(len(lines), len(_COLOURS))
            series, is_dashed = _COLOURS[colour], round_ % 2 == 1
            points = [(_place(axis, entry), float(entry.figure(key))) for entry in known]
            lines.append(Line(points, series, dashed=is_dashed))
            legend.append((f"{name} (dashed)" if is_dashed else name, series))
            for entry, (x, y) in zip(known, points, strict=True):
                value = entry.point[axis]
                ticks[x] = f"{value:,}" if isinstance(value, int) else printable(str(value))
                dots.append(Dot(x, y, series, name, f"{label(y)} at {ticks[x]}{' tokens' * (axis == 'seq')}"))
    across = size_axis(x_title, sorted(ticks.items()))
    values = [dot.y for dot in dots]
    if usable and usable <= _HIGHEST_LIMIT * max(values):
        lines.append(
            Line([(across.low, usable), (across.high, usable)], None, f"Usable: {units.size(usable)}", dashed=True)
        )
        values.append(usable)
    up = value_axis(chart.axis, values, label, is_binary=label is units.size)
    return Plot(x=across, y=up, lines=lines, dots=dots, legend=legend, hint=_HINT, height=260)


def _bars(chart: _Chart, rows: Mapping[str, Entry]) -> Plot:
    """A level for each row, in the table's order from the top."""
    label = COLUMNS[chart.keys[0]].text
    levels = {name: float(len(rows) - index) for index, name in enumerate(rows)}
    dots = [
        Dot(float(figure), levels[name], series, printable(name), f"{COLUMNS[key].header}: {label(figure)}", radius=5)
        for name, entry in rows.items()
        for series, key in enumerate(chart.keys)
        if (figure := entry.figure(key))
    ]
    across = value_axis(chart.axis, [dot.x for dot in dots], label, is_binary=label is units.size)
    # On a logarithmic axis, a bar's length would mean nothing.
    lines = [] if across.log else [Line([(0.0, dot.y), (dot.x, dot.y)], dot.series) for dot in dots]
    up = Axis("Model", 0.5, len(rows) + 0.5, [(level, _shortened(printable(name))) for name, level in levels.items()])
    legend = [(COLUMNS[key].header, series) for series, key in enumerate(chart.keys)]
    return Plot(x=across, y=up, lines=lines, dots=dots, legend=legend, hint=_HINT, height=62 + 24 * len(rows))


def _shortened(name: str) -> str:
    """Names differ most at their ends."""
    return name if len(name) <= _LONGEST_NAME else f"\u2026{name[1 - _LONGEST_NAME :]}"
