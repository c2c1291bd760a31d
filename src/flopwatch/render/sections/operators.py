"""The operators that cost most, and the collectives."""

from __future__ import annotations

from flopwatch.render import summary, units
from flopwatch.render.document import Block, Section, Table, Text
from flopwatch.render.sections.columns import TIME_COLUMNS, operators_are_timed, totals_table
from flopwatch.render.totals import Totals, grouped, operator_totals, sum_of
from flopwatch.report.records import OVERHEAD
from flopwatch.report.report import Report

_OPERATORS = 8


def operators(report: Report, whole: Totals, top: int | None) -> Section | None:
    timed = operators_are_timed(report)
    # Where operators were not timed, some rows hold nothing but a module's or a phase's time.
    ranked = [(op, each) for op, each in operator_totals(report).items() if timed or each.calls or each.flops]
    top = _OPERATORS if top is None else top
    shown = [(op, each) for op, each in ranked if not each.is_idle][:top]
    if not shown:
        return None
    names = {op for op, _ in shown}
    if rest := [each for op, each in ranked if op not in names]:
        shown.append((f"({units.plural(len(rest), 'other')})", sum_of(rest)))

    columns: tuple[str, ...] = ("Calls", "MACs", "FLOPs", "% FLOPs", "Bytes")
    if timed:
        table = totals_table("Operator", shown, whole, columns + TIME_COLUMNS, ("MACs", "Bytes", "% FLOPs"))
    else:
        table = totals_table("Operator", shown, whole, columns, optional=("MACs",))
    blocks: list[Block] = [table]
    if OVERHEAD in names:
        blocks.append(Text(summary.OVERHEAD_MEANING, "faint"))
    return Section(f"Top operators by {'time' if timed else 'FLOPs'}", blocks)


def collectives(report: Report) -> Section | None:
    communicating = {row.op for row in report.rows if row.communicated_bytes}
    if not communicating:
        return None
    groups = grouped((row for row in report.rows if row.op in communicating), lambda row: row.op)
    rows = [
        (op, f"{totals.calls:,}", units.size(totals.communicated_bytes), f"{totals.communicated_bytes:,}")
        for op, totals in sorted(groups.items(), key=lambda item: -item[1].communicated_bytes)
    ]
    return Section("Collectives", [Table(("Operator", "Calls", "Payload", "Exact bytes"), rows)])
