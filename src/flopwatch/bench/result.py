"""A benchmark's result, as a table, CSV and JSON in TritonBench's layouts, and as a page.

The page plots each implementation's rate against the input's size.
"""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import IO, Any, NamedTuple

from flopwatch.bench.metrics import UNITS, BenchmarkOperatorMetrics, Latency, MeasuredInput
from flopwatch.files import PathLike, check_writable, format_of, write_text
from flopwatch.render import units
from flopwatch.render.document import Cell, Fact, Section, Table, Text, as_text, printable
from flopwatch.render.formats import csv_text
from flopwatch.render.html import plots_page
from flopwatch.render.html.axes import Label, size_axis, value_axis
from flopwatch.render.html.plots import Dot, Line, Plot
from flopwatch.render.markup import markdown_of
from flopwatch.render.terminal import Layout, text_of

FORMATS = (".csv", ".json", ".html", ".md")

HEADINGS = {"tflops": "Throughput", "gbps": "Bandwidth", "latency": "Latency"}
_AXES: dict[str, tuple[str, Label]] = {
    "tflops": ("FLOPs per second", lambda tflops: units.flop_rate(1e12 * tflops)),
    "gbps": ("Bytes per second", lambda gbps: units.byte_rate(1e9 * gbps)),
    "latency": ("Time per call", lambda ms: units.seconds(ms / 1e3)),
}
_TABLE_TITLES = {
    **{metric: f"{heading}, in {UNITS[metric]}" for metric, heading in HEADINGS.items()},
    "walltime": "Wall time, in ms",
    "flops": "FLOPs per call",
    "speedup": "Speedup, as a factor over the baseline",
    "accuracy": "Accuracy: 1 where the result matches the baseline's",
    "roofline": "Share of the roofline",
}
_COLOURS = (0, 1, 2, 3, 5, 4)


class Column(NamedTuple):
    metric: str
    implementation: str | None = None
    """None for a metric of the input alone."""
    label: str = ""

    @property
    def header(self) -> str:
        return f"{self.label}-{self.metric}" if self.label else self.metric


class _Error(str):
    """An error cell."""


