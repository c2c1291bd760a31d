"""The first screen: what ran, its totals, what they leave out, and its time."""

from __future__ import annotations

from flopwatch.render import summary, units
from flopwatch.render.document import Block, Section, Table, Text
from flopwatch.render.sections.columns import TIME_COLUMNS, totals_table
from flopwatch.render.totals import Totals, phase_totals
from flopwatch.report.report import Report

_SHOWN_GAPS = 20


def what_ran(report: Report) -> Section:
    return Section(summary.title(report), [summary.facts(report)])


def totals(report: Report, whole: Totals) -> Section:
    rows = [
        (figure.label, Text(figure.rounded, "strong"), f"{figure.exact:,}", Text(figure.remark, "faint"))
        for figure in summary.figures(report)
    ]
    blocks: list[Block] = [Table(("Total", "Rounded", "Exact", "Meaning"), rows, (0, 3), show_headers=False)]
    phases = phase_totals(report)
    if len(phases) > 1:
        columns = ("MACs", "Exact MACs", "FLOPs", "% FLOPs", "Bytes")
        blocks.append(totals_table("Phase", phases.items(), whole, columns, optional=("Bytes", "MACs")))
    if "recompute" in phases:
        blocks.append(Text("recompute: work done again, by checkpointing or a fused attention's backward.", "faint"))
    return Section(f"Totals: {' + '.join(phases) or 'no operator ran'}", blocks)


def uncounted(report: Report, top: int | None = None) -> Section:
    """`top` can only lengthen the list: a trace of compiled code may have hundreds of kernels."""
    gaps = summary.gaps(report)
    if not gaps:
        return Section("", [Text(summary.completeness(report), "faint")])
    rows = [(gap.op, f"{gap.calls:,}", _where(gap.modules), gap.reason) for gap in gaps]
    shown = max(top or 0, _SHOWN_GAPS)
    if rest := gaps[shown:]:
        rows[shown:] = [
            (f"({units.plural(len(rest), 'other')})", f"{sum(gap.calls for gap in rest):,}", "", "see --top")
        ]
    table = Table(("Operator", "Calls", "In", "Reason"), rows, text_columns=(0, 2, 3))
    return Section(Text(summary.completeness(report), "alert"), [table, summary.UNCOUNTED_CURE])


def time(report: Report, whole: Totals) -> Section | None:
    facts = summary.time_facts(report)
    if not facts:
        return None
    blocks: list[Block] = [facts]
    phases = phase_totals(report)
    if len(phases) > 1:
        blocks.append(totals_table("Phase", phases.items(), whole, TIME_COLUMNS))
    return Section("Measured time", blocks)


def _where(modules: tuple[str, ...]) -> str:
    first = modules[0] or summary.ROOT_NAME
    return first if len(modules) == 1 else f"{first} and {units.plural(len(modules) - 1, 'other')}"
