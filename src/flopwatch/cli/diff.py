"""Compare two saved reports: totals, and the modules that changed, came or went.

Either may be a torch.profiler trace. Two GPU traces are also compared by time: by kernel, module and operator.

examples:
  flopwatch diff old.json new.json
  flopwatch diff main.json branch.json --fail-above 5%
  flopwatch diff main.json branch.json --budget flops=5% --budget memory=20GiB -o diff.md
  flopwatch diff before.pt.trace.json.gz after.pt.trace.json.gz
"""

from __future__ import annotations

import argparse
import re
from fractions import Fraction

from flopwatch.cli import printing, say, show_sections
from flopwatch.cli.flags import add_file_flag, whole_number
from flopwatch.errors import FlopwatchError, InputError, did_you_mean
from flopwatch.files import will_read, will_write
from flopwatch.hardware.lookup import split_scaled
from flopwatch.importers.comparing import diff
from flopwatch.importers.trace.file import MAX_GB
from flopwatch.render import diff_files
from flopwatch.render.differences import FIGURES, diff_sections, percentage
from flopwatch.report.budgets import Budget, Outcome, check, compares_params
from flopwatch.report.differences import Diff

_BUDGETED = {"flops": "FLOPs", "params": "parameters"}
_FIGURES = {"macs": "macs", "flops": "flops", "params": "params", "bytes": "bytes", "memory": "peak_bytes"}
_THOUSANDS = {prefix: 1000**power for power, prefix in enumerate(["", *"kmgtpe"])}
_SIZES = {f"{prefix}b": scale for prefix, scale in _THOUSANDS.items()}
_SIZES |= {"": 1} | {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgtp", 1)}
_UNITS = {
    "params": _THOUSANDS | {"b": 10**9},
    **{
        name: {f"{p}{end}": scale for p, scale in _THOUSANDS.items() for end in ("", name, name[:-1])}
        for name in ("macs", "flops")
    },
}
"""Any other figure is a size, where a bare G could be a GB or a GiB."""
_LEAST_AMOUNT = 1000
"""Less is a percentage or a size whose sign was left out."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.json", help="the report or trace to compare with")
    parser.add_argument("new", metavar="NEW.json", help="the report or trace to judge")
    parser.add_argument(
        "--fail-above", metavar="PERCENT", help="exit with status 1 if FLOPs or parameters grew by more, such as 5%%"
    )
    parser.add_argument(
        "--budget",
        action="append",
        default=[],
        metavar="FIGURE=LIMIT",
        help=f"exit with 1 if one of {', '.join(_FIGURES)} passes a limit such as 5%% more, 7B or 20GiB; repeatable",
    )
    add_file_flag(parser, "the diff, as .md, .json, .html or .txt")
    parser.add_argument("--top", type=whole_number, metavar="N", help="rows of each ranking to show")
    parser.add_argument("--step", type=whole_number, metavar="N", help="of a trace, compare ProfilerStep#N alone")
    parser.add_argument(
        "--max-gb", type=float, default=MAX_GB, metavar="GB", help=f"the limit on a trace's size (default: {MAX_GB:g})"
    )


def run(options: argparse.Namespace) -> int:
    growth = None if options.fail_above is None else _fraction(options.fail_above, "--fail-above")
    budgets = list(map(_budget, options.budget))
    for side in (options.old, options.new):
        will_read(side, "the report")
    for file in options.output:
        will_write(file, f"the diff as {diff_files.check_output(file)}")
    changes = diff(options.old, options.new, step=options.step, max_gb=options.max_gb)
    if growth is not None:
        budgets[:0] = [Budget(name, growth, True) for name in _BUDGETED if name != "params" or compares_params(changes)]
    sections = diff_sections(changes, top=options.top)
    try:
        outcomes = [check(changes, budget) for budget in budgets]
    except InputError:
        show_sections(sections)
        raise
    # A change that is over its budget needs its files most.
    for file in options.output:
        diff_files.save(changes, file, outcomes, options.top)
    show_sections([*sections, diff_files.budget_section(outcomes)] if options.budget else sections)
    for file in options.output:
        say(f"Wrote {file}")
    if outcomes:
        _judge(changes, outcomes, None if options.budget else growth)
    return 0


def _judge(changes: Diff, outcomes: list[Outcome], growth: Fraction | None) -> None:
    """`growth` is that of --fail-above, where it stands alone."""
    over = [each for each in outcomes if each.is_over]
    if growth is None:
        within = "All figures are within their budgets"
        excess = f"Over the budget: {'; '.join(map(_excess, over))}."
    else:
        limit = f"the budget of {float(growth * 100):g}%"
        within = f"{' and '.join(_BUDGETED[each.budget.figure] for each in outcomes)} are within {limit}"
        grown = (f"{_BUDGETED[each.budget.figure]} {percentage(each.change)}" for each in over)
        excess = f"Over {limit}: {' and '.join(grown)}."
    if over:
        raise FlopwatchError(excess)
    caveat = " Uncounted calls are not in that." if changes.old.uncounted or changes.new.uncounted else ""
    with printing():
        print(f"\n{within}.{caveat}")


def _excess(outcome: Outcome) -> str:
    (label, unit), budget = FIGURES[outcome.budget.figure], outcome.budget
    limit = diff_files.limit_text(budget)
    if budget.is_growth:
        return f"{label} {percentage(outcome.change)}, where {limit} is allowed"
    return (
        f"{label} {unit(outcome.change.new)}, which is {unit(float(outcome.change.new - budget.limit))} above {limit}"
    )


def _budget(text: str) -> Budget:
    name, _, limit = (part.strip() for part in text.partition("="))
    name = name.lower()
    if name not in _FIGURES:
        # The nearest spelling of peak_bytes is another figure.
        near = did_you_mean("memory" if "peak" in name else name, _FIGURES)
        hint = near or f" The figures are {', '.join(_FIGURES)}."
        raise InputError(f"--budget takes FIGURE=LIMIT, such as flops=5% or memory=20GiB, not {text!r}.{hint}")
    if limit.endswith("%"):
        return Budget(_FIGURES[name], _fraction(limit, f"--budget {name}"), True)
    number, scale = split_scaled(limit, _UNITS.get(name, _SIZES)) or (0, 0)
    if number * scale < _LEAST_AMOUNT or number > 10**30:
        example = "7B" if name == "params" else "2.5T" if name in _UNITS else "20GiB or 20GB"
        raise InputError(
            f"--budget {name} takes a growth with its sign, such as 5%, or the most that is allowed, from "
            f"{_LEAST_AMOUNT:,} on and such as {example}, not {limit!r}."
        )
    return Budget(_FIGURES[name], Fraction(number * scale), False)


def _fraction(text: str, flag: str) -> Fraction:
    """The percent sign is required: a bare 0.5 could mean a half, or half a percent."""
    written = re.fullmatch(r"\+?(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9}) ?%|(0)", text.strip())
    if written is None:
        raise InputError(f"{flag} takes a percentage of 0 or more with its sign, such as 5%, not {text!r}.")
    return Fraction(written[1] or written[2]) / 100
