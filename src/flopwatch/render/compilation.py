"""The section "Compiled code": its longest kernels, its graph breaks and its recompilations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PureWindowsPath

from flopwatch.render import summary, units
from flopwatch.render.document import Block, Cell, Fact, Section, Table, Text
from flopwatch.render.totals import share
from flopwatch.report import paths
from flopwatch.report.compilation import CompiledKernel, GraphBreak, Recompilation
from flopwatch.report.report import Report

TITLE = "Compiled code"
_SHOWN = 5
_SHOWN_MODULES = 3
_WIDEST_NAME = 54


def section(report: Report, top: int | None = None) -> Section | None:
    if (compilation := report.compilation) is None or top == 0:
        return None
    top = _SHOWN if top is None else top
    breaks, again = compilation.graph_breaks, compilation.recompilations
    blocks: list[Block] = [_kernels(report, compilation.kernels, top)] if compilation.kernels else []
    counts = {"graph break": len(breaks), "recompilation": sum(each.count for each in again)}
    found = " and ".join(units.plural(count, name) if count else f"no {name}s" for name, count in counts.items())
    blocks.append(Text(f"{found.capitalize()} since the process began.", "plain" if breaks or again else "faint"))
    for each in breaks[:top]:
        blocks += [Text(f"Graph break at {_place(each)}", "strong"), _break_facts(each)]
    for other in again[:top]:
        blocks += [Text(f"Recompiled {other.function} at {_place(other)}", "strong"), _recompilation_facts(other)]
    if rest := len(breaks[top:]) + len(again[top:]):
        blocks.append(Text(f"{rest:,} more with a higher --top.", "faint"))
    return Section(TITLE, blocks)


def _kernels(report: Report, kernels: Sequence[CompiledKernel], top: int) -> Table:
    shown = list(kernels[:top])
    if rest := kernels[top:]:
        calls, seconds = sum(each.calls for each in rest), sum(each.seconds for each in rest)
        shown.append(CompiledKernel(name=f"({units.plural(len(rest), 'other')})", calls=calls, seconds=seconds))
    rows: list[list[Cell]] = [
        [_shortened(each.name), f"{each.calls:,}", units.seconds(each.seconds), share(each.seconds, report.seconds)]
        for each in shown
    ]
    return Table(("Kernel or library call", "Calls", "Time", "% time"), rows)


def _shortened(name: str) -> str:
    """A kernel's name lists all its operators, and may fill several lines."""
    return name if len(name) <= _WIDEST_NAME else f"{name[: _WIDEST_NAME - 3]}..."


def _break_facts(each: GraphBreak) -> list[Fact]:
    eager = f"all of {', '.join(each.left_eager)}, but for what it calls" if each.left_eager else ""
    facts = [
        Fact("Module", _modules(each.modules)),
        Fact("Reason", each.reason),
        Fact("Met", f"{units.plural(each.count, 'time')} while compiling"),
        Fact("Left eager", eager),
    ]
    return [fact for fact in facts if fact.text]


def _recompilation_facts(each: Recompilation) -> list[Fact]:
    often = units.plural(each.count, "time")
    often += "" if each.seconds is None else f", in {units.seconds(each.seconds)}"
    often += "" if each.last_step is None else f", last in step {each.last_step:,}"
    facts = [
        Fact("Module", _modules(each.modules)),
        Fact("How often", often),
        Fact("Failed guard", each.guard),
        Fact("Note", "That is the limit: calls that fit no version now run eagerly." if each.reached_limit else ""),
    ]
    return [fact for fact in facts if fact.text]


def _place(each: GraphBreak | Recompilation) -> str:
    """A Windows path takes both kinds of separator."""
    file = PureWindowsPath(each.file)
    return f"{'/'.join(filter(None, [file.parent.name, file.name]))}:{each.line}"


def _modules(modules: Sequence[str]) -> str:
    alike: dict[str, list[str]] = defaultdict(list)
    for path in modules:
        alike[paths.pattern_of(path)].append(path)
    names = [paths.merged_path(group) or summary.ROOT_NAME for group in alike.values()]
    rest = names[_SHOWN_MODULES:]
    return ", ".join(names[:_SHOWN_MODULES]) + (f" and {units.plural(len(rest), 'other')}" if rest else "")
