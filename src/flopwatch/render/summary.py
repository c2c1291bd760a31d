"""What every rendering says first, as plain text: what ran, the totals, and what they leave out."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from flopwatch.render import units
from flopwatch.render.document import Fact
from flopwatch.render.totals import grouped, has_no_counts, sum_of
from flopwatch.report.records import OVERHEAD, Row, Timing
from flopwatch.report.report import Report, is_trace
from flopwatch.rules.table import NO_RULE

ROOT_NAME = "(root)"
"""Stands for the empty path of the model itself."""

OVERHEAD_MEANING = f"{OVERHEAD} is the time between operators: Python, dispatch, an idle device."
RATE_MEANING = "Achieved: over priced work only, without uncounted calls and transfers."
ESTIMATE = "~"
UNCOUNTED_CURE = "To count one, give it a @flopwatch.rule or call it under flopwatch.declare."

_ATTENTION = {
    "dense": "dense (every query-key pair counts)",
    "masked": "masked (only the pairs that the mask allows count)",
}
_BREAKDOWN = {
    "operator": "by phase, module and operator",
    "module": "by phase and module; operators have no times of their own",
    "phase": "by phase; modules and operators have no times of their own",
}


class Figure(NamedTuple):
    """A total, both rounded with its unit and to the last digit."""

    label: str
    rounded: str
    exact: int
    remark: str = ""


class UncountedCalls(NamedTuple):
    """The calls of one operator that have no price, for one reason."""

    op: str
    calls: int
    reason: str
    modules: tuple[str, ...]
    """The one with the most time first."""
    seconds: float = 0.0


def title(report: Report) -> str:
    name = report.run.model or (report.modules[0].type if report.modules and not report.root else "") or "Report"
    return " ".join([name, *(f"[{step}]" for step in report.selection)])


def facts(report: Report) -> list[Fact]:
    """What ran, and under which conventions. The run's notes come last."""
    run = report.run
    setting = [
        run.mode and f"{run.mode} mode",
        "weight-free (shapes only)" if run.weight_free else run.device and f"on {run.device}",
        run.dispatched_as and f"with the kernels of {run.dispatched_as}",
        run.torch_version and f"torch {run.torch_version}",
    ]
    known = [
        Fact("Inputs", run.inputs),
        Fact("Padding", _padding(report)),
        Fact("Run", ", ".join(filter(None, setting))),
        Fact("Recipe", run.recipe),
        Fact("Attention", "" if has_no_counts(report) else _ATTENTION[run.attention]),
        *(Fact("Note", note) for note in run.notes),
        Fact("Estimated", _estimates(report)),
    ]
    return [fact for fact in known if fact.text]


def _padding(report: Report) -> str:
    hidden, positions = report.run.padding_tokens, report.run.masked_positions
    if not hidden or not positions:
        return ""
    return f"{units.share(hidden, positions)}: the mask hides {hidden:,} of {positions:,} positions"


def _estimates(report: Report) -> str:
    estimated = set(report.run.estimated)
    rows = [row for row in report.rows if row.op in estimated] if estimated else []
    if not (flops := sum(row.other_flops for row in rows)):
        return ""
    operators = units.plural(len({row.op for row in rows}), "operator")
    share = units.share(flops, report.flops)
    return f"The arithmetic of {operators}, {share} of all FLOPs; tables mark it with {ESTIMATE}. MACs are exact."


def figures(report: Report) -> list[Figure]:
    """The totals over all phases, with those that only some runs have."""
    if has_no_counts(report):
        return []
    beyond = sorted({row.phase for row in report.rows if row.macs} - {"forward", "backward"}, reverse=True)
    extent = f"with {' and '.join(beyond)}" if beyond else "as in papers"
    found = [
        Figure("MACs", units.macs(report.macs), report.macs, "matmul, convolution, attention"),
        Figure("Matmul FLOPs", units.flops(report.matmul_flops), report.matmul_flops, f"2 x MACs, {extent}"),
        Figure("All FLOPs", units.flops(report.flops), report.flops, "with all other arithmetic"),
        Figure("Bytes moved", units.size(report.bytes), report.bytes, "least memory traffic"),
    ]
    if beyond and (model_flops := report.model_flops):
        found.insert(
            2, Figure("Model FLOPs", units.flops(model_flops), model_flops, "forward + backward, as in papers")
        )
    if report.params or report.run.device:  # A trace knows neither.
        found.append(Figure("Parameters", units.count(report.params), report.params, _tied_remark(report)))
    for label, part, remark in (
        ("Trainable", report.trainable_params, ""),
        ("Active", report.active_params, " per token"),
    ):
        if part != report.params:
            found.append(Figure(label, units.count(part), part, f"{units.share(part, report.params)} of them{remark}"))
    optional_sizes = (
        ("KV cache", None if report.selection else report.run.cache_bytes, ""),
        ("Communicated", report.communicated_bytes or None, "payload of collectives"),
        ("Peak memory", report.peak_bytes, "live tensors"),
    )
    found += [
        Figure(label, units.size(size), size, remark) for label, size, remark in optional_sizes if size is not None
    ]
    return found


