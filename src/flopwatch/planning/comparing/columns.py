"""The figures that a table can show, and how each is written."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flopwatch.errors import InputError, did_you_mean
from flopwatch.render import units

Units = Sequence[tuple[str, float]]
"""Their names and sizes, ascending."""


def _prefixed(prefixes: Sequence[str], unit: str = "", base: int = 1000) -> Units:
    return [(f"{prefix}{unit}", base**power) for power, prefix in enumerate(["", *prefixes])]


_WORK, _COUNTS = _prefixed("kMGTPEZY"), _prefixed("KMBT")
_BYTES = _prefixed(["Ki", "Mi", "Gi", "Ti", "Pi"], "B", 1024)
_SECONDS = (("\u00b5s", 1e-6), ("ms", 1e-3), ("s", 1.0))
_LEAST_SHOWN = 0.01
"""Of a column's unit. With three decimals, that keeps two digits."""


class Column(NamedTuple):
    header: str
    text: Callable[[Any], str]
    units: Units = ()
    """Empty for a column of words."""


COLUMNS = {
    "params": Column("Params", units.count, _COUNTS),
    "active_params": Column("Active", units.count, _COUNTS),
    "trainable_params": Column("Trainable", units.count, _COUNTS),
    "macs": Column("MACs", units.macs, _WORK),
    "matmul_flops": Column("Matmul FLOPs", units.flops, _WORK),
    "model_flops": Column("Model FLOPs", units.flops, _WORK),
    "flops": Column("All FLOPs", units.flops, _WORK),
    "bytes": Column("Bytes moved", units.size, _BYTES),
    "cache_bytes": Column("KV cache", units.size, _BYTES),
    "peak_bytes": Column("Peak memory", units.size, _BYTES),
    "verdict": Column("Verdict", str),
    "least_seconds": Column("Least time", units.seconds, _SECONDS),
    "seconds": Column("Time", units.seconds, _SECONDS),
    "training_matmul_flops": Column("Whole run", lambda flops: f"{flops:.2e} FLOPs", _prefixed("kMGTPEZY", "FLOPs")),
    "device_hours": Column("Device-hours", units.number, [("", 1.0)]),
}

FIGURES = tuple(key for key in COLUMNS if key not in ("training_matmul_flops", "device_hours"))
"""Those that a report alone gives."""

_ALIASES = {"parameters": "params", "memory": "peak_bytes", "time": "seconds"}


def parse_columns(given: str | Sequence[str]) -> tuple[str, ...]:
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    keys = [_ALIASES.get(name, name) for name in (str(name).lower().replace("-", "_") for name in names)]
    known = [*FIGURES, *_ALIASES]
    listing = f" Choose from {', '.join(known)}."
    if not keys:
        raise InputError(f"--columns names no column.{listing}")
    for key in keys:
        if key not in FIGURES:
            raise InputError(f"--columns: there is no column {key!r}.{did_you_mean(key, known) or listing}")
    return tuple(dict.fromkeys(keys))


def in_one_unit(column: Column, values: Sequence[Any]) -> tuple[str, list[str]]:
    """A header with the unit, and figures with equally many decimals, so that their points line up."""
    known = [value for value in values if value]
    if not column.units or not known:
        return column.header, [units.NOT_MEASURED if value is None else str(value) for value in values]
    largest_unit = min(statistics.median_high(known), min(known) / _LEAST_SHOWN)
    name, size = next((unit for unit in reversed(column.units) if unit[1] <= largest_unit), column.units[0])
    least = min(known) / size
    decimals = 0 if size == 1 and isinstance(size, int) else sum(least < bound for bound in (100, 10, 0.1))
    cells = [units.NOT_MEASURED if value is None else f"{value / size:,.{decimals}f}" for value in values]
    return f"{column.header} ({name})" if name else column.header, cells