@dataclass(kw_only=True)
class BenchmarkOperatorResult:
    op_name: str
    op_mode: str
    x_label: str
    columns: list[Column]
    precision: str
    device: str
    method: str
    result: list[MeasuredInput] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    """The x values as text, numbered where they repeat."""
    notes: list[Text] = field(default_factory=list)

    @property
    def x_vals(self) -> list[Any]:
        return [x_val for x_val, _ in self.result]

    def get_y_vals(self, x_val: Any, provider: str, metric_name: str) -> Any:
        return self.result[self.x_vals.index(x_val)][1][provider].get(metric_name)

    def write_csv_to_file(self, fileobj: IO[str]) -> None:
        fileobj.write(self._csv())

    def write_json_to_file(self, fileobj: IO[str]) -> None:
        fileobj.write(self.json_text())

    def save(self, path: PathLike) -> None:
        """Write it whole or not at all. The extension picks the format: .csv, .json, .html or .md."""
        forms = {".csv": self._csv, ".json": self.json_text, ".html": self._html}
        write_text(path, forms.get(check_output(path), lambda: markdown_of(self.sections()))())

    def label_for(self, x_val: Any) -> str:
        """The label that the next row gets."""
        repeats = sum(str(earlier) == str(x_val) for earlier in self.x_vals)
        return f"{x_val!s} #{repeats + 1}" if repeats else str(x_val)

    def add_row(self, x_val: Any, metrics: dict[str, BenchmarkOperatorMetrics]) -> None:
        self.labels.append(self.label_for(x_val))
        self.result.append((x_val, metrics))

    def facts(self) -> list[Fact]:
        metrics = dict.fromkeys(column.metric for column in self.columns)
        measures = ", ".join(f"{metric} in {UNITS[metric]}" for metric in metrics if metric in UNITS)
        facts = [("Device", self.device), ("Timing", self.method), ("Units", measures)]
        return [Fact(label, text) for label, text in facts if text]

    @property
    def title(self) -> str:
        return ", ".join(part for part in (self.op_name, self.op_mode, self.precision) if part != "bypass")

    def _table(self, metric: str | None = None) -> Table:
        columns = [column for column in self.columns if metric in (None, column.metric)]
        rows = [
            [label, *map(_shown, cells, columns)]
            for label, cells in zip([*self.labels, "average"], self._cells(columns), strict=True)
        ]
        return Table([self.x_label, *(column.header for column in columns)], rows)

    def tables(self, width: float) -> list[Table]:
        """One, or where that is wider than `width` one for each metric, so that implementations stay side by side."""
        whole = self._table()
        lines = [whole.headers, *whole.rows]
        if sum(2 + max(len(as_text(cell).text) for cell in cells) for cells in zip(*lines, strict=True)) > width + 2:
            return [self._table(metric) for metric in dict.fromkeys(column.metric for column in self.columns)]
        return [whole]

    def sections(self, width: float = math.inf) -> list[Section]:
        notes = [Section("Notes", self.notes)] if self.notes else []
        return [Section(self.title, [self.facts(), *self.tables(width)]), *notes]

    def __str__(self) -> str:
        return text_of(self.sections(Layout.width))

    def _cells(self, columns: list[Column]) -> list[list[Any]]:
        """The rows, then the average. A column with a gap has none, since it would be over other inputs."""
        rows = [[self._cell(metrics, column) for column in columns] for _, metrics in self.result]
        by_column = [[row[index] for row in rows] for index in range(len(columns))]
        return [*rows, [statistics.fmean(cells) if _are_numbers(cells) else None for cells in by_column]]

    def _cell(self, row: dict[str, BenchmarkOperatorMetrics], column: Column) -> Any:
        if column.implementation is None:
            metrics = next((each for each in row.values() if not each.error_msg), BenchmarkOperatorMetrics())
        else:
            metrics = row[column.implementation]
        if metrics.error_msg:
            first = next(each for each in self.columns if each.implementation == column.implementation)
            return _Error(metrics.error_msg) if column == first else None
        if column.metric in metrics.metric_errors:
            return _Error(metrics.metric_errors[column.metric])
        return _plain(metrics.get(column.metric))

    def _csv(self) -> str:
        firsts = [x_val if isinstance(x_val, Real) else str(x_val) for x_val in (*self.x_vals, "average")]
        lines = [
            [first, *(str(cell) if isinstance(cell, dict) else cell for cell in cells)]
            for first, cells in zip(firsts, self._cells(self.columns), strict=True)
        ]
        return csv_text([self._table().headers, *lines], delimiter=";")

    def _html(self) -> str:
        asked = dict.fromkeys(column.metric for column in self.columns)
        labels = {column.implementation: column.label for column in self.columns if column.implementation}
        plots = {
            metric: (heading, plot)
            for metric, heading in HEADINGS.items()
            if metric in asked and (plot := plot_of(metric, self.result, self.x_label, self.labels, labels))
        }
        tables = []
        for metric in asked:
            headers = [self.x_label, *(each.label or metric for each in self.columns if each.metric == metric)]
            tables.append(Section(_TABLE_TITLES.get(metric, metric), [Table(headers, self._table(metric).rows)]))
        return plots_page(f"Benchmark: {self.title}", Section("", [self.facts(), *self.notes]), plots, tables)

    def json_text(self) -> str:
        name = f"tritonbench_{self.op_name}_{self.op_mode}"
        *rows, averages = self._cells(self.columns)
        values: dict[str, Any] = {}
        for label, cells in zip(self.labels, rows, strict=True):
            for column, cell in zip(self.columns, cells, strict=True):
                key = f"{name}[x_{label}{'-' if column.label else ''}{column.label}]_{column.metric}"
                parts = {f"{key}-{part}": each for part, each in cell.items()} if isinstance(cell, dict) else None
                values |= parts or {key: cell}
        for column, average in zip(self.columns, averages, strict=True):
            if average is not None:
                values[f"{name}[{column.label}]-{column.metric}-avg"] = average
        finite = {
            key: None if _are_numbers([each]) and not math.isfinite(each) else each for key, each in values.items()
        }
        return json.dumps(finite, indent=2, default=str) + "\n"


