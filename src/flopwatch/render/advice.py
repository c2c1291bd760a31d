"""The section "What to change"."""

from __future__ import annotations

from typing import NamedTuple

from flopwatch.advice.kinds.optimizer import on_lists
from flopwatch.advice.ranking import LEAST_SHARE, Advice, advice_for
from flopwatch.advice.step import Step
from flopwatch.render import summary, units
from flopwatch.render.document import Block, Code, Fact, Section, Text
from flopwatch.render.totals import shown_path
from flopwatch.report.report import Report

TITLE = "What to change"
_WIDEST_PATH = 68


class Advised(NamedTuple):
    advice: list[Advice]
    method: str
    """What the gains are measured against, and how far to trust them."""


def advised(report: Report) -> Advised | None:
    """None for a report with neither times nor a device."""
    if not report.rows or (report.timing is None and report.hardware is None):
        return None
    try:
        step = Step(report, report.hardware)
        advice = advice_for(step)
    except Exception as error:  # The counts and times are worth having without it.
        return Advised([], f"No advice could be worked out, which is a fault in flopwatch: {error!r:.200}")
    whole = "the trace's" if report.device_time else "the step's"
    if step.is_measured or report.hardware is None:
        against = f"{whole} measured {units.seconds(step.seconds)}"
    else:
        against = (
            f"{units.seconds(step.seconds)}, an estimate of this step on {report.hardware.name} from published rates"
        )
    gap = " Uncounted operators get no advice." if report.uncounted else ""
    left = step.seconds - sum(each.saves_seconds for each in advice)
    if not step.is_measured and left < (host := _launches_left(step, advice)):
        gap = f" Below the {units.seconds(host)} that its launches take, it needs CUDA graphs too.{gap}"
    gap = f" {on_lists(step)}".rstrip() + gap
    if not advice:
        return Advised([], f"No kind of advice would gain {LEAST_SHARE:.0%} of {against}.{gap}")
    return Advised(advice, f"Gains are estimates, and each adds to those above it. Shares are of {against}.{gap}")


def _launches_left(step: Step, advice: list[Advice]) -> float:
    """Faster kernels gain nothing once the host is the slower of the two."""
    changes_launches = any(each.kind in ("launch-bound", "fusible-chain", "optimizer-loop") for each in advice)
    return step.host_seconds if advice and not changes_launches else 0.0


def details(report: Report, advice: Advice) -> list[Fact]:
    place = shown_path(report, advice.module, _WIDEST_PATH) or summary.ROOT_NAME
    facts = [
        Fact("Saves", advice.gain),
        Fact("Where", f"{place} x{len(advice.modules)}" if advice.modules[1:] else place if advice.module else ""),
        Fact("Seen", advice.evidence),
        Fact("Change", Code(advice.change)),
        Fact("", advice.remark),
        Fact("Note", advice.numerics),
        Fact("Basis", advice.basis),
    ]
    return [fact for fact in facts if fact.text]


def section(report: Report, top: int | None = None) -> Section | None:
    if top == 0 or (found := advised(report)) is None:
        return None
    blocks: list[Block] = [Text(found.method, "faint")]
    for number, each in enumerate(found.advice[:top], 1):
        blocks += [Text(f"{number}. {each.title} ({each.kind})", "strong"), details(report, each)]
    if top is not None and (rest := len(found.advice[top:])):
        blocks.append(Text(f"{rest:,} more with a higher --top.", "faint"))
    return Section(TITLE, blocks)
