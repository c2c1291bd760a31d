"""Compare two saved reports: totals, and the modules that changed, came or went.

Either may be a torch.profiler trace. Two GPU traces are also compared by time: by kernel, module and operator.

examples:
  flopwatch diff old.json new.json
  flopwatch diff main.json branch.json --fail-above 5%
  flopwatch diff before.pt.trace.json.gz after.pt.trace.json.gz
"""

from __future__ import annotations

import argparse
import re
from fractions import Fraction

from flopwatch.cli import printing, show_sections
from flopwatch.cli.flags import whole_number
from flopwatch.errors import FlopwatchError, InputError
from flopwatch.importers.comparing import diff
from flopwatch.importers.trace.file import MAX_GB
from flopwatch.render.differences import diff_sections, percentage

_BUDGETED = {"flops": "FLOPs", "params": "parameters"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.json", help="the report or trace to compare with")
    parser.add_argument("new", metavar="NEW.json", help="the report or trace to judge")
    parser.add_argument(
        "--fail-above", metavar="PERCENT", help="exit with status 1 if FLOPs or parameters grew by more, such as 5%%"
    )
    parser.add_argument("--top", type=whole_number, metavar="N", help="rows of each ranking to show")
    parser.add_argument("--step", type=whole_number, metavar="N", help="of a trace, compare ProfilerStep#N alone")
    parser.add_argument(
        "--max-gb", type=float, default=MAX_GB, metavar="GB", help=f"the limit on a trace's size (default: {MAX_GB:g})"
    )


def run(options: argparse.Namespace) -> int:
    budget = None if options.fail_above is None else _fraction(options.fail_above)
    changes = diff(options.old, options.new, step=options.step, max_gb=options.max_gb)
    show_sections(diff_sections(changes, top=options.top))
    if budget is None:
        return 0
    limit = f"the budget of {float(budget * 100):g}%"
    if grown := changes.grown_past(budget):
        growth = " and ".join(f"{_BUDGETED[name]} {percentage(change)}" for name, change in grown.items())
        raise FlopwatchError(f"Over {limit}: {growth}.")
    caveat = " Uncounted calls are not in that." if changes.old.uncounted or changes.new.uncounted else ""
    with printing():
        print(f"\nFLOPs and parameters are within {limit}.{caveat}")
    return 0


def _fraction(text: str) -> Fraction:
    """The percent sign is required: a bare 0.5 could mean a half, or half a percent."""
    written = re.fullmatch(r"\+?(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9}) ?%|(0)", text.strip())
    if written is None:
        raise InputError(f"--fail-above takes a percentage of 0 or more with its sign, such as 5%, not {text!r}.")
    return Fraction(written[1] or written[2]) / 100
