"""The page's "What to change": each piece of advice with its gain as a figure, and links to its evidence."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from flopwatch.advice.ranking import Advice
from flopwatch.render import units
from flopwatch.render.html.selections import Selections
from flopwatch.render.totals import operators_are_timed, shown_path
from flopwatch.report.report import Report

_WIDEST_PATH = 80

_GAPS = (("idle", "Idle time"), ("timeline", "Timeline"))
_PEAK = (("memory", "Peak memory"),)
_SECTIONS = {
    "launch-bound": _GAPS,
    "host-sync": _GAPS,
    "data-wait": _GAPS,
    "exposed-communication": (("collectives", "Collectives"), ("timeline", "Timeline")),
    "logits-memory": _PEAK,
    "activation-memory": _PEAK,
}
"""Where the page shows what a kind has seen, beside the module table."""


class Change(NamedTuple):
    advice: Advice
    figure: str
    """What it saves, such as "12.0 ms"."""
    rest: str
    """The other words of its gain."""
    place: str
    link: str
    """Empty where the place is the whole model, and no operator stands out."""
    sections: list[tuple[str, str]]


def changes(report: Report, advice: Sequence[Advice], selections: Selections, present: Collection[str]) -> list[Change]:
    """`present` has the sections that the page has."""
    found = []
    for each in advice:
        if each.saves_bytes:
            figure, link = units.size(each.saves_bytes), "#memory"
        else:
            figure = units.seconds(each.saves_seconds)
            phase = "optimizer" if each.kind == "optimizer-loop" else ""
            op = each.op if report.timing is None or operators_are_timed(report) else ""
            link = selections.of_modules(each.modules, op, phase) if each.module or each.op else ""
        place = shown_path(report, each.module, _WIDEST_PATH)
        sections = [section for section in _SECTIONS.get(each.kind, ()) if section[0] in present]
        rest = each.gain.removeprefix(f"about {figure}, ")
        found.append(Change(each, figure, rest, place, link, sections))
    return found