def check_output(path: PathLike) -> str:
    """Refuse a file before slow work is spent on it. Returns its format."""
    suffix = format_of(path, FORMATS, "a benchmark")
    check_writable(path)
    return suffix


def _plain(value: Any) -> Any:
    """What a metric returned, as data that JSON holds. A list of numbers stands for its median."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, list) and _are_numbers(value):
        return statistics.median(value)
    if isinstance(value, bool):
        return float(value)
    is_kept = value is None or isinstance(value, int | float | dict) or (type(value) is tuple and _are_numbers(value))
    return value if is_kept else str(value)


def _shown(cell: Any, column: Column) -> Cell:
    if cell is None:
        return Text(units.NOT_MEASURED, "faint")
    if isinstance(cell, _Error):
        return Text(cell, "alert")
    if isinstance(cell, Latency):
        return f"{cell:.6f} (±{cell.spread:.2%})"
    if isinstance(cell, tuple):
        return f"({', '.join(map(units.number, cell))})"
    if not _are_numbers([cell]):
        return str(cell)
    if column.metric in ("latency", "walltime"):
        return f"{cell:.6f}"
    if column.metric == "accuracy":
        return Text(f"{cell:.2g}", "plain" if cell == 1 else "alert")
    return units.share(cell, 1) if column.metric == "roofline" else units.number(cell)


def _are_numbers(values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(value, int | float) for value in values)


def plot_of(
    metric: str, inputs: Sequence[MeasuredInput], x_title: str, x_labels: Sequence[str], labels: Mapping[str, str]
) -> Plot | None:
    """`labels` has those of the implementations, by name. None where no figure is known."""
    title, sizes = _sizes(inputs, x_title)
    rows = sorted(zip(sizes, x_labels, inputs, strict=True), key=lambda row: row[0])
    y_title, amount = _AXES[metric]
    lines, dots, legend = [], [], []
    for index, (name, label) in enumerate(labels.items()):
        colour, dashed = _COLOURS[index % len(_COLOURS)], index >= len(_COLOURS)
        points = []
        for size, x_label, (_, metrics) in rows:
            if _is_amount(value := metrics[name].get(metric)):
                points.append((size, float(value)))
                text = f"{amount(value)} at {x_title} = {x_label}"
                dots.append(Dot(size, float(value), colour, printable(label), printable(text)))
        if points:
            lines.append(Line(points, colour, dashed=dashed))
            legend.append((printable(label) + " (dashed)" * dashed, colour))
    if not dots:
        return None
    x = size_axis(printable(title), [(size, printable(label)) for size, label, _ in rows])
    y = value_axis(y_title, [dot.y for dot in dots], amount)
    return Plot(x=x, y=y, lines=lines, dots=dots, legend=legend, hint="Point at a dot, or use the arrow keys.")


def _sizes(inputs: Sequence[MeasuredInput], x_title: str) -> tuple[str, list[float]]:
    """Where each input stands: at its x value if that is a size, else at its FLOPs, else in its turn."""
    x_vals = [x_val for x_val, _ in inputs]
    flops: list[Any] = [max(each.flops or 0 for each in metrics.values()) for _, metrics in inputs]
    for title, sizes in ((x_title, x_vals), (f"{x_title}, placed by FLOPs per call", flops)):
        if all(_is_amount(size) and size > 0 for size in sizes) and len(set(sizes)) == len(sizes):
            return title, [float(size) for size in sizes]
    return x_title, [turn + 1.0 for turn in range(len(flops))]


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf
