"""The .hatchet format of Triton's Proton profiler, which `proton-viewer` reads."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from flopwatch.errors import InputError
from flopwatch.render import summary
from flopwatch.render.document import printable
from flopwatch.render.tree import module_tree, walk
from flopwatch.report.records import Row
from flopwatch.report.report import Report

_TIME = "time (ns)"
_FLOAT_WIDTH = re.compile(r"b?float(8|16|32|64)")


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


def report_hatchet(report: Report) -> str:
    """Modules, with their operators as leaves. Remarks have no place in the format but the top frame's name."""
    ancestors: list[Frame] = []
    for depth, node in walk(module_tree(report)):
        frame = Frame(node.name, children=_operator_frames(node.rows))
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
