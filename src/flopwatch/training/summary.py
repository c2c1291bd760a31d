"""The monitor's figures as tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from flopwatch.render import units
from flopwatch.render.document import Table
from flopwatch.training.figures import Figures

NO_STEP = "No step has finished yet."
BRIEF = ("Step time", "Matmul FLOPs", "MFU", "HFU", "Communicated")


def _percentage(fraction: float) -> str:
    return units.share(fraction, 1)


def _count(amount: float) -> str:
    return units.count(amount) if amount >= 1e5 else units.number(amount)


_LINES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "Steps": ("steps", "{:,}".format),
    "Step time": ("seconds", units.seconds),
    "Samples/s": ("samples_per_second", _count),
    "Tokens/s": ("tokens_per_second", _count),
    "Matmul FLOPs": ("matmul_flops", units.flops),
    "Achieved": ("flops_per_second", units.flop_rate),
    "Peak": ("peak_flops", units.flop_rate),
    "MFU": ("mfu", _percentage),
    "HFU": ("hfu", _percentage),
    "Communicated": ("communicated_bytes", units.size),
}


def table(columns: Mapping[str, Figures]) -> Table:
    """A column for each set of figures. A line that has nothing to say in any of them is left out."""
    rows = [
        (label, *(_cell(figures, label) for figures in columns.values()))
        for label, (name, _) in _LINES.items()
        if label == "MFU" or any(getattr(figures, name) for figures in columns.values())
    ]
    for label, name in (("Slowed by counting", "counted"), ("FLOPs estimated", "estimated")):
        flags = [getattr(figures, name) for figures in columns.values()]
        if any(flags):
            rows.append((label, *("yes" if flag else "no" for flag in flags)))
    return Table(("", *columns), rows)


def brief(figures: Figures) -> list[str]:
    return [_cell(figures, label) for label in BRIEF]


def _cell(figures: Figures, label: str) -> str:
    name, show = _LINES[label]
    value = getattr(figures, name)
    return units.NOT_MEASURED if value is None else show(value)