def time_label(report: Report) -> str:
    """A device's kernels may overlap, and leave gaps."""
    return "Time" if report.device_time is None else "Kernel time"


def time_facts(report: Report) -> list[Fact]:
    """The time of a step, its spread, the throughput and the method. Empty for a report that was not timed."""
    timing, seconds = report.timing, report.seconds
    if timing is None or seconds is None:
        return []
    time = units.seconds(seconds)
    whole = sum_of(grouped(report.rows, lambda row: "").values())
    rates = [units.flop_rate(whole.flop_rate)] if whole.flop_rate else []
    priced = ""
    if rates and whole.unrated_seconds:
        rates[0] += " over priced work"
        part = seconds - whole.unrated_seconds
        priced = f"{units.seconds(part)}, {units.share(part, seconds)} of it; the rest is uncounted, or transfers"
    elif rates and report.device_time is not None:
        rates[0] += " while kernels ran"
    # Repeats, samples and tokens belong to the whole step.
    if not report.selection:
        if len(timing.repeats) > 1:
            spread = f"{units.seconds(min(timing.repeats))} to {units.seconds(max(timing.repeats))}"
            time += f", the median of {len(timing.repeats):,} steps ({spread})"
        amounts = {"samples": report.run.samples, "tokens": report.run.tokens}
        rates += [
            f"{units.number(amount / seconds)} {name}/s" for name, amount in amounts.items() if amount and seconds
        ]
    known = [
        Fact(time_label(report), time),
        Fact("Priced work", priced),
        Fact("Throughput", ", ".join(rates)),
        *([] if report.selection or report.device_time is not None else _turn_facts(report, timing, seconds)),
        Fact("Method", timing.method),
        Fact("Breakdown", _BREAKDOWN[timing.breakdown]),
    ]
    return [fact for fact in known if fact.text]


def _turn_facts(report: Report, timing: Timing, seconds: float) -> list[Fact]:
    """What the loop takes beside the rows, and the rates by the clock."""
    whole, wait = seconds + timing.between_steps, timing.data_wait
    of_what = "the span" if is_trace(report) else "the loop"
    found = [Fact("Data wait", f"{units.seconds(wait)}, {units.share(wait, whole)} of {of_what}")] if wait else []
    if timing.between_steps >= 0.01 * whole > 0 and not is_trace(report):
        amounts = {"samples": report.run.samples, "tokens": report.run.tokens}
        rates = [f"{units.number(amount / whole)} {name}/s" for name, amount in amounts.items() if amount]
        outside = f"{units.seconds(timing.between_steps)} of it outside the time above"
        found.append(Fact("Whole loop", ", ".join([f"{units.seconds(whole)} a step", *rates]) + f"; {outside}"))
    return found


def gaps(report: Report) -> list[UncountedCalls]:
    """What is uncounted: the most time first, and then the most calls."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in report.rows:
        if row.uncounted is not None:
            groups[row.op, row.uncounted].append(row)
    found = []
    for (op, reason), rows in groups.items():
        by_module = grouped(rows, lambda row: row.module)
        modules = sorted(by_module, key=lambda path: -(by_module[path].seconds or 0.0))
        whole = sum_of(by_module.values())
        found.append(UncountedCalls(op, whole.calls, reason, tuple(modules), whole.seconds or 0.0))
    return sorted(found, key=lambda gap: (-gap.seconds, -gap.calls))


def left_out(report: Report) -> str:
    """How much of a device's work the totals lack. What was launched before the recording is no part of that work."""
    unpriced = sum(row.seconds or 0.0 for row in report.rows if row.uncounted is not None)
    working = sum(row.seconds or 0.0 for row in report.rows if not row.is_transfer)
    if report.device_time is None or unpriced <= 0.01 * working:
        return ""
    return f"The totals leave out work that took {units.share(unpriced, working)} of the time, transfers aside."


def uncounted_cure(report: Report) -> str:
    if not is_trace(report):
        return UNCOUNTED_CURE
    if has_no_counts(report):
        return "For FLOPs, record the CPU's operators with record_shapes=True, and without CUDA graphs."
    if NO_RULE in report.uncounted_reasons.values():
        return "To count an operator that has no rule, give it a @flopwatch.rule, and use read_trace."
    return "Their time is counted. Only their FLOPs and bytes are missing."


def completeness(report: Report) -> str:
    """One sentence on whether the totals can be trusted to be whole."""
    uncounted = report.uncounted
    if not uncounted:
        return "Nothing is uncounted: every operator that ran has a rule."
    calls, operators = units.plural(sum(uncounted.values()), "call"), units.plural(len(uncounted), "operator")
    if has_no_counts(report):
        return f"Uncounted: {calls} of {operators}, so there are no FLOPs to show."
    return f"Uncounted: {calls} of {operators}, so the totals are too low."


def _tied_remark(report: Report) -> str:
    tied = sum(module.tied_params for module in report.modules)
    if not tied:
        return ""
    return (
        f"{units.count(tied)} tied, counted at their owner"
        if report.root
        else f"without {units.count(tied)} tied repeats"
    )
