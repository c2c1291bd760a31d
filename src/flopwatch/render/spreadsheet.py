"""A report as CSV: one flat table in which every column of numbers adds up to its total."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable
from typing import Any

from flopwatch.render import summary
from flopwatch.render.document import printable
from flopwatch.report.report import Report

_PARAMETERS = "(parameters)"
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


def report_csv(report: Report) -> str:
    """A line for each row, then one for each module's parameters, which belong to no operator or phase."""
    records = report.to_dicts()
    records += [
        {"module": module.path, "op": _PARAMETERS} | {name: getattr(module, name) for name in _WEIGHTS}
        for module in report.modules
        if module.params
    ]
    records = records or [{"module": report.root, "op": _PARAMETERS}]
    records[0]["notes"] = " ".join(report.run.notes)

    types = {module.path: module.type for module in report.modules}
    defaults = dict.fromkeys(_WORK + _WEIGHTS, 0) | {"attention": report.attention}
    lines: list[Iterable[object]] = [_COLUMNS]
    for record in records:
        path = record["module"]
        cells: dict[str, Any] = defaults | record | {"module": path or summary.ROOT_NAME, "type": types.get(path)}
        lines.append([cells.get(column) for column in _COLUMNS])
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
