"""What a report says and in which order, for the terminal, Markdown and notebooks alike.

The first screen has what ran, its totals, what they leave out, and its time. The roofline, the memory peak, the modules
and the costliest operators follow. A device's trace begins with where that device's time went.
"""

from __future__ import annotations

from flopwatch.errors import InputError
from flopwatch.hardware.roofline import Place, Roofline, peaks_needed
from flopwatch.render import advice, compilation, device_time, memory, summary, units
from flopwatch.render.document import Block, Cell, Fact, Section, Table, Text, as_text
from flopwatch.render.module_tables import leaders, modules
from flopwatch.render.shapes import section as shapes_section
from flopwatch.render.totals import (
    TIME_COLUMNS,
    Totals,
    grouped,
    has_no_counts,
    operators_are_timed,
    phase_totals,
    share,
    shown_path,
    sum_of,
    totals_table,
)
from flopwatch.render.tree import module_tree
from flopwatch.report.records import OVERHEAD
from flopwatch.report.report import Report, is_trace

_SHOWN_GAPS = 20
_SHOWN_TIMED_GAPS = 8
_WIDEST_PLACE = 20
_WIDEST_PATH = 70

_PLACES = 5
_ORIGINS = {"rated": "rated", "measured": "measured, not rated", "given": "as given"}
_BOUNDS = {"compute": ", mostly compute-bound", "memory": ", mostly memory-bound"}

_OPERATORS = 8


def report_sections(
    report: Report, *, depth: int | None = None, top: int | None = None, shapes: bool = False
) -> list[Section]:
    """A section appears only when the report has its data."""
    for name, limit in (("depth", depth), ("top", top)):
        if limit is not None and limit < 0:
            raise InputError(f"{name} must be 0 or more, not {limit}.")
    tree = module_tree(report)
    sections = [
        *_opening(report, top),
        totals(report, tree.totals),
        uncounted(report, top),
        time(report, tree.totals),
        None if report.device_time else advice.section(report, top),
        roofline(report, top),
        compilation.section(report, top),
        memory.section(report, tree, top),
        modules(report, tree, depth),
        shapes_section(tree, depth) if shapes else None,
        leaders(report, tree, depth, top),
        operators(report, tree.totals, top),
        None if report.device_time else collectives(report, top),
    ]
    return [section for section in sections if section is not None]


def _opening(report: Report, top: int | None) -> list[Section | None]:
    overview = device_time.overview(report)
    if overview is None:
        return [Section(summary.title(report), [summary.facts(report)])]
    return [
        Section(summary.title(report), [Text(as_text(overview.title).text, "strong"), *overview.blocks]),
        Section("", [summary.facts(report)]),
        advice.section(report, top),
        device_time.steps(report, top),
        device_time.idle(report, top),
        device_time.kernels(report, top),
        collectives(report, top),
    ]


def totals(report: Report, whole: Totals) -> Section | None:
    if has_no_counts(report):
        return None
    rows = [
        (figure.label, Text(figure.rounded, "strong"), f"{figure.exact:,}", Text(figure.remark, "faint"))
        for figure in summary.figures(report)
    ]
    blocks: list[Block] = [Table(("Total", "Rounded", "Exact", "Meaning"), rows, (0, 3), show_headers=False)]
    if left_out := summary.left_out(report):
        blocks.append(Text(left_out, "alert"))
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
    if has_no_counts(report) and len(gaps) > _SHOWN_TIMED_GAPS and not top:  # The top operators are these.
        return Section("", [Text(summary.completeness(report), "alert")])
    is_timed = any(gap.seconds for gap in gaps)
    shown = max(top or 0, _SHOWN_TIMED_GAPS if is_timed else _SHOWN_GAPS)
    if rest := gaps[shown:]:
        calls, seconds = sum(gap.calls for gap in rest), sum(gap.seconds for gap in rest)
        gaps[shown:] = [
            summary.UncountedCalls(f"({units.plural(len(rest), 'other')})", calls, "see --top", (), seconds)
        ]
    table = _gaps_by_time(report, gaps) if is_timed else _gaps_by_calls(report, gaps)
    return Section(Text(summary.completeness(report), "alert"), [table, summary.uncounted_cure(report)])


def _gaps_by_calls(report: Report, gaps: list[summary.UncountedCalls]) -> Table:
    rows = [(gap.op, f"{gap.calls:,}", _where(report, gap.modules), gap.reason) for gap in gaps]
    return Table(("Operator", "Calls", "In", "Reason"), rows, text_columns=(0, 2, 3))


def _gaps_by_time(report: Report, gaps: list[summary.UncountedCalls]) -> Table:
    """A name, a place and a reason are too long for one line."""
    rows: list[list[Cell]] = []
    for gap in gaps:
        rows.append([gap.op, f"{gap.calls:,}", units.seconds(gap.seconds), share(gap.seconds, report.seconds)])
        place = f", in {_where(report, gap.modules)}" if any(gap.modules) else ""
        rows.append([Text(f"  {gap.reason}{place}", "faint"), "", "", ""])
    return Table(("Operator", "Calls", "Time", "% time"), rows)


def time(report: Report, whole: Totals) -> Section | None:
    facts = summary.time_facts(report)
    if not facts:
        return None
    blocks: list[Block] = [facts]
    phases = phase_totals(report)
    if len(phases) > 1:
        blocks.append(totals_table("Phase", phases.items(), whole, TIME_COLUMNS))
    return Section("Measured time", blocks)


def _where(report: Report, modules: tuple[str, ...]) -> str:
    if not modules:
        return ""
    first = shown_path(report, modules[0], _WIDEST_PLACE) or summary.ROOT_NAME
    return first if len(modules) == 1 else f"{first} and {units.plural(len(modules) - 1, 'other')}"


