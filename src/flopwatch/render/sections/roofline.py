"""The run against its hardware: the least time possible, and the places that lose most."""

from __future__ import annotations

from flopwatch.hardware.roofline import Place, Roofline, peaks_needed
from flopwatch.render import summary, units
from flopwatch.render.document import Block, Cell, Fact, Section, Table, Text
from flopwatch.render.sections.columns import share
from flopwatch.report.records import OVERHEAD
from flopwatch.report.report import Report

_PLACES = 5
_ORIGINS = {"rated": "rated", "measured": "measured, not rated", "given": "as given"}
_BOUNDS = {"compute": ", mostly compute-bound", "memory": ", mostly memory-bound"}


def roofline(report: Report, top: int | None) -> Section | None:
    if report.hardware is None:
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
        lost = f"{units.seconds(total.lost_seconds)}, {units.share(total.lost_seconds, total.seconds)}"
        facts.append(Fact("Lost", f"{lost} of the {units.seconds(total.seconds)} measured"))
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
        module = (place.module or summary.ROOT_NAME) + (f" x{len(place.modules)}" if len(place.modules) > 1 else "")
        # A path and an operator together are too long for one line.
        if work := ", ".join(filter(None, [place.op, place.phase if with_phases else ""])):
            rows += [[module, *[""] * len(figures)], [f"  {work}", *figures]]
        else:
            rows.append([module, *figures])
    headers = ("Place", "Bound", "FLOPs/byte", *(("Time", "Least", "Lost") if timed else ("Least", "Share")))
    return Table(headers, rows, text_columns=(0, 1))
