"""Writes a report in the format that the file's extension names.

Its CSV is one flat table in which every column of numbers adds up to its total. `.hatchet` is the format of Triton's
Proton profiler, which `proton-viewer` reads.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flopwatch.errors import InputError
from flopwatch.files import PathLike, check_writable, format_of, write_text
from flopwatch.render import summary
from flopwatch.render.document import Section, printable
from flopwatch.render.markup import markdown_of
from flopwatch.render.sections import report_sections
from flopwatch.render.shapes import calls_text, shapes_text
from flopwatch.render.terminal import Layout, text_of
from flopwatch.render.tree import module_tree, walk
from flopwatch.report.records import Row
from flopwatch.report.report import Report
from flopwatch.report.saved import to_json

_PARAMETERS, _SHAPES = "(parameters)", "(shapes)"
_WORK = ("calls", "macs", "matmul_flops", "other_flops", "flops", "bytes", "communicated_bytes")
_WEIGHTS = ("params", "trainable_params")
_COLUMNS = (
    "module",
    "type",
    "phase",
    "op",
    "inputs",
    "dtype",
    *_WORK,
    "seconds",
    *_WEIGHTS,
    "uncounted",
    "attention",
    "notes",
)
_FORMULA_STARTS = ("=", "+", "-", "@")

_TIME = "time (ns)"
_FLOAT_WIDTH = re.compile(r"b?float(8|16|32|64)")


def report_csv(report: Report, shapes: bool = False) -> str:
    """A line for each row, then one for each module's parameters, which belong to no operator or phase."""
    records = report.to_dicts()
    records += [
        {"module": module.path, "op": _PARAMETERS} | {name: getattr(module, name) for name in _WEIGHTS}
        for module in report.modules
        if module.params
    ]
    records += [
        {"module": module.path, "op": _SHAPES, "inputs": shapes_text(given), "outputs": shapes_text(returned)}
        for module in (report.modules if shapes else ())
        for given, returned in module.shaped_calls
    ]
    records = records or [{"module": report.root, "op": _PARAMETERS}]
    records[0]["notes"] = " ".join(report.run.notes)

    types = {module.path: module.type for module in report.modules}
    defaults = dict.fromkeys(_WORK + _WEIGHTS, 0) | {"attention": report.attention}
    columns = (*_COLUMNS, "outputs") if shapes else _COLUMNS
    lines: list[Iterable[object]] = [columns]
    for record in records:
        path = record["module"]
        cells: dict[str, Any] = defaults | record | {"module": path or summary.ROOT_NAME, "type": types.get(path)}
        lines.append([cells.get(column) for column in columns])
    return csv_text(lines)


def csv_text(lines: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    """Numbers are written in full, and None as an empty cell. No text can run as a formula in a spreadsheet."""
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator="\n").writerows(map(_inert, line) for line in lines)
    return stream.getvalue()


def _inert(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


@dataclass
class Frame:
    """A node of the tree. Its metrics leave its children out: the viewer adds them."""

    name: str
    metrics: Mapping[str, float] = field(default_factory=dict)
    children: list[Frame] = field(default_factory=list)


def work_metrics(*, flops: float, bytes: float, calls: int, seconds: float | None, dtype: str = "") -> dict[str, float]:
    """Some work under the names that the viewer derives `tflop/s`, `tflop16/s`, `gbyte/s` and `avg_time` from."""
    metrics = {"count": calls, "flops": float(flops), "bytes": float(bytes)}
    if width := _FLOAT_WIDTH.match(dtype):
        metrics[f"flops{width[1]}"] = float(flops)
    if seconds is not None:
        metrics[_TIME] = seconds * 1e9
    return metrics


def hatchet_text(frames: list[Frame]) -> str:
    """A whole file, with `frames` under its root."""
    names: dict[str, float] = {}
    top: list[object] = []
    pending = [(frames, top)]
    while pending:
        siblings, nodes = pending.pop()
        for frame in siblings:
            children: list[object] = []
            nodes.append(_node(frame.name, frame.metrics, children))
            names |= dict.fromkeys(frame.metrics, 0)
            pending.append((frame.children, children))
    try:
        # The viewer sums only the metrics that the root lists.
        return json.dumps([_node("ROOT", names, top), {}]) + "\n"
    except RecursionError:
        raise InputError("The modules are nested too deeply for a .hatchet file. Save a part, or use .csv.") from None


def report_hatchet(report: Report, shapes: bool = False) -> str:
    """Modules, with their operators as leaves. Remarks have no place in the format but the top frame's name."""
    ancestors: list[Frame] = []
    for depth, node in walk(module_tree(report)):
        name = f"{node.name} [{calls_text(node)}]" if shapes and node.shaped_calls else node.name
        frame = Frame(name, children=_operator_frames(node.rows))
        ancestors[depth:] = [frame]
        if depth:
            ancestors[depth - 1].children.append(frame)
    remarks = [f"{report.attention} attention", *report.run.notes]
    if report.seconds is None:
        remarks.append("not timed")
    if report.uncounted:
        remarks.append(summary.completeness(report))
    ancestors[0].name = f"{summary.title(report)} ({'; '.join(remark.removesuffix('.') for remark in remarks)})"
    # The viewer fails on a metric that no frame has, so even an empty or untimed report lists them all.
    ancestors[0].metrics = work_metrics(flops=0, bytes=0, calls=0, seconds=0)
    return hatchet_text(ancestors[:1])


def _operator_frames(rows: Iterable[Row]) -> list[Frame]:
    metrics: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        sums = metrics[f"{row.op} [{row.phase}{'' if row.uncounted is None else ', uncounted'}]"]
        sums.update(
            work_metrics(flops=row.flops, bytes=row.bytes, calls=row.calls, seconds=row.seconds, dtype=row.dtype)
        )
    return [Frame(name, sums) for name, sums in metrics.items()]


def _node(name: str, metrics: Mapping[str, float], children: list[object]) -> dict[str, object]:
    return {"frame": {"name": printable(name), "type": "function"}, "metrics": dict(metrics), "children": children}


def _page(report: Report, shapes: bool) -> str:
    # Imported here because Jinja2 is slow to load.
    from flopwatch.render.html import html_page

    return html_page(report, shapes)


# These hold the whole report.
_WHOLE: dict[str, Callable[[Report, bool], str]] = {
    ".json": lambda report, shapes: to_json(report),
    ".html": _page,
    ".csv": report_csv,
    ".hatchet": report_hatchet,
}
# These hold what the terminal shows.
SECTION_FORMATS: dict[str, Callable[[list[Section]], str]] = {
    ".md": markdown_of,
    ".txt": lambda sections: text_of(sections, Layout()) + "\n",
}


def check_output(path: PathLike) -> str:
    """Refuse an unknown extension or a place that cannot be written, before slow work. Returns the extension."""
    check_writable(path)
    return format_of(path, [*_WHOLE, *SECTION_FORMATS], "a report")


def save(
    report: Report, path: PathLike, *, depth: int | None = None, top: int | None = None, shapes: bool = False
) -> None:
    """`depth` and `top` shape Markdown and text, as they do the terminal's view."""
    extension = check_output(path)
    if extension in _WHOLE:
        write_text(path, _WHOLE[extension](report, shapes))
    else:
        write_text(path, SECTION_FORMATS[extension](report_sections(report, depth=depth, top=top, shapes=shapes)))
