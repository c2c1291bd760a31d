"""The columns of figures that the tables of phases, modules and operators are made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from flopwatch.render import units
from flopwatch.render.document import Cell, Table, Text
from flopwatch.render.totals import Totals
from flopwatch.report.report import Report

_LARGE_SHARE = 0.2

_COLUMNS: dict[str, Callable[[Totals, Totals], Cell]] = {
    "Calls": lambda part, _: f"{part.calls:,}",
    "Params": lambda part, _: "tied" if part.tied_params and not part.params else amount(part.params, units.count),
    "MACs": lambda part, _: amount(part.macs, units.macs),
    "Exact MACs": lambda part, _: f"{part.macs:,}",
    "FLOPs": lambda part, _: _flops(part),
    "% FLOPs": lambda part, whole: share(part.flops, whole.flops),
    "Bytes": lambda part, _: amount(part.bytes, units.size),
    "Time": lambda part, _: units.seconds(part.seconds),
    "% time": lambda part, whole: share(part.seconds, whole.seconds),
    "Achieved": lambda part, _: units.flop_rate(units.ratio(part.flops or None, part.seconds)),
}

TIME_COLUMNS = ("Time", "% time", "Achieved")


def totals_table(
    heading: str,
    parts: Iterable[tuple[Cell, Totals]],
    whole: Totals,
    columns: Sequence[str],
    optional: Sequence[str] = (),
) -> Table:
    """A row for each named part. Shares are of `whole`."""
    rows = [[name, *(_COLUMNS[column](part, whole) for column in columns)] for name, part in parts]
    return Table([heading, *columns], rows, optional=optional)


def amount(value: int, unit: Callable[[int], str]) -> Cell:
    return unit(value) if value else Text("0", "faint")


def share(part: float | None, whole: float | None) -> Cell:
    if not part or not whole:
        return Text(units.NOT_MEASURED, "faint")
    return Text(units.share(part, whole), "strong" if part >= _LARGE_SHARE * whole else "plain")


def modules_are_timed(report: Report) -> bool:
    return report.timing is not None and report.timing.breakdown != "phase"


def operators_are_timed(report: Report) -> bool:
    return report.timing is not None and report.timing.breakdown == "operator"


def _flops(part: Totals) -> Cell:
    return Text("uncounted", "alert") if part.uncounted_calls and not part.flops else amount(part.flops, units.flops)
