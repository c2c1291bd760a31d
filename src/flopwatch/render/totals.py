"""Sums of rows and modules, and the columns that show them in the tables of phases, modules and operators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from flopwatch.render import units
from flopwatch.render.document import Cell, Table, Text
from flopwatch.report import paths
from flopwatch.report.call import PHASES
from flopwatch.report.records import ModuleRecord, Row
from flopwatch.report.report import Report, is_trace

_LARGE_SHARE = 0.2


@dataclass(slots=True)
class Totals:
    """What a part of a run cost."""

    calls: int = 0
    """Operator calls."""
    uncounted_calls: int = 0
    macs: int = 0
    other_flops: int = 0
    bytes: int = 0
    communicated_bytes: int = 0
    seconds: float | None = None
    params: int = 0
    tied_params: int = 0
    held_bytes: int = 0
    """Live tensor storage at the memory peak."""
    unrated_seconds: float = 0.0
    """The time of uncounted calls and of transfers, which no rate is over."""
    untimed_flops: int = 0
    """Of calls that took none of the time: in a device's trace, those on the host."""

    @property
    def flop_rate(self) -> float | None:
        """Per second of priced work."""
        seconds = (self.seconds or 0.0) - self.unrated_seconds
        flops = self.flops - self.untimed_flops
        return flops / seconds if flops and seconds > 1e-9 * self.unrated_seconds else None

    @property
    def flops(self) -> int:
        return 2 * self.macs + self.other_flops

    @property
    def weight(self) -> tuple[float, int, int, int]:
        """For ranking: time where there is any, then FLOPs, parameters and bytes."""
        return self.seconds or 0.0, self.flops, self.params, self.bytes

    @property
    def is_idle(self) -> bool:
        return not any((*self.weight, self.tied_params, self.uncounted_calls, self.communicated_bytes))

    def add_row(self, row: Row) -> None:
        self._add_work(row)
        if row.uncounted is not None:
            self.uncounted_calls += row.calls
        if row.seconds == 0:
            self.untimed_flops += row.flops
        elif row.seconds and (row.uncounted is not None or row.is_transfer):
            self.unrated_seconds += row.seconds

    def add_module(self, module: ModuleRecord | Totals) -> None:
        self.params += module.params
        self.tied_params += module.tied_params

    def add(self, other: Totals) -> None:
        self._add_work(other)
        self.add_module(other)
        self.uncounted_calls += other.uncounted_calls
        self.held_bytes += other.held_bytes
        self.unrated_seconds += other.unrated_seconds
        self.untimed_flops += other.untimed_flops

    def _add_work(self, work: Row | Totals) -> None:
        self.calls += work.calls
        self.macs += work.macs
        self.other_flops += work.other_flops
        self.bytes += work.bytes
        self.communicated_bytes += work.communicated_bytes
        if work.seconds is not None:
            self.seconds = (self.seconds or 0.0) + work.seconds


def sum_of(parts: Iterable[Totals]) -> Totals:
    whole = Totals()
    for part in parts:
        whole.add(part)
    return whole


def grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, Totals]:
    groups: dict[str, Totals] = defaultdict(Totals)
    for row in rows:
        groups[key(row)].add_row(row)
    return dict(groups)


def phase_totals(report: Report) -> dict[str, Totals]:
    """The phases that ran, in their usual order."""
    groups = grouped(report.rows, lambda row: row.phase)
    return {phase: groups[phase] for phase in PHASES if phase in groups}


_COLUMNS: dict[str, Callable[[Totals, Totals], Cell]] = {
    "Calls": lambda part, _: f"{part.calls:,}",
    "Params": lambda part, _: "tied" if part.tied_params and not part.params else amount(part.params, units.count),
    "MACs": lambda part, _: _count(part, part.macs, units.macs),
    "Exact MACs": lambda part, _: f"{part.macs:,}",
    "FLOPs": lambda part, _: flops_cell(part),
    "% FLOPs": lambda part, whole: share(part.flops, whole.flops),
    "Bytes": lambda part, _: _count(part, part.bytes, units.size),
    "Time": lambda part, _: units.seconds(part.seconds),
    "% time": lambda part, whole: share(part.seconds, whole.seconds),
    "Achieved": lambda part, _: units.flop_rate(part.flop_rate),
}

TIME_COLUMNS = ("Time", "% time", "Achieved")


def totals_table(
    heading: str,
    parts: Iterable[tuple[Cell, Totals]],
    whole: Totals,
    columns: Sequence[str],
    optional: Sequence[str] = (),
) -> Table:
    """A row for each named part. Shares are of `whole`. Counts are left out if all that could have one is uncounted."""
    if whole.uncounted_calls and not whole.flops and whole.seconds is not None:
        columns = [column for column in columns if column in ("Calls", "Params", "Time", "% time")]
    rows = [[name, *(_COLUMNS[column](part, whole) for column in columns)] for name, part in parts]
    return Table([heading, *columns], rows, optional=optional)


def amount(value: int, unit: Callable[[int], str]) -> Cell:
    return unit(value) if value else Text("0", "faint")


def share(part: float | None, whole: float | None) -> Cell:
    if not part or not whole:
        return Text(units.NOT_MEASURED, "faint")
    return Text(units.share(part, whole), "strong" if part >= _LARGE_SHARE * whole else "plain")


def has_no_counts(report: Report) -> bool:
    """As in a trace without shapes, whose totals of 0 would be wrong."""
    return is_trace(report) and not report.flops and bool(report.uncounted)


def shown_path(report: Report, path: str, width: int) -> str:
    """A trace's modules are named by their classes, which makes for very long paths."""
    return paths.shortened(path, width) if is_trace(report) else path


def modules_are_timed(report: Report) -> bool:
    return report.timing is not None and report.timing.breakdown != "phase"


def operators_are_timed(report: Report) -> bool:
    return report.timing is not None and report.timing.breakdown == "operator"


def _count(part: Totals, value: int, unit: Callable[[int], str]) -> Cell:
    is_unknown = part.uncounted_calls and not part.flops and not value
    return Text(units.NOT_MEASURED, "faint") if is_unknown else amount(value, unit)


def flops_cell(part: Totals) -> Cell:
    return Text("uncounted", "alert") if part.uncounted_calls and not part.flops else amount(part.flops, units.flops)