def roofline(report: Report, top: int | None) -> Section | None:
    if report.hardware is None or has_no_counts(report):
        return None
    held = report.roofline()
    blocks: list[Block] = [_facts(held)]
    if places := held.ranking(_PLACES if top is None else top):
        blocks.append(_ranking(held, places))
    if any(place.op == OVERHEAD for place in places):
        blocks.append(Text(summary.OVERHEAD_MEANING, "faint"))
    title = "Least possible time" if held.total.seconds is None else "Where time is lost"
    return Section(f"{title} on {held.hardware.name}", blocks)


def _facts(held: Roofline) -> list[Fact]:
    hardware, total = held.hardware, held.total
    needed = peaks_needed(held.report)
    peaks = [f"{units.flop_rate(rate)} {dtype}" for dtype, rate in hardware.peak_flops.items() if dtype in needed]
    peaks.append(f"{units.byte_rate(hardware.bandwidth)} memory")
    least = f"{units.seconds(total.least_seconds)}, a lower bound{_BOUNDS.get(total.bound, '')}"
    if total.intensity:
        least += f" ({units.number(total.intensity)} FLOPs/byte)"
    facts = [Fact("Peaks", f"{', '.join(peaks)} ({_ORIGINS[hardware.origin]})"), Fact("Least time", least)]
    if total.seconds is not None:
        lost = f"{units.seconds(total.lost_seconds)}, {units.share(total.lost_seconds, total.priced_seconds)}"
        extent = "of priced work" if total.unpriced_seconds or total.communication_seconds else "measured"
        text = f"{lost} of the {units.seconds(total.priced_seconds)} {extent}"
        if (device := held.report.device_time) is not None and device.idle >= 0.005 * device.span:
            text += f", beside {units.seconds(device.idle)} in which the device was idle"
        facts.append(Fact("Lost", text))
    return facts + [Fact("Note", note) for note in held.notes]


def _ranking(held: Roofline, places: list[Place]) -> Table:
    timed = held.total.seconds is not None
    with_phases = len({row.phase for row in held.report.rows}) > 1
    rows: list[list[Cell]] = []
    for place in places:
        limit = place.limit
        least = units.seconds(limit.least_seconds)
        intensity = units.NOT_MEASURED if limit.intensity is None else units.number(limit.intensity)
        if timed:
            times: list[Cell] = [units.seconds(limit.seconds), least, Text(units.seconds(limit.lost_seconds), "strong")]
        else:
            times = [Text(least, "strong"), share(limit.least_seconds, held.least_seconds)]
        figures = [limit.bound, intensity, *times]
        module = shown_path(held.report, place.module, _WIDEST_PATH) or summary.ROOT_NAME
        module += f" x{len(place.modules)}" if len(place.modules) > 1 else ""
        # A path and an operator together are too long for one line.
        work = ", ".join(filter(None, [place.op, place.phase if with_phases else ""]))
        if work and is_trace(held.report) and len(held.report.modules) == 1:
            rows.append([work, *figures])
        elif work:
            rows += [[module, *[""] * len(figures)], [f"  {work}", *figures]]
        else:
            rows.append([module, *figures])
    headers = ("Place", "Bound", "FLOPs/byte", *(("Time", "Least", "Lost") if timed else ("Least", "Share")))
    return Table(headers, rows, text_columns=(0, 1))


def operators(report: Report, whole: Totals, top: int | None) -> Section | None:
    timed = operators_are_timed(report)
    # Where operators were not timed, some rows hold nothing but a module's or a phase's time.
    by_op = grouped(report.rows, lambda row: row.op)
    ranked = [(op, each) for op, each in by_op.items() if timed or each.calls or each.flops]
    ranked.sort(key=lambda item: item[1].weight, reverse=True)
    top = _OPERATORS if top is None else top
    shown = [(op, each) for op, each in ranked if not each.is_idle][:top]
    if not shown:
        return None
    names = {op for op, _ in shown}
    if rest := [each for op, each in ranked if op not in names]:
        shown.append((f"({units.plural(len(rest), 'other')})", sum_of(rest)))

    columns = ("Calls", "MACs", "FLOPs", "% FLOPs", "Bytes", *(TIME_COLUMNS if timed else ()))
    optional = ("MACs", "Bytes", "% FLOPs") if timed else ("MACs",)
    estimated = set(report.run.estimated)
    marked = [(f"{op} {summary.ESTIMATE}" if op in estimated else op, each) for op, each in shown]
    blocks: list[Block] = [totals_table("Operator", marked, whole, columns, optional)]
    if OVERHEAD in names:
        blocks.append(Text(summary.OVERHEAD_MEANING, "faint"))
    if timed and whole.unrated_seconds and whole.flop_rate:
        blocks.append(Text(summary.RATE_MEANING, "faint"))
    return Section(f"Top operators by {'time' if timed else 'FLOPs'}", blocks)


def collectives(report: Report, top: int | None = None) -> Section | None:
    if report.collectives:
        return device_time.collectives(report, top)
    communicating = {row.op for row in report.rows if row.communicated_bytes}
    if not communicating:
        return None
    groups = grouped((row for row in report.rows if row.op in communicating), lambda row: row.op)
    rows = [
        (op, f"{totals.calls:,}", units.size(totals.communicated_bytes), f"{totals.communicated_bytes:,}")
        for op, totals in sorted(groups.items(), key=lambda item: -item[1].communicated_bytes)
    ]
    return Section("Collectives", [Table(("Operator", "Calls", "Payload", "Exact bytes"), rows)])
