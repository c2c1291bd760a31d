"""A benchmark as one HTML file: each implementation's rate against the input's size, then the table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from flopwatch.bench.result import BenchmarkOperatorResult
from flopwatch.render import units
from flopwatch.render.document import printable
from flopwatch.render.html.plots import Axis, Dot, Line, Plot
from flopwatch.render.html.shell import render_page

_PLOTTED = {"tflops": "TFLOP/s", "gbps": "GB/s", "latency": "ms"}
_HEADINGS = {"tflops": "Throughput", "gbps": "Bandwidth", "latency": "Latency"}
_COLOURS = (0, 1, 2, 3, 5, 4)
_MOST_TICKS = 12
_LOG_FROM = 4
"""Sizes that span more than this factor get a logarithmic axis."""


def page_of(result: BenchmarkOperatorResult) -> str:
    asked = {column.metric for column in result.columns}
    plots = {metric: plot for metric in _PLOTTED if metric in asked and (plot := _plot(result, metric))}
    data = {"plots": {metric: asdict(plot) for metric, plot in plots.items()}}
    return render_page(
        "bench.html", title=result.title, data=data, scripts=["plot.js"], result=result, headings=_HEADINGS
    )


def _plot(result: BenchmarkOperatorResult, metric: str) -> Plot | None:
    if not result.result:
        return None
    title, sizes = _sizes(result)
    rows = sorted(zip(sizes, result.labels, result.result, strict=True), key=lambda row: row[0])
    labels = {column.implementation: column.label for column in result.columns if column.implementation}
    lines, dots, legend = [], [], []
    for index, (name, label) in enumerate(labels.items()):
        colour, dashed = _COLOURS[index % len(_COLOURS)], index >= len(_COLOURS)
        points = []
        for size, x_label, (_, metrics) in rows:
            if _is_amount(value := metrics[name].get(metric)):
                points.append((size, float(value)))
                text = f"{units.number(value)} {_PLOTTED[metric]} at {result.x_label} = {x_label}"
                dots.append(Dot(size, float(value), colour, printable(label), printable(text)))
        if points:
            lines.append(Line(points, colour, dashed=dashed))
            legend.append((printable(label) + " (dashed)" * dashed, colour))
    if not dots:
        return None
    x = _size_axis(printable(title), [(size, printable(label)) for size, label, _ in rows])
    y = _axis_from_zero(_PLOTTED[metric], max(dot.y for dot in dots))
    return Plot(x=x, y=y, lines=lines, dots=dots, legend=legend, hint="Point at a dot, or use the arrow keys.")


def _sizes(result: BenchmarkOperatorResult) -> tuple[str, list[float]]:
    """Where each input stands: at its x value if that is a size, else at its FLOPs, else in its turn."""
    flops: list[Any] = [max(each.flops or 0 for each in metrics.values()) for _, metrics in result.result]
    for title, sizes in ((result.x_label, result.x_vals), (f"{result.x_label}, placed by FLOPs per call", flops)):
        if all(_is_amount(size) and size > 0 for size in sizes) and len(set(sizes)) == len(sizes):
            return title, [float(size) for size in sizes]
    return result.x_label, [turn + 1.0 for turn in range(len(flops))]


def _size_axis(title: str, ticks: Sequence[tuple[float, str]]) -> Axis:
    low, high = ticks[0][0], ticks[-1][0]
    shown = ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]
    is_even = math.isclose(ticks[len(ticks) // 2][0], low + (high - low) * (len(ticks) // 2) / max(len(ticks) - 1, 1))
    if high > _LOG_FROM * low and not is_even:
        margin = (high / low) ** 0.06
        return Axis(title, low / margin, high * margin, shown, log=True)
    margin = 0.06 * (high - low) or high
    return Axis(title, low - margin, high + margin, shown)


def _axis_from_zero(title: str, highest: float) -> Axis:
    """In up to five round steps."""
    least_step = (highest or 1) / 5
    decade = 10 ** math.floor(math.log10(least_step))
    step = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= least_step)
    ticks = [(step * index, f"{step * index:g}") for index in range(math.floor(highest / step) + 2)]
    return Axis(title, 0, ticks[-1][0], ticks)


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf
