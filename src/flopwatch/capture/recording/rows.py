"""Prices a recorder's distinct calls, once each, and merges its tally into rows."""

from __future__ import annotations

from collections.abc import Mapping

from flopwatch.capture.attribution.inventory import Inventory
from flopwatch.capture.recording.recorder import Entry, Recorder
from flopwatch.report.records import Row
from flopwatch.rules.pricing import price


def rows_of(recorder: Recorder, inventory: Inventory, seconds: Mapping[Entry, float] | None = None) -> list[Row]:
    """Rows in the order in which they first ran. A fused call's `seconds` are shared among its parts by FLOPs."""
    prices = [price(call) for call in recorder.calls]
    rows: dict[tuple[object, ...], Row] = {}
    for entry, times in list(recorder.tally.items()):
        (path, phase), index = entry
        path = inventory.final_path(path)
        charges = prices[index]
        if len(charges) == 1:
            parts = [charges[0].row(path, phase, times)]
        else:
            parts = [charge.row(path, phase, times) for charge in charges]
        if seconds is not None and entry in seconds:
            parts = share_seconds(parts, seconds[entry])
        for row in parts:
            key = row[:5] if row.uncounted is None else (*row[:5], row.uncounted)
            if rows.setdefault(key, row) is not row:
                rows[key] = _merged(rows[key], row)
    return list(rows.values())


def share_seconds(parts: list[Row], seconds: float) -> list[Row]:
    weights = [row.flops or 1 for row in parts]
    return [row._replace(seconds=seconds * weight / sum(weights)) for row, weight in zip(parts, weights, strict=True)]


def _merged(row: Row, other: Row) -> Row:
    is_timed = row.seconds is not None or other.seconds is not None
    return row._replace(
        calls=row.calls + other.calls,
        macs=row.macs + other.macs,
        other_flops=row.other_flops + other.other_flops,
        bytes=row.bytes + other.bytes,
        communicated_bytes=row.communicated_bytes + other.communicated_bytes,
        seconds=(row.seconds or 0.0) + (other.seconds or 0.0) if is_timed else None,
    )
